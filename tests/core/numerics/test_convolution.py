"""The faster forms of a convolution give the values and the gradients of TensorFlow's own."""

import pytest
import tensorflow as tf
from core.numerics.reference import with_gradients
from support import decibels, noise, quick

from kqat.core.numerics.convolution import convolve, convolve_fixed
from kqat.core.numerics.linear import Linear


@quick
@pytest.mark.parametrize(
    ("kind", "stride", "kernel_shape"),
    [
        ("conv", 1, (1, 1, 4, 3)),
        ("conv", 2, (1, 1, 4, 3)),
        ("conv", 1, (3, 5, 4, 3)),
        ("conv", 1, (2, 3, 4, 3)),
        ("depthwise", 1, (5, 3, 4, 1)),
        ("depthwise", 1, (3, 3, 4, 2)),
        ("depthwise", 2, (3, 5, 4, 1)),
        ("depthwise", 2, (7, 3, 4, 1)),
    ],
)
@pytest.mark.parametrize("sizes", [(8, 6), (None, None)], ids=str)
def test_values_and_gradients_are_tensorflow_s(kind, stride, kernel_shape, sizes):
    stock = tf.nn.conv2d if kind == "conv" else tf.nn.depthwise_conv2d
    linear = Linear(kind, (stride, stride), (1, 1), "SAME")
    operands = noise(2, 8, 6, 4), noise(*kernel_shape)
    specs = [tf.TensorSpec([None, *sizes, 4]), tf.TensorSpec(kernel_shape)]
    ours = tf.function(lambda x, w: with_gradients(lambda *a: convolve(linear, *a), x, w), specs)
    theirs = with_gradients(lambda x, w: stock(x, w, [1, stride, stride, 1], "SAME"), *operands)
    assert_alike(theirs, ours(*operands))


@pytest.mark.parametrize(
    ("linear", "shape", "kernel_shape"),
    [
        (Linear("conv", (1, 1), (1, 1), "SAME"), (3, 2, 2, 4), (3, 3, 4, 32)),
        (Linear("conv", (2, 1), (1, 1), "SAME"), (3, 3, 2, 4), (2, 3, 4, 48)),
        (Linear("conv", (1,), (2,), "VALID"), (3, 5, 4), (2, 4, 40)),
        (Linear("depthwise", (2, 2), (1, 1), "SAME"), (4, 64, 64, 16), (3, 3, 16, 1)),
    ],
)
def test_few_positions_a_large_input_and_a_fixed_kernel(linear, shape, kernel_shape):
    x, kernel = noise(*shape), noise(*kernel_shape)
    expected = with_gradients(linear, x, kernel)
    assert_alike(expected, with_gradients(lambda *both: convolve(linear, *both), x, kernel))
    fixed = with_gradients(lambda x: convolve_fixed(linear, x, tf.constant(kernel)), x)
    assert_alike(expected[:2], fixed)


def assert_alike(expected, found):
    assert min(map(decibels, expected, found)) > 100
