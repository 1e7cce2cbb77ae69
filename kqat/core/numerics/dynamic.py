"""Dynamic quantization: rounding each row of a product's input on a range of its own.

No range is calibrated or learned. The runtime finds each row's extremes as it runs, so one huge
token does not coarsen the grid of the others. The arithmetic is that of XNNPACK's conversion from
float32 to `qdint8`, step for step, so that training rounds as the file will.
`layers.linear` and `layers.compiled_loop` call it.
"""

import tensorflow as tf

from kqat.core.numerics import xla
from kqat.core.numerics.grid import Flag, choose, straight_through
from kqat.core.tensor_format import DYNAMIC_ROWS

_LOWEST, _HIGHEST = float(DYNAMIC_ROWS.lowest), float(DYNAMIC_ROWS.highest)


def row_limits(x: tf.Tensor, row_axes: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Find each row's least and greatest value, with 0 included.

    Args:
        x: Values in float32.
        row_axes: How many of the last axes make up one row. They have size 1 in the results.
    """
    axes = list(range(-row_axes, 0))
    low, high = tf.reduce_min(x, axes, keepdims=True), tf.reduce_max(x, axes, keepdims=True)
    return tf.minimum(low, 0.0), tf.maximum(high, 0.0)


def row_steps(x: tf.Tensor, row_axes: int) -> tf.Tensor:
    """Compute each row's quantization step. The arguments are those of `row_limits`."""
    low, high = row_limits(x, row_axes)
    return (high - low) / (_HIGHEST - _LOWEST)


def snap_rows(x: tf.Tensor, row_axes: int) -> tf.Tensor:
    """Round each row of `x` to 8 bits on its own asymmetric grid. Ties go to the even code.

    The last `row_axes` axes make up one row. The result has real values, in the type of `x`.
    """
    values = tf.cast(x, tf.float32)
    low, high = row_limits(values, row_axes)
    # The floor keeps the factor finite, for a row of zeros or of denormal numbers.
    factor = (_HIGHEST - _LOWEST) / tf.maximum(high - low, 1e-35)
    first, last = low * factor, high * factor
    # Both ends give the same zero point, but for round-off, which decides a tie.
    is_from_low = (_LOWEST + first) + (_HIGHEST + last) > 0
    zero = tf.round(tf.where(is_from_low, _LOWEST - first, _HIGHEST - last))
    steps = tf.minimum(tf.maximum(tf.round(values * factor), _LOWEST - zero), _HIGHEST - zero)
    return tf.cast(steps * (1 / factor), x.dtype)


def round_rows_plainly(x: tf.Tensor, row_axes: int, rounding: Flag = True) -> tf.Tensor:
    """Apply `snap_rows` in standard operators, with a straight-through gradient.

    While `rounding` is false, as during the quantization delay, `x` passes unchanged.
    """
    return choose(rounding, straight_through(snap_rows(tf.stop_gradient(x), row_axes), x), x)


def round_rows_fused(x: tf.Tensor, row_axes: int, rounding: Flag = True) -> tf.Tensor:
    """Compute what `round_rows_plainly` does, as one XLA kernel. Training uses this."""
    rounded = xla.shaped_like(xla.run_whole(_snap_in_kernel, x, row_axes), x)
    return choose(rounding, xla.with_gradient(lambda: [rounded], lambda _, g: g, [x])[0], x)


def _snap_in_kernel(_: xla.Run, x: tf.Tensor, row_axes: int) -> tf.Tensor:
    return snap_rows(x, row_axes)
