"""Padding and flags are decided as in float, in `q` and in the default file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    chain,
    decibels,
    disturbed,
    forks_workers,
    function_model,
    noise,
    slow_on_tf_keras,
)

import kqat

pytestmark = [forks_workers, pytest.mark.filterwarnings("ignore:.*does not support masking")]

ROWS = np.arange(70)
SQUARES = np.arange(7, dtype="int32") ** 2


# A category, a rating, a debt that is mostly none, and an age that is sometimes missing.
TABLE = np.float32(
    np.transpose([ROWS % 7, 1 + ROWS % 5, (ROWS % 3) * 10.0 ** (ROWS % 6 - 2), 20 + ROWS])
)
TABLE[::9, 3] = -999


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_decisions_on_the_columns_of_one_input(suffix, tmp_path):
    def decide(x):
        flags = [x[:, 1:2] >= 3, tf.cast(x[:, 2:3], tf.bool), x[:, 3:] == -999]
        square = tf.gather(SQUARES, tf.cast(x[:, :1], tf.int32))
        return tf.concat([square, *(tf.cast(flag, tf.int32) for flag in flags)], 1)

    model, path = function_model(decide, TABLE), tmp_path / f"q{suffix}"
    q = kqat.quantize_model(model, calibration_data=TABLE)
    kqat.export(q, path)
    file = (kqat.TFLiteModel if suffix == ".tflite" else kqat.ONNXModel)(path)
    expected = np.c_[(ROWS % 7) ** 2, ROWS % 5 >= 2, ROWS % 3 > 0, ROWS % 9 == 0]
    for found in (q(TABLE), q(TABLE, training=True), file.predict(TABLE)):
        np.testing.assert_array_equal(found, expected)
    assert kqat.verify(q, path, TABLE).ok
    with pytest.raises(kqat.KqatError, match="needs the exact values"):
        kqat.export(q, path, io_dtype="int8")


def test_integers_that_were_cast_to_floats_are_compared_as_integers(tmp_path):
    years = np.int32(1900 + 2 * ROWS + 1000 * (ROWS % 2))[:, None]

    def decide(x):
        x = tf.cast(x, tf.float32)
        return tf.concat([x > 1999.5, x == 1904, x <= 1908], 1)

    model = chain(keras, keras.layers.Lambda(decide), shape=(1,), dtype="int32")
    kqat.export(kqat.quantize_model(model, calibration_data=years), tmp_path / "q.tflite")
    found = kqat.TFLiteModel(tmp_path / "q.tflite").predict(years)
    np.testing.assert_array_equal(found, np.c_[years > 1999, years == 1904, years < 1909])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.one_hot(tf.cast(x[:, 1] - 1, tf.int32), 5),
        lambda x: tf.where(2 * x == 6, 0.0, x),
    ],
    ids=["category", "equality"],
)
def test_a_decision_on_computed_values_is_refused_and_skipping_mends_that(function):
    copy = keras.layers.Dense(4, kernel_initializer="identity")
    model = chain(keras, copy, keras.layers.Lambda(function), shape=(4,))
    with pytest.raises(kqat.KqatError, match="skip=True"):
        kqat.quantize_model(model, calibration_data=TABLE)
    rules = [kqat.Rule(layer.name, skip=True) for layer in model.layers[-2:]]
    q = kqat.quantize_model(model, calibration_data=TABLE, rules=rules)
    np.testing.assert_array_equal(q(TABLE), model(TABLE))


def port_type(path):
    return kqat.inspect(path).inputs[0]["dtype"]


def padded(K, value):
    model = chain(K, K.layers.Masking(value), K.layers.GRU(4), shape=(6, 3))
    x = noise(16, 6, 3)
    x[::2, 4:] = value
    return disturbed(model), x


@pytest.mark.parametrize("value", [0.0, -1.5])
@slow_on_tf_keras
def test_a_frame_near_the_padding_is_not_padding(K, value, tmp_path):
    (model, x), path = padded(K, value), tmp_path / "q.tflite"
    x[:, 2:4] = value + 1e-4 * x[:, :2]
    q = kqat.quantize_model(model, calibration_data=x, target="micro")
    q.save(tmp_path / "q.keras")
    kqat.export(K.models.load_model(tmp_path / "q.keras"), path, streaming=K is keras)
    assert port_type(path) == "float32" and kqat.verify(q, path, x).ok
    assert decibels(model(x), q(x)) > 30
    assert decibels(model(x), kqat.TFLiteModel(path).predict(x)) > 30


def test_the_input_stays_integer_until_the_data_has_a_quiet_frame(tmp_path):
    (model, x), path = padded(keras, 0.0), tmp_path / "q.tflite"
    q = kqat.quantize_model(model, calibration_data=x, target="micro")
    kqat.export(q, path)
    assert kqat.inspect(path).integer_only and kqat.verify(q, path, x).ok
    assert decibels(model(x), kqat.TFLiteModel(path).predict(x)) > 30
    x[:, 3] *= 1e-6
    assert decibels(model(x), q(x)) > 30
    q(x, training=True)
    kqat.export(q, path)
    assert port_type(path) == "float32"
