"""Keras gets the same masks, metrics and extra losses from a quantized model as from float."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import (
    calibrated,
    chain,
    compiled,
    disturbed,
    graph,
    images,
    labels,
    mark_kerases,
    quick,
    slow,
    slow_on_tf_keras,
)

import kqat
from kqat.core import compat

IDS = np.int32(np.arange(1, 7) * (np.arange(6) < np.arange(16)[:, None] % 5 + 1))
X = images(16, (6,))


def scores(model, *data, **options):
    model.compile(compat.keras_of(model).optimizers.SGD(0.0), **options)
    return model.evaluate(*data, verbose=0, return_dict=True)


def table(K):
    initializer = K.initializers.RandomNormal(0, 1, seed=1)
    return K.layers.Embedding(8, 4, initializer, mask_zero=True)


@pytest.mark.parametrize("skipped", ["", "front"])
def test_padding_counts_only_in_the_output_that_has_no_mask(K, skipped, tmp_path):
    ids = K.Input((6,), dtype="int32")
    h = K.Sequential([K.Input((6,), dtype="int32"), table(K), K.layers.Dense(4)], name="front")(ids)
    tags = K.layers.Dense(3, "softmax", name="tags")(h)
    model = K.Model(ids, [K.layers.Reshape((24,), name="flat")(h), tags])
    rules = [kqat.Rule(skipped, skip=True)] if skipped else []
    q = kqat.quantize_model(model, calibration_data=IDS, rules=rules)
    q.save(tmp_path / "q.keras")
    loaded = K.models.load_model(tmp_path / "q.keras")
    # The labels at the padding are far off, so that counting them would show.
    y = [np.zeros((16, 24)), np.where(IDS[..., None] > 0, 0.0, np.full(3, 9.0))]
    options = {"loss": ["mse", "mse"], "weighted_metrics": [["mae"], ["mae"]]}
    expected = pytest.approx(scores(model, IDS, y, **options), rel=0.02)
    assert scores(loaded, IDS, y, **options) == expected
    for network in (q, kqat.to_float(q)):
        first, second = network(IDS, training=True)
        assert compat.mask_of(first) is None
        np.testing.assert_array_equal(compat.mask_of(second), IDS > 0)
    kqat.export(q, tmp_path / "q.tflite")
    assert kqat.verify(q, tmp_path / "q.tflite", IDS).ok


@slow_on_tf_keras
def test_a_mask_is_taken_from_an_input_before_it_is_rounded(K):
    class Known(K.layers.Layer):
        def call(self, x):
            return x[..., None] * 2

        def compute_mask(self, x, mask=None):
            return x != -0.3

    x = np.where(IDS > 0, X, np.float32(-0.3))
    q = kqat.quantize_model(graph(K, Known(), (6,)), calibration_data=x)
    np.testing.assert_array_equal(compat.mask_of(q(x)), IDS > 0)


@slow_on_tf_keras
def test_a_metric_that_a_layer_updates(K, tmp_path):
    class Watched(K.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense = K.layers.Dense(6)
            self.error = K.metrics.MeanAbsoluteError(name="error")
            self.size = K.metrics.Mean(name="size")

        def call(self, x, training=False):
            y = self.dense(x)
            self.error.update_state(x, y_pred=y)
            if training:
                self.size(tf.square(y))
            return y

    model = graph(K, Watched(), (6,))
    q = kqat.quantize_model(model, calibration_data=X)
    expected = scores(model, X, X, loss="mse")
    assert expected["size"] == 0 and expected["error"] > 0.1
    for network in (q, kqat.to_float(q)):
        network.save(tmp_path / "q.keras")
        network = K.models.load_model(tmp_path / "q.keras")
        assert scores(network, X, X, loss="mse") == pytest.approx(expected, rel=0.02)
    q.compile(K.optimizers.SGD(0.0), "mse")
    size = q.train_on_batch(X, X, return_dict=True)["size"]
    assert model.layers[1].size.result() == 0
    assert size == pytest.approx(np.mean(model(X) ** 2), rel=0.02)


def test_add_metric_in_layers_of_each_kind_and_on_the_model():
    class Watch(tf_keras.layers.Layer):
        def call(self, x):
            self.add_metric(tf.reduce_mean(x * x), name=self.name)
            return x

    class Noisy(Watch):
        def call(self, x, training=False):
            return super().call(x) + (tf.random.normal(tf.shape(x)) if training else 0.0)

    watchers = [Watch(name="traced"), Watch(name="kept"), Noisy(name="noisy")]
    model = chain(tf_keras, tf_keras.layers.Dense(6), *watchers, shape=(6,))
    model = tf_keras.Model(model.input, model.output)
    model.add_metric(tf.reduce_max(model.output), name="peak")
    q = kqat.quantize_model(model, calibration_data=X, rules=[kqat.Rule("kept", skip=True)])
    expected = scores(model, X, X, loss="mse")
    assert len(expected) == 5
    assert scores(q, X, X, loss="mse") == pytest.approx(expected, rel=0.02)
    assert not {id(metric) for metric in q.metrics} & {id(metric) for metric in model.metrics}


@slow_on_tf_keras
def test_a_mask_that_a_recurrent_layer_would_ignore_is_refused(K):
    q = kqat.quantize_model(chain(K, K.layers.GRU(2), shape=(6, 4)))
    with pytest.raises(kqat.KqatError, match="input with a mask"):
        q(table(K)(IDS))


def layers_with_losses(K):
    class Noisy(K.layers.Layer):
        def call(self, x, training=False):
            self.add_loss(tf.reduce_mean(x * x) * (3.0 if training else 1.0))
            return x + 1e-6 * tf.random.normal(tf.shape(x)) if training else x

    class Penalized(K.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:], regularizer="l1")

        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.abs(x)))
            return x * (self.gain + 1)

    L, l2 = K.layers, K.regularizers.L2(0.2)
    return {
        "training only": Noisy(name="it"),
        "dropout": L.Dropout(1e-9, activity_regularizer=l2, name="it"),
        "custom": Penalized(name="it"),
        "dense": L.Dense(8, kernel_regularizer=l2, activity_regularizer=l2, name="it"),
        "norm": L.BatchNormalization(gamma_regularizer=l2, activity_regularizer=l2, name="it"),
    }


@pytest.mark.parametrize("skip", [False, True], ids=["quantized", "skipped"])
@pytest.mark.parametrize("name", ["training only", "dropout", "custom", "dense", "norm"])
@mark_kerases(keras=quick, tf_keras=slow)
def test_each_extra_loss_counts_once(K, name, skip):
    layer = layers_with_losses(K)[name]
    model = disturbed(graph(K, lambda x: layer(layer(K.layers.Dense(8)(x))), (8,)))
    q = kqat.quantize_model(model, rules=[kqat.Rule("it", skip=skip)])
    for training in (False, True):
        totals = []
        for network in (model, q):
            network(images(64, (8,)), training=training)
            totals.append(float(sum(network.losses)))
        assert totals[1] == pytest.approx(totals[0], rel=0.02)


@pytest.mark.parametrize("inner", ["dense", "model", "custom"])
@mark_kerases(keras=quick, tf_keras=slow)
def test_losses_under_time_distributed_count_as_in_float(K, inner):
    layers, x = layers_with_losses(K), images(16, (3, 8))
    layers["model"] = chain(K, layers["dense"], shape=(8,))
    model = chain(K, K.layers.TimeDistributed(layers[inner]), shape=(3, 8))
    totals = []
    for network in (model, kqat.quantize_model(model, calibration_data=x)):
        network.compile("sgd", lambda y, p: 0 * p)
        totals.append(network.evaluate(x, x, batch_size=10, verbose=0))
    assert totals[1] == pytest.approx(totals[0], rel=0.02)


@slow_on_tf_keras
def test_losses_and_constraints_carry_over(K):
    class Penalty(K.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.exp(x)))
            return x

    dense = K.layers.Dense(
        5,
        name="dense",
        kernel_regularizer=K.regularizers.L2(0.5),
        activity_regularizer=K.regularizers.L1(0.3),
        kernel_constraint=K.constraints.NonNeg(),
    )
    model, x = compiled(chain(K, dense, Penalty(), shape=(4,))), images(shape=(4,))
    q = compiled(calibrated(model))
    expected = model.evaluate(x, labels(), verbose=0)
    assert q.evaluate(x, labels(), verbose=0) == pytest.approx(expected, rel=2e-3)
    q.fit(x, labels(), verbose=0)
    assert q.get_layer("dense").kernel.numpy().min() == 0
