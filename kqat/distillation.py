"""Training a quantized model toward the outputs of a float one."""

import functools
from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.errors import KqatError
from kqat.graph.replay import Replay
from kqat.layers.base import Untracked


def distill(
    q: compat.Model, teacher: compat.Model, *, temperature: float | None = None, weight: float = 1.0
) -> compat.Model:
    """A model whose `fit` trains `q` to give what `teacher` gives. It needs no labels.

    Compile it with an optimizer alone. A loss on labels, if it is given one, adds to the
    teacher's. The teacher does not change.

    Args:
        q: The quantized model. It is the one to export afterwards.
        teacher: A model with the same inputs and outputs, usually the float original.
        temperature: Treat the outputs as logits, and match their softmax at this temperature.
            Without it, outputs match by squared error, and a final softmax by KL divergence.
        weight: The factor on this loss.
    """
    replay = Replay(q)
    if not compat.is_model(teacher) or compat.keras_of(teacher) is not compat.keras_of(q):
        raise KqatError("The teacher must be a model of the same Keras as q, such as its original.")
    if temperature is not None and not temperature > 0:
        raise KqatError(f"temperature={temperature!r} is not valid. Give a positive number.")
    makers = {step.outputs[0]: step for step in replay.steps}

    def is_softmax(key: int) -> bool:
        while makers[key].site.op == "Passthrough" and makers[key].inputs[0] in makers:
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
    ours, theirs = tf.cast(ours, tf.float32), tf.stop_gradient(tf.cast(theirs, tf.float32))
    if not is_softmax and temperature is None:
        return weight * tf.reduce_mean(tf.square(ours - theirs))
    if is_softmax:
        # Half a step of the softmax's grid, or a class that rounds to 0 would cost without end.
        ours, theirs = (tf.math.log(p + 1 / 512) for p in (ours, theirs))
    t = temperature or 1.0
    ours, theirs = tf.nn.log_softmax(ours / t), tf.nn.log_softmax(theirs / t)
    return weight * t**2 * tf.reduce_mean(tf.reduce_sum(tf.exp(theirs) * (theirs - ours), -1))


@functools.cache
def _distiller_class(keras: Any) -> type:
    class Distiller(keras.Model):
        def __init__(self, student: compat.Model, teacher: compat.Model, losses: list[Any]) -> None:
            super().__init__(name=f"{student.name}_distiller", autocast=False)
            self.student = student
            self._teaching = Untracked((teacher, losses))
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
            for loss, *pair in zip(losses, ours, theirs, strict=True):
                if pair[0].dtype.is_floating:
                    self.add_loss(loss(*pair))
            return outputs

        def save(self, *args: Any, **kwargs: Any) -> None:
            """A checkpoint of this model is one of the quantized model."""
            self.student.save(*args, **kwargs)

    return Distiller
