"""An error advises keeping a layer in float only if a file could then hold it."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import as_layer, chain, decibels, noise

import kqat

L = keras.layers
SKIP = [kqat.Rule("odd", skip=True)]


def branching(K):
    class ByValue(K.layers.Layer):
        def call(self, x):
            return x if tf.reduce_sum(x) > 0 else -x

        def compute_output_shape(self, shape):
            return shape

    sums = K.layers.Lambda(lambda x: tf.cumsum(x, 1))
    return chain(K, K.layers.Dense(4), ByValue(name="odd"), sums, shape=(3,))


def test_a_layer_that_runs_only_eagerly_is_refused_even_in_float():
    model = branching(keras)  # Keras 3 does not turn Python's branches into a graph's
    with pytest.raises(kqat.KqatError, match="in float would not help"):
        kqat.quantize_model(model)
    with pytest.raises(kqat.KqatError, match="No file can hold layer 'odd'"):
        kqat.quantize_model(model, rules=[*SKIP, kqat.Rule("lambda*", skip=True)])


def test_the_advice_names_all_that_it_takes_and_works(tmp_path):
    model, x = branching(tf_keras), noise(8, 3)
    with pytest.raises(kqat.KqatError, match="skip=True") as caught:
        kqat.quantize_model(model)
    rules = eval(re.search(r"rules=(\[.*\])", str(caught.value))[1])
    assert len(rules) == 2
    kqat.export(kqat.quantize_model(model, calibration_data=x, rules=rules), tmp_path / "q.tflite")
    assert decibels(model(x[:1]), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x[:1])) > 25


def sorted_in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.sort, [x], tf.float32), x.shape)


def test_what_no_file_can_hold_is_neither_advised_nor_accepted():
    model = chain(keras, as_layer(sorted_in_python, "odd"), shape=(4,))
    with pytest.raises(kqat.KqatError, match="would not help") as caught:
        kqat.quantize_model(model)
    assert "skip=True" not in str(caught.value)
    with pytest.raises(kqat.KqatError, match="No file can hold layer 'odd'"):
        kqat.quantize_model(model, rules=SKIP)


def test_a_layer_that_only_a_graph_can_hold(tmp_path):
    model = chain(keras, L.Lambda(tf.linalg.det, name="odd"), shape=(2, 2, 2))
    with pytest.raises(kqat.KqatError, match=r"only for a \.pb file.*lacks MatrixDeterminant"):
        kqat.quantize_model(model)
    with pytest.raises(kqat.KqatError, match=r"No \.tflite file can hold"):
        kqat.quantize_model(model, rules=SKIP, target="litert")
    with pytest.warns(UserWarning, match=r"to \.pb, but not to \.tflite"):
        q = kqat.quantize_model(model, calibration_data=noise(4, 2, 2, 2), rules=SKIP)
    kqat.export(q, tmp_path / "q.pb")
    assert b"MatrixDeterminant" in (tmp_path / "q.pb").read_bytes()


def test_no_skip_is_advised_for_a_target_without_floats():
    model = chain(keras, as_layer(lambda x: tf.cumsum(x, 1), "odd"), shape=(4,))
    with pytest.raises(kqat.KqatError, match="would not help") as caught:
        kqat.quantize_model(model, target="ethos-u")
    assert "skip=True" not in str(caught.value)
