"""Finding each value's place among sorted limits, in operators that every runtime has.

Microcontrollers have no operator for that, nor hash tables. So `Discretization` and `IntegerLookup`
both become a binary search, which is unrolled.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf


def count_above(x: tf.Tensor, limits: np.ndarray) -> tf.Tensor:
    """Count how many of the falling `limits` are greater than each value of `x`.

    Each step halves the limits that are left, and stores only those that it may compare with. For
    a value below them all, the count may be anything up to `most_above(limits)`.
    """
    filled = np.pad(limits, (0, most_above(limits) - len(limits)), "edge")
    half = (len(filled) + 1) // 2
    count = tf.cast(x < filled[half - 1], tf.int32)
    while half := half // 2:
        is_below = x < tf.gather(filled[half - 1 :: 2 * half], count)
        count = count + count + tf.cast(is_below, tf.int32)
    return count


def most_above(limits: np.ndarray) -> int:
    """The greatest result of `count_above`, which is one less than a power of two."""
    return 2 ** len(limits).bit_length() - 1


def bucketize(x: tf.Tensor, boundaries: Sequence[float]) -> tf.Tensor:
    """Count the rising `boundaries` that each value has reached, as TensorFlow's Bucketize does."""
    if not boundaries:
        return tf.zeros_like(x, tf.int32)
    limits = np.array(boundaries[::-1], np.float32)
    if x.dtype.is_integer:
        held = np.iinfo(x.dtype.name)
        limits = np.array(
            [min(max(int(np.ceil(b)), held.min), held.max) for b in limits], held.dtype
        )
    return tf.maximum(len(limits) - count_above(x, limits), 0)
