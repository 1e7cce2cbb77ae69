"""`calibrate` clips only rare values, and sets ranges that training keeps."""

import keras
import numpy as np
import pytest
from support import chain, classifier, images, noise, output_grid, same, slow_on_tf_keras, state

import kqat

L = keras.layers


def test_calibration_clips_rare_values_only_where_that_pays_or_is_asked_for():
    x = noise(4, 50_000, 2)
    x[0, 0, 0] = 500
    q = kqat.quantize_model(chain(keras, L.Dense(1), shape=x.shape[1:]), bits=(8, 16))
    kqat.calibrate(q, x)
    assert output_grid(q, "image_quantize")[2] == pytest.approx(500, rel=0.01)
    kqat.calibrate(q, x, percentile=99.999)
    assert output_grid(q, "image_quantize")[2] < 6


def train(q, steps=1, x=None):
    for _ in range(steps):
        y = q(images() if x is None else x, training=True)
    return y.numpy()


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
@slow_on_tf_keras
def test_training_keeps_a_calibrated_range(K, method):
    q = kqat.quantize_model(classifier(K), freeze_bn=0, bits=(8, 4))
    statistics = state(q.get_layer("conv").norm)
    kqat.calibrate(q, images(), method, percentile=95)
    assert same(statistics, state(q.get_layer("conv").norm))
    before = output_grid(q, "conv")
    train(q, 20)
    np.testing.assert_allclose(output_grid(q, "conv"), before, rtol=0.03)
