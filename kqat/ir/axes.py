"""Moving the channel axis, between (batch, channels, ...) and (batch, ..., channels).

Integer kernels have channels last. `convert/capture/` puts transposes around each channels-first
layer, and `convert/passes/layouts.py` cancels those between layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def to_last(rank: int) -> list[int]:
    """The permutation that moves the channels from axis 1 to the end."""
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    """The permutation that moves the channels from the end to axis 1."""
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last_shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Turn the shape (batch, channels, ...) into (batch, ..., channels)."""
    return tuple(shape[axis] for axis in to_last(len(shape)))


def with_channels_last(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Apply a function for channels-last tensors to `x`, of shape (batch, channels, ...).

    The result has its channels first again.
    """
    return tf.transpose(function(tf.transpose(x, to_last(x.shape.rank))), to_first(x.shape.rank))
