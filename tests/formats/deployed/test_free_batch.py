"""A file with a free batch is right at every size, or is refused."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_verified,
    calibrated,
    chain,
    decibels,
    forks_workers,
    function_model,
    noise,
    operators,
)

import kqat

pytestmark = forks_workers


def test_a_free_batch_may_be_read_from_a_float_input(path):
    q = calibrated(chain(tf.keras, tf.keras.layers.Conv2DTranspose(2, 2, 2)))
    assert_verified(q, path, io_dtype="float32", batch_size=None)
    assert "SHAPE" in operators(path)


def count(x):
    return tf.shape(x)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - tf.reduce_mean(x[:4], 0),
        lambda x: x - tf.reduce_mean(x[-50:], 0),
        lambda x: x - tf.reduce_mean(x[::5], 0),
        lambda x: tf.slice(x, [0, 0], [tf.minimum(count(x), 8), -1]),
        lambda x: x * tf.cast(count(x) // 4 + 1, tf.float32),
        lambda x: x * (np.float32([1, 2, 3, 4]) / tf.cast(count(x), tf.float32)),
        lambda x: tf.nn.max_pool1d(x[None], 4, 4, "SAME")[0],
    ],
)
def test_a_free_batch_that_would_be_wrong_at_some_size_is_refused(function, path):
    x = noise(16, 4)
    q = kqat.quantize_model(function_model(function, x), calibration_data=x)
    with pytest.raises(kqat.KqatError, match="fixed batch_size"):
        kqat.export(q, path, batch_size=None)
    assert_verified(q, path, x, batch_size=16)


def test_a_free_batch_is_right_far_from_the_sizes_that_were_tried(path):
    def function(x):
        token = tf.broadcast_to(np.float32([[1, 0, -1, 2]]), [count(x), 4])
        return tf.concat([token, x[: count(x)] - tf.reduce_mean(x, 0) - x[0]], 1)

    x = noise(30, 4)
    q = kqat.quantize_model(function_model(function, x), calibration_data=x)
    kqat.export(q, path, batch_size=None)
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 35
