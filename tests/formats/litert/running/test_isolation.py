"""A runtime that crashes or hangs on a file ends only its own process."""

import keras
import pytest
from support import chain, noise

import kqat
from kqat.formats.litert.lowerings import activations
from kqat.formats.litert.running import isolation

L = keras.layers


def test_a_kernel_that_aborts_ends_only_its_own_process(monkeypatch, path):
    monkeypatch.setattr(activations, "_LEAST_LOGIT_SCALE", 0.0)
    x = noise(8, 5) * 1e-12
    model = chain(keras, L.Dense(5), L.Softmax(name="last"), shape=(5,))
    with pytest.raises(kqat.KqatError, match="layer 'last': it crashed"):
        kqat.export(kqat.quantize_model(model, calibration_data=x), path)


def test_a_run_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "_LEAST_SECONDS", 1e-3)
    with pytest.raises(isolation.JobFailed, match="did not finish"):
        isolation.run_isolated([isolation.Job(b"", {"resolver": "AUTO"}, [])])
