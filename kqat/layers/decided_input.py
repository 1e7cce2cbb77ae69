"""The layer that rounds a model's input which is also compared, unrounded, with thresholds.

An example is an input that a `Masking` layer tests for zeros. An export asks this layer whether the
file may take that input as integers, or needs it in float.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.numerics.grid import Grid, snap
from kqat.ir import apply
from kqat.layers.activation_grid import ActivationGrid, apply_epilogue
from kqat.layers.base import Mode, Signal
from kqat.layers.operator import QuantizedOperator

_UNSEEN = 1e30  # finite, as a model with infinite weights counts as diverged
# Later data may hold frames that lie nearer to a threshold than any so far, so their gaps count
# at only this share.
_QUIETER = 0.25


class DecidedInput(QuantizedOperator):
    """Rounds an input, and remembers how near the data has come to each threshold.

    A file that takes this input as integers sees it only rounded. It makes the same decisions if
    the nearest values stay on their side of each threshold.

    The site's attribute `tests` lists the comparisons. Each has its `op`, its `limits`, and its
    `frame_axes`: the axes over which any one value decides, as in a `Masking` layer.

    Attributes:
        gaps: A variable with a row for each comparison. The row holds the least distance seen above
            the limit, the least below it, and the least of all, which may be 0.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        unseen = np.full((len(self.sites[0].attrs["tests"]), 3), _UNSEEN, np.float32)
        self.gaps = compat.add_variable(self, "gaps", unseen, False)

    def forward(self, signals: Sequence[Signal], site: int, mode: Mode) -> Signal:
        if mode in (Mode.TRAINING, Mode.CALIBRATING):
            self.observe(signals[0].values)
        return super().forward(signals, site, mode)

    def observe(self, values: tf.Tensor) -> None:
        """Record how near this batch of the unrounded input comes to each threshold."""
        x = tf.stop_gradient(tf.cast(values, tf.float32))
        found = tf.stack([_gaps(x, test) for test in self.sites[0].attrs["tests"]])
        self.gaps.assign(tf.minimum(tf.convert_to_tensor(self.gaps), found))

    def changes_decisions(self, grid: ActivationGrid) -> bool:
        """Whether rounding to `grid` would have taken any value so far across a threshold."""
        points = Grid.unpack(apply_epilogue(grid, tf.zeros([1]), Mode.DEPLOYED)[0].grid)
        for test, gaps in zip(self.sites[0].attrs["tests"], self.gaps.numpy(), strict=True):
            above, below, least = gaps
            offsets = [x for x in (above, -below) if abs(x) < _UNSEEN / 2] + [0.0] * int(least == 0)
            limits = tf.constant(np.ravel(test["limits"])[:, None], tf.float32)
            nearest = limits + np.array(offsets, "f") * (_QUIETER if test["frame_axes"] else 1)
            exact = apply(test["op"], [nearest, limits], {})
            if not np.array_equal(exact, apply(test["op"], [snap(nearest, points), limits], {})):
                return True
        return False


def _gaps(x: tf.Tensor, test: dict[str, Any]) -> tf.Tensor:
    """Compute one comparison's row of `gaps` for one batch."""
    offsets = x - np.float32(test["limits"])
    if axes := list(test["frame_axes"]):
        high, low = tf.reduce_max(offsets, axes), tf.reduce_min(offsets, axes)
        offsets = tf.where(high > -low, high, low)
    sides = [tf.where(side > 0, side, _UNSEEN) for side in (offsets, -offsets)]
    return tf.stack([tf.reduce_min(distances) for distances in (*sides, tf.abs(offsets))])
