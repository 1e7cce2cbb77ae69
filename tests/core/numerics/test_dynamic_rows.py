"""Dynamic rounding and blockwise scales, against formulas in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import noise, quick

from kqat.core.numerics import blocks, dynamic
from kqat.core.tensor_format import Granularity, TensorFormat

pytestmark = quick


def by_formula(x):
    """Each row's values on 256 points that span it and zero, and the distance of those points."""
    x = np.float64(x)
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    step = (high - low) / 255
    first = np.round(low / step)
    return np.clip(np.round(x / step), first, first + 255) * step, step


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(0, 1000), st.integers(-20, 20), st.floats(-5, 5))
def test_each_row_is_rounded_on_its_own_range(seed, magnitude, offset):
    random = np.random.default_rng(seed)
    x = (random.normal(size=(5, 40)) + offset) * 10.0 ** random.integers(-3, 3, (5, 1))
    x = np.float32(x * 10.0**magnitude)
    expected, step = by_formula(x)
    steps_off = np.abs(dynamic.snap_rows(tf.constant(x), 1) - expected) / step
    assert steps_off.max() < 1.001 and np.mean(steps_off > 1e-3) <= 0.01  # but for a near tie


def test_ties_go_to_the_even_code_and_zeros_stay():
    rows = tf.constant([[0.5, 1.5, 2.5, 255.0], [0.0, 0.0, 0.0, 0.0]])
    np.testing.assert_array_equal(dynamic.snap_rows(rows, 1), [[0, 2, 2, 255], [0, 0, 0, 0]])


@pytest.mark.parametrize("round_rows", [dynamic.round_rows_plainly, dynamic.round_rows_fused])
def test_the_gradient_passes_straight_through(round_rows):
    x, upstream = tf.constant(noise(3, 4, 8)), noise(96).reshape(3, 4, 8)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = round_rows(x, 2)
    np.testing.assert_array_equal(tape.gradient(y, x, tf.constant(upstream)), upstream)
    expected, step = by_formula(np.reshape(x, (3, 32)))
    assert np.max(np.abs(np.reshape(y, (3, 32)) - expected) / step) < 1e-3


def test_a_block_s_scale_is_the_next_that_float16_and_bfloat16_both_hold():
    scales = np.float32(np.geomspace(1e-7, 1e4, 999))
    stored = blocks.storable_scales(tf.constant(scales))
    for dtype in (tf.float16, tf.bfloat16):
        np.testing.assert_array_equal(tf.cast(tf.cast(stored, dtype), tf.float32), stored)
    assert np.all(stored >= scales) and np.all(stored < scales * (1 + 2**-7) + 2**-24)


def test_two_nibbles_hold_every_code_of_a_wide_block():
    form = TensorFormat(8, True, True, Granularity.BLOCK, block_size=32)
    codes = np.arange(form.lowest, form.highest + 1, dtype=np.int8)
    high, low = blocks.split_nibbles(codes)
    np.testing.assert_array_equal(16 * high + low, codes)
    assert min(high.min(), low.min()) >= -8 and max(high.max(), low.max()) <= 7
