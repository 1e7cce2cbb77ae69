"""Grids: the evenly spaced real values that a tensor's integer codes stand for."""

from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from kqat.core.tensor_format import TensorFormat

# TensorFlow's converter silently widens any range whose scale is smaller.
MIN_ACTIVATION_SCALE = 2.0**-26
# The greatest ratio of an operator's input scale to its output scale.
# XNNPACK refuses an operator that rescales by 256 or more, and hard-swish one by 128.
MAX_MULTIPLIER = 100.0
NARROW, WIDE = 8, 16  # the two widths that integer kernels have for activations

Clamp = tuple[float | None, float | None]  # a fused activation's limits: ReLU is (0, None)
NO_CLAMP: Clamp = (None, None)
Flag: TypeAlias = tf.Tensor | bool  # a tensor if it switches at some training step


class Grid(NamedTuple):
    """Multiples of `scale` from `low` to `high`. While `active` is 0, values pass unrounded."""

    scale: tf.Tensor
    low: tf.Tensor
    high: tf.Tensor
    active: tf.Tensor | float = 1.0

    @property
    def active_scale(self) -> tf.Tensor:
        return self.scale * self.active

    def packed(self) -> tf.Tensor:
        """A per-tensor grid as the one tensor that travels between layers."""
        return tf.stack(list(self))

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "Grid":
        return cls(*tf.unstack(packed, len(cls._fields)))


def no_grid() -> tf.Tensor:
    """The packed grid of values that nothing has rounded."""
    return tf.constant([1.0, -128.0, 127.0, 0.0])


def straight_through(value: tf.Tensor, gradient_of: tf.Tensor) -> tf.Tensor:
    """Exactly `value`, with the gradient that `gradient_of` would get."""
    return tf.stop_gradient(value) + (gradient_of - tf.stop_gradient(gradient_of))


def round_half_up(x: tf.Tensor) -> tf.Tensor:
    """As the FakeQuant operators round; `tf.round` sends ties to the even neighbour."""
    return tf.floor(x + 0.5)


def column_extremes(matrix: tf.Tensor) -> list[tf.Tensor]:
    """The least and the greatest value of each column."""
    single = tf.cast(matrix, tf.float32)
    return [tf.reduce_min(single, 0), tf.reduce_max(single, 0)]


def grid_over(
    low: tf.Tensor, high: tf.Tensor, form: TensorFormat, floor: tf.Tensor | float
) -> Grid:
    """The finest grid that holds zero and spans `low` to `high`. `floor` is its least scale."""
    low, high = tf.minimum(low, 0.0), tf.maximum(high, 0.0)
    if form.symmetric:
        scale = tf.maximum(tf.maximum(-low, high) / form.highest, floor)
        return Grid(scale, scale * form.lowest, scale * form.highest)
    intervals = form.highest - form.lowest
    scale = tf.maximum((high - low) / intervals, floor)
    first = straight_through(round_half_up(low / scale), low / scale)
    return Grid(scale, scale * first, scale * (first + intervals))


def zero_point(grid: Grid, form: TensorFormat) -> tf.Tensor:
    """The code that stands for 0."""
    return tf.cast(form.lowest - tf.round(grid.low / grid.scale), tf.int32)


def to_codes(x: np.ndarray, scale: np.ndarray, zero: np.ndarray | int) -> np.ndarray:
    """The integers of values that already lie on a grid."""
    units = np.asarray(x, np.float64) / np.asarray(scale, np.float64)
    return np.rint(units).astype(np.int64) + zero


def snap(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """The nearest point of the grid."""
    clipped = tf.minimum(tf.maximum(x, grid.low), grid.high)
    return round_half_up(clipped * (1 / grid.scale)) * grid.scale


def snap_learning_range(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """`snap`, with the gradients of learned step size quantization for `x` and the grid."""
    units = tf.where(x < grid.low, grid.low, tf.where(x > grid.high, grid.high, x)) / grid.scale
    return straight_through(round_half_up(units), units) * grid.scale


def clamped(x: tf.Tensor, clamp: Clamp) -> tf.Tensor:
    """Clamp with the operators that converters fuse, where one fits."""
    low, high = clamp
    if low == 0 and high == 6:
        return tf.nn.relu6(x)
    if low is not None:
        x = tf.nn.relu(x) if low == 0 else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


def fake_quant(x: tf.Tensor, grid: Grid, form: TensorFormat) -> tf.Tensor:
    """Round to a per-tensor grid with the standard operator, which converters understand."""
    rounded = tf.quantization.fake_quant_with_min_max_vars(
        x, grid.low, grid.high, num_bits=form.bits, narrow_range=form.narrow
    )
    is_known = tf.executing_eagerly() or not tf.is_tensor(grid.active)
    return choose(bool(grid.active > 0) if is_known else grid.active > 0, rounded, x)


def fake_quant_by_branch(x: tf.Tensor, packed: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    """The same values in a graph, in half the time, but in a form that converters do not know."""
    grid = Grid.unpack(packed)
    active = grid._replace(active=1.0)
    return tf.cond(grid.active > 0, lambda: fake_quant(x, active, form), lambda: x)


def choose(flag: Flag, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """`tf.where`, which costs nothing when the flag is known before the graph runs."""
    if tf.is_tensor(flag):
        return tf.where(flag, if_true, if_false)
    return if_true if flag else if_false
