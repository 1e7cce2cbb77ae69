"""Resizing images in training, with a gradient that XLA can compile.

XLA has no kernel for the gradient of TensorFlow's own resize operators. `ir.ops` uses this form
wherever a backward pass follows.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from kqat.core.numerics.xla import with_gradient

Resize = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def resize_for_training(resize: Resize, x: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Compute `resize(x, size)`, with its gradient as a matrix product along each of the two axes.

    Args:
        resize: A resize operator that is linear, and treats the two axes separately.
        x: Images, as [batch, height, width, channels].
        size: The new height and width.
    """

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        old = [x.shape[axis] or tf.shape(x)[axis] for axis in (1, 2)]
        rows, columns = (tf.cast(_weights(resize, old[i], size[i]), x.dtype) for i in (0, 1))
        by_rows = tf.einsum("bHWc,Hh->bhWc", tf.cast(gradients[0], x.dtype), rows)
        return [tf.einsum("bhWc,Ww->bhwc", by_rows, columns)]

    return with_gradient(lambda: [resize(tf.stop_gradient(x), size)], backward, [x])[0]


def _weights(resize: Resize, old: tf.Tensor | int, new: tf.Tensor) -> tf.Tensor:
    """Find each old position's share in each new one, by resizing the identity matrix."""
    return resize(tf.eye(old)[None, :, None, :], tf.stack([new, 1]))[0, :, 0, :]
