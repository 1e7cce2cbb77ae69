"""Batch normalization (BN) in training, while it uses each batch's own statistics.

kqat calls BN in that state "live". `activations.activate` fuses it with rounding. This module holds
the parts around that: its parameters, its form across replicas, and its moving statistics.
`weights.fold` handles BN once it is frozen.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core.numerics.grid import Flag, choose


class LiveNorm(NamedTuple):
    """The parameters of BN on the batch's own statistics.

    Attributes:
        gamma: The gain of each channel.
        beta: The offset of each channel.
        epsilon: What is added to the variance.
        live: Whether BN still uses the batch's statistics. Once this tensor turns false, the folded
            bias applies in its place.
    """

    gamma: tf.Tensor
    beta: tf.Tensor
    epsilon: float
    live: Flag = True


def normalize_across_replicas(
    z: tf.Tensor, bias: tf.Tensor | None, norm: LiveNorm, replicas: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply BN with statistics that are synchronized across the replicas.

    This is not fused with rounding, as an all-reduce cannot run inside an XLA kernel.

    Args:
        z: The linear map's result on this replica, with its channels on the last axis.
        bias: The folded bias, which applies in place of BN once `norm.live` is false.
        norm: BN's parameters.
        replicas: The current `tf.distribute.ReplicaContext`.

    Returns:
        The normalized tensor, and the mean and the variance with shape [2, channels].
    """
    rows = tf.cast(tf.reshape(z, [-1, tf.shape(z)[-1]]), tf.float32)
    count = tf.ones_like(norm.beta) * tf.cast(tf.shape(rows)[0], tf.float32)
    count, sums = tf.unstack(replicas.all_reduce("SUM", tf.stack([count, tf.reduce_sum(rows, 0)])))
    mean = sums / count
    variance = replicas.all_reduce("SUM", tf.reduce_sum(tf.square(rows - mean), 0)) / count
    gain = norm.gamma * tf.math.rsqrt(variance + norm.epsilon)
    centred = tf.cast(z, tf.float32) - choose(norm.live, mean, 0.0)
    result = centred * choose(norm.live, gain, 1.0) + choose(norm.live, norm.beta, bias)
    return tf.cast(result, z.dtype), tf.stack([mean, variance])


def moved_statistics(
    moving: tuple, moments: tf.Tensor, bias: tf.Tensor | None, momentum: float, live: Flag
) -> list[tf.Tensor]:
    """Compute BN's moving mean and variance after one batch.

    Args:
        moving: The moving mean and the moving variance so far.
        moments: The batch's mean and variance, of shape [2, channels]. A channel whose variance is
            not finite keeps its statistics.
        bias: The layer's bias before BN, or None.
        momentum: The share of the old value that stays.
        live: Whether the statistics move at all.
    """
    # BN cancels the bias, so the training step leaves it out of `moments`.
    batch = (moments[0] if bias is None else moments[0] + bias, moments[1])
    moves = tf.math.is_finite(moments[1]) & live
    pairs = zip(moving, batch, strict=True)
    return [tf.where(moves, old + (new - old) * (1 - momentum), old) for old, new in pairs]
