"""Normalizations stay accurate when the rows' sizes differ widely."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_file_keeps, chain, disturbed, forks_workers, function_model, noise

import kqat

pytestmark = forks_workers

L = keras.layers


def by_hand(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred / tf.sqrt(tf.reduce_mean(centred**2, -1, keepdims=True) + 1e-6)


NORMS = {
    "layer": lambda x: chain(keras, L.LayerNormalization(), shape=x.shape[1:]),
    "group": lambda x: chain(keras, L.GroupNormalization(4), shape=x.shape[1:]),
    "root mean square": lambda x: chain(keras, L.RMSNormalization(), shape=x.shape[1:]),
    "by hand": lambda x: function_model(by_hand, x),
}


@pytest.mark.parametrize("name", NORMS)
def test_beside_one_huge_value_and_one_huge_example(name, tmp_path):
    x = noise(8, 6, 32)
    x[:4, 0, 0] = 400
    x[0] = 100 * noise(6, 32)
    assert_file_keeps(disturbed(NORMS[name](x)), x, 38, tmp_path, bits=(8, 16))


def test_a_row_of_zeros_widens_no_range(tmp_path):
    x = noise(8, 6, 32)
    x[:, -1] = 0
    model = chain(keras, L.LayerNormalization(epsilon=1e-12), shape=(6, 32))
    assert_file_keeps(model, x, 33, tmp_path)


def test_the_factor_is_right_over_the_whole_range_of_16_bits(tmp_path):
    """Rows that are 4,000 times apart in size would overflow a plain product's rescaling."""
    signs = np.sign(noise(13, 64))
    x = np.float32(signs * np.minimum(2.0 ** np.arange(3, 16), 32767)[:, None])
    model = function_model(lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True)), x)
    kqat.export(kqat.quantize_model(model, calibration_data=x, bits=(8, 16)), tmp_path / "q.tflite")
    errors = np.abs(kqat.TFLiteModel(tmp_path / "q.tflite").predict(x) - signs).max(1)
    # The factor of the row of size 2^k has 2^(18 - k) codes.
    assert np.all(errors < 0.003 + 2.0 ** (np.arange(3, 16) - 18))
