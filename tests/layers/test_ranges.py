"""Activation ranges withstand outliers, follow real change, and do no harm to a new model."""

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike, ranged_by
from support import chain, decibels, disturbed, images, output_grid

import kqat
from kqat.core.numerics.ranges import RangeState
from kqat.core.quantizers import ActivationQuantizer

X = images(64, (6,))


def top(q):
    return output_grid(q, "image_quantize")[2]


@pytest.fixture
def q(K):
    return kqat.quantize_model(chain(K, K.layers.Dense(4), shape=(6,)), calibration_data=X)


@pytest.mark.parametrize(("factor", "rounds"), [(3, 1), (30, 1), (1e12, 3), (1e-6, 3), (0, 3)])
def test_a_glitch_in_two_batches_hardly_moves_a_range(q, factor, rounds):
    expected = q(X)
    for _ in range(rounds):
        for scale in (1, factor, factor):
            q(X * np.float32(scale), training=True)
    assert top(q) == pytest.approx(1, abs=0.15)
    assert decibels(expected, q(X)) > 25


@pytest.mark.parametrize(("bits", "expected"), [(8, 5), (4, 1)])
def test_an_extreme_that_recurs_is_kept_until_it_stops_coming(bits, expected):
    quantizer = ActivationQuantizer(bits)
    weights = {"state": tf.Variable(list(RangeState()))}
    observe = tf.function(lambda high: quantizer.observe(weights, tf.stack([-1.0, high])))

    def top_after(highs):
        for high in highs:
            observe(tf.constant(float(high)))
        return RangeState(*weights["state"].numpy()).high

    assert top_after([*[1] * 100, 5] * 2) < 1.1
    assert top_after([*[1] * 100, 5] * 2 + [1] * 100) == pytest.approx(expected, rel=0.05)
    assert top_after([1] * 3000) < 1.05


@pytest.mark.parametrize("factor", [1.5, 1000])
def test_a_lasting_change_is_followed_within_a_few_steps(q, factor):
    for _ in range(4):
        q(X * np.float32(factor), training=True)
    assert top(q) == pytest.approx(factor, rel=0.02)


def test_a_shared_grid_counts_steps_not_calls(K):
    a, b = K.Input((6,), name="a"), K.Input((6,), name="b")
    q = kqat.quantize_model(
        K.Model([a, b], K.layers.Concatenate(name="both")([a, b])), calibration_data=[X, X]
    )
    tops = []
    for _ in range(4):
        q([X * 100, X], training=True)
        tops.append(output_grid(q, "both")[2])
    assert tops[1] < 1.05 and tops[3] == pytest.approx(100, rel=0.02)


def test_an_outlier_in_the_very_first_batch_is_forgotten(K):
    q = kqat.quantize_model(chain(K, K.layers.Dense(4), shape=(6,)))
    for scale in (1e4, 1):
        q(X * np.float32(scale), training=True)
    assert top(q) == pytest.approx(1, rel=0.02)


def untrained(K, gain):
    """Each block scales its input by about `gain`, until its BN goes live."""
    L, start = K.layers, lambda seed: K.initializers.VarianceScaling(2 * gain**2, seed=seed)
    blocks = [
        (L.Dense(16, kernel_initializer=start(i)), L.BatchNormalization(), L.ReLU())
        for i in range(5)
    ]
    model = disturbed(chain(K, *(layer for block in blocks for layer in block), shape=(6,)))
    for dense, norm, _ in blocks:
        dense.bias.assign(dense.bias * 1e-9)
        norm.beta.assign(norm.beta * 1e-9)
        norm.moving_mean.assign(norm.moving_mean * 0)
    return model


@pytest.mark.parametrize("options", [{}, {"learned_ranges": True}, {"freeze_ranges": 5}], ids=str)
@pytest.mark.parametrize("gain", [0.1, 10])
def test_calibrating_an_untrained_model_changes_nothing_in_training(K, gain, options):
    model = untrained(K, gain)
    rules = [kqat.Rule("image", range=(-1, 1))]
    q = kqat.quantize_model(model, calibration_data=X, rules=rules, **options)
    assert decibels(model(X), q(X)) > 20
    plain = kqat.quantize_model(model, rules=rules, **options)
    np.testing.assert_array_equal(plain(X, training=True), q(X, training=True))
    for _ in range(2):
        exact = model(X, training=True)
        ours, theirs = (decibels(exact, network(X, training=True)) for network in (q, plain))
        assert ours > theirs - 2


def test_frozen_ranges_on_an_untrained_model_are_warned_of(K):
    model = untrained(K, 0.1)
    with pytest.warns(UserWarning, match="do not fit the calibration data.*reestimate_bn"):
        kqat.quantize_model(model, calibration_data=X, freeze_ranges=0)
    q = kqat.quantize_model(model, freeze_ranges=0)
    kqat.reestimate_bn(q, X)
    kqat.calibrate(q, X)
    assert decibels(model(X, training=True), q(X, training=True)) > 20


def test_live_bn_far_from_zero(K):
    model = disturbed(chain(K, K.layers.BatchNormalization(momentum=0.0), shape=(6,)))
    x = X + np.float32(3000)
    q = ranged_by(x, model, quant_delay=(9, 9))
    assert decibels(model(np.float32(x - 3000), training=True), q(x, training=True)) > 55
    np.testing.assert_allclose(q.layers[-1].norm.moving_variance.numpy(), X.var(0), rtol=2e-3)
    assert_learns_alike(model, q, x, share=0.01)
