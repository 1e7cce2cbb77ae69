"""`reestimate_bn` gives batch normalization the statistics of the data."""

import keras
import numpy as np
import pytest
from support import (
    calibrated,
    chain,
    classifier,
    decibels,
    disturbed,
    images,
    noise,
    slow_on_tf_keras,
)

import kqat

L = keras.layers


@slow_on_tf_keras
def test_reestimated_statistics_are_those_of_the_data(K):
    model, x = classifier(K), images(100)
    q = calibrated(model)
    kqat.reestimate_bn(q, x)
    z, norm = model.get_layer("conv")(x).numpy(), q.get_layer("conv").norm
    np.testing.assert_allclose(norm.moving_mean.numpy(), z.mean((0, 1, 2)), atol=2e-3)
    np.testing.assert_allclose(norm.moving_variance.numpy(), z.var((0, 1, 2)), rtol=0.01)


def test_fresh_statistics_do_not_depend_on_the_batch_size():
    block = lambda: [L.Dense(6), L.BatchNormalization(), L.ReLU()]  # noqa: E731
    model, x = disturbed(chain(keras, *block(), *block(), shape=(4,))), noise(256, 4)
    whole, single = (kqat.quantize_model(model, calibration_data=x, bits=(8, 16)) for _ in range(2))
    kqat.reestimate_bn(whole, iter([x]))
    kqat.reestimate_bn(single, iter(x[:, None]))
    assert decibels(whole(x), single(x)) > 22
    with pytest.raises(kqat.KqatError, match="too few for a variance"):
        kqat.reestimate_bn(single, x[:1])
