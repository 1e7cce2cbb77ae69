"""Convolutions and pools over volumes as 2-D ones, which are all that integer runtimes have."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf


class Window(NamedTuple):
    """A kernel's extent along one dimension, such as the depth of a volume."""

    taps: int
    stride: int
    dilation: int
    is_padded: bool

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padding(self, depth: Any) -> tuple[Any, Any]:
        """The planes of zeros before and after, as TensorFlow's "SAME" has them."""
        if not self.is_padded:
            return 0, 0
        missing = (-(-depth // self.stride) - 1) * self.stride + self.reach - depth
        total = (missing + abs(missing)) // 2
        return total // 2, total - total // 2


def sizes_of(x: tf.Tensor) -> list:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def stacked_planes(x: tf.Tensor, window: Window, group_size: int) -> tf.Tensor:
    """An image for each depth of the result, whose channels hold all the planes that it reads.

    They are in the order of groups, then taps, then a group's channels.
    """
    batch, depth, height, width, channels = sizes_of(x)
    grouped = tf.reshape(x, [batch, depth, -1, group_size])
    padded = tf.pad(grouped, [(0, 0), window.padding(depth), (0, 0), (0, 0)])
    starts = range(0, window.reach, window.dilation)
    taps = [padded[:, i : i + 1 - window.reach or None : window.stride] for i in starts]
    return tf.reshape(tf.concat(taps, -1), [-1, height, width, window.taps * channels])


def plane_kernel(kernel: Any) -> tf.Tensor:
    """The 2-D kernel for `stacked_planes`."""
    taps, height, width, depth, filters = kernel.shape
    return tf.reshape(tf.transpose(kernel, [1, 2, 0, 3, 4]), [height, width, taps * depth, filters])


def as_volumes(planes: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Images that hold each example's depths in turn, as the examples of `like`."""
    return tf.reshape(planes, [sizes_of(like)[0], -1, *sizes_of(planes)[1:]])


def pooled(
    pool: Callable, x: tf.Tensor, window: Sequence[int], strides: Sequence[int], padding: str
) -> tf.Tensor:
    """A 3-D pool by a 2-D one: within each plane, and then across the planes."""
    _, depth, height, width, channels = sizes_of(x)
    planes = tf.reshape(x, [-1, height, width, channels])
    if max(*window[1:], *strides[1:]) > 1:
        planes = pool(planes, window[1:], strides[1:], padding)
    _, height, width, _ = sizes_of(planes)
    columns = tf.reshape(planes, [-1, depth, height * width, channels])
    if max(window[0], strides[0]) > 1:
        columns = pool(columns, (window[0], 1), (strides[0], 1), padding)
    return tf.reshape(columns, [-1, sizes_of(columns)[1], height, width, channels])
