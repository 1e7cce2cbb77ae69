"""The ranges that calibration chooses from a histogram."""

import numpy as np
import pytest
from core.numerics import reference
from support import noise, quick

from kqat.core.numerics.histogram import Histogram
from kqat.core.tensor_format import TensorFormat


@pytest.fixture
def heavy_tails():
    values = np.float32(np.random.default_rng(0).laplace(0.5, 1, 200_000))
    histogram = Histogram()
    for part in np.split(values, 10):
        histogram.add(part)
    return values, histogram


@quick
def test_a_histogram_finds_percentiles(heavy_tails):
    values, histogram = heavy_tails
    np.testing.assert_allclose(histogram.percentile_range(99), np.percentile(values, [1, 99]), 0.01)
    np.testing.assert_array_equal(histogram.limits, [values.min(), values.max()])


@quick
def test_no_range_has_much_less_error_than_the_least_error_range(heavy_tails):
    values, histogram = heavy_tails

    def error(low, high):
        grid = reference.activation_grid(low, high, bits=4)
        return np.mean((reference.rounded(values, *grid) - values) ** 2)

    searched = min(error(-low, high) for low in range(2, 11) for high in range(2, 11))
    assert error(*histogram.least_error_range(TensorFormat(4))) < 1.03 * searched


def test_a_sampled_histogram_keeps_its_shape_and_counts_its_tail_exactly():
    x, histogram = noise(2**22), Histogram()
    x[:5] = 40
    histogram.add(x)
    centres, counts = histogram.bins()
    assert counts[centres > 30].sum() == 5
    assert counts.sum() == pytest.approx(len(x), rel=0.01)
    assert counts[centres > 1].sum() == pytest.approx(np.sum(x > 1), rel=0.05)
