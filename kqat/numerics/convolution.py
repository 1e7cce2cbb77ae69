"""Linear maps in training, spelled so that their gradients run on TensorFlow's faster kernels."""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from kqat.numerics.linear import Linear
from kqat.numerics.xla import run_fused, with_gradient, xla_available

_KERNEL_GRADIENTS = {
    "conv": tf.compat.v1.nn.conv2d_backprop_filter,
    "depthwise": tf.nn.depthwise_conv2d_backprop_filter,
}


def convolve(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The same values and gradients as `linear(x, kernel)`."""
    is_whole = linear.kind == "conv" and kernel.shape[-2] == x.shape[-1]
    if is_whole and kernel.shape[:-2].num_elements() == 1:
        if max(linear.strides) > 1:
            x = x[(slice(None), *(slice(None, None, stride) for stride in linear.strides))]
        return _per_position(x, tf.reshape(kernel, kernel.shape[-2:]))
    is_channelwise = linear.kind == "depthwise" and kernel.shape[-1] == 1
    is_plain = (linear.dilations, linear.padding) == ((1, 1), "SAME")
    if not (is_plain and kernel.shape[0] % 2 and kernel.shape[1] % 2):
        return linear(x, kernel)
    if linear.strides == (1, 1) and (is_whole or is_channelwise):
        return _with_input_gradient(_turned_around, linear, x, kernel)
    halves = linear.strides == (2, 2) and all(size and size % 2 == 0 for size in x.shape[1:3])
    if halves and is_channelwise and min(kernel.shape[:2]) > 1 and xla_available():
        return _with_input_gradient(_by_phases, linear, x, kernel)
    return linear(x, kernel)


def _per_position(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    rows = tf.matmul(tf.reshape(x, [-1, matrix.shape[0]]), matrix)
    if x.shape[1:].is_fully_defined():
        return tf.reshape(rows, [-1, *x.shape[1:-1], matrix.shape[1]])
    return tf.reshape(rows, tf.concat([tf.shape(x)[:-1], matrix.shape[1:]], 0))


def _with_input_gradient(
    spread: Callable[[Linear, tf.Tensor, tf.Tensor], tf.Tensor],
    linear: Linear,
    x: tf.Tensor,
    kernel: tf.Tensor,
) -> tf.Tensor:
    def forward() -> list[tf.Tensor]:
        return [linear(tf.stop_gradient(x), tf.stop_gradient(kernel))]

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        stock = _KERNEL_GRADIENTS[linear.kind]
        d_kernel = stock(x, kernel.shape, gradients[0], [1, *linear.strides, 1], "SAME")
        return [spread(linear, gradients[0], kernel), d_kernel]

    return with_gradient(forward, backward, [x, kernel])[0]


def _turned_around(linear: Linear, upstream: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """At stride 1, the input's gradient is the same convolution with the kernel reversed."""
    turned = tf.reverse(kernel, [0, 1])
    return linear(upstream, tf.linalg.matrix_transpose(turned) if linear.kind == "conv" else turned)


def _by_phases(linear: Linear, upstream: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return run_fused(_interleaved_phases, upstream, kernel, kernel.shape[0], kernel.shape[1])


def _interleaved_phases(
    upstream: tf.Tensor, kernel: tf.Tensor, rows: int, columns: int
) -> tf.Tensor:
    """At stride 2, even and odd positions each get their gradient from every other tap."""
    batch, height, width, channels = tf.unstack(tf.shape(upstream), 4)
    padded = tf.pad(upstream, [[0, 0], [rows, rows], [columns, columns], [0, 0]])

    def taps(size: int, parity: int) -> list[tuple[int, int]]:
        reach = parity + (size - 2) // 2
        return [(tap, size + (reach - tap) // 2) for tap in range(reach % 2, size, 2)]

    def phase(row_parity: int, column_parity: int) -> tf.Tensor:
        pairs = itertools.product(taps(rows, row_parity), taps(columns, column_parity))
        return sum(
            padded[:, top : top + height, left : left + width] * kernel[row, column, :, 0]
            for (row, top), (column, left) in pairs
        )

    phases = tf.stack([tf.stack([phase(row, 0), phase(row, 1)], 3) for row in (0, 1)], 2)
    return tf.reshape(phases, [batch, 2 * height, 2 * width, channels])
