"""A mask is known by what it does, and nothing else is taken for one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_file_keeps, forks_workers, function_model, noise

import kqat
from kqat.layers.replay import Replay

pytestmark = forks_workers

LOWER = np.tri(6, dtype="float32")
SCORES = noise(32, 6, 6)
KEEP = np.float32(np.arange(6) < np.random.default_rng(0).integers(2, 7, (32, 1, 1)))
LEAST = float(np.finfo(np.float32).min)


def causal(z):
    return tf.linalg.band_part(tf.ones_like(z), -1, 0)


# Each takes the scores and a mask of ones and zeros.
FORMS = {
    "added": lambda z, m: z + (1 - m) * -1e4,
    "subtracted": lambda z, m: z - 1e9 * (1 - m),
    "float32's least": lambda z, m: (1 - m) * LEAST + z,
    "logarithm": lambda z, m: z + tf.math.log(m),
    "filled where it is zero": lambda z, m: tf.where(m == 0, -np.inf, z),
    "chosen, then added": lambda z, m: z + tf.where(m > 0.5, 0.0, -1e3),
    "before the scaling": lambda z, m: (z + (m - 1) * 1e9) / 3,
    "before a bias": lambda z, m: z + (m - 1) * 1e9 + LOWER,
    "two in one sum": lambda z, m: z + ((1 - m) * -1e9 + (1 - LOWER) * -100),
    "merged with a bias": lambda z, m: z + np.float32(np.where(LOWER, LOWER.cumsum(1) / 4, -1e9)),
    "from the shape": lambda z, m: z - 1e9 * (1 - causal(z)),
    "as a bound": lambda z, m: tf.minimum(z, (2 * m - 1) * 1e9),
    "before a transpose": lambda z, m: tf.transpose(z + (1 - LOWER) * -1e9, [0, 2, 1]) * 2,
    "on whole rows too": lambda z, m: z + (1 - m * tf.transpose(m, [0, 2, 1])) * -1e4,
}


def has_mask(q):
    return "Mask" in [call.site.op for call in Replay(q).calls]


@pytest.mark.parametrize("name", FORMS)
def test_in_any_spelling(name, tmp_path):
    model = function_model(lambda z, m: tf.nn.softmax(FORMS[name](z, m)), SCORES, KEEP)
    assert has_mask(assert_file_keeps(model, [SCORES, KEEP], 28, tmp_path))


def test_without_data():
    model = function_model(lambda z, m: tf.nn.softmax(z + (1 - m) * -1e9), SCORES, KEEP)
    assert has_mask(kqat.quantize_model(model))


def test_one_that_the_caller_has_made_large(tmp_path):
    model = function_model(lambda z, m: tf.nn.softmax(z + m), SCORES, KEEP)
    assert has_mask(assert_file_keeps(model, [SCORES, (KEEP - 1) * 1e9], 28, tmp_path))


def test_before_a_softmax_of_another_width(tmp_path):
    z = keras.Input((6, 6), name="z")
    model = keras.Model(z, keras.layers.Softmax(name="weights")(z + (1 - LOWER) * -1e9))
    assert_file_keeps(model, SCORES, 28, tmp_path, rules=[kqat.Rule("weights", bits=(8, 16))])


@pytest.mark.parametrize("reader", [tf.identity, tf.nn.softmax])
def test_an_offset_that_cancels_large_values_is_no_mask(reader, tmp_path):
    offset = np.float32([0, -2e4, 0, 0, 0, 0])
    model = function_model(lambda x: reader((x + offset) / 100), SCORES)
    q = assert_file_keeps(model, 100 * SCORES - offset, 28, tmp_path, bits=(8, 16))
    assert not has_mask(q)
