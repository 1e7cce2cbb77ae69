"""Folding BN into a kernel, and rounding the kernel and its bias.

A kernel here is a matrix with one column for each output channel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core.numerics.grid import (
    MAX_MULTIPLIER,
    Grid,
    choose,
    column_extremes,
    grid_over,
    round_half_up,
    snap,
    snap_learning_range,
    straight_through,
)
from kqat.core.numerics.row_scales import row_scales
from kqat.core.numerics.xla import (
    Run,
    run_fused,
    run_in_passes,
    run_plain,
    shaped_like,
    with_gradient,
)
from kqat.core.tensor_format import TensorFormat

MIN_WEIGHT_SCALE = 1e-7
# Leaves the int32 accumulator room for the products, and is exact in float32.
MAX_BIAS_CODE = 2.0**23
# Of the sizes of a channel's codes: the rest of that accumulator, at the greatest 8-bit input.
_MOST_CODE_SUM = (2**31 - 2 * MAX_BIAS_CODE) / 255


class Parameters(NamedTuple):
    """What a linear layer learns. Absent parts are None."""

    matrix: tf.Tensor
    bias: tf.Tensor | None = None
    gamma: tf.Tensor | None = None
    beta: tf.Tensor | None = None
    log_stretch: tf.Tensor | None = None  # of the range, relative to the kernel's extremes
    mean: tf.Tensor | None = None
    variance: tf.Tensor | None = None


_FIELDS, _LEARNED = len(Parameters._fields), Parameters._fields.index("mean")


def fold(p: Parameters, epsilon: float) -> tuple[tf.Tensor, tf.Tensor]:
    """The gain on each column and the bias that stand in for BN on its moving statistics."""
    ones = tf.ones(tf.shape(p.matrix)[1:])
    bias = ones * 0 if p.bias is None else p.bias
    if p.variance is None:
        return ones, bias
    gain = p.gamma * tf.math.rsqrt(p.variance + epsilon)
    return gain, p.beta + gain * (bias - p.mean)


def weight_grid(
    p: Parameters,
    gain: tf.Tensor,
    bias: tf.Tensor,
    input_grid: Grid,
    form: TensorFormat,
    run: Run = run_plain,
) -> Grid:
    """The grid of `p.matrix * gain`, coarse enough that no sum can overflow its accumulator."""
    least, greatest = run(column_extremes, p.matrix)
    if form.symmetric:
        high = tf.maximum(greatest, -least) * tf.abs(gain)
        low = -high
    else:
        ends = tf.stack([least, greatest]) * gain
        low, high = tf.reduce_min(ends, 0), tf.reduce_max(ends, 0)
    # A channel whose gamma is near 0 has a tiny kernel and an ordinary bias.
    # 16-bit inputs have a 64-bit accumulator, so their scale counts as one of 8 bits.
    input_scale = tf.maximum(input_grid.scale, (input_grid.high - input_grid.low) / 256)
    floor = tf.abs(bias) * input_grid.active / (input_scale * MAX_BIAS_CODE)
    floor = tf.maximum(floor, MIN_WEIGHT_SCALE)
    if (p.matrix.shape[0] or 0) * form.highest > _MOST_CODE_SUM and form.bits <= 8:
        # Rounding at most doubles a weight's size, and at most adds a half to it.
        room = max(_MOST_CODE_SUM / 2, _MOST_CODE_SUM - p.matrix.shape[0] / 2)
        floor = tf.maximum(floor, tf.reduce_sum(tf.abs(p.matrix), 0) * tf.abs(gain) / room)
    if not form.per_channel:
        low, high, floor = tf.reduce_min(low), tf.reduce_max(high), tf.reduce_max(floor)
    low, high, floor = map(tf.stop_gradient, (low, high, floor))
    if form.is_table:
        multiples, unit = row_scales(high, form.bits)
        return grid_over(0 * low, 0 * high, form, tf.maximum(multiples * unit, floor))
    if p.log_stretch is not None:
        low, high = low * tf.exp(p.log_stretch), high * tf.exp(p.log_stretch)
    return grid_over(low, high, form, floor)


def round_bias(bias: tf.Tensor, input_grid: Grid, weight_scale: tf.Tensor) -> tf.Tensor:
    """The bias on the accumulator's grid, whose scale is the input's times the kernel's."""
    scale = tf.stop_gradient(input_grid.scale * weight_scale)
    rounded = straight_through(round_half_up(bias / scale) * scale, bias)
    return tf.where(input_grid.active > 0, rounded, bias)


def least_output_scale(input_grid: tf.Tensor, weight_scales: tf.Tensor) -> tf.Tensor:
    """The finest grid to which an integer kernel can rescale its sums."""
    grid = Grid.unpack(input_grid)
    unit = grid.scale * grid.active / MAX_MULTIPLIER
    return tf.stop_gradient(tf.reduce_max(weight_scales) * unit)


def has_short_sums(codes: np.ndarray, bias: np.ndarray) -> bool:
    """Whether a large matrix of codes keeps its sums in 32 bits, for every input of 16.

    LiteRT's 16-bit Dense is then ten times as fast. A small one is not worth another form.
    """
    return codes.size >= 2**16 and sums_fit_32_bits(codes, bias)


def sums_fit_32_bits(codes: np.ndarray, bias: np.ndarray) -> bool:
    """Whether no input of 16 bits takes a sum of this matrix of codes beyond 32."""
    return bool((np.abs(np.float64(codes)).sum(0) * 2**15 + np.abs(bias)).max() < 2**31)


def unfold(rounded: tf.Tensor, matrix: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    """Q(k W) / k, for live BN to scale again."""
    # A column that rounds to nothing stays as it is, or its gamma would never get a gradient.
    alive = tf.reduce_max(tf.abs(rounded), 0) > 0
    return tf.where(alive, rounded / tf.where(alive, gain, 1.0), matrix)


def training_weights(
    p: Parameters,
    input_grid: tf.Tensor,
    form: TensorFormat,
    epsilon: float,
    live: tf.Tensor | bool,
    rounding: tf.Tensor | bool,
) -> list[tf.Tensor]:
    """The matrix and bias that a training step uses, and the `least_output_scale`.

    With `live` BN the matrix is not folded, and the bias is of no use.
    """
    arguments = (*p, input_grid, form, epsilon, live, rounding)
    matrix, bias, least = run_in_passes(_forward, *arguments)
    bias.set_shape(p.matrix.shape[1:])
    results = [shaped_like(matrix, p.matrix), bias]

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> Sequence[tf.Tensor | None]:
        return run_in_passes(_backward, *arguments, *gradients)

    if p.log_stretch is None and (live is True or p.mean is None):
        # Rounding passes the gradient straight through, and nothing is folded.
        count = 1 if p.bias is None else 2
        results[:count] = with_gradient(lambda: results[:count], lambda _, g: g, p[:count])
    else:
        results = with_gradient(lambda: results, backward, p[:_LEARNED])
    return [*results, tf.stop_gradient(least)]


def _forward(run: Run, *arguments: tf.Tensor) -> list[tf.Tensor]:
    *fields, packed, form, epsilon, live, rounding = arguments
    p, input_grid = Parameters(*fields), Grid.unpack(packed)
    deployed_gain, bias = fold(p, epsilon)
    live_gain = tf.ones_like(bias) if form.ignores_gain else tf.stop_gradient(deployed_gain)
    gain = choose(live, live_gain, deployed_gain)
    grid = weight_grid(p, gain, choose(live, 0 * bias, bias), input_grid, form, run)
    if p.log_stretch is None:
        matrix = run(_snapped, p.matrix, gain, rounding, *grid[:3], 1 / grid.scale)
    else:
        matrix = run(_snapped_learning_range, p.matrix, gain, rounding, *grid[:3])
    if live is not False and not form.ignores_gain:
        matrix = choose(live, run(unfold, matrix, p.matrix, live_gain), matrix)
    bias = choose(rounding, round_bias(bias, input_grid, grid.scale), bias)
    scale = grid.scale * tf.abs(deployed_gain) if form.ignores_gain else grid.scale
    return [matrix, bias, least_output_scale(packed, choose(live, scale, grid.scale))]


def _snapped(
    matrix: tf.Tensor,
    gain: tf.Tensor,
    rounding: tf.Tensor | bool,
    scale: tf.Tensor,
    low: tf.Tensor,
    high: tf.Tensor,
    inverse_scale: tf.Tensor,
) -> tf.Tensor:
    folded = matrix * gain
    rounded = round_half_up(tf.minimum(tf.maximum(folded, low), high) * inverse_scale) * scale
    return choose(rounding, rounded, folded)


def _snapped_learning_range(
    matrix: tf.Tensor, gain: tf.Tensor, rounding: tf.Tensor | bool, *grid: tf.Tensor
) -> tf.Tensor:
    folded = matrix * gain
    return choose(rounding, snap_learning_range(folded, Grid(*grid)), folded)


def _backward(run: Run, *arguments: tf.Tensor) -> list[tf.Tensor | None]:
    p, (*_, epsilon, live, _, d_matrix, d_bias) = Parameters(*arguments[:_FIELDS]), arguments
    if p.log_stretch is not None:
        return run(_by_differentiating, *arguments)
    # Rounding passes the gradient straight through, which leaves that of folding.
    gain, bias = fold(p, epsilon)
    d_gain = choose(live, tf.zeros_like(gain), run(_column_products, d_matrix, p.matrix))
    d_vectors = _gradients([gain, bias], p[1:_LEARNED], [d_gain, d_bias])
    return [d_matrix * choose(live, tf.ones_like(gain), gain), *d_vectors]


def _column_products(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b, 0)


def _by_differentiating(*arguments: tf.Tensor) -> list[tf.Tensor | None]:
    """Differentiate the forward pass anew. XLA drops what the gradients do not depend on."""
    *forward, d_matrix, d_bias = arguments
    return _gradients(_forward(run_plain, *forward)[:2], forward[:_LEARNED], [d_matrix, d_bias])


def _gradients(
    results: list[tf.Tensor], sources: Sequence[tf.Tensor | None], upstream: list[tf.Tensor]
) -> list[tf.Tensor | None]:
    present = [source for source in sources if source is not None]
    found = iter(tf.gradients(results, present, upstream, unconnected_gradients="zero"))
    return [None if source is None else next(found) for source in sources]


def least_error_stretch(p: Parameters, form: TensorFormat, epsilon: float) -> np.ndarray:
    """The `log_stretch` at which the folded kernel's squared rounding error is least."""
    gain, bias = fold(p, epsilon)
    gain = tf.ones_like(gain) if form.ignores_gain else gain
    candidates = np.log(np.linspace(1.0, 0.2, 33, dtype=np.float32))
    errors = [
        run_fused(_rounding_error, p.matrix, gain, 0 * bias, tf.constant(candidate), form)
        for candidate in candidates
    ]
    return candidates[np.argmin(errors, axis=0)]


def _rounding_error(
    matrix: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor, log_stretch: tf.Tensor, form: TensorFormat
) -> tf.Tensor:
    p = Parameters(matrix, log_stretch=log_stretch)
    grid = weight_grid(p, gain, bias, Grid(1.0, 0.0, 0.0), form)
    error = tf.square(snap(matrix * gain, grid) - matrix * gain)
    return tf.reduce_sum(error, 0 if form.per_channel else None)
