"""The factor by which a normalization scales each row: one over its root mean square."""

from collections.abc import Sequence

import tensorflow as tf

# LiteRT's 16-bit product cannot resolve a sum of squares below this many squared codes.
LEAST_ENERGY = 32.0
# A row with this small a share of the greatest energy rounds to zeros, even in 16 bits.
_BLANK = 2.0**-32


def inverse_deviation(
    x: tf.Tensor, axes: Sequence[int], keep_dims: bool, gain: float, epsilon: float, least: float
) -> tf.Tensor:
    """1 / sqrt(max(gain * sum(x^2) + epsilon, least))"""
    energy = tf.reduce_sum(tf.square(x), list(axes), keep_dims)
    variance = gain * energy + epsilon
    return tf.math.rsqrt(tf.maximum(variance, least) if least else variance)


def within_reach(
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
    """The factors of `inverse_deviation`, bounded as integers need. `scale` is that of `x`, or 0.

    A row of zeros, such as padding, has a huge factor that changes nothing. Where the result
    `sets_range`, that row gets the greatest factor of the others, so that it widens no range.
    """
    bound = tf.math.rsqrt(gain * LEAST_ENERGY) / tf.maximum(scale, 1e-30)
    if sets_range:
        energy = tf.reduce_sum(tf.square(x), list(axes), keep_dims)
        counts = energy >= _BLANK * tf.reduce_max(energy)
        bound = tf.minimum(bound, tf.reduce_max(tf.where(counts, factors, 0.0)))
    return tf.minimum(factors, tf.stop_gradient(bound))
