"""A model's decisions stay in integers, and are those that NumPy makes of the same values."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import chain, forks_workers, function_model

import kqat

pytestmark = forks_workers

# Whole numbers that fill an 8-bit grid, so that nothing is rounded on the way in.
X = np.float32(np.random.default_rng(0).permutation(256).reshape(32, 8) - 128)
LIMITS = np.float32(np.arange(8) * 20 - 70)
ORDER = np.argsort(-X, 1)
ops = keras.ops

STEPS = {
    "tf argmax": (lambda x: tf.argmax(x, -1), X.argmax(1)),
    "keras argmax": (lambda x: ops.argmax(x, -1), X.argmax(1)),
    "keras argmin, kept": (lambda x: ops.argmin(x, 1, keepdims=True), X.argmin(1, keepdims=True)),
    "top indices": (lambda x: ops.top_k(x, 3)[1], ORDER[:, :3]),
    "top values": (lambda x: ops.top_k(x, 3)[0], -np.sort(-X, 1)[:, :3]),
    "threshold on a code": (lambda x: x >= 5, X >= 5),
    "threshold first": (lambda x: tf.less(5.0, x), X > 5),
    "thresholds": (lambda x: x > LIMITS, X > LIMITS),
    "two tensors": (lambda x: x[:, :4] > x[:, 4:], X[:, :4] > X[:, 4:]),
    "one-hot": (lambda x: ops.one_hot(ops.argmax(x, -1), 8), np.eye(8)[X.argmax(1)]),
    "one-hot on an inner axis": (
        lambda x: tf.one_hot(ops.top_k(x, 2)[1], 8, axis=1),
        np.eye(8)[ORDER[:, :2]].swapaxes(1, 2),
    ),
    "uint8": (lambda x: tf.cast(x + 128, tf.uint8), np.uint8(X + 128)),
    "rounded": (lambda x: tf.cast(tf.round(x / 13), tf.int32), np.round(X / 13)),
    "compared as uint8": (lambda x: tf.cast(tf.abs(x), tf.uint8) > 99, np.abs(X) > 99),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_last_step(name, tmp_path):
    (function, expected), path = STEPS[name], tmp_path / "q.tflite"
    q = kqat.quantize_model(function_model(function, X))
    kqat.calibrate(q, X, "minmax")
    kqat.export(q, path, batch_size=None)
    assert kqat.inspect(path).integer_only and kqat.verify(q, path, X).ok
    for found in (q(X), q(X, training=True), kqat.TFLiteModel(path).predict(X)):
        np.testing.assert_allclose(np.float64(found), expected, atol=1e-4)


def test_a_model_that_ends_in_one_saves_and_loads(K, tmp_path):
    top = K.layers.Lambda(lambda x: tf.cast(tf.math.top_k(x, 2).values + 128, tf.uint8), (2,))
    q = kqat.quantize_model(chain(K, top, shape=(8,)), calibration_data=X)
    q.save(tmp_path / "q.keras")
    assert np.array_equal(K.models.load_model(tmp_path / "q.keras")(X), q(X))


def test_ids_are_not_made_from_rounded_values():
    table = np.float32(np.arange(1000) % 2)
    look_up = keras.layers.Lambda(lambda x: tf.gather(table, tf.cast(x * 999, tf.int32)))
    with pytest.raises(kqat.KqatError, match="takes ids or categories from computed real values"):
        kqat.quantize_model(chain(keras, keras.layers.Dense(4, "sigmoid"), look_up, shape=(8,)))
    # Before the first kernel, nothing needs to be rounded.
    x, model = np.float32(np.linspace(0, 1, 400).reshape(-1, 8)), chain(keras, look_up, shape=(8,))
    np.testing.assert_allclose(kqat.quantize_model(model, calibration_data=x)(x), model(x), 0, 0.01)


@pytest.mark.parametrize("target", ["litert", "micro", "onnxruntime"])
def test_an_index_is_divided_into_a_row_and_a_column(target, tmp_path):
    def peak(heat):
        at = tf.argmax(tf.reshape(heat, (-1, 35)), -1, tf.int32)
        return tf.stack([at // 7, at % 7, (at - 9) // 4, (at - 9) % 4], -1)

    at, x = np.arange(35), np.float32(np.eye(35).reshape(35, 5, 7))
    q = kqat.quantize_model(function_model(peak, x), calibration_data=x, target=target)
    is_onnx = target == "onnxruntime"
    kqat.export(q, path := tmp_path / ("q.onnx" if is_onnx else "q.tflite"))
    found = (kqat.ONNXModel if is_onnx else kqat.TFLiteModel)(path).predict(x)
    assert np.array_equal(found, np.c_[at // 7, at % 7, (at - 9) // 4, (at - 9) % 4])
