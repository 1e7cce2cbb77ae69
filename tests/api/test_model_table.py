"""Each small model goes the whole way: quantize, train, export, and run on the interpreter."""

from collections import Counter

import numpy as np
import pytest
from learning import assert_learns_alike, is_random, ranged_by
from model_table import MODELS
from support import (
    accepts_loss,
    data_for,
    decibels,
    disturbed,
    flat,
    forks_workers,
    mark_kerases,
    operators,
    quick,
    read,
    shapes_of,
    slow,
    slow_on_tf_keras,
)

import kqat

pytestmark = forks_workers

# Compiling a training step takes long, so the other models learn only among the slow tests.
USUAL_LEARNERS = [
    *("convolutions", "activations", "merges", "attention"),
    *("embedding", "tied_autoencoder", "custom_kernels"),
]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[accepts_loss] * (x == "masked_tokens")) for x in MODELS]
)
@mark_kerases(keras=quick)
def test_the_file_is_the_model(K, name, tmp_path):
    build, expected, ignored = MODELS[name]
    model = disturbed(build(K))
    x, path = data_for(model), tmp_path / "model.tflite"
    exact = model(x, training=False)
    q = kqat.quantize_model(model, calibration_data=x, bits=(8, 8))
    assert decibels(exact, q(x, training=False)) > 25
    np.testing.assert_allclose(flat(kqat.to_float(q)(x, training=False)), flat(exact), atol=1e-4)

    q(x, training=True)
    kqat.export(q, path, input_shape=shapes_of(q, x))
    assert not any(tensor.is_float for tensor in read(path).main.tensors())
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    found = [kind for kind in operators(path) if kind not in ignored]
    assert Counter(found) == Counter(k for k in expected if k not in ignored), " ".join(found)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in USUAL_LEARNERS else slow) for x in MODELS]
)
@slow_on_tf_keras
def test_it_learns_as_the_float_model_does(K, name):
    model = disturbed(MODELS[name][0](K))
    x, training = data_for(model), not is_random(model)
    # Rounding to 8 bits flips some ReLUs. With 16 it is too fine to hide a wrong gradient.
    assert_learns_alike(model, ranged_by(x, model), x, share=0.3, training=training)
    if kqat.core.compat.is_keras3(K):  # the layers are the same in both, and XLA is slow to compile
        fine = ranged_by(x, model, bits=(16, 16))
        assert_learns_alike(model, fine, x, share=0.1, training=training, xla=True)
