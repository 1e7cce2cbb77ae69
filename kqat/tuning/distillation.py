"""Training a quantized model toward the outputs of a float one."""

import functools
from typing import Any

import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.layers.base import Untracked
from kqat.layers.replay import Replay

# For a final softmax. It lets the likelier wrong classes count too, and not just the first.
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
    """
    replay = Replay(q)
    if not compat.is_model(teacher) or compat.keras_of(teacher) is not compat.keras_of(q):
        raise KqatError("The teacher must be a model of the same Keras as q, such as its original.")
    if temperature is not None and not temperature > 0:
        raise KqatError(f"temperature={temperature!r} is not valid. Give a positive number.")
    makers = {call.outputs[0]: call for call in replay.calls}

    def is_softmax(key: int) -> bool:
        while (
            makers[key].site.op in ("Passthrough", "Quantize") and makers[key].inputs[0] in makers
        ):
            key = makers[key].inputs[0]
        return makers[key].site.op == "Softmax"

    losses = [
        functools.partial(_mismatch, is_softmax(key), temperature, weight) for key in replay.outputs
    ]
    model = _distiller_class(compat.keras_of(q))(q, teacher, losses)
    compat.set_dtype_policy(model, q.dtype_policy.name)
    return model


def _mismatch(
    is_softmax: bool, temperature: float | None, weight: float, ours: tf.Tensor, theirs: tf.Tensor
) -> tf.Tensor:
    if not ours.shape.is_compatible_with(theirs.shape):
        raise KqatError(f"The teacher gives shape {theirs.shape} where q gives {ours.shape}.")
    if is_softmax:
        ours, theirs = _logits(ours), _logits(theirs)
        temperature = temperature or _SOFTMAX_TEMPERATURE
    ours, theirs = tf.cast(ours, tf.float32), tf.stop_gradient(tf.cast(theirs, tf.float32))
    if temperature is None:
        return weight * tf.reduce_mean(tf.square(ours - theirs))
    return weight * softened_divergence(ours, theirs, temperature)


def softened_divergence(ours: tf.Tensor, theirs: tf.Tensor, temperature: float) -> tf.Tensor:
    """Kullback-Leibler's, of two softmaxes of logits. Its size hardly depends on `temperature`."""
    ours, theirs = (tf.nn.log_softmax(logits / temperature) for logits in (ours, theirs))
    return temperature**2 * tf.reduce_mean(tf.reduce_sum(tf.exp(theirs) * (theirs - ours), -1))


def _logits(probabilities: tf.Tensor) -> tf.Tensor:
    logits = compat.logits_of(probabilities)
    if logits is not None:
        return logits
    return tf.math.log(tf.maximum(tf.cast(probabilities, tf.float32), 1e-30))


@functools.cache
def _distiller_class(keras: Any) -> type:
    class Distiller(keras.Model):
        """Runs the student and the teacher, and keeps their differences as its losses."""

        def __init__(self, student: compat.Model, teacher: compat.Model, losses: list[Any]) -> None:
            super().__init__(name=f"{student.name}_distiller", autocast=False)
            self.student = student
            self._teaching = Untracked((teacher, losses))
            self._mismatches = Untracked([])  # of the last call
            self.built = True

        def call(self, inputs: Any, training: Any = None) -> Any:
            teacher, losses = self._teaching.value
            outputs = self.student(inputs, training=training)
            ours, theirs = (
                tf.nest.flatten(outputs),
                tf.nest.flatten(teacher(inputs, training=False)),
            )
            if len(ours) != len(theirs):
                raise KqatError(f"The teacher has {len(theirs)} outputs, and q has {len(ours)}.")
            pairs = zip(losses, ours, theirs, strict=True)
            self._mismatches.value = [loss(a, b) for loss, a, b in pairs if a.dtype.is_floating]
            return outputs

        @property
        def losses(self) -> list[tf.Tensor]:
            has_labels = bool(getattr(self, "loss", None))
            return [*self._mismatches.value, *(self.student.losses if has_labels else ())]

        def save(self, *args: Any, **kwargs: Any) -> None:
            """A checkpoint of this model is one of the quantized model."""
            self.student.save(*args, **kwargs)

    return Distiller
