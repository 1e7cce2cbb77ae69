"""Knowledge distillation: training a quantized model toward the outputs of a float one.

There is one distiller, which `make_distiller` builds. The public `distill` hands it to the user
to compile and fit. `fine_tuning.py` drives it for `auto_quantize(steps=)`.

Source: Hinton, Vinyals and Dean 2015, "Distilling the Knowledge in a Neural Network"
(arXiv:1503.02531).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kqat.convert.tasks import as_predicted, tokenized
from kqat.core import KqatError, compat
from kqat.layers import Replay
from kqat.layers.versioned import Untracked

# For a final softmax. It lets the likelier wrong classes count too, and not just the top one.
_SOFTMAX_TEMPERATURE = 4.0


def distill(
    q: compat.Model, teacher: compat.Model, *, temperature: float | None = None, weight: float = 1.0
) -> compat.Model:
    """A model whose `fit` trains `q` to give what `teacher` gives. It needs no labels.

    Compiled with an optimizer alone, it minimizes the difference from the teacher and nothing else:
    `q`'s regularizers would only pull it away. A loss on labels, if it is given one, adds to that
    and brings the regularizers with it. The teacher does not change.

    Args:
        q: The quantized model. It is the one to export afterwards.
        teacher: A model with the same inputs and outputs, usually the float original.
        temperature: Match the outputs' softmax at this temperature, by Kullback-Leibler
            divergence. Give 4 for a classifier that returns logits. Without it, a final softmax is
            matched in that way at 4, and any other output by squared error.
        weight: The factor on this loss.

    Returns:
        A model of the same Keras that holds `q`, and gives its outputs. It is not compiled.

    Raises:
        KqatError: If `q` is not quantized, or the teacher or the temperature is not valid.
    """
    replay = Replay(q)
    if not compat.is_model(teacher) or compat.keras_of(teacher) is not compat.keras_of(q):
        raise KqatError("The teacher must be a model of the same Keras as q, such as its original.")
    if temperature is not None and not temperature > 0:
        raise KqatError(f"temperature={temperature!r} is not valid. Give a positive number.")

    def is_softmax(key: int) -> bool:
        call = replay.producers[key]
        if call.site.op in ("Passthrough", "Quantize") and call.inputs[0] in replay.producers:
            return is_softmax(call.inputs[0])
        return call.site.op == "Softmax"

    def loss(key: int, ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
        if not ours.shape.is_compatible_with(theirs.shape):
            raise KqatError(f"The teacher gives shape {theirs.shape} where q gives {ours.shape}.")
        if is_softmax(key):
            ours, theirs = _logits(ours), _logits(theirs)
        ours, theirs = tf.cast(ours, tf.float32), tf.stop_gradient(tf.cast(theirs, tf.float32))
        if temperature is None and not is_softmax(key):
            return weight * tf.reduce_mean(tf.square(ours - theirs))
        return weight * softened_divergence(ours, theirs, temperature)

    losses = [functools.partial(loss, key) for key in replay.outputs]

    def run(model: compat.Model, inputs: Any, training: Any) -> Any:
        return model(tokenized(q, inputs), training=training)

    run_q, run_teacher = (functools.partial(run, model) for model in (q, as_predicted(teacher)))
    return make_distiller(q, run_q, run_teacher, losses, q.dtype_policy.name)


def softened_divergence(
    ours: tf.Tensor, theirs: tf.Tensor, temperature: float | None = None
) -> tf.Tensor:
    """The mean Kullback-Leibler divergence between the softmaxes of two sets of logits.

    The classes are on the last axis. The result is multiplied by the square of `temperature`, so
    that its size hardly depends on it. None stands for the usual temperature, 4.
    """
    temperature = temperature or _SOFTMAX_TEMPERATURE
    ours, theirs = (tf.nn.log_softmax(logits / temperature) for logits in (ours, theirs))
    return temperature**2 * tf.reduce_mean(tf.reduce_sum(tf.exp(theirs) * (theirs - ours), -1))


def _logits(probabilities: tf.Tensor) -> tf.Tensor:
    """The logits that Keras attached to a softmax's result, or else the result's logarithm."""
    logits = compat.logits_of(probabilities)
    if logits is not None:
        return logits
    return tf.math.log(tf.maximum(tf.cast(probabilities, tf.float32), 1e-30))


def make_distiller(
    q: compat.Model,
    run_student: Callable[..., Any],
    run_teacher: Callable[..., Any],
    losses: Sequence[Callable[[tf.Tensor, tf.Tensor], tf.Tensor]],
    dtype_policy: str,
) -> compat.Model:
    """A Keras model that runs a student and a teacher, and has their differences as its `losses`.

    Args:
        q: The quantized model whose weights the result holds and saves.
        run_student: Runs `q`. Like a Keras model, it takes the inputs and `training`, and returns
            a nest of tensors.
        run_teacher: Takes the same arguments, and returns the tensors to match.
        losses: For each of those tensors, in the flat order, a function from the student's and
            the teacher's values to a scalar. It is not called for a tensor of integers.
        dtype_policy: The name of the result's mixed-precision policy.
    """

    def compare(inputs: Any, training: Any) -> tuple[Any, list[tf.Tensor]]:
        outputs = run_student(inputs, training=training)
        ours = tf.nest.flatten(outputs)
        theirs = tf.nest.flatten(run_teacher(inputs, training=False))
        if len(ours) != len(theirs):
            raise KqatError(f"The teacher has {len(theirs)} outputs, and q has {len(ours)}.")
        pairs = zip(losses, ours, theirs, strict=True)
        return outputs, [loss(a, b) for loss, a, b in pairs if a.dtype.is_floating]

    model = _distiller_class(compat.keras_of(q))(q, compare)
    compat.set_dtype_policy(model, dtype_policy)
    return model


@functools.cache
def _distiller_class(keras: Any) -> type:
    """The distiller's class for Keras 3 or for tf_keras, whose models have different bases."""

    class Distiller(keras.Model):
        """Holds the student. The teacher is hidden in `compare`, so Keras does not train it."""

        def __init__(self, student: compat.Model, compare: Callable[..., Any]) -> None:
            super().__init__(name=f"{student.name}_distiller", autocast=False)
            self.student, self._compare = student, compare
            self._mismatches = Untracked([])  # of the last call
            self.built = True

        def call(self, inputs: Any, training: Any = None) -> Any:
            outputs, self._mismatches.value = self._compare(inputs, training)
            return outputs

        @property
        def losses(self) -> list[tf.Tensor]:
            has_labels = bool(getattr(self, "loss", None))
            return [*self._mismatches.value, *(self.student.losses if has_labels else ())]

        def save(self, *args: Any, **kwargs: Any) -> None:
            """A checkpoint of this model is one of the quantized model."""
            self.student.save(*args, **kwargs)

    return Distiller
