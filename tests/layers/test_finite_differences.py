"""A float layer that has no gradient gets estimated slopes, where the search needs them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import chain, decibels, images

import kqat
from kqat.layers.finite_differences import with_estimated_gradient


def pasted(x):
    """Its first two columns are twice its last two. TensorFlow has no gradient for it."""
    return keras.ops.slice_update(x, (0, 0), 2 * x[:, -2:])


def around(function):
    L = keras.layers
    keras.utils.set_random_seed(0)
    middle = L.Lambda(function, output_shape=(6,), name="kept")
    return chain(keras, L.Dense(6, name="first"), middle, L.Dense(3), shape=(6,))


def test_a_skipped_layer_needs_a_gradient_only_where_the_float_model_does():
    model, x, rules = around(pasted), images(64, (6,)), [kqat.Rule("kept", skip=True)]
    q = kqat.auto_quantize(model, x, rules=rules, steps=2)
    assert decibels(model(x), q(x)) > 30 and kqat.compare(model, q, x).ok
    for network in (model, q):
        with tf.GradientTape() as tape:
            y = network(x, training=True)
        with pytest.raises(LookupError):
            tape.gradient(y, network.trainable_weights)


@pytest.mark.parametrize("size", [6, 400])
def test_estimated_slopes_are_exact_for_few_values_and_of_the_right_size_for_many(size):
    x, upstream = (tf.constant(images(8, (size,), seed)) for seed in range(2))
    with tf.GradientTape() as tape:
        tape.watch(x)
        (y,) = with_estimated_gradient(lambda operands: [pasted(operands[0])], [x])
    found, expected = tape.gradient(y, x, upstream), upstream.numpy()
    expected[:, -2:] += 2 * expected[:, :2]
    expected[:, :2] = 0
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(expected), rel=0.15)
    assert size > 16 or decibels(expected, found) > 60
