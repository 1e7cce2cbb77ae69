"""A `tf.custom_gradient` keeps its backward pass in the quantized model, or is refused."""

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike, loss_and_gradients, with_headroom
from support import chain, decibels, disturbed, forks_workers, images, operators, slow_on_tf_keras

import kqat

pytestmark = [forks_workers, slow_on_tf_keras]

X = images(32, (8,))


def between_kernels(K, function):
    class Custom(K.layers.Layer):
        def call(self, x):
            return function(x)

    return disturbed(chain(K, K.layers.Dense(8), Custom(name="it"), K.layers.Dense(4), shape=(8,)))


@tf.custom_gradient
def reversed_(x):
    return tf.identity(x), lambda g: -0.5 * g


@tf.custom_gradient
def clipped(x):
    return x, lambda g: tf.clip_by_norm(g, 1e-3)


@tf.custom_gradient
def surrogate(x):
    y = tf.tanh(x)
    return y, lambda g: g * (2 - y) * tf.exp(-x * x)


@tf.custom_gradient
def swapped(a, b):
    return a + b, lambda g: (3 * g, -g * a)


@tf.custom_gradient
def forked(x):
    return (2 * x, x + 1), lambda a, b: a - 4 * b


FUNCTIONS = {
    "reversed": reversed_,
    "clipped": clipped,
    "surrogate": surrogate,
    "two arguments": lambda x: swapped(x, tf.tanh(x)),
    "two results": lambda x: tf.multiply(*forked(x)),
    "passed through": tf.grad_pass_through(lambda x: x * 0.25),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_activations_also_after_reloading(K, name, tmp_path):
    model = between_kernels(K, FUNCTIONS[name])
    with_headroom(kqat.quantize_model(model, calibration_data=X)).save(tmp_path / "q.keras")
    q = K.models.load_model(tmp_path / "q.keras")
    assert_learns_alike(model, q, X, share=0.05, xla=name == "surrogate")
    assert_learns_alike(model, kqat.to_float(q), X, share=1e-4)
    kqat.export(q, tmp_path / "q.tflite")
    assert kqat.verify(q, tmp_path / "q.tflite", X).ok


@pytest.mark.parametrize("kind", ["rounded kernel", "whole product"])
def test_on_weights(K, kind, tmp_path):
    @tf.custom_gradient
    def signs(w):
        return tf.sign(w), lambda g: g * tf.cast(tf.abs(w) < 0.4, g.dtype)

    @tf.custom_gradient
    def product(x, w):
        return x @ w, lambda g: (g @ tf.transpose(tf.sign(w)), -tf.matmul(x, g, transpose_a=True))

    class Custom(K.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(8, 4))

        def call(self, x):
            kernel = tf.convert_to_tensor(self.kernel)
            return x @ signs(kernel) if kind == "rounded kernel" else product(x, kernel)

    model = chain(K, Custom(), shape=(8,))
    q = with_headroom(kqat.quantize_model(model, calibration_data=X))
    assert_learns_alike(model, q, X, share=0.03)
    kqat.export(q, tmp_path / "q.tflite")
    assert operators(tmp_path / "q.tflite") == ["FULLY_CONNECTED"]
    kqat.export(q, tmp_path / "q.pb")


def test_tensorflow_s_own_true_gradients_add_no_step(K):
    model = between_kernels(K, lambda x: tf.recompute_grad(tf.tanh)(tf.nn.silu(x)))
    assert "CustomGradient" not in kqat.summary(kqat.quantize_model(model))


@tf.custom_gradient
def noisy(x):
    return x, lambda g: g + tf.random.normal(tf.shape(g))


@tf.custom_gradient
def clipped_together(x):
    return (x, 2 * x), lambda a, b: (a + b) / tf.norm(a + b)


@pytest.mark.parametrize(
    "function", [noisy, lambda x: tf.add(*clipped_together(x))], ids=["random", "joint"]
)
def test_one_that_cannot_be_kept_is_refused_in_training_only(K, function):
    model = between_kernels(K, function)
    q = kqat.quantize_model(model, calibration_data=X)
    assert decibels(model(X), q(X)) > 30
    with pytest.raises(kqat.KqatError, match=r"'it' has a custom gradient.*skip=True"):
        loss_and_gradients(q, X)
    q = kqat.quantize_model(model, calibration_data=X, rules=[kqat.Rule("it", skip=True)])
    assert all(np.any(gradient) for gradient in loss_and_gradients(q, X)[1].values())
