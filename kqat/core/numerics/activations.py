"""What follows an operator in training: bias or BN, clamp, rounding and range.

The backward pass keeps either the operator's result or the mask of what did not clip, never both.
Channels are on the last axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core.numerics.grid import (
    NO_CLAMP,
    Clamp,
    Grid,
    choose,
    clamped,
    column_extremes,
    round_half_up,
)
from kqat.core.numerics.xla import (
    Run,
    has_costly_calls,
    run_in_passes,
    run_whole,
    shaped_like,
    with_gradient,
)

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
    extremes: tf.Tensor | None  # the least and greatest value before rounding, if observed
    moments: tf.Tensor | None  # a live BN's mean and variance, a row each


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
    if norm is None and not learn and has_costly_calls(z):
        return _activate_by_mask(z, grid, clamp, bias, observe)
    gamma, beta, epsilon, live = norm or (None, None, 0.0, False)
    options, measured = _Options(clamp, observe, learn, epsilon), []
    sources = [z, grid if learn else None, bias, gamma, beta]

    def either(with_norm: Callable, with_bias: Callable) -> Sequence[Any]:
        if not tf.is_tensor(live):
            return with_norm() if live else with_bias()
        # Outside the kernels, where a branch copies nothing.
        results = tf.cond(live, with_norm, with_bias)
        return [None if result is None else tf.stop_gradient(result) for result in results]

    def with_bias() -> list[tf.Tensor | None]:
        # No later layer needs the extremes, so they are found beside the next one's work.
        extremes = run_whole(_extremes, z, None, bias, clamp) if observe else None
        moments = None if gamma is None else tf.zeros([2, *gamma.shape])
        return [run_whole(_finished, z, grid, None, bias, clamp), extremes, moments]

    def forward() -> list[tf.Tensor]:
        values, *rest = either(
            lambda: run_in_passes(_normalized, z, grid, gamma, beta, options), with_bias
        )
        measured.extend(rest)
        return [shaped_like(values, z)]

    def for_each_source(found: Sequence[tf.Tensor | None]) -> list[tf.Tensor | None]:
        return [
            tf.zeros_like(source) if gradient is None and source is not None else gradient
            for gradient, source in zip(found, sources, strict=True)
        ]

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> Sequence[tf.Tensor | None]:
        shared = (z, gradients[0], grid, options)
        return either(
            lambda: for_each_source(
                run_in_passes(_through_norm, *shared, gamma, beta, measured[1])
            ),
            lambda: for_each_source(run_whole(_through_bias, *shared, bias)),
        )

    (values,) = with_gradient(forward, backward, sources)
    return Activation(values, *measured)


def _activate_by_mask(
    z: tf.Tensor, grid: tf.Tensor, clamp: Clamp, bias: tf.Tensor | None, observe: bool
) -> Activation:
    """The same with a mask in place of `z`, so that the layers wait for just one kernel each."""
    values = shaped_like(run_whole(_finished, z, grid, None, bias, clamp), z)
    mask, extremes = run_whole(_mask_and_extremes, z, grid, bias, clamp, observe)

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
        passed = shaped_like(tf.math.multiply_no_nan(gradients[0], mask), z)
        return [passed, None if bias is None else run_whole(_bias_gradient, passed)]

    return Activation(with_gradient(lambda: [values], backward, [z, bias])[0], extremes, None)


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


def _bounds(grid: Grid, clamp: Clamp) -> list[tf.Tensor]:
    low = tf.where(grid.active > 0, grid.low, -_UNBOUNDED)
    high = tf.where(grid.active > 0, grid.high, _UNBOUNDED)
    return [clamped(low, clamp), clamped(high, clamp)]


def _gradient_bounds(packed: tf.Tensor, clamp: Clamp) -> list[tf.Tensor]:
    # Fitting zero onto the grid moves its ends by up to half its scale, past the extreme values.
    grid = Grid.unpack(packed)
    return _bounds(
        grid._replace(low=grid.low - grid.scale / 2, high=grid.high + grid.scale / 2), clamp
    )


def _affine(
    moments: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """BN as a gain and an offset for each channel."""
    gain = gamma * tf.math.rsqrt(moments[1] + epsilon)
    return gain, beta - moments[0] * gain


def _mapped(rows: tf.Tensor, gain: tf.Tensor | None, offset: tf.Tensor | None) -> tf.Tensor:
    rows = rows if gain is None else rows * gain
    return rows if offset is None else rows + offset


def _normalized(
    run: Run, z: tf.Tensor, packed: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, options: _Options
) -> list[tf.Tensor | None]:
    rows = _as_matrix(z)
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    mean = run(_sums, rows) / count
    # Centred first: far from zero, E[x²] - E[x]² cancels to noise in float32.
    moments = tf.stack([mean, run(_squared_deviations, rows, mean) / count])
    ending = (*_affine(moments, gamma, beta, options.epsilon), options.clamp)
    extremes = _extremes(run, z, *ending) if options.observe else None
    return [_finished(run, z, packed, *ending), extremes, moments]


def _finished(
    run: Run,
    z: tf.Tensor,
    packed: tf.Tensor,
    gain: tf.Tensor | None,
    offset: tf.Tensor | None,
    clamp: Clamp,
) -> tf.Tensor:
    grid = Grid.unpack(packed)
    rounding = (*_bounds(grid, clamp), 1 / grid.scale, grid.scale, grid.active)
    return tf.reshape(run(_rounded, _as_matrix(z), gain, offset, *rounding), tf.shape(z))


def _extremes(
    run: Run, z: tf.Tensor, gain: tf.Tensor | None, offset: tf.Tensor | None, clamp: Clamp
) -> tf.Tensor:
    if offset is None:
        ends = tf.stack([tf.reduce_min(_single(z)), tf.reduce_max(_single(z))])
    else:
        # Each channel's map is monotonic, so the raw extremes suffice, and they are cheaper.
        ends = _mapped(tf.stack(run(column_extremes, _as_matrix(z))), gain, offset)
        ends = tf.stack([tf.reduce_min(ends), tf.reduce_max(ends)])
    is_clean = tf.math.is_finite(ends)
    if gain is None:
        # XLA's reductions of a large tensor pass over NaN. Under BN, the gain shows it.
        is_clean &= ~tf.math.is_nan(tf.reduce_sum(_single(z)))
    return tf.where(is_clean, clamped(ends, clamp), float("nan"))


def _mask_and_extremes(
    run: Run, z: tf.Tensor, packed: tf.Tensor, bias: tf.Tensor | None, clamp: Clamp, observe: bool
) -> list[tf.Tensor | None]:
    mask = run(_passed, tf.ones_like(z), z, None, bias, *_gradient_bounds(packed, clamp))
    return [tf.cast(mask, z.dtype), _extremes(run, z, None, bias, clamp) if observe else None]


def _bias_gradient(run: Run, passed: tf.Tensor) -> tf.Tensor:
    return run(_sums, _as_matrix(passed))


def _through_ending(
    run: Run,
    z: tf.Tensor,
    incoming: tf.Tensor,
    packed: tf.Tensor,
    options: _Options,
    gain: tf.Tensor | None,
    offset: tf.Tensor | None,
) -> list[tf.Tensor | None]:
    """The gradients of the mapped rows, the grid and the offset."""
    bounds = _gradient_bounds(packed, options.clamp)
    operands = (_as_matrix(incoming), _as_matrix(z), gain, offset, *bounds)
    d_grid = run(_grid_gradient, *operands, packed, options.clamp) if options.learn else None
    if offset is None:
        return [run(_passed, *operands), d_grid, None]
    passed, sums = run(_passed_and_sums, *operands)
    return [passed, d_grid, sums]


def _through_bias(
    run: Run,
    z: tf.Tensor,
    incoming: tf.Tensor,
    packed: tf.Tensor,
    options: _Options,
    bias: tf.Tensor | None,
) -> list[tf.Tensor | None]:
    passed, d_grid, d_bias = _through_ending(run, z, incoming, packed, options, None, bias)
    return [_in_form_of(z, passed), d_grid, d_bias, None, None]


def _through_norm(
    run: Run,
    z: tf.Tensor,
    incoming: tf.Tensor,
    packed: tf.Tensor,
    options: _Options,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    moments: tf.Tensor,
) -> list[tf.Tensor | None]:
    rows, (gain, offset) = _as_matrix(z), _affine(moments, gamma, beta, options.epsilon)
    passed, d_grid, d_beta = _through_ending(run, z, incoming, packed, options, gain, offset)
    inverse_deviation = tf.math.rsqrt(moments[1] + options.epsilon)
    d_gamma = run(_centred_products, passed, rows, moments[0]) * inverse_deviation
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    slope = d_gamma * inverse_deviation / count
    shift = moments[0] * slope - d_beta / count
    d_rows = run(_through_statistics, passed, rows, slope, shift, gain)
    return [_in_form_of(z, d_rows), d_grid, None, d_gamma, d_beta]


def _in_form_of(z: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(rows, z.dtype), tf.shape(z))


# The passes over a whole activation. Each is one loop at most, beside its sums and extremes.


def _sums(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_single(rows), 0)


def _squared_deviations(rows: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(_single(rows) - mean), 0)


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
