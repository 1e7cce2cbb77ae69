"""What follows an operator in training: bias or batch normalization (BN), clamp and rounding.

`activate` does all three in as few passes over the tensor as it can, and measures the extremes that
move the range. `layers.activation_grid` calls it for each quantized activation.

The gradient is written by hand, so that the backward pass keeps either the operator's result or the
mask of what did not clip, never both. Rounding passes the gradient unchanged. This is the
straight-through estimator of Bengio et al., 2013 (arXiv:1308.3432).

Channels are on the last axis. "Rows" are the tensor reshaped to [positions, channels].
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from kqat.core.numerics import xla
from kqat.core.numerics.batch_norm import LiveNorm
from kqat.core.numerics.grid import NO_CLAMP, Clamp, Grid, clamped, column_extremes, round_half_up
from kqat.core.numerics.xla import Run, Tensors

_UNBOUNDED = float(tf.float32.max)

_Bounds = tuple[tf.Tensor, tf.Tensor]  # a lower and an upper limit


class Activation(NamedTuple):
    """A rounded tensor, and what was measured on the way.

    Attributes:
        values: The rounded tensor, with the shape and the type of the input.
        extremes: The least and the greatest value after the clamp and before rounding, of shape
            [2]. At least one is NaN if the batch holds NaN or infinity. None unless they were asked
            for.
        moments: The batch's mean and variance, of shape [2, channels]. None without BN.
    """

    values: tf.Tensor
    extremes: tf.Tensor | None
    moments: tf.Tensor | None


class _Target(NamedTuple):
    """The packed grid and the clamp to apply, with the flags of `activate`."""

    grid: tf.Tensor
    clamp: Clamp
    observe: bool
    learn: bool


class _Affine(NamedTuple):
    """Each channel's gain and offset, which stand for a bias or for BN. Either may be None."""

    gain: tf.Tensor | None
    offset: tf.Tensor | None

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        rows = _float32(rows) if self.gain is None else _float32(rows) * self.gain
        return rows if self.offset is None else rows + self.offset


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
    """Apply a bias or BN, a clamp and a grid to an operator's result.

    Args:
        z: The operator's result, with its channels on the last axis.
        grid: The packed grid to round to. An inactive one neither rounds nor clips.
        clamp: The limits of the fused activation function.
        bias: A value for each channel, or None. It is ignored while `norm` is live.
        norm: BN on the batch's own statistics, or None.
        observe: Whether to measure the extremes.
        learn: Whether the grid gets a gradient.

    Returns:
        The rounded values and the measurements. Gradients pass wherever nothing clips.
    """
    target = _Target(grid, clamp, observe, learn)
    if norm is None and not learn and xla.has_costly_calls(z):
        return _activate_by_mask(z, target, _Affine(None, bias))
    gamma, beta, epsilon, live = norm or (None, None, 0.0, False)
    norm = LiveNorm(gamma, beta, epsilon)  # without `live`, which no kernel reads
    sources = [z, grid if learn else None, bias, gamma, beta]

    def either(with_norm: Callable, with_bias: Callable) -> Tensors:
        if not tf.is_tensor(live):
            return with_norm() if live else with_bias()
        # The branch is outside the kernels, where it copies nothing.
        results = tf.cond(live, with_norm, with_bias)
        return [None if result is None else tf.stop_gradient(result) for result in results]

    def forward_with_bias() -> Tensors:
        # No later layer needs the extremes, so their own kernel can run beside the next layer.
        extremes = xla.run_whole(_extremes, z, _Affine(None, bias), clamp) if observe else None
        moments = None if gamma is None else tf.zeros([2, *gamma.shape])
        return [xla.run_whole(_forward, z, grid, _Affine(None, bias), clamp), extremes, moments]

    values, extremes, moments = either(
        lambda: xla.run_in_passes(_forward_with_norm, z, target, norm), forward_with_bias
    )

    def with_zeros(gradients: Tensors) -> Tensors:
        # Both branches of a `tf.cond` must return the same structure.
        return [
            tf.zeros_like(source) if gradient is None and source is not None else gradient
            for gradient, source in zip(gradients, sources, strict=True)
        ]

    def backward(_: object, upstream: Tensors) -> Tensors:
        shared = (z, upstream[0], target)
        return either(
            lambda: with_zeros(xla.run_in_passes(_backward_with_norm, *shared, norm, moments)),
            lambda: with_zeros(xla.run_whole(_backward_with_bias, *shared, bias)),
        )

    (result,) = xla.with_gradient(lambda: [xla.shaped_like(values, z)], backward, sources)
    return Activation(result, extremes, moments)


def _activate_by_mask(z: tf.Tensor, target: _Target, affine: _Affine) -> Activation:
    """Do `activate` without BN, and keep a mask of what did not clip for the backward pass.

    The next layer then waits for just one kernel. The mask and the extremes come from a second.
    """
    values = xla.shaped_like(xla.run_whole(_forward, z, target.grid, affine, target.clamp), z)
    mask, extremes = xla.run_whole(_mask_and_extremes, z, target, affine)

    def backward(_: object, upstream: Tensors) -> Tensors:
        passed = xla.shaped_like(tf.math.multiply_no_nan(upstream[0], mask), z)
        return [passed, None if affine.offset is None else xla.run_whole(_bias_gradient, passed)]

    (result,) = xla.with_gradient(lambda: [values], backward, [z, affine.offset])
    return Activation(result, extremes, None)


def _as_rows(z: tf.Tensor) -> tf.Tensor:
    return tf.reshape(z, [-1, tf.shape(z)[-1] if z.shape.rank else 1])


def _rows_like(z: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(rows, z.dtype), tf.shape(z))


def _float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


def _bounds(grid: Grid, clamp: Clamp) -> _Bounds:
    """The limits that the grid and the clamp together set. An inactive grid sets none."""
    low = tf.where(grid.active > 0, grid.low, -_UNBOUNDED)
    high = tf.where(grid.active > 0, grid.high, _UNBOUNDED)
    return clamped(low, clamp), clamped(high, clamp)


def _gradient_bounds(target: _Target) -> _Bounds:
    """The limits between which a value gets a gradient."""
    # Fitting zero onto the grid moves its ends by up to half its scale, past the extreme values.
    grid = Grid.unpack(target.grid)
    wider = grid._replace(low=grid.low - grid.scale / 2, high=grid.high + grid.scale / 2)
    return _bounds(wider, target.clamp)


def _as_affine(norm: LiveNorm, moments: tf.Tensor) -> _Affine:
    gain = norm.gamma * tf.math.rsqrt(moments[1] + norm.epsilon)
    return _Affine(gain, norm.beta - moments[0] * gain)


# The stages. Each makes its passes over the whole activation through `run`.


def _forward(run: Run, z: tf.Tensor, packed: tf.Tensor, affine: _Affine, clamp: Clamp) -> tf.Tensor:
    """Map, clamp and round `z`."""
    grid = Grid.unpack(packed)
    bounded = Grid(grid.scale, *_bounds(grid, clamp), grid.active)
    return tf.reshape(run(_round, _as_rows(z), affine, bounded, 1 / grid.scale), tf.shape(z))


def _forward_with_norm(run: Run, z: tf.Tensor, target: _Target, norm: LiveNorm) -> Tensors:
    """Apply BN on the batch's statistics, then clamp and round. Returns `Activation`'s fields."""
    rows = _as_rows(z)
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    mean = run(_sums, rows) / count
    # Centred first: far from zero, E[x²] - E[x]² cancels to noise in float32.
    moments = tf.stack([mean, run(_squared_deviations, rows, mean) / count])
    affine = _as_affine(norm, moments)
    extremes = _extremes(run, z, affine, target.clamp) if target.observe else None
    return [_forward(run, z, target.grid, affine, target.clamp), extremes, moments]


def _extremes(run: Run, z: tf.Tensor, affine: _Affine, clamp: Clamp) -> tf.Tensor:
    """Find the least and the greatest value after the map and the clamp, or NaN for a bad batch."""
    if affine.offset is None:
        limits = tf.stack([tf.reduce_min(_float32(z)), tf.reduce_max(_float32(z))])
    else:
        # Each channel's map is monotonic, so the raw extremes suffice, and they are cheaper.
        limits = affine(tf.stack(run(column_extremes, _as_rows(z))))
        limits = tf.stack([tf.reduce_min(limits), tf.reduce_max(limits)])
    is_clean = tf.math.is_finite(limits)
    if affine.gain is None:
        # XLA's reductions of a large tensor pass over NaN. Under BN, the gain shows it.
        is_clean &= ~tf.math.is_nan(tf.reduce_sum(_float32(z)))
    return tf.where(is_clean, clamped(limits, clamp), float("nan"))


def _mask_and_extremes(run: Run, z: tf.Tensor, target: _Target, affine: _Affine) -> Tensors:
    mask = tf.cast(run(_passed, tf.ones_like(z), z, affine, _gradient_bounds(target)), z.dtype)
    return [mask, _extremes(run, z, affine, target.clamp) if target.observe else None]


def _bias_gradient(run: Run, passed: tf.Tensor) -> tf.Tensor:
    return run(_sums, _as_rows(passed))


def _backward(
    run: Run, z: tf.Tensor, upstream: tf.Tensor, target: _Target, affine: _Affine
) -> Tensors:
    """Compute the gradients of the mapped rows, of the offset and of the grid."""
    operands = (_as_rows(upstream), _as_rows(z), affine, _gradient_bounds(target))
    d_grid = run(_grid_gradient, *operands, target) if target.learn else None
    if affine.offset is None:
        return [run(_passed, *operands), None, d_grid]
    return [*run(_passed_and_sums, *operands), d_grid]


def _backward_with_bias(
    run: Run, z: tf.Tensor, upstream: tf.Tensor, target: _Target, bias: tf.Tensor | None
) -> Tensors:
    """Compute the gradients of `z`, the grid, the bias, gamma and beta. The last two are None."""
    passed, d_bias, d_grid = _backward(run, z, upstream, target, _Affine(None, bias))
    return [_rows_like(z, passed), d_grid, d_bias, None, None]


def _backward_with_norm(
    run: Run, z: tf.Tensor, upstream: tf.Tensor, target: _Target, norm: LiveNorm, moments: tf.Tensor
) -> Tensors:
    """Compute the gradients of `z`, the grid, the bias, gamma and beta. That of the bias is None.

    The formulas are those of Ioffe and Szegedy, 2015 (arXiv:1502.03167).
    """
    rows, affine = _as_rows(z), _as_affine(norm, moments)
    passed, d_beta, d_grid = _backward(run, z, upstream, target, affine)
    inverse_deviation = tf.math.rsqrt(moments[1] + norm.epsilon)
    d_gamma = run(_centred_products, passed, rows, moments[0]) * inverse_deviation
    count = tf.cast(tf.shape(rows)[0], tf.float32)
    slope = d_gamma * inverse_deviation / count
    shift = moments[0] * slope - d_beta / count
    d_rows = run(_through_statistics, passed, rows, slope, shift, affine.gain)
    return [_rows_like(z, d_rows), d_grid, None, d_gamma, d_beta]


# The passes over a whole activation. Each is one loop at most, beside its sums and extremes.


def _sums(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_float32(rows), 0)


def _squared_deviations(rows: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(_float32(rows) - mean), 0)


def _round(rows: tf.Tensor, affine: _Affine, grid: Grid, inverse_scale: tf.Tensor) -> tf.Tensor:
    clipped = tf.minimum(tf.maximum(affine(rows), grid.low), grid.high)
    values = tf.where(grid.active > 0, round_half_up(clipped * inverse_scale) * grid.scale, clipped)
    return tf.cast(values, rows.dtype)


def _passed(upstream: tf.Tensor, rows: tf.Tensor, affine: _Affine, bounds: _Bounds) -> tf.Tensor:
    """Zero the gradient where a value clipped.

    A clamp stops the gradient at its limit, as ReLU does. A grid stops it only beyond.
    """
    x, (low, high) = affine(rows), bounds
    return tf.where((x > low) & (x < high), _float32(upstream), 0.0)


def _passed_and_sums(*operands: tf.Tensor) -> Tensors:
    passed = _passed(*operands)
    return [passed, tf.reduce_sum(passed, 0)]


def _centred_products(passed: tf.Tensor, rows: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(passed * (_float32(rows) - mean), 0)


def _through_statistics(
    passed: tf.Tensor, rows: tf.Tensor, slope: tf.Tensor, shift: tf.Tensor, gain: tf.Tensor
) -> tf.Tensor:
    return (passed - _float32(rows) * slope + shift) * gain


def _grid_gradient(
    upstream: tf.Tensor, rows: tf.Tensor, affine: _Affine, bounds: _Bounds, target: _Target
) -> tf.Tensor:
    """Compute the gradient of each field of the packed grid, as LSQ does.

    The scale gets the rounding errors of the values inside the range. Each limit gets the gradients
    of the values that it clipped. See Esser et al., 2020, "Learned Step Size Quantization"
    (arXiv:1902.08153).
    """
    grid, x, upstream = Grid.unpack(target.grid), affine(rows), _float32(upstream)
    inside, units = (x > bounds[0]) & (x < bounds[1]), x / grid.scale
    by_field = [
        tf.where(inside, upstream * (round_half_up(units) - units), 0.0),
        tf.where(~inside & (clamped(x, target.clamp) < grid.low), upstream, 0.0),
        tf.where(~inside & (clamped(x, target.clamp) > grid.high), upstream, 0.0),
    ]
    return tf.stack([*map(tf.reduce_sum, by_field), 0.0]) * grid.active
