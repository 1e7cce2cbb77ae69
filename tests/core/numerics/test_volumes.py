"""A 3-D convolution is right, also as a product of patches and a matrix."""

import numpy as np
import tensorflow as tf
from support import noise

from kqat.core.numerics.linear import Linear


def test_the_patches_of_a_volume_give_its_convolution():
    x, kernel = noise(2, 5, 4, 4, 3), tf.constant(noise(3, 2, 2, 3, 4))
    linear = Linear("conv", (2, 1, 2), (1, 1, 1), "SAME")
    expected = tf.nn.conv3d(x, kernel, (1, 2, 1, 2, 1), "SAME")
    np.testing.assert_allclose(linear(tf.constant(x), kernel), expected, atol=1e-5)
    products = linear.patches(x, kernel.shape)[0] @ linear.as_matrix(kernel)
    np.testing.assert_allclose(products, tf.reshape(expected, products.shape), atol=1e-5)
