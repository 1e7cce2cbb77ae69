"""Blockwise scales: one for each run of a kernel's inputs, within each output channel.

A block's grid fits its own weights, which is what makes 4 bits usable in large Dense layers. A
blockwise kernel is handled as [blocks, block size, channels], and each field of its grid as
[blocks, 1, channels]. The formulas for a scale per channel then hold for blocks by broadcasting.

An embedding table that is read in float has such scales too, or one for each row. Its rows are
independent, so training rounds only those that it looks up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core.numerics.grid import round_half_up, straight_through
from kqat.core.tensor_format import TensorFormat

MIN_WEIGHT_SCALE = 1e-7  # so that a channel of zeros has a grid too
# A file holds a block's scale as float16, and XNNPACK turns that into bfloat16. Both keep a number
# with 8 significant bits that is a multiple of float16's least.
_SIGNIFICANT_BITS, _LEAST_HALF = 8, 2.0**-24
_EXPONENT_BITS = 0x7F800000  # of a float32
# The shares of a narrow table's extremes that are tried as its range.
_STRETCHES = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72, 0.64)


def in_blocks(matrix: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    """Reshape [inputs, channels] to [blocks, block size, channels], if `form` has blocks."""
    if form.block_size is None:
        return matrix
    return tf.reshape(matrix, [-1, form.block_size, matrix.shape[-1]])


def as_matrix(blocks: tf.Tensor) -> tf.Tensor:
    """Undo `in_blocks`."""
    return blocks if blocks.shape.rank == 2 else tf.reshape(blocks, [-1, blocks.shape[-1]])


def reduce_groups(reduce: Callable[..., tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Reduce over the weights that share a scale. `x` is a matrix, or the result of `in_blocks`."""
    return reduce(x, -2, keepdims=x.shape.rank == 3)


def for_each_weight(field: Any, form: TensorFormat) -> Any:
    """Make a field of a kernel's grid broadcast to the matrix [inputs, channels]."""
    return field if form.block_size is None else tf.repeat(field[:, 0], form.block_size, 0)


def storable_scales(scales: tf.Tensor) -> tf.Tensor:
    """Round block scales up to values that a file and XNNPACK both hold exactly."""
    fixed = tf.stop_gradient(scales)
    power_of_two = tf.bitcast(tf.bitcast(fixed, tf.int32) & _EXPONENT_BITS, tf.float32)
    unit = tf.maximum(power_of_two * 2.0 ** (1 - _SIGNIFICANT_BITS), _LEAST_HALF)
    return straight_through(tf.math.ceil(fixed / unit) * unit, scales)


def table_scales(groups: tf.Tensor, form: TensorFormat, axis: int) -> tf.Tensor:
    """Choose the scales of an embedding table that is read in float.

    At 8 bits a grid spans its weights. Below that, it clips them where the squared error is least.
    The choice depends on the weights alone, so a table has no variables for its ranges.

    Args:
        groups: The weights. Those along `axis` share a scale.
        form: How the table is held.
        axis: It has size 1 in the result.
    """
    groups = tf.stop_gradient(groups)
    whole = tf.reduce_max(tf.abs(groups), axis, keepdims=True) / form.highest
    stretches = _STRETCHES if form.bits < 8 else _STRETCHES[:1]
    scales = [tf.maximum(whole * stretch, MIN_WEIGHT_SCALE) for stretch in stretches]
    scales = [storable_scales(scale) if form.block_size else scale for scale in scales]
    if len(scales) == 1:
        return scales[0]

    def error(scale: tf.Tensor) -> tf.Tensor:
        # In float64, so that the choice does not depend on the order of the sum.
        difference = tf.cast(_codes(groups, scale, form) * scale - groups, tf.float64)
        return tf.reduce_sum(tf.square(difference), axis, keepdims=True)

    best, least = scales[0], error(scales[0])
    for scale in scales[1:]:
        found = error(scale)
        best, least = tf.where(found < least, scale, best), tf.minimum(found, least)
    return best


def _codes(x: tf.Tensor, scale: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    return tf.clip_by_value(round_half_up(x / scale), form.lowest, form.highest)


class RoundedRows(NamedTuple):
    """Rows of a table, rounded.

    Attributes:
        codes: The codes, held as floats, of shape [rows, blocks, block size]. A row without blocks
            counts as one.
        scales: The scale of each block, of shape [rows, blocks, 1].
    """

    codes: tf.Tensor
    scales: tf.Tensor


def round_table(rows: tf.Tensor, form: TensorFormat) -> RoundedRows:
    """Round rows of a table, which lie along the last axis of `rows`. No gradient passes."""
    width = rows.shape[-1]
    size = form.block_size or width
    groups = tf.reshape(tf.cast(tf.stop_gradient(rows), tf.float32), [-1, width // size, size])
    scales = table_scales(groups, form, -1)
    return RoundedRows(_codes(groups, scales, form), scales)


def snap_table(rows: tf.Tensor, form: TensorFormat) -> tf.Tensor:
    """Give rows of a table the real values of `round_table`, with a straight-through gradient."""
    codes, scales = round_table(rows, form)
    return straight_through(tf.cast(tf.reshape(codes * scales, tf.shape(rows)), rows.dtype), rows)


def split_nibbles(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Write 8-bit codes as `16 * high + low`, with both parts in the range of int4.

    LiteRT has blocks only for 4 bits, so wider ones are the sum of two. That is why
    `TensorFormat.highest` is a little lower for such blocks.
    """
    low = (codes.astype(np.int16) + 8) % 16 - 8
    return (codes - low) // 16, low
