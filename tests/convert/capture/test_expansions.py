"""Operators with no integer kernel of their own are captured as others that have one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    chain,
    decibels,
    disturbed,
    file_predictions,
    forks_workers,
    function_model,
    images,
    noise,
)

import kqat

pytestmark = forks_workers

L = keras.layers


def assert_integer_only(model, x, folder):
    q = kqat.quantize_model(model, calibration_data=x)
    assert decibels(model(x), file_predictions(q, x, folder)) > 28
    assert kqat.inspect(folder / "q.tflite").integer_only and kqat.verify(q, folder / "q.tflite", x)
    return q


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integers_go_into_a_dense(K, dtype, tmp_path):
    model = chain(K, K.layers.Dense(4), shape=(8,), dtype=dtype)
    assert_integer_only(model, np.abs(20 * noise(16, 8)).astype(dtype), tmp_path)


@pytest.mark.parametrize(
    "ramp",
    [lambda: tf.linspace(0.0, 1.0, 8), lambda: tf.sort(tf.range(8.0), direction="DESCENDING")],
)
def test_any_arithmetic_on_constants_is_a_constant(ramp, tmp_path):
    x = noise(16, 8)
    assert_integer_only(function_model(lambda x: x + ramp(), x), x, tmp_path)


@pytest.mark.parametrize(
    ("sizes", "strides", "rates", "padding"),
    [
        ((2, 3), (2, 3), (1, 1), "VALID"),
        ((3, 3), (3, 3), (1, 1), "SAME"),
        ((3, 2), (2, 1), (1, 2), "SAME"),
    ],
)
def test_patches(sizes, strides, rates, padding, tmp_path):
    options, x = [[1, *pair, 1] for pair in (sizes, strides, rates)], images(4)
    model = function_model(lambda x: tf.image.extract_patches(x, *options, padding), x)
    assert_integer_only(model, x, tmp_path)


def test_a_saved_model_is_quantized_and_trained_as_a_backbone(K, tmp_path):
    layers = K.layers
    stem = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Activation("swish")]
    stem += [layers.DepthwiseConv2D(2, depth_multiplier=2), layers.BatchNormalization()]
    disturbed(chain(K, *stem, layers.GlobalAveragePooling2D())).export(str(tmp_path / "saved"))
    model = chain(keras, L.TFSMLayer(tmp_path / "saved"), L.Dense(5))
    q = assert_integer_only(model, images(), tmp_path)
    assert kqat.inspect(tmp_path / "q.tflite").operators["DEPTHWISE_CONV_2D"] == 1
    kernels = [weight for weight in q.trainable_weights if len(weight.shape) == 4]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(q(images(), training=True) ** 2)
    assert [np.any(gradient) for gradient in tape.gradient(loss, kernels)] == [True, True]
