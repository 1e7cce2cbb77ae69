"""`auto_quantize(steps=)` trains toward the float model, and never makes the result worse."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    accepts_loss,
    chain,
    disturbed,
    noise,
    same,
    slow_on_tf_keras,
    state,
    variation_kept,
)

import kqat
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.search.examples import training_batches
from kqat.tuning import scaled_adam

L = keras.layers
X, UNSEEN = np.split(noise(600, 64), [400])


def with_dropout_and_norm(K, head=None):
    K.utils.set_random_seed(0)
    L = K.layers
    hidden = [L.Dense(48), L.BatchNormalization(name="bn"), L.ReLU(), L.Dropout(0.5)]
    return disturbed(chain(K, *hidden, L.Dense(4, head), shape=(64,)))


@pytest.mark.parametrize("head", [None, "softmax"])
@accepts_loss
@slow_on_tf_keras
def test_training_gains_on_unseen_data_and_leaves_an_ordinary_model(K, head):
    model, x = (
        with_dropout_and_norm(K, head),
        np.float32(np.random.default_rng(5).normal(size=(3000, 64))),
    )
    before = state(model)
    rounded, trained = (kqat.auto_quantize(model, x, bits=(2, 8), steps=n) for n in (0, 600))
    kept = [variation_kept(model(UNSEEN), q(UNSEEN)) for q in (rounded, trained)]
    assert kept[1] > kept[0] + 1 and same(before, state(model))
    assert all(np.abs(x.kernel).max() == 1 for x in kqat.integer_weights(trained).values())
    norm = next(layer.norm for layer in trained.layers if getattr(layer, "norm", None))
    variance = model.get_layer("bn").moving_variance.numpy()
    np.testing.assert_array_equal(norm.moving_variance.numpy(), variance)
    assert norm.trainable


def test_training_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(scaled_adam, "_KERNEL_RATE", 30.0)
    model = with_dropout_and_norm(keras)
    rounded, trained = (kqat.auto_quantize(model, X[:200], bits=(4, 8), steps=n) for n in (0, 8))
    assert same(state(rounded), state(trained))


def test_training_keeps_a_pruned_kernel_s_zeros_and_reaches_behind_a_choice():
    choice = L.Lambda(lambda scores: tf.argmax(scores, -1), output_shape=())
    model = chain(keras, L.Dense(16, name="pruned"), choice, shape=(64,))
    kernel = model.get_layer("pruned").kernel
    kernel.assign(kernel * (np.arange(64) % 2)[:, None].astype("f"))
    q = kqat.auto_quantize(model, (batch for batch in np.split(X, 10)), bits=(4, 8), steps=30)
    assert not kqat.integer_weights(q)["pruned"].kernel[::2].any()


@pytest.mark.parametrize(
    ("wrap", "size"),
    [
        (lambda x: x, 32),
        (lambda x: tf.data.Dataset.from_tensor_slices(x).shuffle(100, 0).batch(20), 20),
    ],
    ids=["arrays", "data set"],
)
def test_training_sees_all_the_data_but_the_held_out(wrap, size):
    x, held_out = np.arange(100, dtype=np.float32)[:, None], Sample(10)
    held_out.add([x[::10]])
    batches = training_batches(wrap(x), [feeding.Port("x", (None, 1), "float32")], held_out)
    seen = np.array([next(batches)[0].ravel() for _ in range(10)])
    assert seen.shape == (10, size) and set(seen.ravel()) == set(range(100)) - set(
        range(0, 100, 10)
    )
