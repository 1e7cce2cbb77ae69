"""`optimize_rounding` does no harm with too few examples, or with data far from zero."""

import keras
import pytest
from support import accepts_loss, chain, decibels, noise

import kqat

L = keras.layers


@pytest.mark.parametrize(("count", "offset"), [(1, 0), (256, 1000)])
@accepts_loss
def test_rounding_on_awkward_data_does_no_harm(count, offset):
    model, x = chain(keras, L.Dense(64, "relu"), L.Dense(8), shape=(64,)), noise(256, 64) + offset
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 8))
    before = decibels(model(x), q(x))
    kqat.optimize_rounding(q, x[:count])
    assert decibels(model(x), q(x)) > before - 1
