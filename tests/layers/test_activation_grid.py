"""Activation ranges withstand outliers, follow real change, and do no harm to a new model."""

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike, ranged_by
from support import (
    calibrated,
    chain,
    classifier,
    compiled,
    decibels,
    disturbed,
    images,
    labels,
    mark_kerases,
    output_grid,
    quick,
    same,
    slow,
    slow_on_tf_keras,
    state,
)

import kqat
from kqat.core.numerics.ranges import RangeState
from kqat.core.quantizers import ActivationQuantizer

X = images(64, (6,))


def train(q, steps=1, x=None):
    for _ in range(steps):
        y = q(images() if x is None else x, training=True)
    return y.numpy()


@slow_on_tf_keras
def test_the_first_batch_sets_the_range_and_later_ones_average(K):
    q = kqat.quantize_model(chain(K, K.layers.ReLU(), shape=(2,)))
    train(q, x=np.float32([[0, 100]]))
    assert output_grid(q, "image_quantize")[2] == pytest.approx(100)
    train(q, x=np.float32([[0, 50]]))
    assert output_grid(q, "image_quantize")[2] == pytest.approx(75)


@slow_on_tf_keras
def test_no_range_is_spent_on_what_a_relu_will_discard(K):
    a, b = K.Input((1,), name="a"), K.Input((1,), name="b")
    x = [np.float32([[-500], [1], [3]]), np.float32([[2], [-1], [1]])]
    model = K.Model([a, b], K.layers.ReLU()(a + b))
    q = kqat.quantize_model(model, calibration_data=x)
    np.testing.assert_allclose(output_grid(q, "a_quantize")[1:], [-2, 3], atol=0.02)
    np.testing.assert_allclose(q(x), [[0], [0], [4]], atol=0.02)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@slow_on_tf_keras
def test_a_bad_batch_breaks_no_range(K, bad):
    q = calibrated(classifier(K))
    x, before = images(), q(images())
    x[0, 0, 0, 0] = bad
    train(q, x=x)
    assert all(np.isfinite(values).all() for values in state(q))
    assert decibels(before, q(images())) > 20


@slow_on_tf_keras
def test_a_shared_grid_moves_once_a_step(K):
    a, b = K.Input((1,), name="a"), K.Input((1,), name="b")
    q = kqat.quantize_model(K.Model([a, b], K.layers.Concatenate(name="both")([a, b])))
    for low, high in ((-20, 40), (-40, 80)):
        train(q, x=[np.float32([[low]]), np.float32([[high]])])
    np.testing.assert_allclose(output_grid(q, "both")[1:], [-30, 60], rtol=1e-5)


@slow_on_tf_keras
def test_learned_ranges_reach_the_file_and_survive_weight_decay(K, tmp_path):
    q = calibrated(classifier(K), learned_ranges=True, bits=(4, 8))
    before = output_grid(q, "conv")[0]
    compiled(q, K.optimizers.Adam(0.02)).fit(images(), labels(), epochs=3, verbose=0)
    assert output_grid(q, "conv")[0] != before
    kqat.export(q, tmp_path / "q.tflite")
    assert kqat.verify(q, tmp_path / "q.tflite", images()).ok

    for variable in q.trainable_weights:
        if "stretch" in variable.name:
            assert np.any(variable.numpy())
            variable.assign(variable * 0)  # where weight decay leads in the end
    assert output_grid(q, "conv")[0] == before


@pytest.mark.parametrize("function", [tf.sqrt, tf.math.log], ids=["sqrt", "log"])
def test_a_value_that_rounds_onto_a_pole_poisons_nothing(function):
    q = kqat.quantize_model(chain(tf.keras, tf.keras.layers.Lambda(function), shape=(3,)))
    x = tf.constant([[1e-4, 0.5, 1.0]])
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = q(x, training=True)
        assert np.isfinite(y).all() and np.isfinite(tape.gradient(y, x)).all()


def top(q):
    return output_grid(q, "image_quantize")[2]


@pytest.fixture
def q(K):
    return kqat.quantize_model(chain(K, K.layers.Dense(4), shape=(6,)), calibration_data=X)


@pytest.mark.parametrize(("factor", "rounds"), [(3, 1), (30, 1), (1e12, 3), (1e-6, 3), (0, 3)])
@mark_kerases(keras=quick, tf_keras=slow)
def test_a_glitch_in_two_batches_hardly_moves_a_range(q, factor, rounds):
    expected = q(X)
    for _ in range(rounds):
        for scale in (1, factor, factor):
            q(X * np.float32(scale), training=True)
    assert top(q) == pytest.approx(1, abs=0.15)
    assert decibels(expected, q(X)) > 25


@pytest.mark.parametrize(("bits", "expected"), [(8, 5), (4, 1)])
@quick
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
@mark_kerases(keras=quick, tf_keras=slow)
def test_a_lasting_change_is_followed_within_a_few_steps(q, factor):
    for _ in range(4):
        q(X * np.float32(factor), training=True)
    assert top(q) == pytest.approx(factor, rel=0.02)


@mark_kerases(keras=quick, tf_keras=slow)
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


@mark_kerases(keras=quick, tf_keras=slow)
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
@mark_kerases(keras=quick, tf_keras=slow)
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


@mark_kerases(keras=quick, tf_keras=slow)
def test_frozen_ranges_on_an_untrained_model_are_warned_of(K):
    model = untrained(K, 0.1)
    with pytest.warns(UserWarning, match="do not fit the calibration data.*reestimate_bn"):
        kqat.quantize_model(model, calibration_data=X, freeze_ranges=0)
    q = kqat.quantize_model(model, freeze_ranges=0)
    kqat.reestimate_bn(q, X)
    kqat.calibrate(q, X)
    assert decibels(model(X, training=True), q(X, training=True)) > 20


@mark_kerases(keras=quick, tf_keras=slow)
def test_live_bn_far_from_zero(K):
    model = disturbed(chain(K, K.layers.BatchNormalization(momentum=0.0), shape=(6,)))
    x = X + np.float32(3000)
    q = ranged_by(x, model, quant_delay=(9, 9))
    assert decibels(model(np.float32(x - 3000), training=True), q(x, training=True)) > 55
    np.testing.assert_allclose(q.layers[-1].norm.moving_variance.numpy(), X.var(0), rtol=2e-3)
    assert_learns_alike(model, q, x, share=0.01)


@pytest.mark.parametrize("flag", [None, False])
@mark_kerases(keras=quick, tf_keras=slow)
def test_ranges_follow_the_weights_under_a_tape_without_training(K, flag):
    model = chain(K, K.layers.Dense(2, name="only"), shape=(6,))
    q = kqat.quantize_model(model, calibration_data=X)
    kernel, before = q.get_layer("only").kernel, state(q)

    @tf.function
    def saliency():
        with tf.GradientTape() as tape:
            y = q(3 * X, training=flag)
        return tape.gradient(y, kernel)

    for _ in range(3):
        saliency()
    assert same(before, state(q))
    for _ in range(300):
        kernel.assign(kernel * 1.002)
        saliency()
    assert decibels(2 * X @ kernel.numpy(), q(2 * X)) > 30
