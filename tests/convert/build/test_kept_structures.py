"""Pruned and clustered kernels stay so."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import (
    accepts_loss,
    calibrated,
    chain,
    compiled,
    decibels,
    disturbed,
    images,
    labels,
    same,
    slow_on_tf_keras,
    state,
)

import kqat
from kqat.core.compat import tfmot
from kqat.core.numerics.structure import find_structure

pytestmark = pytest.mark.filterwarnings("ignore:kqat takes the kernels")

RANDOM = np.random.default_rng(0)
DENSE = np.float32(RANDOM.normal(0, 0.2, (3, 3, 8, 6)))
PRUNED = DENSE * (RANDOM.random(DENSE.shape) < 0.4)
CLUSTERED = RANDOM.choice(np.float32(RANDOM.normal(0, 0.2, 8)), DENSE.shape)
X, Y = images(64, (5, 5, 8)) + images(64, (1, 1, 8), seed=1), images(64, (3, 3, 6))
L = keras.layers


KERNELS = {
    "pruned": PRUNED,
    "filters pruned": DENSE * np.float32([1, 0, 1, 1, 0, 1]),
    "clustered": CLUSTERED,
    "clustered by channel": CLUSTERED * np.float32(RANDOM.uniform(1, 2, 6)),
    "both": CLUSTERED * (PRUNED != 0),
}


def model_with(K, kernel, **options):
    model = disturbed(
        chain(
            K,
            K.layers.Conv2D(6, 3, name="conv", **options),
            K.layers.BatchNormalization(),
            shape=(5, 5, 8),
        )
    )
    model.get_layer("conv").kernel.assign(kernel)
    return model


def trained(K, q):
    q.compile(K.optimizers.AdamW(0.01), "mse")
    q.fit(X, Y, epochs=3, verbose=0)
    return q


def assert_keeps(kernel, now):
    """Weights that were equal still are, zeros still are zeros, and the rest has learned."""
    assert not np.any(now[kernel == 0])
    assert len(set(zip(kernel.ravel(), now.ravel(), strict=True))) == len(set(kernel.ravel()))
    assert np.mean(now[kernel != 0] != kernel[kernel != 0]) > 0.99


@pytest.mark.parametrize("name", KERNELS)
@slow_on_tf_keras
def test_through_rounding_saving_and_training(K, name, tmp_path):
    kernel = KERNELS[name]
    model = model_with(K, kernel, kernel_regularizer="l2")
    q = kqat.quantize_model(model, calibration_data=X, bits=(4, 8))
    nearest = decibels(model(X), q(X))
    kqat.optimize_rounding(q, X)
    assert decibels(model(X), q(X)) > nearest + (name == "pruned")
    q.save(tmp_path / "q.keras")
    q = trained(K, K.models.load_model(tmp_path / "q.keras"))
    assert_keeps(kernel, q.get_layer("conv").kernel.numpy())
    assert not np.any(kqat.integer_weights(q)["conv"].kernel[kernel == 0])
    assert ("pruned" if np.any(kernel == 0) else "clusters") in kqat.summary(q)


@slow_on_tf_keras
def test_in_a_loop_without_an_optimizer(K):
    q = kqat.quantize_model(model_with(K, KERNELS["both"]))
    kernel = kqat.core.compat.as_tf_variable(q.get_layer("conv").kernel)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(q(X, training=True) - Y))
    kernel.assign_sub(tape.gradient(loss, kernel))
    assert_keeps(KERNELS["both"], kernel.numpy())


@slow_on_tf_keras
def test_in_a_layer_that_is_kept_in_float(K, tmp_path):
    q = kqat.quantize_model(model_with(K, PRUNED), rules=[kqat.Rule("conv", skip=True)])
    q.save(tmp_path / "q.keras")
    q = trained(K, K.models.load_model(tmp_path / "q.keras"))
    assert_keeps(PRUNED, q.get_layer("conv").layer.kernel.numpy())


@slow_on_tf_keras
def test_letting_go_and_the_weights_files_of_either(K, tmp_path):
    model = model_with(K, KERNELS["both"])
    q = trained(K, kqat.quantize_model(model, rules=[kqat.Rule("conv", keep_structure=False)]))
    assert len(np.unique(q.get_layer("conv").kernel.numpy())) > 0.9 * DENSE.size
    q.save_weights(tmp_path / "q.weights.h5")
    keeping = kqat.quantize_model(model)
    keeping.load_weights(tmp_path / "q.weights.h5")
    assert same(state(q), state(keeping))


@accepts_loss
@slow_on_tf_keras
def test_zeros_that_are_not_from_pruning(K):
    table = K.layers.Embedding(11, 8)
    dense = K.layers.Dense(8, kernel_constraint="non_neg")
    model = chain(K, table, dense, shape=(3,), dtype="int32")
    table.embeddings.assign(table.embeddings * np.float32(np.arange(11) > 3)[:, None])
    dense.kernel.assign(tf.nn.relu(dense.kernel))
    assert "pruned" not in kqat.summary(kqat.quantize_model(model))

    q = kqat.quantize_model(model_with(K, DENSE), calibration_data=X, bits=(2, 8))
    kqat.optimize_rounding(q, X)
    assert find_structure(q.get_layer("conv").kernel.numpy()) is None


def pruned_by_tfmot(model):
    schedule = tfmot.sparsity.keras.ConstantSparsity(0.5, 0, frequency=1)
    wrapped = tfmot.sparsity.keras.prune_low_magnitude(model, schedule)
    return wrapped, [tfmot.sparsity.keras.UpdatePruningStep()]


def clustered_by_tfmot(model, **options):
    start = tfmot.clustering.keras.CentroidInitialization.LINEAR
    return tfmot.clustering.keras.cluster_weights(model, 6, start, **options), []


@pytest.mark.parametrize(
    ("wrap", "strip"),
    [
        (pruned_by_tfmot, tfmot.sparsity.keras.strip_pruning),
        (clustered_by_tfmot, tfmot.clustering.keras.strip_clustering),
    ],
    ids=["pruning", "clustering"],
)
def test_a_model_in_tfmot_s_wrappers(wrap, strip, tmp_path):
    wrapped, callbacks = wrap(model_with(tf_keras, DENSE))
    wrapped.compile("adam", "mse")
    wrapped.fit(X, Y, callbacks=callbacks, verbose=0)
    expected, before = wrapped(X), state(wrapped)
    q = kqat.quantize_model(wrapped, calibration_data=X)
    assert same(before, state(wrapped))
    np.testing.assert_array_equal(wrapped(X), expected)
    assert decibels(expected, q(X)) > 30 and "conv + BN" in kqat.summary(q)

    kernel = strip(wrapped).get_weights()[0]
    assert len(np.unique(kernel)) <= DENSE.size / 2 + 1
    assert_keeps(kernel, trained(tf_keras, q).get_layer("conv").kernel.numpy())
    kqat.export(q, tmp_path / "q.tflite")


@slow_on_tf_keras
def test_the_conversion_says_what_it_keeps(K):
    widened = DENSE * (np.arange(8) < 6)[:, None]
    said = r"'conv' \(25% pruned\).*whole rows of zeros.*keep_structure=False"
    with pytest.warns(UserWarning, match=said):
        kqat.quantize_model(model_with(K, widened))
    with warnings.catch_warnings(action="error", category=UserWarning):
        kqat.quantize_model(model_with(K, DENSE))
        q = kqat.quantize_model(model_with(K, widened), keep_structure=False)
    assert np.all(trained(K, q).get_layer("conv").kernel.numpy()[:, :, 6:] != 0)


@slow_on_tf_keras
def test_a_recurrent_layer_is_named_as_a_rule_finds_it(K):
    model = chain(K, K.layers.GRU(4, name="memory"), shape=(3, 8))
    kernel, recurrent, bias = model.get_weights()
    bias[0] = RANDOM.normal(size=12)
    model.set_weights([kernel * (np.arange(8) < 6)[:, None], recurrent, bias])
    with pytest.warns(UserWarning, match=r"clustered: 'memory' \(25% pruned\)\. "):
        kqat.quantize_model(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        kqat.quantize_model(model, rules=[kqat.Rule("memory", keep_structure=False)])


def test_a_small_kernel_keeps_its_clusters_by_channel():
    model = chain(keras, L.Conv2D(12, 3, name="conv"), L.Flatten(), L.Dense(5), shape=(4, 4, 1))
    kernel = model.get_layer("conv").kernel
    kernel.assign(kernel.numpy().reshape(9, 12)[[0, *range(8)]].reshape(kernel.shape))
    q = compiled(calibrated(model))
    q.train_on_batch(images(8, (4, 4, 1)), labels(8))
    trained = q.get_layer("conv").kernel.numpy()
    assert len(np.unique(trained)) == 96 and not np.array_equal(trained, kernel)
