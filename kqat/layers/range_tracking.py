"""Moving a model's ranges when it learns without any call that has `training=True`.

A custom training loop or `train_step` may leave that flag out. The activations would then outgrow
their ranges as the weights change. These functions move the ranges in a separate forward pass.
"""

from collections.abc import Collection, Sequence

import tensorflow as tf

from kqat.core import compat
from kqat.layers.base import Mode
from kqat.layers.replay import LayerCall, Replay


def calls_with_ranges(replay: Replay, but: Collection[int] = ()) -> set[LayerCall]:
    """Find the calls whose ranges follow the data. `but` holds the ids of layers to leave out."""
    calls = (x for x in replay.calls if x.grid is not None and id(x.layer) not in but)
    return {x for x in calls if x.grid.can_restart or (x.grid.custom and not x.grid.is_pinned)}


def follow(replay: Replay, inputs: Sequence[tf.Tensor], calls: Collection[LayerCall]) -> None:
    """Move ranges as a training step on one batch would, and change nothing else.

    Args:
        replay: The quantized model.
        inputs: The batch, as the model's flat inputs.
        calls: The calls whose ranges move, from `calls_with_ranges`.
    """
    with compat.without_tape():
        for call, _, results in replay.walk(inputs, Mode.CALIBRATING):
            if call in calls:
                call.grid.call(list(results[0]), training=True)


class RangeFollower:
    """Moves a model's ranges on a batch, if its weights have changed since the last batch.

    A backward pass alone, as for a saliency map, therefore leaves the model as it is. Under a
    distribution strategy, the ranges move on every batch.
    """

    def __init__(self, model: compat.Model) -> None:
        self._replay = Replay(model)
        self._calls = calls_with_ranges(self._replay)
        self._weights = [x.variable for x in compat.describe_weights(model) if x.learnable]
        self._last_sum = None
        if not tf.distribute.has_strategy():
            with tf.init_scope():
                self._last_sum = tf.Variable(float("nan"), dtype=tf.float64, trainable=False)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> None:
        def move() -> None:
            follow(self._replay, inputs, self._calls)

        if self._last_sum is None or tf.distribute.has_strategy():
            move()  # replicas cannot agree on a range inside a branch
            return
        with compat.without_tape():
            sums = [tf.reduce_sum(tf.abs(tf.cast(x, tf.float64))) for x in self._weights]
            total = tf.add_n(sums)
            has_changed = tf.abs(total - self._last_sum) > 0  # not at first, as that is NaN
            self._last_sum.assign(total)
            tf.cond(has_changed, move, lambda: None)
