"""A layer that is kept in float is right in the file, and all around it stays integer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    as_layer,
    assert_file_keeps,
    assert_verified,
    calibrated,
    chain,
    compiled,
    data_for,
    decibels,
    file_predictions,
    forks_workers,
    graph,
    labels,
    noise,
    sensor,
    slow_on_tf_keras,
)

import kqat
from kqat.formats.litert.lowerings import float_layers

pytestmark = forks_workers

L = keras.layers
SKIP = [kqat.Rule("odd", skip=True)]


@slow_on_tf_keras
def test_a_skipped_layer_is_the_only_float_island(K, path):
    L = K.layers
    model = chain(
        K, L.Dense(4, name="a"), L.LSTM(3, name="lstm"), L.Dense(2, name="b"), shape=(5, 3)
    )
    q = calibrated(model, rules=[kqat.Rule("lstm", skip=True)])
    first, second, *island, last_but_one, last = assert_verified(q, path).operators
    kinds = [op.kind for op in (first, second, last_but_one, last)]
    assert kinds == ["FULLY_CONNECTED", "DEQUANTIZE", "QUANTIZE", "FULLY_CONNECTED"]
    assert island and not any(t.is_float for op in (first, last) for t in op.tensors)
    x = data_for(model)
    assert decibels(model(x), kqat.TFLiteModel(path).predict(x)) > 28
    assert compiled(q).fit(x, labels() % 2, verbose=0).history["loss"][0] > 0
    assert "kept in float: lstm" in kqat.summary(q)


@pytest.mark.parametrize("batch_size", [1, None])
def test_many_inputs_and_outputs_keep_their_order(batch_size, tmp_path):
    def mixed(parts):
        values, indices = tf.math.top_k(parts[0], 2)
        shifted = [part * 2 + index for index, part in enumerate(parts)]
        return [values, indices, parts[3], *shifted, shifted[0]]

    def body(x):
        return as_layer(mixed, "odd")([L.Dense(4)(x) for _ in range(12)])

    model, x, path = graph(keras, body, (6,)), noise(16, 6), tmp_path / "q.tflite"
    q = kqat.quantize_model(model, calibration_data=x, rules=SKIP)
    kqat.export(q, path, batch_size=batch_size)
    for expected, found in zip(q(x), kqat.TFLiteModel(path).predict(x), strict=True):
        assert decibels(expected, found) > 30


def test_export_checks_each_float_layer_against_the_model(monkeypatch, tmp_path):
    def shuffled(content, in_order=float_layers._in_order):
        file = in_order(content)
        file.main.outputs.reverse()
        return file

    model, x = graph(keras, as_layer(lambda x: [x * 2, -x], "odd"), (6,)), noise(8, 6)
    q = kqat.quantize_model(model, calibration_data=x, rules=SKIP)
    monkeypatch.setattr(float_layers, "_in_order", shuffled)
    with pytest.raises(kqat.KqatError, match=r"'odd'.*gives other results"):
        kqat.export(q, tmp_path / "q.tflite", io_dtype="float32")


@pytest.mark.parametrize("name", ["Softmax", "Identity"])
def test_a_layer_that_takes_a_mask_or_does_nothing(K, name, tmp_path):
    layers = K.layers.Dense(4), getattr(K.layers, name)(name="odd"), K.layers.Dense(2)
    model, x = chain(K, *layers, shape=(3,)), noise(8, 3)
    q = kqat.quantize_model(model, calibration_data=x, rules=SKIP)
    assert decibels(model(x), file_predictions(q, x, tmp_path)) > 25


def test_a_skipped_first_and_last_layer_work_on_floats(tmp_path):
    (model, x), path = sensor(), tmp_path / "q.tflite"
    rules = [kqat.Rule("norm", skip=True), kqat.Rule("head", skip=True)]
    q = assert_file_keeps(model, x, 28, tmp_path, rules=rules)
    assert len(np.unique(kqat.TFLiteModel(path).predict(x))) > 200
    expected = kqat.TFLiteModel(path).predict(x)
    kqat.export(q, path)
    assert np.array_equal(kqat.TFLiteModel(path).predict(x), expected)
    kqat.export(q, path, io_dtype="int8")
    facts = kqat.inspect(path)
    assert facts.inputs[0]["dtype"] == facts.outputs[0]["dtype"] == "int8"
    report = kqat.verify(q, path, x)
    assert report.is_the_model and not report.ok  # those ports lose the small features


def test_a_skipped_embedding_gets_its_ids_whole(tmp_path):
    model = chain(keras, L.Embedding(1000, 4, name="words"), L.Dense(3), shape=(5,))
    ids = np.float32(np.random.default_rng(0).integers(0, 1000, (16, 5)))
    assert_file_keeps(model, ids, 28, tmp_path, rules=[kqat.Rule("words", skip=True)])
