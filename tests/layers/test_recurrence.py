"""Recurrent layers answer and learn as in float, and their files are what was trained."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike, with_headroom
from sequence_models import MODELS, assert_exports_as_trained, quantized
from support import (
    chain,
    decibels,
    disturbed,
    flat,
    forks_workers,
    noise,
    same,
    slow,
    slow_on_tf_keras,
    state,
)

import kqat
from kqat.core import compat

pytestmark = [forks_workers, pytest.mark.filterwarnings("ignore:.*does not support masking")]

L = keras.layers


SLOW_ON_KERAS_3 = [
    *("lstm sequences", "lstm relu", "lstm open length"),
    *("bidirectional", "stacked", "called twice", "convolutional"),
]
USUAL_ON_TF_KERAS = ["lstm", "masked lstm", "convolutional"]


def case(K, name):
    is_slow = name in SLOW_ON_KERAS_3 if K is keras else name not in USUAL_ON_TF_KERAS
    return pytest.param(K, name, id=f"{K.__name__}-{name}", marks=slow if is_slow else ())


@pytest.mark.parametrize(
    ("K", "name"), [case(K, name) for K in compat.KERASES for name in MODELS], indirect=["K"]
)
def test_it_answers_as_in_float(K, name, tmp_path):
    model, q, x = quantized(name, K, target="micro")
    assert decibels(model(x), q(x)) > 30
    np.testing.assert_allclose(flat(kqat.to_float(q)(x)), flat(model(x)), atol=1e-5)
    if K is keras:  # the file does not depend on the Keras
        assert_exports_as_trained(q, x, tmp_path / "q.tflite")


@pytest.mark.parametrize("name", ["masked gru", pytest.param("encoder and decoder", marks=slow)])
def test_it_learns_as_in_float(name):
    model, q, x = quantized(name)
    assert_learns_alike(model, with_headroom(q), x, share=0.15)


@slow
def test_it_trains_saves_and_freezes(K, tmp_path):
    model, q, x = quantized("lstm sequences" if K is keras else "simple", K)
    gains = []
    for network in (model, q):
        network.compile(K.optimizers.Adam(0.02), "mse")
        losses = network.fit(x, np.full((16, 7, 4), 0.3), epochs=8, verbose=0).history["loss"]
        gains.append(losses[0] - losses[-1])
    assert gains[1] > 0.8 * gains[0] > 0
    q.save(tmp_path / "q.keras")
    again = K.models.load_model(tmp_path / "q.keras")
    assert np.array_equal(again(x), q(x))
    assert_exports_as_trained(again, x, tmp_path / "q.tflite")

    kqat.export(q, tmp_path / "q.pb", batch_size=None)
    graph = tf.compat.v1.GraphDef.FromString((tmp_path / "q.pb").read_bytes())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        frozen = session.run(f"{q.output_names[0]}:0", {"image:0": x})
    assert decibels(q(x), frozen) > 40


def test_the_state_is_rounded_inside_the_loop():
    """By an independent recurrence: h = round(h + x). Unrounded, the small steps would add up."""
    model = chain(keras, L.SimpleRNN(1, None, use_bias=False, name="sum"), shape=(40, 1))
    model.set_weights([np.ones((1, 1), "f")] * 2)
    large = np.float32(np.linspace(-1, 1, 16))[:, None, None] * np.ones((40, 1), "f")
    large[:, 1:] *= 0
    q = kqat.quantize_model(model, calibration_data=large, bits=(8, 16))
    small = np.full((1, 40, 1), 0.3 / 2**15, "f")
    assert float(model(small)[0, 0]) > 10 / 2**15
    assert float(q(small)[0, 0]) == float(q(small, training=True)[0, 0]) == 0


@slow_on_tf_keras
def test_dropout_draws_one_mask_for_all_of_an_example_s_steps(K):
    model = chain(K, K.layers.SimpleRNN(1, None, dropout=0.5, return_sequences=True), shape=(6, 1))
    model.set_weights([np.ones((1, 1), "f"), np.zeros((1, 1), "f"), np.zeros(1, "f")])
    x = np.ones((64, 6, 1), "f")
    q = kqat.quantize_model(model, calibration_data=2 * x)
    y = np.round(q(x, training=True))[..., 0]
    assert set(y[:, 0]) == {0, 2} and np.all(y == y[:, :1])
    np.testing.assert_allclose(q(x), x, atol=0.02)


def cell_with_a_start(K):
    class Decaying(K.layers.Layer):
        state_size = 3

        def build(self, shape):
            self.start = self.add_weight(name="start", shape=(1, 3), initializer="ones")
            self.built = True

        def get_initial_state(self, inputs=None, batch_size=None, dtype=None):
            return [tf.tile(self.start * [2.0, -1.0, 0.5], [batch_size, 1])]

        def call(self, x, states):
            h = 0.8 * states[0] + 0.2 * x
            return h, [h]

    return Decaying()


@slow_on_tf_keras
def test_a_cell_starts_from_its_own_state_and_learns_it(K, tmp_path):
    model, x = chain(K, K.layers.RNN(cell_with_a_start(K)), shape=(2, 3)), noise(16, 2, 3)
    q = kqat.quantize_model(model, calibration_data=x)
    expected = 0.64 * np.array([2, -1, 0.5]) + 0.16 * x[:, 0] + 0.2 * x[:, 1]
    assert decibels(expected, q(x)) > 30
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(tf.reduce_mean(q(x / 2, training=True), 0))
    (gradient,) = tape.gradient(total, q.trainable_weights)
    np.testing.assert_allclose(gradient, [[1.28, -0.64, 0.32]], rtol=0.02)
    assert_exports_as_trained(q, x, tmp_path / "q.tflite", streaming=K is keras)


def dropping_cell(K, how):
    class Dropping(K.layers.SimpleRNNCell):
        """It counts, in units that dropout doubles or clears."""

        def __init__(self):
            super().__init__(32, recurrent_dropout=0.5)
            self.drop = K.layers.Dropout(0.5)

        def call(self, x, states, training=False):
            h = states[0]
            if how == "layer":
                h = self.drop(h, training=training)
            elif training and K is keras:
                h = self.get_recurrent_dropout_mask(h) * h
            elif training:
                h = h * self.get_recurrent_dropout_mask_for_cell(h, training)
            h = h + x
            return h, [h]

    return Dropping()


@pytest.mark.parametrize(("how", "counts"), [("mask", {1, 7}), ("layer", {1, 3, 7})])
@slow_on_tf_keras
def test_dropout_inside_a_custom_cell(K, how, counts):
    """One mask for the clip keeps a unit at all steps or at none. A layer draws at each."""
    model, x = chain(K, K.layers.RNN(dropping_cell(K, how)), shape=(3, 1)), np.ones((4, 3, 1), "f")
    q = kqat.quantize_model(model, calibration_data=np.r_[x, 4 * x])
    np.testing.assert_allclose(q(x), 3, atol=0.1)
    assert set(np.round(q(x, training=True)).ravel()) == counts


def test_auto_quantize_takes_a_recurrent_model(tmp_path):
    model = disturbed(chain(keras, L.Conv1D(4, 2), L.GRU(4), L.Dense(3), shape=(7, 3)))
    x = noise(64, 7, 3)
    q = kqat.auto_quantize(model, x, max_bytes=15_000, steps=2)
    assert kqat.compare(model, q, x).ok
    assert_exports_as_trained(q, x[:8], tmp_path / "q.tflite")


def stateful(K, batch):
    layers = [K.layers.LSTM(4, stateful=True, name="memory"), K.layers.Dense(3)]
    return disturbed(K.Sequential([K.Input((2, 3), batch), *layers]))


@pytest.mark.parametrize("batch", [pytest.param(1, marks=slow), 4])
@slow_on_tf_keras
def test_a_stateful_layer_goes_on_from_its_last_batch(K, batch, tmp_path):
    model, x, path = stateful(K, batch), noise(24, 2, 3), tmp_path / "q.tflite"
    layer = model.get_layer("memory")
    model(x[:batch])
    before = [np.array(s) for s in layer.states]
    q = kqat.quantize_model(model, calibration_data=x)
    assert kqat.compare(model, q, x).ok and same(before, layer.states)

    layer.reset_states()
    expected = model.predict(x, batch, verbose=0)
    assert decibels(expected, q.predict(x, batch, verbose=0)) > 25
    moved = state(q)
    q.get_layer("memory").reset_states()
    assert not same(moved, state(q))
    with pytest.raises(kqat.KqatError, match=r"'memory' is stateful.*streaming=True"):
        kqat.export(q, path)
    kqat.export(q, path, streaming=True)
    assert decibels(expected, kqat.TFLiteModel(path).predict(x)) > 25
    assert kqat.verify(q, path, x, reference=model).ok and kqat.compare(model, path, x).ok


@slow_on_tf_keras
def test_a_reset_reaches_both_directions(K, tmp_path):
    both = K.layers.Bidirectional(K.layers.GRU(3, stateful=True), name="both")
    model, x = K.Sequential([K.Input((2, 3), 4), both]), noise(4, 2, 3)
    kqat.quantize_model(model, calibration_data=x).save(tmp_path / "q.keras")
    q = K.models.load_model(tmp_path / "q.keras")
    first, second = q(x).numpy(), q(x).numpy()
    assert np.abs(first - second).max(0).min() > 0
    q.get_layer("both").reset_states()
    assert np.array_equal(q(x), first)
    q.get_layer("both").reset_states([first[:, :3], np.zeros((4, 3))])
    assert decibels(np.c_[second[:, :3], first[:, 3:]], q(x)) > 30


@pytest.mark.parametrize("start", ["given", "the cell's"])
@slow_on_tf_keras
def test_a_stateful_layer_takes_its_start_as_its_keras_does(K, start, tmp_path):
    x, state = K.Input((2, 3), 4), K.Input((3,), 4)
    if start == "given":
        y = K.layers.GRU(3, stateful=True, name="memory")(x, initial_state=state)
    else:
        y = K.layers.RNN(cell_with_a_start(K), stateful=True, name="memory")(x) + state
    model, data = K.Model([x, state], y), [noise(12, 2, 3), noise(12, 3)]
    q = kqat.quantize_model(model, calibration_data=[np.r_[x, 2 * x] for x in data])
    kqat.export(q, tmp_path / "q.tflite", streaming=True)
    for is_new in (True, False):
        expected = model.predict(data, 4, verbose=0)
        if is_new:
            assert decibels(expected, kqat.TFLiteModel(tmp_path / "q.tflite").predict(data)) > 25
        assert decibels(expected, q.predict(data, 4, verbose=0)) > 25
        for network in (model, q):
            network.get_layer("memory").reset_states()
