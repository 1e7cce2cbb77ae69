"""Learning-rate schedules: Keras's own, after a linear warm-up."""

from types import ModuleType
from typing import Any

import tensorflow as tf


def make_schedule(
    keras: ModuleType, name: str, peak: float, steps: int, warmup: int = 0, parts: int = 1
) -> Any:
    """A rate that reaches `peak` at step `warmup`, and has decayed by step `steps`.

    Keras counts each of the `parts` of an accumulated step as a step of the schedule.
    """
    schedules = keras.optimizers.schedules
    span = max(1, steps - warmup)
    if name == "cosine":
        decay = schedules.CosineDecay(peak, span)
    elif name == "steps":
        # Keras keeps the earlier rate at the boundary itself.
        boundaries = [steps * tenths // 10 - warmup - 1 for tenths in (3, 6, 8)]
        decay = schedules.PiecewiseConstantDecay(boundaries, [peak * 0.1**n for n in range(4)])
    else:
        end = peak if name == "constant" else 0.0
        decay = schedules.PolynomialDecay(peak, span, end, power=2 if name == "polynomial" else 1)
    if not warmup and parts == 1:
        return decay

    class Shifted(schedules.LearningRateSchedule):  # type: ignore[name-defined]
        """The decay after a linear warm-up, counted in whole accumulated steps."""

        def __call__(self, step: Any) -> tf.Tensor:
            step = tf.cast(step, tf.int32) // parts
            rising = peak * tf.cast(step + 1, tf.float32) / max(1, warmup)
            return tf.where(step < warmup, rising, decay(tf.maximum(step - warmup, 0)))

    return Shifted()
