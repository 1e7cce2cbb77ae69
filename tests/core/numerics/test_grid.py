"""Fitting a grid to a range, and rounding to it."""

import numpy as np
import tensorflow as tf
from core.numerics import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import quick

from kqat.core.numerics.activations import activate
from kqat.core.numerics.grid import MIN_ACTIVATION_SCALE, fake_quant, grid_over, snap, zero_point
from kqat.core.tensor_format import TensorFormat

pytestmark = quick

limits = st.floats(-(2.0**20), 2.0**20, width=32, allow_subnormal=False)
codes = st.builds(TensorFormat, st.integers(2, 12), st.booleans(), st.booleans())


@settings(derandomize=True, deadline=None, max_examples=150)
@given(limits, limits, codes)
def test_a_grid_holds_zero_and_its_range(a, b, codes):
    low, high = sorted((a, b))
    grid = grid_over(tf.constant(low), tf.constant(high), codes, MIN_ACTIVATION_SCALE)
    step = float(grid.scale)
    assert codes.lowest <= int(zero_point(grid, codes)) <= codes.highest
    assert float(snap(tf.constant(0.0), grid)) == 0
    assert round(float(grid.high - grid.low) / step) == codes.highest - codes.lowest

    x = tf.linspace(low, high, 50)
    y = snap(x, grid)
    assert np.abs(y - x).max() <= 0.501 * step
    assert (np.diff(y) >= 0).all()
    np.testing.assert_array_equal(snap(y, grid), y)
    assert np.abs(fake_quant(y, grid, codes) - y).max() <= 0.01 * step


def test_rounding_follows_the_formula_and_sends_ties_up():
    grid = grid_over(tf.constant(-16.0), tf.constant(47.75), TensorFormat(), 0.0)
    expected = reference.activation_grid(-16.0, 47.75)
    assert [float(x) for x in grid[:3]] == list(expected)
    x = np.float32([-99, -0.375, -0.125, 0.125, 0.375, 3.3, 99])
    for y in (
        snap(x, grid),
        fake_quant(x, grid, TensorFormat()),
        activate(tf.constant(x), grid.packed())[0],
    ):
        np.testing.assert_array_equal(y, reference.rounded(x, *expected))


def test_a_learned_grid_gets_the_gradients_of_lsq():
    x, upstream = tf.constant([-9.0, -0.3, 0.6, 1.1, 7.0, 8.0]), np.float32([1, 2, 3, 4, 5, 6])
    packed = tf.constant([0.5, -1.0, 2.5, 1.0])
    with tf.GradientTape() as tape:
        tape.watch([x, packed])
        loss = activate(x, packed, learn=True).values * upstream
    d_x, d_grid = tape.gradient(loss, [x, packed])
    units = x.numpy()[1:4] / 0.5
    np.testing.assert_array_equal(d_x, [0, 2, 3, 4, 0, 0])
    np.testing.assert_allclose(d_grid, [(np.round(units) - units) @ upstream[1:4], 1, 11, 0], 1e-5)
