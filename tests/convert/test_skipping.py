"""A skipped layer is right in the file, and an error advises a skip only if that would work."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import chain, decibels, graph, images, noise

import kqat
from kqat.formats.litert import islands
from kqat.layers.secants import with_secants

L = keras.layers
SKIP = [kqat.Rule("odd", skip=True)]


def odd(function, name="odd"):
    class Function(L.Layer):
        def call(self, x):
            return function(x)

    return Function(name=name)


def sorted_in_python(x):
    return tf.ensure_shape(tf.numpy_function(np.sort, [x], tf.float32), x.shape)


@pytest.mark.parametrize("batch_size", [1, None])
def test_many_inputs_and_outputs_keep_their_order(batch_size, tmp_path):
    def mixed(parts):
        values, indices = tf.math.top_k(parts[0], 2)
        shifted = [part * 2 + index for index, part in enumerate(parts)]
        return [values, indices, parts[3], *shifted, shifted[0]]

    def body(x):
        return odd(mixed)([L.Dense(4)(x) for _ in range(12)])

    model, x, path = graph(keras, body, (6,)), noise(16, 6), tmp_path / "q.tflite"
    q = kqat.quantize_model(model, calibration_data=x, rules=SKIP)
    kqat.export(q, path, batch_size=batch_size)
    for expected, found in zip(q(x), kqat.TFLiteModel(path).predict(x), strict=True):
        assert decibels(expected, found) > 30


def test_export_checks_each_float_layer_against_the_model(monkeypatch, tmp_path):
    def shuffled(content, in_order=islands._in_order):
        file = in_order(content)
        file.main.outputs.reverse()
        return file

    model, x = graph(keras, odd(lambda x: [x * 2, -x]), (6,)), noise(8, 6)
    q = kqat.quantize_model(model, calibration_data=x, rules=SKIP)
    monkeypatch.setattr(islands, "_in_order", shuffled)
    with pytest.raises(kqat.KqatError, match=r"'odd'.*gives other results"):
        kqat.export(q, tmp_path / "q.tflite", io_dtype="float32")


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


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: odd(sorted_in_python), None),
        (lambda: L.IntegerLookup(vocabulary=[3, 7], num_oov_indices=2, name="odd"), "int64"),
    ],
    ids=["python", "lookup"],
)
def test_what_no_file_can_hold_is_neither_advised_nor_accepted(make, dtype):
    model = chain(keras, make(), shape=(4,), dtype=dtype)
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
    model = chain(keras, odd(lambda x: tf.cumsum(x, 1)), shape=(4,))
    with pytest.raises(kqat.KqatError, match="would not help") as caught:
        kqat.quantize_model(model, target="ethos-u")
    assert "skip=True" not in str(caught.value)


@pytest.mark.parametrize("name", ["Softmax", "Identity"])
def test_a_layer_that_takes_a_mask_or_does_nothing(K, name, tmp_path):
    layers = K.layers.Dense(4), getattr(K.layers, name)(name="odd"), K.layers.Dense(2)
    model, x = chain(K, *layers, shape=(3,)), noise(8, 3)
    kqat.export(kqat.quantize_model(model, calibration_data=x, rules=SKIP), tmp_path / "q.tflite")
    assert decibels(model(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 25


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
        (y,) = with_secants(lambda operands: [pasted(operands[0])], [x])
    found, expected = tape.gradient(y, x, upstream), upstream.numpy()
    expected[:, -2:] += 2 * expected[:, :2]
    expected[:, :2] = 0
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(expected), rel=0.15)
    assert size > 16 or decibels(expected, found) > 60
