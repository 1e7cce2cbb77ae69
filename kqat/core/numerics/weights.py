"""Folding batch normalization (BN) into a kernel, and rounding the kernel and its bias.

A file holds the kernel with BN folded in, so training must round that product and not the bare
kernel (Jacob et al., 2018, arXiv:1712.05877). While BN is "live" on each batch's statistics, the
kernel is folded with the moving statistics, rounded, and divided by the same gain again. Once BN is
frozen, it stays folded. This follows Krishnamoorthi, 2018, "Quantizing deep convolutional networks
for efficient inference: A whitepaper" (arXiv:1806.08342).

A kernel here is a matrix with one column for each output channel. A blockwise one comes as
`blocks.in_blocks` shapes it. `layers.kernel_quantizer` is the main caller.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core.numerics import blocks, xla
from kqat.core.numerics import grid as grids
from kqat.core.numerics.grid import Flag, Grid, choose, round_half_up
from kqat.core.numerics.row_scales import row_scales
from kqat.core.numerics.xla import Run, Tensors
from kqat.core.tensor_format import Granularity, TensorFormat

# Leaves the int32 accumulator room for the products, and is exact in float32.
MAX_BIAS_CODE = 2.0**23
# The greatest sum of the magnitudes of one channel's codes. Times the greatest 8-bit input, it
# fills what the bias leaves of the accumulator.
_MOST_CODE_SUM = (2**31 - 2 * MAX_BIAS_CODE) / 255


class Parameters(NamedTuple):
    """The float parameters of a linear layer and its BN. A part that it lacks is None.

    Attributes:
        matrix: The kernel, as [inputs, channels].
        bias: The layer's own bias, which comes before BN.
        gamma, beta: BN's gain and offset for each channel.
        log_stretch: The logarithm of the ratio of the kernel's range to its extremes. It has a
            value for each scale.
        mean, variance: BN's moving statistics.
        epsilon: What BN adds to the variance.
    """

    matrix: tf.Tensor
    bias: tf.Tensor | None = None
    gamma: tf.Tensor | None = None
    beta: tf.Tensor | None = None
    log_stretch: tf.Tensor | None = None
    mean: tf.Tensor | None = None
    variance: tf.Tensor | None = None
    epsilon: float = 0.0


_LEARNED = Parameters._fields.index("mean")  # the fields before this one get gradients


class _Step(NamedTuple):
    """The arguments of `training_weights` that get no gradient."""

    input_grid: tf.Tensor
    form: TensorFormat
    live: Flag
    rounding: Flag


def fold(p: Parameters) -> tuple[tf.Tensor, tf.Tensor]:
    """Compute each channel's gain and bias that stand for BN on its moving statistics.

    The folded kernel is `p.matrix * gain`. Without BN, the gain is 1.
    """
    ones = tf.ones(tf.shape(p.matrix)[-1:])
    bias = ones * 0 if p.bias is None else p.bias
    if p.variance is None:
        return ones, bias
    gain = p.gamma * tf.math.rsqrt(p.variance + p.epsilon)
    return gain, p.beta + gain * (bias - p.mean)


def weight_grid(
    p: Parameters,
    gain: tf.Tensor,
    bias: tf.Tensor,
    input_grid: Grid,
    form: TensorFormat,
    run: Run = xla.run_plain,
) -> Grid:
    """Choose the grid of the folded kernel, `p.matrix * gain`.

    The grid spans the kernel's extremes, times the stretch if there is one. It is made coarser
    where the bias or a sum could overflow the integer kernel's accumulator.

    Args:
        p: The layer's parameters.
        gain, bias: The results of `fold`.
        input_grid: The grid of the layer's input.
        form: How the kernel is held. Its granularity decides which weights share a scale.
        run: Runs the pass over the matrix.

    Returns:
        A grid whose fields are scalars, or have a value for each channel or block.
    """
    if form.is_table and form.granularity is not Granularity.CHANNEL:
        scale = blocks.table_scales(p.matrix, form, -2)
        return _symmetric_grid(scale if form.block_size else scale[0], form)
    least, greatest = run(_extremes, p.matrix)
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
    floor = tf.maximum(floor, blocks.MIN_WEIGHT_SCALE)
    if (p.matrix.shape[0] or 0) * form.highest > _MOST_CODE_SUM and form.bits <= 8:
        # Rounding at most doubles a weight's size, and at most adds a half to it.
        room = max(_MOST_CODE_SUM / 2, _MOST_CODE_SUM - p.matrix.shape[0] / 2)
        floor = tf.maximum(floor, tf.reduce_sum(tf.abs(p.matrix), 0) * tf.abs(gain) / room)
    if not form.per_channel:
        low, high, floor = tf.reduce_min(low), tf.reduce_max(high), tf.reduce_max(floor)
    low, high, floor = map(tf.stop_gradient, (low, high, floor))
    if form.is_table:
        multiples, unit = row_scales(high, form)
        return grids.grid_over(0 * low, 0 * high, form, tf.maximum(multiples * unit, floor))
    if p.log_stretch is not None:
        low, high = low * tf.exp(p.log_stretch), high * tf.exp(p.log_stretch)
    grid = grids.grid_over(low, high, form, floor)
    return _symmetric_grid(blocks.storable_scales(grid.scale), form) if form.block_size else grid


def _extremes(matrix: tf.Tensor) -> Tensors:
    """The least and the greatest weight of each channel, or of each block."""
    return [blocks.reduce_groups(reduce, matrix) for reduce in (tf.reduce_min, tf.reduce_max)]


def _symmetric_grid(scale: tf.Tensor, form: TensorFormat) -> Grid:
    return Grid(scale, scale * form.lowest, scale * form.highest)


def round_bias(bias: tf.Tensor, input_grid: Grid, weight_scale: tf.Tensor) -> tf.Tensor:
    """Round the bias to the accumulator's grid, whose scale is the input's times the kernel's.

    While the input's grid is inactive, the bias stays as it is. So it does with blocks, which only
    dynamic layers have.
    """
    if weight_scale.shape.rank == 3:
        return bias
    scale = tf.stop_gradient(input_grid.scale * weight_scale)
    rounded = grids.straight_through(round_half_up(bias / scale) * scale, bias)
    return tf.where(input_grid.active > 0, rounded, bias)


def least_output_scale(input_grid: tf.Tensor, weight_scales: tf.Tensor) -> tf.Tensor:
    """Compute the finest scale to which an integer kernel can rescale its sums.

    It is 0 while the packed `input_grid` is inactive.
    """
    unit = Grid.unpack(input_grid).active_scale / grids.MAX_MULTIPLIER
    return tf.stop_gradient(tf.reduce_max(weight_scales) * unit)


def has_short_sums(codes: np.ndarray, bias: np.ndarray) -> bool:
    """Whether a matrix of codes is large, and `sums_fit_32_bits` holds for it.

    LiteRT's 16-bit Dense is then ten times as fast. A small matrix is not worth another form.
    """
    return codes.size >= 2**16 and sums_fit_32_bits(codes, bias)


def sums_fit_32_bits(codes: np.ndarray, bias: np.ndarray) -> bool:
    """Whether no 16-bit input can take a sum beyond 32 bits.

    Args:
        codes: The kernel's codes, as [inputs, channels].
        bias: The bias's code for each channel.
    """
    return bool((np.abs(np.float64(codes)).sum(0) * 2**15 + np.abs(bias)).max() < 2**31)


def unfold(rounded: tf.Tensor, matrix: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    """Divide a folded and rounded matrix by its gain, so that live BN can scale it again."""
    # A column that rounds to nothing stays as it is, or its gamma would never get a gradient.
    alive = tf.reduce_max(tf.abs(rounded), _all_but_last(rounded)) > 0
    return tf.where(alive, rounded / tf.where(alive, gain, 1.0), matrix)


def training_weights(
    p: Parameters, input_grid: tf.Tensor, form: TensorFormat, live: Flag, rounding: Flag
) -> Tensors:
    """Fold and round a layer's weights for one training step, with their gradients.

    Args:
        p: The layer's parameters.
        input_grid: The packed grid of the layer's input.
        form: How the kernel is held.
        live: Whether BN follows on the batch's statistics. The matrix is then returned unfolded,
            and the bias is of no use.
        rounding: Whether to round. It is false during the quantization delay.

    Returns:
        The matrix, the bias, and the `least_output_scale`.
    """
    step = _Step(input_grid, form, live, rounding)
    matrix, bias, least = xla.run_in_passes(_forward, p, step)
    bias.set_shape(p.matrix.shape[-1:])
    results = [xla.shaped_like(matrix, p.matrix), bias]

    def backward(_: object, upstream: Tensors) -> Tensors:
        return xla.run_in_passes(_backward, p, step, tuple(upstream))

    if p.log_stretch is None and (live is True or p.mean is None):
        # Rounding passes the gradient straight through, and nothing is folded.
        count = 1 if p.bias is None else 2
        results[:count] = xla.with_gradient(lambda: results[:count], lambda _, g: g, p[:count])
    else:
        results = xla.with_gradient(lambda: results, backward, p[:_LEARNED])
    return [*results, tf.stop_gradient(least)]


def _forward(run: Run, p: Parameters, step: _Step) -> Tensors:
    """Compute the results of `training_weights`, without their gradients."""
    packed, form, live, rounding = step
    input_grid = Grid.unpack(packed)
    deployed_gain, bias = fold(p)
    live_gain = tf.ones_like(bias) if form.ignores_gain else tf.stop_gradient(deployed_gain)
    gain = choose(live, live_gain, deployed_gain)
    grid = weight_grid(p, gain, choose(live, 0 * bias, bias), input_grid, form, run)
    if p.log_stretch is None:
        matrix = run(_round, p.matrix, gain, rounding, grid, 1 / grid.scale)
    else:
        matrix = run(_round_learning_range, p.matrix, gain, rounding, grid)
    if live is not False and not form.ignores_gain:
        matrix = choose(live, run(unfold, matrix, p.matrix, live_gain), matrix)
    bias = choose(rounding, round_bias(bias, input_grid, grid.scale), bias)
    scale = grid.scale * tf.abs(deployed_gain) if form.ignores_gain else grid.scale
    return [matrix, bias, least_output_scale(packed, choose(live, scale, grid.scale))]


def _round(
    matrix: tf.Tensor, gain: tf.Tensor, rounding: Flag, grid: Grid, inverse_scale: tf.Tensor
) -> tf.Tensor:
    folded = matrix * gain
    clipped = tf.minimum(tf.maximum(folded, grid.low), grid.high)
    return choose(rounding, round_half_up(clipped * inverse_scale) * grid.scale, folded)


def _round_learning_range(
    matrix: tf.Tensor, gain: tf.Tensor, rounding: Flag, grid: Grid
) -> tf.Tensor:
    folded = matrix * gain
    return choose(rounding, grids.snap_learning_range(folded, grid), folded)


def _backward(run: Run, p: Parameters, step: _Step, upstream: Tensors) -> Tensors:
    """Compute the gradient of each learned field of `p` from those of the matrix and the bias."""
    if p.log_stretch is not None:
        return run(_by_differentiating, p, step, upstream)
    # Rounding passes the gradient straight through, which leaves that of folding.
    (d_matrix, d_bias), (gain, bias) = upstream, fold(p)
    d_gain = choose(step.live, tf.zeros_like(gain), run(_column_products, d_matrix, p.matrix))
    d_vectors = _gradients([gain, bias], p[1:_LEARNED], [d_gain, d_bias])
    return [d_matrix * choose(step.live, tf.ones_like(gain), gain), *d_vectors]


def _column_products(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b, _all_but_last(a))


def _all_but_last(x: tf.Tensor) -> list[int]:
    return list(range(x.shape.rank - 1))


def _by_differentiating(p: Parameters, step: _Step, upstream: Tensors) -> Tensors:
    """Differentiate the forward pass anew. XLA drops what the gradients do not depend on."""
    return _gradients(_forward(xla.run_plain, p, step)[:2], p[:_LEARNED], list(upstream))


def _gradients(results: Tensors, sources: Tensors, upstream: Tensors) -> Tensors:
    """Do `tf.gradients` for sources of which some are None."""
    present = [source for source in sources if source is not None]
    found = iter(tf.gradients(results, present, upstream, unconnected_gradients="zero"))
    return [None if source is None else next(found) for source in sources]


def least_error_stretch(p: Parameters, form: TensorFormat, costs: tf.Tensor) -> np.ndarray:
    """Search for the `log_stretch` at which the folded kernel's squared rounding error is least.

    The candidates shrink the range to as little as a fifth. The result has a value for each scale.
    `costs` weigh the squared errors, and broadcast to `p.matrix`.
    """
    gain, bias = fold(p)
    gain = tf.ones_like(gain) if form.ignores_gain else gain
    candidates = np.log(np.linspace(1.0, 0.2, 33, dtype=np.float32))
    stretched = (Parameters(p.matrix, log_stretch=tf.constant(x)) for x in candidates)
    errors = [xla.run_fused(_rounding_error, x, gain, 0 * bias, costs, form) for x in stretched]
    return candidates[np.argmin(errors, axis=0)]


def _rounding_error(
    p: Parameters, gain: tf.Tensor, bias: tf.Tensor, costs: tf.Tensor, form: TensorFormat
) -> tf.Tensor:
    grid = weight_grid(p, gain, bias, Grid(1.0, 0.0, 0.0), form)
    error = costs * tf.square(grids.snap(p.matrix * gain, grid) - p.matrix * gain)
    return blocks.reduce_groups(tf.reduce_sum, error) if form.per_channel else tf.reduce_sum(error)
