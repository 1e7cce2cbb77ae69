"""The faster spellings of large or common cases give what the plain ones do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import calibrated, classifier, decibels, images, noise

from kqat.core.numerics.convolution import convolve, convolve_fixed
from kqat.core.numerics.histogram import Histogram
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.xla import run_pointwise
from kqat.ir.ops import OPS


def with_gradients(function, *operands):
    operands = list(map(tf.constant, operands))
    with tf.GradientTape() as tape:
        tape.watch(operands)
        y = function(*operands)
    return [y, *tape.gradient(y, operands, tf.constant(noise(*y.shape)))]


def assert_alike(expected, found):
    assert min(map(decibels, expected, found)) > 100


@pytest.mark.parametrize(
    ("linear", "shape", "kernel_shape"),
    [
        (Linear("conv", (1, 1), (1, 1), "SAME"), (3, 2, 2, 4), (3, 3, 4, 32)),
        (Linear("conv", (2, 1), (1, 1), "SAME"), (3, 3, 2, 4), (2, 3, 4, 48)),
        (Linear("conv", (1,), (2,), "VALID"), (3, 5, 4), (2, 4, 40)),
        (Linear("depthwise", (2, 2), (1, 1), "SAME"), (4, 64, 64, 16), (3, 3, 16, 1)),
    ],
)
def test_convolutions(linear, shape, kernel_shape):
    x, kernel = noise(*shape), noise(*kernel_shape)
    expected = with_gradients(linear, x, kernel)
    assert_alike(expected, with_gradients(lambda *both: convolve(linear, *both), x, kernel))
    fixed = with_gradients(lambda x: convolve_fixed(linear, x, tf.constant(kernel)), x)
    assert_alike(expected[:2], fixed)


@pytest.mark.parametrize("size", [10, 2**16])
@pytest.mark.parametrize(("name", "options"), [("Gelu", {"approximate": False}), ("HardSwish", {})])
def test_compound_functions(name, options, size):
    function, x = OPS[name].evaluate, 3 * noise(size, 2)
    expected = with_gradients(lambda x: function(x, **options), x)
    assert_alike(expected, with_gradients(lambda x: run_pointwise(function, x, **options), x))


def test_a_sampled_histogram_keeps_its_shape_and_counts_its_tail_exactly():
    x, histogram = noise(2**22), Histogram()
    x[:5] = 40
    histogram.add(x)
    centres, counts = histogram.bins()
    assert counts[centres > 30].sum() == 5
    assert counts.sum() == pytest.approx(len(x), rel=0.01)
    assert counts[centres > 1].sum() == pytest.approx(np.sum(x > 1), rel=0.05)


def test_evaluate_scores_what_predict_gives():
    q, x, y = calibrated(classifier(keras)), images(), noise(16, 5)
    q.compile(loss="mse")
    assert q.evaluate(x, y, verbose=0) == pytest.approx(np.mean((q(x) - y) ** 2), rel=1e-5)
