"""What follows an operator in training: bias or BN, clamp, rounding and range.

The backward pass recomputes the clamp's mask from the operator's result, so no other copy of the
activation is kept. Channels are on the last axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from kqat.numerics.grid import NO_CLAMP, Clamp, Grid, choose, clamped, round_half_up
from kqat.numerics.xla import Run, run_in_passes, shaped_like, with_gradient

_UNBOUNDED = float(tf.float32.max)


class LiveNorm(NamedTuple):
    """BN on the batch's own statistics. While a tensor `live` is false, the bias applies."""

    gamma: tf.Tensor
    beta: tf.Tensor
    epsilon: float
    live: tf.Tensor | bool = True


class Activation(NamedTuple):
    """A rounded tensor, and what was measured on the way."""

    values: tf.Tensor
    extremes: tf.Tensor  # the least and greatest value before rounding
    moments: tf.Tensor  # a live BN's mean and variance, a row each


@dataclass(frozen=True)
class _Options:
    """What a kernel is compiled for. See `activate`."""

    clamp: Clamp
    observe: bool
    learn: bool
    epsilon: float


def activate(
    z: tf.Tensor,
    grid: tf.Tensor,
    clamp: Clamp = NO_CLAMP,
    bias: tf.Tensor | None = None,
    norm: LiveNorm | None = None,
    *,
    observe: bool = False,
    learn: bool = False,
) -> Activation:
    """Finish `z` on the packed `grid`. Gradients pass straight through wherever nothing clips.

    `observe` measures the extremes; `learn` sends the grid a gradient.
    """
    gamma, beta, epsilon, live = norm or (None, None, 0.0, False)
    options, measured = _Options(clamp, observe, learn, epsilon), []

    def run(stage: Callable, *extra: tf.Tensor) -> Sequence[tf.Tensor]:
        def with_norm() -> Sequence[tf.Tensor]:
            return run_in_passes(stage, z, grid, None, gamma, beta, options, *extra)

        def with_bias() -> Sequence[tf.Tensor]:
            return run_in_passes(stage, z, grid, bias, None, None, options, *extra)

        if not tf.is_tensor(live):
            return with_norm() if live else with_bias()
        # Outside the kernels, where a branch copies nothing.
        return [tf.stop_gradient(result) for result in tf.cond(live, with_norm, with_bias)]

    def forward() -> list[tf.Tensor]:
        values, *rest = run(_forward)
        measured.extend(rest)
        return [shaped_like(values, z)]

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> Sequence[tf.Tensor | None]:
        return run(_backward, gradients[0], measured[1])

    (values,) = with_gradient(forward, backward, [z, grid if learn else None, bias, gamma, beta])
    return Activation(values, *measured)


def normalize_across_replicas(
    z: tf.Tensor, bias: tf.Tensor | None, norm: LiveNorm, total: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Synchronized BN and its moments. It is not fused: `total` cannot run inside a kernel."""
    rows = _single(_as_matrix(z))
    count = tf.ones_like(norm.beta) * tf.cast(tf.shape(rows)[0], tf.float32)
    count, sums = tf.unstack(total(tf.stack([count, tf.reduce_sum(rows, 0)])))
    mean = sums / count
    variance = total(tf.reduce_sum(tf.square(rows - mean), 0)) / count
    gain = norm.gamma * tf.math.rsqrt(variance + norm.epsilon)
    centred = tf.cast(z, tf.float32) - choose(norm.live, mean, 0.0)
    result = centred * choose(norm.live, gain, 1.0) + choose(norm.live, norm.beta, bias)
    return tf.cast(result, z.dtype), tf.stack([mean, variance])


def moved_statistics(
    mean: tf.Tensor,
    variance: tf.Tensor,
    moments: tf.Tensor,
    bias: tf.Tensor | None,
    momentum: float,
    live: tf.Tensor | bool,
) -> list[tf.Tensor]:
    """BN's moving mean and variance after a batch with these moments."""
    # BN cancels the bias, so the step leaves it out.
    batch = (moments[0] if bias is None else moments[0] + bias, moments[1])
    moves = tf.math.is_finite(moments[1]) & live
    return [
        tf.where(moves, old + (new - old) * (1 - momentum), old)
        for old, new in zip((mean, variance), batch, strict=True)
    ]


def _as_matrix(z: tf.Tensor) -> tf.Tensor:
    return tf.reshape(z, [-1, tf.shape(z)[-1] if z.shape.rank else 1])


def _single(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def _bounds(grid: Grid, clamp: Clamp) -> tuple[tf.Tensor, tf.Tensor]:
    limits = tf.where(grid.active > 0, [grid.low, grid.high], [-_UNBOUNDED, _UNBOUNDED])
    return tuple(tf.unstack(clamped(limits, clamp)))


def _affine(
    moments: tf.Tensor,
    bias: tf.Tensor | None,
    gamma: tf.Tensor | None,
    beta: tf.Tensor | None,
    epsilon: float,
) -> tuple[tf.Tensor | None, tf.Tensor | None]:
    """The gain and the offset of each channel, where there are any."""
    if gamma is None:
        return None, bias
    gain = gamma * tf.math.rsqrt(moments[1] + epsilon)
    return gain, beta - moments[0] * gain


def _mapped(rows: tf.Tensor, gain: tf.Tensor | None, offset: tf.Tensor | None) -> tf.Tensor:
    rows = rows if gain is None else rows * gain
    return rows if offset is None else rows + offset


def _forward(
    run: Run,
    z: tf.Tensor,
    packed: tf.Tensor,
    bias: tf.Tensor | None,
    gamma: tf.Tensor | None,
    beta: tf.Tensor | None,
    options: _Options,
) -> Sequence[tf.Tensor]:
    grid, rows = Grid.unpack(packed), _as_matrix(z)
    moments, extremes = tf.zeros([2, tf.shape(rows)[1]]), tf.zeros(2)
    if gamma is not None:
        count = tf.cast(tf.shape(rows)[0], tf.float32)
        mean = run(_sums, rows) / count
        # Centred first: far from zero, E[x²] - E[x]² cancels to noise in float32.
        moments = tf.stack([mean, run(_squared_deviations, rows, mean) / count])
    affine = _affine(moments, bias, gamma, beta, options.epsilon)
    if options.observe:
        # Each channel's map is monotonic, so the raw extremes suffice, and they are cheaper.
        ends = _mapped(tf.stack(run(_channel_extremes, rows)), *affine)
        extremes = clamped(tf.stack([tf.reduce_min(ends), tf.reduce_max(ends)]), options.clamp)
        extremes = tf.where(tf.reduce_all(tf.math.is_finite(ends)), extremes, float("nan"))
    rounding = (1 / grid.scale, grid.scale, grid.active)
    values = run(_rounded, rows, *affine, *_bounds(grid, options.clamp), *rounding)
    return tf.reshape(values, tf.shape(z)), extremes, moments


def _backward(
    run: Run,
    z: tf.Tensor,
    packed: tf.Tensor,
    bias: tf.Tensor | None,
    gamma: tf.Tensor | None,
    beta: tf.Tensor | None,
    options: _Options,
    incoming: tf.Tensor,
    moments: tf.Tensor,
) -> Sequence[tf.Tensor]:
    grid, rows, upstream = Grid.unpack(packed), _as_matrix(z), _as_matrix(incoming)
    affine = _affine(moments, bias, gamma, beta, options.epsilon)
    # Fitting zero onto the grid moves its ends by up to half its scale, past the extreme values.
    wider = grid._replace(low=grid.low - grid.scale / 2, high=grid.high + grid.scale / 2)
    operands = (upstream, rows, *affine, *_bounds(wider, options.clamp))
    d_grid = run(_grid_gradient, *operands, packed, options.clamp) if options.learn else tf.zeros(4)
    d_bias = d_gamma = d_beta = tf.zeros(tf.shape(rows)[1:])
    if gamma is not None:
        inverse_deviation = tf.math.rsqrt(moments[1] + options.epsilon)
        passed, d_beta = run(_passed_and_sums, *operands)
        d_gamma = run(_centred_products, passed, rows, moments[0]) * inverse_deviation
        count = tf.cast(tf.shape(rows)[0], tf.float32)
        slope = d_gamma * inverse_deviation / count
        shift = moments[0] * slope - d_beta / count
        d_rows = run(_through_statistics, passed, rows, slope, shift, affine[0])
    elif bias is not None:
        d_rows, d_bias = run(_passed_and_sums, *operands)
    else:
        d_rows = run(_passed, *operands)
    return [tf.reshape(tf.cast(d_rows, z.dtype), tf.shape(z)), d_grid, d_bias, d_gamma, d_beta]


# The passes over a whole activation. Each is one loop at most, beside its sums and extremes.


def _sums(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_single(rows), 0)


def _squared_deviations(rows: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(_single(rows) - mean), 0)


def _channel_extremes(rows: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_min(_single(rows), 0), tf.reduce_max(_single(rows), 0)]


def _rounded(
    rows: tf.Tensor,
    gain: tf.Tensor | None,
    offset: tf.Tensor | None,
    low: tf.Tensor,
    high: tf.Tensor,
    inverse_scale: tf.Tensor,
    scale: tf.Tensor,
    active: tf.Tensor,
) -> tf.Tensor:
    clipped = tf.minimum(tf.maximum(_mapped(_single(rows), gain, offset), low), high)
    values = tf.where(active > 0, round_half_up(clipped * inverse_scale) * scale, clipped)
    return tf.cast(values, rows.dtype)


def _passed(
    upstream: tf.Tensor,
    rows: tf.Tensor,
    gain: tf.Tensor | None,
    offset: tf.Tensor | None,
    low: tf.Tensor,
    high: tf.Tensor,
) -> tf.Tensor:
    """A clamp stops the gradient at its limit, as ReLU does. A grid stops it only beyond."""
    x = _mapped(_single(rows), gain, offset)
    return tf.where((x > low) & (x < high), _single(upstream), 0.0)


def _passed_and_sums(*operands: tf.Tensor | None) -> list[tf.Tensor]:
    passed = _passed(*operands)
    return [passed, tf.reduce_sum(passed, 0)]


def _centred_products(passed: tf.Tensor, rows: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(passed * (_single(rows) - mean), 0)


def _through_statistics(
    passed: tf.Tensor, rows: tf.Tensor, slope: tf.Tensor, shift: tf.Tensor, gain: tf.Tensor
) -> tf.Tensor:
    return (passed - _single(rows) * slope + shift) * gain


def _grid_gradient(
    upstream: tf.Tensor,
    rows: tf.Tensor,
    gain: tf.Tensor | None,
    offset: tf.Tensor | None,
    low: tf.Tensor,
    high: tf.Tensor,
    packed: tf.Tensor,
    clamp: Clamp,
) -> tf.Tensor:
    grid, x, upstream = Grid.unpack(packed), _mapped(_single(rows), gain, offset), _single(upstream)
    inside, units = (x > low) & (x < high), x / grid.scale
    by_field = [
        tf.where(inside, upstream * (round_half_up(units) - units), 0.0),
        tf.where(~inside & (clamped(x, clamp) < grid.low), upstream, 0.0),
        tf.where(~inside & (clamped(x, clamp) > grid.high), upstream, 0.0),
    ]
    return tf.stack([*map(tf.reduce_sum, by_field), 0.0]) * grid.active
