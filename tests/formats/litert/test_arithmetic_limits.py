"""Export neither crashes nor writes a wrong file when numbers or sizes are extreme."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    accepts_loss,
    assert_verified,
    calibrated,
    chain,
    classifier,
    decibels,
    forks_workers,
    function_model,
    graph,
    noise,
)

import kqat

pytestmark = forks_workers

L = keras.layers


def test_weights_that_have_blown_up(path):
    q = calibrated(classifier(keras))
    q.get_layer("conv").kernel.assign(q.get_layer("conv").kernel * 1e20)
    with pytest.raises(kqat.KqatError, match="diverged at layer 'conv'"):
        kqat.export(q, path)


def test_a_range_that_is_not_finite(path):
    q = calibrated(classifier(keras))
    q.get_layer("head").grid_at(0).set_range(np.array([-1, np.inf]), np.ones(2))
    with pytest.raises(kqat.KqatError, match="diverged at layer 'head'"):
        kqat.export(q, path)


def test_a_shared_range_that_the_weights_have_outrun(path):
    def body(x):
        return L.Concatenate()(
            [L.Activation("hard_swish", name="swish")(L.Dense(2, name="d")(x)), x]
        )

    q = calibrated(graph(keras, body, (4,)))
    q.get_layer("d").kernel.assign(q.get_layer("d").kernel * 1e8)
    with pytest.raises(kqat.KqatError, match=r"'swish' has a range.*diverged"):
        kqat.export(q, path)


@pytest.mark.parametrize("function", [tf.nn.softmax, tf.nn.log_softmax])
def test_logits_that_have_died_out(function, path):
    x = noise(8, 5) * 1e-12
    assert_verified(kqat.quantize_model(function_model(function, x), calibration_data=x), path, x)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("size", [400, 1e5, 1e8])
def test_a_tanh_of_huge_values(bits, size, path):
    x = noise(8, 64) * size
    q = kqat.quantize_model(function_model(tf.tanh, x), calibration_data=x, bits=(8, bits))
    assert_verified(q, path, x)


def test_a_normalization_of_values_far_below_its_epsilon(path):
    x, model = noise(8, 64) * 1e-9, chain(keras, L.LayerNormalization(), shape=(64,))
    assert_verified(kqat.quantize_model(model, calibration_data=x), path, x)


def test_a_dense_with_so_many_inputs_that_full_codes_would_overflow(path):
    x = np.float32([[0], [0.5], [1]]) * np.ones(100_000, "f")
    model = chain(keras, L.Dense(2, kernel_initializer="ones"), shape=x.shape[1:])
    q = kqat.quantize_model(model, calibration_data=x)
    assert_verified(q, path, x)
    np.testing.assert_allclose(kqat.TFLiteModel(path).predict(x), model(x), atol=1e5 / 100)


@pytest.mark.parametrize("reduce", [tf.reduce_mean, tf.reduce_sum])
def test_many_16_bit_values_add_up_right(reduce, path):
    x = np.float32([-1, 0.25, 1]).reshape(3, 1, 1, 1) * np.ones((300, 300, 2), "f")
    model = function_model(lambda x: reduce(x, [1, 2]), x)
    kqat.export(kqat.quantize_model(model, calibration_data=x, bits=(8, 16)), path)
    np.testing.assert_allclose(kqat.TFLiteModel(path).predict(x), model(x), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "shape", "bits"),
    [
        (lambda x: tf.nn.avg_pool2d(x, 300, 300, "VALID"), (300, 300, 1), 16),
        (lambda x: tf.matmul(x, x, transpose_b=True), (1, 140_000), 8),
    ],
)
@accepts_loss
def test_other_sums_that_could_overflow_are_refused(function, shape, bits, path):
    x = noise(2, *shape)
    q = kqat.quantize_model(function_model(function, x), calibration_data=x, bits=(8, bits))
    with pytest.raises(kqat.KqatError, match="32 bits could overflow"):
        kqat.export(q, path)


def test_a_square_that_is_joined_with_its_root_gets_a_finite_grid(tmp_path):
    x = noise(16, 4) * 300
    model = function_model(lambda x: tf.concat([x * x, x], -1), x)
    q = kqat.quantize_model(model, calibration_data=x)
    kqat.export(q, tmp_path / "q.tflite")
    assert decibels(model(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 30
