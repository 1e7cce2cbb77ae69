import numpy as np
import pytest
import tensorflow as tf

from kqat.training.objective import make_loss, make_schedule
from kqat.training.settings import Settings

STEPS = np.arange(20)
DECAYS = {
    "constant": np.ones(20),
    "cosine": (1 + np.cos(np.pi * STEPS / 20)) / 2,
    "polynomial": (1 - STEPS / 20) ** 2,
    "linear": 1 - STEPS / 20,
    "steps": np.repeat([1, 0.1, 0.01, 0.001], [6, 6, 4, 4]),
}


def rates(schedule, steps):
    return [float(schedule(tf.constant(step, tf.int64))) for step in range(steps)]


@pytest.mark.parametrize("name", DECAYS)
def test_decay(K, name):
    schedule = make_schedule(K, Settings(schedule=name), 0.5, 20)
    np.testing.assert_allclose(rates(schedule, 20), 0.5 * DECAYS[name], atol=1e-7)


def test_warm_up_comes_before_the_decay(K):
    cosine = make_schedule(K, Settings(schedule="cosine", warmup_steps=4), 1.0, 24)
    np.testing.assert_allclose(
        rates(cosine, 24), [0.25, 0.5, 0.75, 1, *DECAYS["cosine"]], atol=2e-7
    )
    steps = make_schedule(K, Settings(schedule="steps", warmup_steps=2), 1.0, 20)
    np.testing.assert_allclose(rates(steps, 20), [0.5, *DECAYS["steps"][1:]], rtol=1e-6)


def test_smoothing_and_decay_are_those_of_the_recipe(K):
    dense = K.layers.Dense(4, bias_initializer="ones")
    model = K.Sequential([K.Input((3,)), dense])
    logits, labels = np.log(np.float32([[0.1, 0.2, 0.3, 0.4]])), np.array([2])
    settings = Settings(label_smoothing=0.3, weight_decay=0.5)
    with tf.GradientTape() as tape:
        loss = make_loss(model, settings, from_logits=True)(labels, logits)
    np.testing.assert_allclose(loss, -logits @ [0.1, 0.1, 0.7, 0.1], rtol=1e-6)
    of_kernel, of_bias = tape.gradient(loss, model.trainable_weights)
    np.testing.assert_allclose(of_kernel, 0.5 * dense.kernel.numpy(), rtol=1e-6)
    assert of_bias is None
