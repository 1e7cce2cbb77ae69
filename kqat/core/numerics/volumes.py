"""3-D convolutions and pools as 2-D ones, which are all that integer runtimes have.

Volumes are [batch, depth, height, width, channels]. The quantized model computes in the same form
as its exported file.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf


class Window(NamedTuple):
    """A kernel's extent along one dimension, such as the depth of a volume.

    Attributes:
        taps: The kernel's size.
        stride: How far the window moves.
        dilation: The spacing of its taps.
        is_padded: Whether the padding is "SAME", and not "VALID".
    """

    taps: int
    stride: int
    dilation: int
    is_padded: bool

    @property
    def span(self) -> int:
        """How many input positions lie from the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    def padding(self, depth: Any) -> tuple[Any, Any]:
        """Count the zeros that pad an input before and after. Its size `depth` may be a tensor."""
        if not self.is_padded:
            return 0, 0
        missing = (-(-depth // self.stride) - 1) * self.stride + self.span - depth
        total = (missing + abs(missing)) // 2
        return total // 2, total - total // 2


def sizes_of(x: tf.Tensor) -> list:
    """List each axis's size: a number where it is known, and otherwise a scalar tensor."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def stacked_planes(x: tf.Tensor, window: Window, group_size: int) -> tf.Tensor:
    """Make an image for each depth of the result, whose channels hold all the planes that it reads.

    Args:
        x: The volumes.
        window: The kernel's extent along the depth.
        group_size: How many input channels each filter reads.

    Returns:
        Images [batch * result's depth, height, width, taps * channels]. Their channels are ordered
        by group, then by tap, and then within the group.
    """
    batch, depth, height, width, channels = sizes_of(x)
    grouped = tf.reshape(x, [batch, depth, -1, group_size])
    padded = tf.pad(grouped, [(0, 0), window.padding(depth), (0, 0), (0, 0)])
    starts = range(0, window.span, window.dilation)
    taps = [padded[:, i : i + 1 - window.span or None : window.stride] for i in starts]
    return tf.reshape(tf.concat(taps, -1), [-1, height, width, window.taps * channels])


def plane_kernel(kernel: Any) -> tf.Tensor:
    """Turn a 3-D kernel in Keras's layout into the 2-D one that applies to `stacked_planes`."""
    taps, height, width, depth, filters = kernel.shape
    return tf.reshape(tf.transpose(kernel, [1, 2, 0, 3, 4]), [height, width, taps * depth, filters])


def as_volumes(planes: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Turn images that hold each example's depths in turn into volumes, as many as `like` has."""
    return tf.reshape(planes, [sizes_of(like)[0], -1, *sizes_of(planes)[1:]])


def pooled(
    pool: Callable, x: tf.Tensor, window: Sequence[int], strides: Sequence[int], padding: str
) -> tf.Tensor:
    """Pool volumes with a 2-D pool: first within each plane, and then across the planes.

    Args:
        pool: Takes images, a window, strides and a padding, as `tf.nn.max_pool2d` does.
        x: The volumes.
        window: The window's depth, height and width.
        strides: How far it moves along each of those.
        padding: "SAME" or "VALID".
    """
    _, depth, height, width, channels = sizes_of(x)
    planes = tf.reshape(x, [-1, height, width, channels])
    if max(*window[1:], *strides[1:]) > 1:
        planes = pool(planes, window[1:], strides[1:], padding)
    _, height, width, _ = sizes_of(planes)
    columns = tf.reshape(planes, [-1, depth, height * width, channels])
    if max(window[0], strides[0]) > 1:
        columns = pool(columns, (window[0], 1), (strides[0], 1), padding)
    return tf.reshape(columns, [-1, sizes_of(columns)[1], height, width, channels])
