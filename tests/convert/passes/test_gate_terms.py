"""A recurrent layer with gate terms beyond the fused LSTM's range is not clipped to it."""

import keras
import numpy as np
import pytest
from sequence_models import FUSED, assert_exports_as_trained
from support import chain, decibels, forks_workers, noise, operators

import kqat

pytestmark = forks_workers

L = keras.layers


@pytest.mark.filterwarnings("ignore:kqat takes the kernels")
@pytest.mark.parametrize("kind", [L.LSTM, L.GRU])
def test_large_gate_terms_cancel(kind, tmp_path):
    """One input adds 10 to a gate at each step. Unit 0 is always on, and takes that away."""
    keras.utils.set_random_seed(0)
    body = kind(4, return_sequences=True)
    model = chain(keras, body, L.Lambda(lambda h: h[:, 1:, 1:]), shape=(5, 2))
    kernel, recurrent, bias = model.get_weights()
    kernel[0], recurrent[0] = 0, 0
    kernel[:, ::4], recurrent[:, ::4] = 0, 0
    first_bias = bias if kind is L.LSTM else bias[0]
    first_bias[::4] = 9 if kind is L.LSTM else (-9, 0, 9)
    gates = slice(13, 16) if kind is L.LSTM else slice(5, 8)
    kernel[0, gates], recurrent[0, gates] = 10, -10
    model.set_weights([kernel, recurrent, bias])
    x = noise(32, 5, 2)
    x[..., 0] = 1
    q = kqat.quantize_model(model, calibration_data=x)
    assert decibels(model(x), q(x)) > 20
    assert_exports_as_trained(q, x, tmp_path / "q.tflite")
    assert FUSED not in operators(tmp_path / "q.tflite")


@pytest.mark.filterwarnings("ignore:kqat takes the kernels")
def test_an_input_term_beyond_the_fused_range_is_not_clipped(tmp_path):
    """Two units are soon fully on, and take 10 from an input term of 8 to 12."""
    model = chain(keras, L.LSTM(3), L.Lambda(lambda h: h[:, 2:]), shape=(6, 1))
    kernel, recurrent, bias = np.zeros((1, 12)), np.zeros((3, 12)), np.full(12, 7.0)
    kernel[0, 8], recurrent[:2, 8], bias[[5, 8]] = 2, -5, (-7, 10)
    model.set_weights([kernel, recurrent, bias])
    x = np.tanh(noise(32, 6, 1))
    q = kqat.quantize_model(model, calibration_data=x)
    assert decibels(np.tanh(np.tanh(2 * x[:, -1])), q(x)) > 20
    assert_exports_as_trained(q, x, tmp_path / "q.tflite")
    assert FUSED not in operators(tmp_path / "q.tflite")

    recurrent[:] = 0  # the gate is now saturated, clipped or not
    model.set_weights([kernel, recurrent, bias])
    kqat.export(kqat.quantize_model(model, calibration_data=x), tmp_path / "q.tflite")
    assert FUSED in operators(tmp_path / "q.tflite")
