"""x"""

from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core.numerics.grid import Flag, choose


class LiveNorm(NamedTuple):
    """BN on the batch's own statistics. While a tensor `live` is false, the bias applies."""

    gamma: tf.Tensor
    beta: tf.Tensor
    epsilon: float
    live: Flag = True


def normalize_across_replicas(
    z: tf.Tensor, bias: tf.Tensor | None, norm: LiveNorm, replicas: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Synchronized BN and its moments. It is not fused: `total` cannot run inside a kernel."""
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
    # BN cancels the bias, so the training step leaves it out of `moments`.
    batch = (moments[0] if bias is None else moments[0] + bias, moments[1])
    moves = tf.math.is_finite(moments[1]) & live
    pairs = zip(moving, batch, strict=True)
    return [tf.where(moves, old + (new - old) * (1 - momentum), old) for old, new in pairs]
