"""Volumes and channels_first, in the operators that there are for channels-last images."""

import keras
import numpy as np
import pytest
from learning import assert_learns_alike, ranged_by
from sequence_models import LAYOUTS, channels_first
from support import (
    calibrated,
    data_for,
    decibels,
    disturbed,
    flat,
    forks_workers,
    operators,
    quick,
    shapes_of,
    slow,
)

import kqat

pytestmark = forks_workers


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=slow if x == "channels first in a cell" else quick) for x in LAYOUTS],
)
def test_the_file_is_the_model(name, tmp_path):
    keras.utils.set_random_seed(0)
    model, path = disturbed(LAYOUTS[name](keras)), tmp_path / "q.tflite"
    x, q = data_for(model), calibrated(model)
    assert decibels(model(x), q(x)) > 25
    np.testing.assert_allclose(flat(kqat.to_float(q)(x)), flat(model(x)), atol=1e-4)
    kqat.export(q, path, input_shape=shapes_of(q, x), target="micro")
    report = kqat.verify(q, path, x)
    assert report.ok and kqat.inspect(path).integer_only, str(report)


def test_a_volume_learns_as_in_float_and_takes_a_free_batch(K, tmp_path):
    model = disturbed(LAYOUTS["volume"](K))
    x = data_for(model)
    assert_learns_alike(model, ranged_by(x, model, bits=(16, 16)), x)
    q = calibrated(model)
    kqat.export(q, tmp_path / "q.tflite", batch_size=None)
    assert kqat.verify(q, tmp_path / "q.tflite", x).ok


def test_channels_first_is_transposed_only_at_its_ends(tmp_path):
    q = calibrated(disturbed(channels_first(keras)))
    kqat.export(q, tmp_path / "q.tflite")
    found = operators(tmp_path / "q.tflite")
    assert found.count("TRANSPOSE") == 2 and "RELU" not in found
    assert found.count("DEPTHWISE_CONV_2D") == 1  # the BN has folded
