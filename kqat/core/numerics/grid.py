"""Grids: the evenly spaced real values that a tensor's integer codes stand for.

A code `q` stands for `(q - zero_point) * scale`. This is the affine scheme of Jacob et al., 2018,
"Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only Inference"
(arXiv:1712.05877). A quantized model keeps real values that lie on the grid ("fake quantization"),
and only an export turns them into codes.

The rest of `numerics`, the layers and the file formats all build on these functions.
"""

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
    """The multiples of `scale` from `low` to `high`.

    Each field is a scalar, or for a per-channel kernel a vector with a value for each channel.

    Attributes:
        scale: The spacing of the values.
        low: The real value of the least code.
        high: The real value of the greatest code.
        active: 1 if values are rounded to the grid. While it is 0, they pass unrounded.
    """

    scale: tf.Tensor
    low: tf.Tensor
    high: tf.Tensor
    active: tf.Tensor | float = 1.0

    @property
    def active_scale(self) -> tf.Tensor:
        """The scale, or 0 while the grid is inactive."""
        return self.scale * self.active

    def packed(self) -> tf.Tensor:
        """Stack a per-tensor grid into the tensor of shape [4] that travels between layers."""
        return tf.stack(list(self))

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "Grid":
        """Turn the result of `packed` back into a grid."""
        return cls(*tf.unstack(packed, len(cls._fields)))


def no_grid() -> tf.Tensor:
    """Make the packed grid of values that nothing has rounded. It is inactive."""
    return tf.constant([1.0, -128.0, 127.0, 0.0])


def straight_through(value: tf.Tensor, gradient_of: tf.Tensor) -> tf.Tensor:
    """Return exactly `value`, with the gradient that `gradient_of` would get.

    This is the straight-through estimator of Bengio et al., 2013, "Estimating or Propagating
    Gradients Through Stochastic Neurons for Conditional Computation" (arXiv:1308.3432).
    """
    return tf.stop_gradient(value) + (gradient_of - tf.stop_gradient(gradient_of))


def round_half_up(x: tf.Tensor) -> tf.Tensor:
    """Round as the FakeQuant operators do. `tf.round` would send ties to the even neighbour."""
    return tf.floor(x + 0.5)


def column_extremes(matrix: tf.Tensor) -> list[tf.Tensor]:
    """The least and the greatest value of each column."""
    single = tf.cast(matrix, tf.float32)
    return [tf.reduce_min(single, 0), tf.reduce_max(single, 0)]


def grid_over(
    low: tf.Tensor, high: tf.Tensor, form: TensorFormat, floor: tf.Tensor | float
) -> Grid:
    """Fit the finest grid that holds zero exactly and spans a range.

    Args:
        low: The least value to hold: a scalar, or one for each channel.
        high: The greatest value to hold, in the same shape.
        form: The codes that the grid has.
        floor: The least scale that it may have.

    Returns:
        An active grid. If it is asymmetric, its ends may lie up to half its scale off the range.
    """
    low, high = tf.minimum(low, 0.0), tf.maximum(high, 0.0)
    if form.symmetric:
        scale = tf.maximum(tf.maximum(-low, high) / form.highest, floor)
        return Grid(scale, scale * form.lowest, scale * form.highest)
    intervals = form.highest - form.lowest
    scale = tf.maximum((high - low) / intervals, floor)
    first = straight_through(round_half_up(low / scale), low / scale)
    return Grid(scale, scale * first, scale * (first + intervals))


def zero_point(grid: Grid, form: TensorFormat) -> tf.Tensor:
    """Compute the code that stands for 0, as int32 in the shape of the grid's scale."""
    return tf.cast(form.lowest - tf.round(grid.low / grid.scale), tf.int32)


def to_codes(
    x: np.ndarray, scale: np.ndarray, zero: np.ndarray | int, dtype: type = np.int64
) -> np.ndarray:
    """Convert values that already lie on a grid to their codes, as `dtype`. Nothing is clipped.

    `scale` and the zero point `zero` must broadcast against `x`.
    """
    units = np.asarray(np.divide(x, scale, dtype=np.float64))
    np.rint(units, out=units)  # in place, as a language model's table takes hundreds of megabytes
    units += zero
    return units.astype(dtype)


def snap(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Round `x` to the nearest point of the grid, even if that is inactive. No gradient passes."""
    clipped = tf.minimum(tf.maximum(x, grid.low), grid.high)
    return round_half_up(clipped * (1 / grid.scale)) * grid.scale


def snap_learning_range(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Round as `snap` does, with gradients for both `x` and the grid.

    The gradients are those of Esser et al., 2020, "Learned Step Size Quantization" (LSQ,
    arXiv:1902.08153).
    """
    units = tf.where(x < grid.low, grid.low, tf.where(x > grid.high, grid.high, x)) / grid.scale
    return straight_through(round_half_up(units), units) * grid.scale


def clamped(x: tf.Tensor, clamp: Clamp) -> tf.Tensor:
    """Limit `x` to `clamp`, with ReLU or ReLU6 where one fits, as converters fuse those."""
    low, high = clamp
    if low == 0 and high == 6:
        return tf.nn.relu6(x)
    if low is not None:
        x = tf.nn.relu(x) if low == 0 else tf.maximum(x, low)
    return x if high is None else tf.minimum(x, high)


def fake_quant(x: tf.Tensor, grid: Grid, form: TensorFormat) -> tf.Tensor:
    """Round to a per-tensor grid with TensorFlow's FakeQuant operator, which converters know.

    Args:
        x: A float32 tensor.
        grid: Its grid. An inactive one leaves `x` as it is.
        form: The codes that the grid has.
    """
    rounded = tf.quantization.fake_quant_with_min_max_vars(
        x, grid.low, grid.high, num_bits=form.bits, narrow_range=form.narrow
    )
    is_known = tf.executing_eagerly() or not tf.is_tensor(grid.active)
    return choose(bool(grid.active > 0) if is_known else grid.active > 0, rounded, x)


def fake_quant_by_branch(x: tf.Tensor, packed: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    """Do `fake_quant` with a `tf.cond` on whether the packed grid is active.

    In a graph, that takes half the time. Converters do not recognize this form.
    """
    grid = Grid.unpack(packed)
    active = grid._replace(active=1.0)
    return tf.cond(grid.active > 0, lambda: fake_quant(x, active, form), lambda: x)


def choose(flag: Flag, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """Select as `tf.where` does, at no cost if the flag is known before the graph runs."""
    if tf.is_tensor(flag):
        return tf.where(flag, if_true, if_false)
    return if_true if flag else if_false
