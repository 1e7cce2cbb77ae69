"""Optimized rounding: GPTQ, the statistics that it reads, and `optimize_rounding`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    accepts_loss,
    chain,
    decibels,
    disturbed,
    images,
    mark_kerases,
    noise,
    quick,
    same,
    state,
)
from threadpoolctl import threadpool_info, threadpool_limits

import kqat
from kqat.core.numerics.gptq import error_after_feedback, factorize, round_with_feedback, solve
from kqat.core.numerics.linear import Linear
from kqat.tuning import moments, rounding
from kqat.tuning.chunked import ChunkedArray
from kqat.tuning.threads import WORKERS, serial_blas


@pytest.mark.parametrize(
    ("linear", "input_shape", "kernel_shape"),
    [
        (Linear("conv", (2, 2), (1, 1), "SAME"), (8, 7, 4), (3, 2, 2, 6)),
        (Linear("depthwise", (1, 1), (2, 2), "SAME"), (8, 7, 4), (3, 3, 4, 2)),
        (Linear("depthwise", (2,), (1,)), (9, 4), (3, 4, 1)),
        (Linear("dense"), (5, 4), (4, 3)),
    ],
)
@quick
def test_patches_times_the_matrix_are_the_layer(linear, input_shape, kernel_shape):
    x, kernel = tf.constant(images(2, input_shape)), tf.constant(images(1, kernel_shape)[0])
    patches = linear.patches(x.numpy(), kernel.shape)
    matrices = np.split(linear.as_matrix(kernel), len(patches), -1)
    expected = linear(x, kernel)
    actual = np.concatenate(patches @ np.stack(matrices), -1).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@quick
def test_feedback_is_the_least_squares_update_after_each_row():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 140)) * np.linspace(9, 1, 140) + random.normal(size=(400, 1))
    gram, kernel = x.T @ x, random.normal(0, 3, (140, 2))
    expected, rest = kernel.copy(), list(np.argsort(-np.diag(gram)))
    while rest:
        row, *rest = rest
        error = expected[row] - np.round(expected[row])
        expected[row] -= error
        expected[rest] += np.outer(np.linalg.solve(gram[rest][:, rest], gram[rest, row]), error)
    actual = round_with_feedback(
        kernel[None], factorize(gram[None]), lambda values, _: np.round(values)
    )
    np.testing.assert_allclose(actual[0], expected, atol=1e-9)


@quick
def test_the_factors_solve_each_groups_equations():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(2, 50, 9)) * random.uniform(0.2, 3, (2, 1, 9))
    gram, products = inputs.mT @ inputs, random.normal(size=(2, 9, 4))
    expected = np.linalg.solve(gram, products)
    np.testing.assert_allclose(solve(factorize(gram), products), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"per_channel": (False, False)}], ids=str)
@accepts_loss
@mark_kerases(keras=quick)
def test_optimized_rounding_keeps_more_signal_on_new_data(K, options):
    L = K.layers
    stem = [L.Conv2D(8, 3, use_bias=False), L.BatchNormalization(), L.ReLU(), L.DepthwiseConv2D(3)]
    head = L.Dense(4, name="frozen", trainable=False)
    model = disturbed(chain(K, *stem, L.Flatten(), L.Dense(8), head))
    x, new = np.split(images(300) * 0.3 + images(300, (1, 1, 3), seed=1), [250])
    rules = [kqat.Rule("frozen", bits=(8, 8))]
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 8), rules=rules, **options)
    nearest, frozen = decibels(model(new), q(new)), state(q.get_layer("frozen"))
    kqat.optimize_rounding(q, x)
    assert decibels(model(new), q(new)) > nearest + 6
    assert same(frozen, state(q.get_layer("frozen")))


@mark_kerases(keras=quick)
def test_training_leaves_the_grids_that_rounding_chose(K):
    model, x = chain(K, K.layers.Dense(32, name="dense"), shape=(6,)), images(64, (6,))
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 8))
    kqat.optimize_rounding(q, x)
    before, kernel = kqat.integer_weights(q)["dense"].scale, q.get_layer("dense").kernel.numpy()
    q.compile(K.optimizers.Adam(1e-4), "mse")
    q.fit(x, images(64, (32,)), verbose=0)
    assert np.mean(q.get_layer("dense").kernel.numpy() != kernel) > 0.5
    np.testing.assert_array_equal(kqat.integer_weights(q)["dense"].scale, before)


@accepts_loss
@quick
def test_inputs_that_hardly_vary_about_a_large_mean():
    """Summed in float32 as they are, their covariance would be round-off, and not positive."""
    random = np.random.default_rng(0)
    x = np.float32(random.uniform(50, 100, 512) + random.normal(0, 1e-3, (40, 50, 512)))
    model = chain(keras, keras.layers.Dense(4), shape=(50, 512))
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 16))
    before = decibels(model(x), q(x))
    kqat.optimize_rounding(q, x)
    kqat.calibrate(q, x)
    assert decibels(model(x), q(x)) > before + 10


@accepts_loss
@quick
def test_a_kernel_with_many_inputs_is_rounded_in_parts(monkeypatch):
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(400, 6)) @ random.normal(size=(6, 90))) + 3
    model = chain(keras, keras.layers.Dense(16), shape=(90,))
    sizes, damp = [], moments.damp
    monkeypatch.setattr(moments, "MOST_INPUTS", 32)
    monkeypatch.setattr(moments, "damp", lambda x, *rest: [sizes.append(x.shape), damp(x, *rest)])
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 16))
    nearest = decibels(model(x), q(x))
    kqat.optimize_rounding(q, x)
    assert set(sizes) == {(1, 30, 30)}
    assert decibels(model(x), q(x)) > nearest + 8


@quick
def test_only_a_sample_of_much_data_is_held(monkeypatch):
    x, held = images(200, (12,)), []
    q = kqat.quantize_model(chain(keras, keras.layers.Dense(20), shape=(12,)), calibration_data=x)
    monkeypatch.setattr(rounding, "_HELD_VALUES", 12 * 50)  # the last result is never held
    monkeypatch.setattr(rounding, "round_kernels", lambda _, chunks, __: held.extend(chunks[0]))
    kqat.optimize_rounding(q, x)
    places = [np.flatnonzero((x == row).all(1))[0] for row in held[0]]
    assert len(set(places)) == 50 and max(places) > 150


@quick
def test_examples_in_chunks_give_the_rounding_of_one_batch(monkeypatch):
    x, layers = images(96, (12,)), keras.layers
    model = chain(keras, layers.Dense(20, "relu"), layers.Dense(9), shape=(12,))
    whole, chunked = (kqat.quantize_model(model, calibration_data=x, bits=(3, 8)) for _ in "ab")
    nearest = decibels(model(x), whole(x))
    kqat.optimize_rounding(whole, x)
    monkeypatch.setattr(rounding, "_CHUNK_VALUES", 20 * 16)
    kqat.optimize_rounding(chunked, x)
    assert decibels(model(x), whole(x)) > nearest + 1
    for one, other in zip(whole.get_weights(), chunked.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("filters", [2, 16], ids=["errors after the kernel", "and before it"])
@quick
def test_the_moments_are_those_of_all_chunks_on_any_number_of_threads(
    threads, filters, monkeypatch
):
    x = images(23, (5, 5, 3)) + 2
    exact, matrix = x + images(23, (5, 5, 3), seed=1) * x, images(12, (filters,), seed=2)
    model = chain(keras, keras.layers.Conv2D(filters, 2, name="it"), shape=(5, 5, 3))
    layer = kqat.quantize_model(model).get_layer("it")
    monkeypatch.setattr(moments, "_VALUES_AT_ONCE", 1200)
    monkeypatch.setattr(moments, "damp", lambda *_: None)
    with threadpool_limits(threads), serial_blas():
        assert WORKERS.get() == threads
        chunked = ChunkedArray(np.split(x, [7, 8]))
        (found,) = moments.KernelInputs(layer, chunked, moments.Exact(exact, matrix))

    def patches(values):
        windows = [values[:, i : i + 2, j : j + 2] for i in range(4) for j in range(4)]
        return np.float64(windows).reshape(-1, 12)

    read, error = patches(x), patches(exact - x) @ matrix
    expected = np.cov(read.T, error.T, bias=True)
    np.testing.assert_allclose(found.mean[0, 0], read.mean(0), atol=1e-5)
    np.testing.assert_allclose(found.mean_error[0, 0], error.mean(0), atol=1e-4)
    np.testing.assert_allclose(found.gram[0], expected[:12, :12], atol=1e-4)
    np.testing.assert_allclose(found.cross[0], expected[:12, 12:], atol=1e-4)


@quick
def test_a_fit_on_tokens_keeps_what_holds_for_new_texts_and_drops_the_rest():
    random = np.random.default_rng(0)
    layer = kqat.quantize_model(chain(keras, keras.layers.Dense(40, name="it"), shape=(30, 24)))
    # The tokens of a text are alike, and so are their errors.
    x = np.float32(random.normal(size=(900, 1, 24)) + 0.1 * random.normal(size=(900, 30, 24)))
    true = np.float32(random.normal(size=(24, 40)))
    chance = np.float32(random.normal(size=(900, 1, 40))).repeat(30, 1)

    def correction(errors):
        exact = moments.Exact(x, true, fits_tokens=True, skipped=(errors, 0 * errors))
        (found,) = moments.KernelInputs(layer.get_layer("it"), x, exact)
        return found.correction()[0]

    least_squares = np.linalg.lstsq(x.reshape(-1, 24), chance.reshape(-1, 40))[0]
    assert np.linalg.norm(correction(chance)) < 0.25 * np.linalg.norm(least_squares)
    assert np.linalg.norm(correction(x @ true) - true) < 0.1 * np.linalg.norm(true)


@quick
def test_numpy_gets_its_threads_back_even_after_an_interrupt(monkeypatch):
    x, during = images(20, (12,)), []
    q = kqat.quantize_model(chain(keras, keras.layers.Dense(4), shape=(12,)), calibration_data=x)

    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def interrupt(*_):
        during.append(counts())
        raise KeyboardInterrupt

    monkeypatch.setattr(moments, "damp", interrupt)
    with threadpool_limits(2):
        with pytest.raises(KeyboardInterrupt):
            kqat.optimize_rounding(q, x)
        assert (during, counts()) == ([{1}], {2})


@quick
def test_the_noise_model_gives_the_error_that_rounding_leaves():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(200, 12)) @ random.normal(size=(12, 12))
    gram, kernel, own = (
        (inputs.T @ inputs)[None],
        random.normal(size=(1, 12, 3)),
        np.zeros((1, 12, 3)),
    )

    def round_row(values, rows):
        own[0, rows[0]] = values - np.round(values)
        return np.round(values)

    rounded = round_with_feedback(kernel, factorize(gram), round_row)
    np.testing.assert_allclose(
        error_after_feedback(own, factorize(gram)), kernel - rounded, atol=1e-4
    )


@quick
def test_a_head_with_few_examples_keeps_its_greatest_weights():
    model = chain(keras, keras.layers.Dense(4, use_bias=False, name="head"), shape=(64,))
    x = noise(20, 64)
    kernel = np.float32(np.random.default_rng(0).standard_t(3, (64, 4)))
    model.set_weights([kernel])
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 8))
    kqat.optimize_rounding(q, x)
    assert np.all(7 * kqat.integer_weights(q)["head"].scale > 0.9 * np.abs(kernel).max(0))
