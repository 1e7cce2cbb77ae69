"""What follows an operator in training: bias or BN, clamp, rounding and range, in one kernel.

The backward pass recomputes the clamp's mask from the operator's result, so no other copy of the
activation is kept. Channels are on the last axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from kqat.numerics.grid import NO_CLAMP, Clamp, Grid, choose, clamped, round_half_up
from kqat.numerics.xla import run_fused, shaped_like, with_gradient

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

    def run(kernel: Callable, *leading: tf.Tensor) -> Sequence[tf.Tensor]:
        def with_norm() -> Sequence[tf.Tensor]:
            return run_fused(kernel, *leading, z, grid, None, gamma, beta, options)

        def with_bias() -> Sequence[tf.Tensor]:
            return run_fused(kernel, *leading, z, grid, bias, None, None, options)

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
    rows = _rows(z)
    count = tf.ones_like(norm.beta) * tf.cast(tf.shape(rows)[0], tf.float32)
    count, sums = tf.unstack(total(tf.stack([count, tf.reduce_sum(rows, 0)])))
    mean = sums / count
    variance = total(tf.reduce_sum(tf.square(rows - mean), 0)) / count
    gain = norm.gamma * tf.math.rsqrt(variance + norm.epsilon)
    centred = tf.cast(z, tf.float32) - choose(norm.live, mean, 0.0)
    result = centred * choose(norm.live, gain, 1.0) + choose(norm.live, norm.beta, bias)
    return tf.cast(result, z.dtype), tf.stack([mean, variance])


def _rows(z: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(z, tf.float32), [-1, tf.shape(z)[-1] if z.shape.rank else 1])


def _bounds(grid: Grid, clamp: Clamp) -> tuple[tf.Tensor, tf.Tensor]:
    limits = tf.where(grid.active > 0, [grid.low, grid.high], [-_UNBOUNDED, _UNBOUNDED])
    return tuple(tf.unstack(clamped(limits, clamp)))


def _normalized(
    rows: tf.Tensor, moments: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tf.Tensor:
    gain = gamma * tf.math.rsqrt(moments[1] + epsilon)
    return rows * gain + (beta - moments[0] * gain)


def _forward(
    z: tf.Tensor,
    packed: tf.Tensor,
    bias: tf.Tensor | None,
    gamma: tf.Tensor | None,
    beta: tf.Tensor | None,
    options: _Options,
) -> Sequence[tf.Tensor]:
    grid = Grid.unpack(packed)
    rows = _rows(z)

    moments = tf.zeros([2, tf.shape(rows)[1]])
    if gamma is not None:
        mean = tf.reduce_mean(rows, 0)
        # Centred first: far from zero, E[x²] - E[x]² cancels to noise in float32.
        moments = tf.stack([mean, tf.reduce_mean(tf.square(rows - mean), 0)])

    def finished(x: tf.Tensor) -> tf.Tensor:
        if gamma is not None:
            return _normalized(x, moments, gamma, beta, options.epsilon)
        return x if bias is None else x + bias

    low, high = _bounds(grid, options.clamp)
    clipped = tf.minimum(tf.maximum(finished(rows), low), high)
    values = tf.where(
        grid.active > 0, round_half_up(clipped * (1 / grid.scale)) * grid.scale, clipped
    )
    extremes = tf.zeros(2)
    if options.observe:
        # Each channel's map is monotonic, so the raw extremes suffice, and they are cheaper.
        ends = finished(tf.stack([tf.reduce_min(rows, 0), tf.reduce_max(rows, 0)]))
        extremes = clamped(tf.stack([tf.reduce_min(ends), tf.reduce_max(ends)]), options.clamp)
        extremes = tf.where(tf.reduce_all(tf.math.is_finite(ends)), extremes, float("nan"))
    return tf.reshape(tf.cast(values, z.dtype), tf.shape(z)), extremes, moments


def _backward(
    incoming: tf.Tensor,
    moments: tf.Tensor,
    z: tf.Tensor,
    packed: tf.Tensor,
    bias: tf.Tensor | None,
    gamma: tf.Tensor | None,
    beta: tf.Tensor | None,
    options: _Options,
) -> Sequence[tf.Tensor | None]:
    grid = Grid.unpack(packed)
    rows, upstream = _rows(z), _rows(incoming)

    def masked(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        inside = _passes(x, grid, options.clamp)
        grid_gradient = _grid_gradient(x, upstream, inside, grid, options) if options.learn else 0.0
        return tf.where(inside, upstream, 0.0), grid_gradient + tf.zeros(4)

    def through_batch_statistics() -> list[tf.Tensor]:
        passed, grid_gradient = masked(_normalized(rows, moments, gamma, beta, options.epsilon))
        centred, inverse_deviation = rows - moments[0], tf.math.rsqrt(moments[1] + options.epsilon)
        gain = gamma * inverse_deviation
        d_beta = tf.reduce_sum(passed, 0)
        d_gamma = tf.reduce_sum(passed * centred, 0) * inverse_deviation
        count = tf.cast(tf.shape(rows)[0], tf.float32)
        slope = d_gamma * inverse_deviation / count
        d_rows = (passed - rows * slope + (moments[0] * slope - d_beta / count)) * gain
        return [d_rows, grid_gradient, tf.zeros_like(d_beta), d_gamma, d_beta]

    def through_bias() -> list[tf.Tensor]:
        passed, grid_gradient = masked(rows if bias is None else rows + bias)
        zeros = tf.zeros(tf.shape(rows)[1:])
        d_bias = zeros if bias is None else tf.reduce_sum(passed, 0)
        return [passed, grid_gradient, d_bias, zeros, zeros]

    d_rows, *others = through_bias() if gamma is None else through_batch_statistics()
    return [tf.reshape(tf.cast(d_rows, z.dtype), tf.shape(z)), *others]


def _passes(x: tf.Tensor, grid: Grid, clamp: Clamp) -> tf.Tensor:
    """A clamp stops the gradient at its limit, as ReLU does. A grid stops it only beyond."""
    # Fitting zero onto the grid moves its ends by up to half its scale, past the extreme values.
    low, high = _bounds(
        grid._replace(low=grid.low - grid.scale / 2, high=grid.high + grid.scale / 2), clamp
    )
    return (x > low) & (x < high)


def _grid_gradient(
    x: tf.Tensor, upstream: tf.Tensor, inside: tf.Tensor, grid: Grid, options: _Options
) -> tf.Tensor:
    units = x / grid.scale
    clamped_x = clamped(x, options.clamp)
    by_field = [
        tf.where(inside, upstream * (round_half_up(units) - units), 0.0),
        tf.where(~inside & (clamped_x < grid.low), upstream, 0.0),
        tf.where(~inside & (clamped_x > grid.high), upstream, 0.0),
    ]
    return tf.stack([*map(tf.reduce_sum, by_field), 0.0]) * grid.active
