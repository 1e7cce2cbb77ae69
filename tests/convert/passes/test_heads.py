"""A loss gets the probabilities of a softmax or sigmoid head unrounded, as in float."""

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike
from support import (
    calibrated,
    chain,
    forks_workers,
    graph,
    images,
    mark_kerases,
    output_grid,
    quick,
    slow,
)

import kqat

pytestmark = [forks_workers, mark_kerases(keras=quick, tf_keras=slow)]

X, LABELS = images(64, (8,)), np.arange(64) % 300
ONE_HOT = np.float32(np.eye(300)[LABELS])


def by_hand(labels, p):
    return -tf.reduce_sum(labels * tf.math.log(tf.reshape(p, (-1, 300))), -1)


def unlikely(K, activation=None, **options):
    """300 classes, most of them far less likely than one step of the file's grid."""
    initializer = K.initializers.RandomNormal(0, 1.5, seed=1)
    bias = K.initializers.RandomNormal(-8, 1, seed=2)
    return K.layers.Dense(300, activation, True, initializer, bias, name="head", **options)


def beside_boxes(K, x):
    joined = K.layers.Concatenate()([K.layers.Dense(4)(x) * 100, unlikely(K, "sigmoid")(x)])
    return joined[:, 4:]


def also_read_by_a_kernel(K, x):
    p = unlikely(K, "softmax")(x)
    return [p, K.layers.Dense(2)(p)]


HEADS = {
    "softmax": lambda K, x: unlikely(K, "softmax")(x),
    "sigmoid": lambda K, x: unlikely(K, "sigmoid")(x),
    "reshaped": lambda K, x: K.layers.Reshape((30, 10))(K.layers.Softmax()(unlikely(K)(x))),
    "inner axis": lambda K, x: K.layers.Softmax(1)(K.layers.Reshape((30, 10))(unlikely(K)(x))),
    "scaled": lambda K, x: unlikely(K, "softmax")(x) * 0.9 + 1e-9,
    "beside boxes": beside_boxes,
    "read twice": also_read_by_a_kernel,
}


@pytest.mark.parametrize("head", HEADS)
def test_a_hand_written_loss_on_a_head(K, head, tmp_path):
    model = graph(K, lambda x: HEADS[head](K, x), (8,))
    q = kqat.quantize_model(model, calibration_data=X)
    assert_learns_alike(model, q, X, lambda y: by_hand(ONE_HOT, tf.nest.flatten(y)[0]), 0.05)
    kqat.export(q, tmp_path / "q.tflite")
    assert kqat.verify(q, tmp_path / "q.tflite", X).ok
    np.testing.assert_allclose(
        tf.nest.flatten(kqat.to_float(q)(X))[0], tf.nest.flatten(model(X))[0], atol=1e-5
    )


def test_log_softmax_is_not_cut_off_at_the_end_of_its_grid(K):
    model = chain(
        K, unlikely(K), K.layers.Rescaling(4.0), K.layers.Activation("log_softmax"), shape=(8,)
    )
    assert np.mean(np.sum(model(X) * ONE_HOT, -1) < -16) > 0.5
    q = kqat.quantize_model(model, calibration_data=X)
    assert_learns_alike(model, q, X, lambda y: -tf.reduce_sum(y * ONE_HOT, -1), 0.15)


@pytest.mark.parametrize("skip", [False, True], ids=["quantized", "skipped"])
@pytest.mark.parametrize("loss", [by_hand, "categorical_crossentropy"], ids=["own", "stock"])
def test_evaluate_and_fit_report_the_float_loss(K, loss, skip):
    model = chain(K, unlikely(K, "softmax"), shape=(8,))
    q = kqat.quantize_model(model, calibration_data=X, rules=[kqat.Rule("head", skip=skip)])
    around = graph(K, q, (8,))
    for network in (model, q, around):
        network.compile(K.optimizers.SGD(0.0), loss)
    expected = pytest.approx(model.evaluate(X, ONE_HOT, verbose=0), rel=0.005)
    assert around.evaluate(X, ONE_HOT, verbose=0) == expected
    logs = q.fit(X, ONE_HOT, batch_size=64, validation_data=(X, ONE_HOT), verbose=0).history
    assert logs["loss"][0] == expected and logs["val_loss"][0] == expected


def test_predictions_stay_on_the_file_s_grid_also_after_reloading(K, tmp_path):
    q = kqat.quantize_model(chain(K, unlikely(K, "softmax"), shape=(8,)), calibration_data=X)
    q.save(tmp_path / "q.keras")
    q = K.models.load_model(tmp_path / "q.keras")
    for y in (q(X), q(X, training=False), q.predict(X, verbose=0)):
        np.testing.assert_array_equal(y * 256, np.round(y * 256))
    assert np.all(q(X, training=True).numpy() > 0)


def test_a_stock_loss_goes_below_its_own_clipping_as_in_float(K):
    model = chain(
        K, unlikely(K), K.layers.Rescaling(4.0), K.layers.Activation("softmax"), shape=(8,)
    )
    q = kqat.quantize_model(model, calibration_data=X)
    assert np.mean(np.sum(model(X) * ONE_HOT, -1) < 1e-7) > 0.5
    assert_learns_alike(model, q, X, lambda p: K.losses.categorical_crossentropy(ONE_HOT, p), 0.15)


def test_a_loss_that_a_layer_takes_from_probabilities(K):
    class Endpoint(K.layers.Layer):
        def call(self, p):
            self.add_loss(-tf.reduce_mean(tf.math.log(p)))
            return p

    model = chain(K, unlikely(K, "softmax"), Endpoint(), shape=(8,))
    assert_learns_alike(model, kqat.quantize_model(model, calibration_data=X), X, share=0.05)


def test_a_gate_is_no_head(K):
    model = chain(K, K.layers.Dense(4, "swish", name="gated"), shape=(8,))
    q = calibrated(model, freeze_ranges=0)
    codes = q(X, training=True) / output_grid(q, "gated")[0]
    np.testing.assert_allclose(codes, np.round(codes), atol=1e-3)


def test_a_result_does_not_depend_on_the_name_of_its_caller(K):
    q = kqat.quantize_model(chain(K, unlikely(K, "softmax"), shape=(8,)), calibration_data=X)

    def test_step():
        return q(X)

    around = graph(K, q, (8,))
    around.compile("sgd", by_hand)
    around.evaluate(X, ONE_HOT, verbose=0)
    for y in (test_step(), tf.function(test_step)(), around.predict(X, verbose=0)):
        np.testing.assert_array_equal(y, q(X))
    q.compile("sgd", by_hand, run_eagerly=True)
    expected = pytest.approx(around.evaluate(X, ONE_HOT, verbose=0), rel=1e-3)
    assert q.evaluate(X, ONE_HOT, verbose=0) == expected
