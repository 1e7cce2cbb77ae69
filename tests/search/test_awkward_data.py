"""With the defaults, a trained model's file keeps each output column, or kqat refuses."""

import numpy as np
import pytest
from awkward_models import awkward_case

import kqat

USUAL, ALL = (2, 5, 6), 300  # the seeds that run each time, and how many there are
pytestmark = pytest.mark.filterwarnings("ignore:No integer form", "error::kqat.AccuracyWarning")


def decibels_by_column(want, got):
    return 10 * np.log10(want.var(0) / (np.mean((want - got) ** 2, 0) + 1e-30))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n not in USUAL)) for n in range(ALL)]
)
def test_the_default_file_keeps_each_column(seed, tmp_path):
    model, x, head, traits = awkward_case(seed)
    try:
        q = kqat.quantize_model(model, calibration_data=x)
    except kqat.KqatError as error:
        assert seed not in USUAL, error
        pytest.skip(f"refused: {error}")
    kqat.export(q, tmp_path / "q.tflite")
    want = np.float64(model.predict(x, len(x), verbose=0))
    got = kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)
    if head in ("events", "classes"):
        assert np.sqrt(np.mean((want - got) ** 2)) < 0.06, traits
        for sure, found in zip(want.T > 0.8, got.T > 0.5, strict=True):
            assert np.sum(sure & found) >= 0.98 * sure.sum(), traits
        assert np.sum((want < 0.2) & (got > 0.5)) <= 0.02 * np.sum(want > 0.5), traits
        return
    assert decibels_by_column(want, got).min() > 10, traits
    # The few largest values must not be all that is kept.
    is_usual = np.all(np.abs(want - np.median(want, 0)) < 3 * want.std(0), 1)
    assert decibels_by_column(want[is_usual], got[is_usual]).min() > 7, traits
    if head == "copy":
        assert np.mean((want - got) ** 2) < 0.1 * np.mean((want - x) ** 2), traits
