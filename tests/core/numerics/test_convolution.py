import numpy as np
import pytest
import tensorflow as tf
from support import images

from kqat.core.numerics.convolution import convolve
from kqat.core.numerics.linear import Linear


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

    def with_gradients(function, x, kernel):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = tf.sin(function(x, kernel))
        return [y, *tape.gradient(y, [x, kernel])]

    operands = images(2, (8, 6, 4)), images(1, kernel_shape)[0]
    specs = [tf.TensorSpec([None, *sizes, 4]), tf.TensorSpec(kernel_shape)]
    ours = tf.function(lambda x, w: with_gradients(lambda *a: convolve(linear, *a), x, w), specs)
    theirs = with_gradients(
        lambda x, w: stock(x, w, [1, stride, stride, 1], "SAME"), *map(tf.constant, operands)
    )
    for actual, expected in zip(ours(*operands), theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
