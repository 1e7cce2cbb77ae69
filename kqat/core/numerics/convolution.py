"""Linear maps in training, rewritten so that they run on the faster of TensorFlow's CPU kernels.

Each public function gives the same values as calling the `Linear` itself. `layers.linear` uses them
where no file is being made. An export sees only the stock operators.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from kqat.core.numerics.linear import Linear
from kqat.core.numerics.xla import Run, on_cpu, run_in_passes, with_gradient, xla_available

_FILTERS_A_POSITION = 8  # with this many, gathering the patches is a small part of the work
_KERNEL_GRADIENTS = {
    "conv": tf.compat.v1.nn.conv2d_backprop_filter,
    "depthwise": tf.nn.depthwise_conv2d_backprop_filter,
}


def convolve(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Compute `linear(x, kernel)` in the form whose forward and backward pass are fastest.

    Other devices than a CPU get the stock operators.

    Args:
        linear: The map.
        x: Its input, with the channels last.
        kernel: Its kernel, in Keras's layout.
    """
    if not on_cpu():
        return linear(x, kernel)
    is_ungrouped = _is_ungrouped(linear, x, kernel.shape)
    if _is_pointwise(linear, x, kernel.shape):
        return _per_position(linear, x, linear.as_matrix(kernel))
    if is_ungrouped and _has_few_positions(x, kernel):
        return _by_patches(linear, x, kernel)
    is_channelwise = linear.kind == "depthwise" and kernel.shape[-1] == 1
    is_plain = (linear.dilations, linear.padding) == ((1, 1), "SAME")
    if not (is_plain and kernel.shape[0] % 2 and kernel.shape[1] % 2):
        return linear(x, kernel)
    if linear.strides == (1, 1) and (is_ungrouped or is_channelwise):
        return _with_input_gradient(_gradient_by_reversal, linear, x, kernel)
    halves = linear.strides == (2, 2) and all(size and size % 2 == 0 for size in x.shape[1:3])
    if halves and is_channelwise and min(kernel.shape[:2]) > 1 and xla_available():
        return _with_input_gradient(_gradient_by_blocks, linear, x, kernel)
    return linear(x, kernel)


def convolve_matrix(
    linear: Linear, x: tf.Tensor, matrix: tf.Tensor, shape: tf.TensorShape
) -> tf.Tensor:
    """Do `convolve` from the kernel's matrix, which spares a 1x1 convolution two reshapes.

    `matrix` has a column for each output channel, and `shape` is that of the kernel.
    """
    if on_cpu() and _is_pointwise(linear, x, shape):
        return _per_position(linear, x, matrix)
    return convolve(linear, x, linear.as_kernel(matrix, shape))


def convolve_fixed(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Compute `linear(x, kernel)` for a kernel that needs no gradient.

    A tape would otherwise compute the gradient of a convolution's kernel, even if nobody asks.

    Args:
        linear: The map.
        x: Its input, with the channels last. It gets its usual gradient.
        kernel: Its kernel, in Keras's layout.
    """
    is_ungrouped_2d = _is_ungrouped(linear, x, kernel.shape) and len(linear.strides) == 2
    if not is_ungrouped_2d or max(linear.dilations) > 1:
        return linear(x, kernel)
    if _is_pointwise(linear, x, kernel.shape):
        return convolve(linear, x, kernel)

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        window = linear.strides, linear.padding
        return [tf.nn.conv2d_transpose(gradients[0], kernel, tf.shape(x), *window)]

    return with_gradient(lambda: [linear(tf.stop_gradient(x), kernel)], backward, [x])[0]


def convolve_forward(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Compute `linear(x, kernel)` where nothing needs a gradient.

    This mostly keeps the stock convolution, which TensorFlow then fuses with the bias and clamp.
    """
    is_mostly_kernel = _is_ungrouped(linear, x, kernel.shape) and _has_few_positions(x, kernel)
    return convolve(linear, x, kernel) if is_mostly_kernel else linear(x, kernel)


def _is_ungrouped(linear: Linear, x: tf.Tensor, shape: tf.TensorShape) -> bool:
    """Whether the map is an ordinary convolution, in which each filter reads all the channels."""
    return linear.kind == "conv" and shape[-2] == x.shape[-1]


def _is_pointwise(linear: Linear, x: tf.Tensor, shape: tf.TensorShape) -> bool:
    return _is_ungrouped(linear, x, shape) and shape[:-2].num_elements() == 1


def _has_few_positions(x: tf.Tensor, kernel: tf.Tensor) -> bool:
    """Whether the input is so small that the kernel's size decides the time."""
    positions = x.shape[1:-1].num_elements()
    return positions is not None and positions * _FILTERS_A_POSITION <= kernel.shape[-1]


def _by_patches(linear: Linear, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolve by two matrix products: one gathers the patches, and one applies the kernel.

    The stock operators would rearrange the large kernel for each pass.
    """
    sizes, channels = x.shape[1:-1], x.shape[-1]
    positions = sizes.num_elements()
    numbers = np.arange(1, positions + 1).reshape(1, *sizes, 1)  # so that padding is 0
    read = linear.patches(numbers, tf.TensorShape([*kernel.shape[:-2], 1, 1]))
    picks = tf.constant(read.reshape(-1, 1) == numbers.ravel(), x.dtype)
    patches = tf.matmul(picks, tf.reshape(x, [-1, positions, channels]))
    matrix = linear.as_matrix(kernel)
    rows = tf.matmul(tf.reshape(patches, [-1, matrix.shape[0]]), matrix)
    return tf.reshape(rows, [-1, *linear.output_sizes(sizes, kernel.shape), matrix.shape[1]])


def _per_position(linear: Linear, x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """Compute a 1x1 convolution as one matrix product over all the positions."""
    if max(linear.strides) > 1:
        x = x[(slice(None), *(slice(None, None, stride) for stride in linear.strides))]
    rows = tf.matmul(tf.reshape(x, [-1, matrix.shape[0]]), matrix)
    if x.shape[1:].is_fully_defined():
        return tf.reshape(rows, [-1, *x.shape[1:-1], matrix.shape[1]])
    return tf.reshape(rows, tf.concat([tf.shape(x)[:-1], matrix.shape[1:]], 0))


def _with_input_gradient(
    input_gradient: Callable[..., tf.Tensor], linear: Linear, x: tf.Tensor, kernel: tf.Tensor
) -> tf.Tensor:
    """Run a stock convolution, but get its input's gradient from `input_gradient`."""

    def forward() -> list[tf.Tensor]:
        return [linear(tf.stop_gradient(x), tf.stop_gradient(kernel))]

    def backward(_: object, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        stock = _KERNEL_GRADIENTS[linear.kind]
        d_kernel = stock(x, kernel.shape, gradients[0], [1, *linear.strides, 1], "SAME")
        return [input_gradient(linear, gradients[0], kernel), d_kernel]

    return with_gradient(forward, backward, [x, kernel])[0]


def _gradient_by_reversal(linear: Linear, upstream: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """At stride 1, the input's gradient is the same convolution with the kernel reversed."""
    turned = tf.reverse(kernel, [0, 1])
    return linear(upstream, tf.linalg.matrix_transpose(turned) if linear.kind == "conv" else turned)


def _gradient_by_blocks(linear: Linear, upstream: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Compute the input's gradient for a depthwise convolution of stride 2."""
    return run_in_passes(_spread_over_blocks, upstream, kernel, kernel.shape[0], kernel.shape[1])


def _spread_over_blocks(run: Run, upstream: tf.Tensor, kernel: tf.Tensor, *sizes: int) -> tf.Tensor:
    """At stride 2, each 2x2 block of the input gets its gradient from 2x2 blocks of the kernel."""
    blocks = [(size + 1) // 2 for size in sizes]
    leads = [(size - 2) // 2 for size in sizes]  # the padding before the input
    around_kernel = [[lead % 2, 1 - lead % 2] for lead in leads]
    behind = [(lead + 1) // 2 for lead in leads]
    around = [[count - 1 - after, after] for count, after in zip(blocks, behind, strict=True)]
    padded = tf.pad(upstream, [[0, 0], *around, [0, 0]])
    taps = tf.pad(kernel[..., 0], [*around_kernel, [0, 0]])
    batch, height, width, channels = tf.unstack(tf.shape(upstream), 4)
    spread = run(_block_products, padded, taps, *blocks)
    return tf.reshape(spread, [batch, 2 * height, 2 * width, channels])


def _block_products(padded: tf.Tensor, taps: tf.Tensor, rows: int, columns: int) -> tf.Tensor:
    """Sum the products of the shifted gradient and the kernel's blocks.

    The result is [batch, row of blocks, row in the block, column of blocks, column in it, channel].
    """
    height, width = tf.shape(padded)[1] - rows + 1, tf.shape(padded)[2] - columns + 1

    def product(row: int, column: int) -> tf.Tensor:
        top, left = rows - 1 - row, columns - 1 - column
        shifted = padded[:, top : top + height, None, left : left + width, None]
        return shifted * taps[2 * row : 2 * row + 2, None, 2 * column : 2 * column + 2]

    products = itertools.starmap(product, itertools.product(range(rows), range(columns)))
    return functools.reduce(tf.add, products)
