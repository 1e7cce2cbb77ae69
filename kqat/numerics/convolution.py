"""Linear maps in training, spelled so that their gradients run on TensorFlow's faster kernels."""

from collections.abc import Sequence

import tensorflow as tf

from kqat.numerics.fusion import with_gradient
from kqat.numerics.linear import Linear


def convolve(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The same values and gradients as `linear(x, kernel)`."""
    is_whole = linear.kind == "conv" and kernel.shape[-2] == x.shape[-1]
    if is_whole and kernel.shape[:-2].num_elements() == 1:
        if max(linear.strides) > 1:
            x = x[(slice(None), *(slice(None, None, stride) for stride in linear.strides))]
        return _per_position(x, tf.reshape(kernel, kernel.shape[-2:]))
    is_plain = (linear.strides, linear.dilations, linear.padding) == ((1, 1), (1, 1), "SAME")
    is_centred = is_plain and kernel.shape[0] % 2 and kernel.shape[1] % 2
    if is_centred and (is_whole or (linear.kind == "depthwise" and kernel.shape[-1] == 1)):
        return _centred(linear, x, kernel)
    return linear(x, kernel)


def _per_position(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    rows = tf.matmul(tf.reshape(x, [-1, matrix.shape[0]]), matrix)
    if x.shape[1:].is_fully_defined():
        return tf.reshape(rows, [-1, *x.shape[1:-1], matrix.shape[1]])
    return tf.reshape(rows, tf.concat([tf.shape(x)[:-1], matrix.shape[1:]], 0))


def _centred(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The input's gradient is the same convolution, with the kernel turned around."""

    def forward() -> list[tf.Tensor]:
        return [linear(tf.stop_gradient(x), tf.stop_gradient(kernel))]

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        turned, kernel_gradient = tf.reverse(kernel, [0, 1]), tf.nn.depthwise_conv2d_backprop_filter
        if linear.kind == "conv":
            turned = tf.linalg.matrix_transpose(turned)
            kernel_gradient = tf.compat.v1.nn.conv2d_backprop_filter
        d_kernel = kernel_gradient(x, kernel.shape, gradients[0], [1, 1, 1, 1], "SAME")
        return [linear(gradients[0], turned), d_kernel]

    return with_gradient(forward, backward, [x, kernel])[0]
