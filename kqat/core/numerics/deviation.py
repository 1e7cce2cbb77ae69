"""The factor by which a layer or RMS normalization scales each row: one over its root mean square.

`ir.ops` makes an operator of these two functions. The file formats lower it to integer operators.
"""

from collections.abc import Sequence

import tensorflow as tf

# LiteRT's 16-bit product cannot resolve a sum of squares below this many squared codes.
LEAST_ENERGY = 32.0
# A row with this small a share of the greatest energy rounds to zeros, even in 16 bits.
_BLANK = 2.0**-32


def inverse_deviation(
    x: tf.Tensor, axes: Sequence[int], keep_dims: bool, gain: float, epsilon: float, least: float
) -> tf.Tensor:
    """Compute `1 / sqrt(max(gain * sum(x^2) + epsilon, least))`.

    Args:
        x: The values, already centred if the normalization centres them.
        axes: The axes to sum over.
        keep_dims: Whether those axes stay, with size 1.
        gain: The factor on the sum, such as one over the number of values.
        epsilon: What the normalization adds to the variance.
        least: A lower bound on the variance, or 0 for none.
    """
    energy = tf.reduce_sum(tf.square(x), list(axes), keep_dims)
    variance = gain * energy + epsilon
    return tf.math.rsqrt(tf.maximum(variance, least) if least else variance)


def bound_factors(
    factors: tf.Tensor,
    x: tf.Tensor,
    scale: tf.Tensor,
    sets_range: bool,
    *,
    axes: Sequence[int],
    keep_dims: bool,
    gain: float,
    **_: float,
) -> tf.Tensor:
    """Bound the result of `inverse_deviation` by what its integer form can give.

    Args:
        factors: The result of `inverse_deviation`.
        x: Its operand.
        scale: The scale of the grid of `x`, or 0 if `x` is not rounded.
        sets_range: Whether the result will move a range. A row of zeros, such as padding, has a
            huge factor that changes nothing. It then gets the greatest factor of the other rows, so
            that it widens no range.
        axes, keep_dims, gain: As for `inverse_deviation`.

    Returns:
        The bounded factors, in the shape of `factors`.
    """
    bound = tf.math.rsqrt(gain * LEAST_ENERGY) / tf.maximum(scale, 1e-30)
    if sets_range:
        energy = tf.reduce_sum(tf.square(x), list(axes), keep_dims)
        counts = energy >= _BLANK * tf.reduce_max(energy)
        bound = tf.minimum(bound, tf.reduce_max(tf.where(counts, factors, 0.0)))
    return tf.minimum(factors, tf.stop_gradient(bound))
