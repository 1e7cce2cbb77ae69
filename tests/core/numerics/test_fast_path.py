"""The fused training step against the plain one in `reference`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from core.numerics import reference
from support import (
    calibrated,
    chain,
    classifier,
    decibels,
    disturbed,
    images,
    mark_kerases,
    noise,
    output_grid,
    quick,
)

import kqat
from kqat.core.numerics import convolution, xla
from kqat.core.numerics.activations import activate
from kqat.core.numerics.batch_norm import LiveNorm
from kqat.core.numerics.grid import Grid, no_grid
from kqat.ir.ops import OPS

EPSILON, MOMENTUM = 0.05, 0.8


def block(K, **options):
    L = K.layers
    norm = L.BatchNormalization(epsilon=EPSILON, momentum=MOMENTUM)
    model = disturbed(chain(K, L.Conv2D(6, 3, name="conv"), norm, L.ReLU()))
    norm.gamma.assign(norm.gamma * np.float32([1, -1, 1, 1, 0.1, 1]))
    rules = [kqat.Rule("image", range=(-1, 1)), kqat.Rule("conv", range=(0, 1.5))]
    return model, kqat.quantize_model(model, rules=rules, **options)


def step(forward, x, sources):
    with tf.GradientTape() as tape:
        tape.watch([x, *filter(tf.is_tensor, sources)])
        y = forward(x)
        loss = y * images(16, y.shape[1:], seed=1)
    return y, tape.gradient(loss, [x, *sources], unconnected_gradients="zero")


def check_against_reference(K, run=lambda f: f, live=True, per_channel=True):
    model, q = block(K, freeze_bn=None if live else 0, per_channel=(per_channel, False))
    first, last = reference.activation_grid(-1, 1), reference.activation_grid(0, 1.5)
    weights = [tf.constant(w) for w in model.get_weights()]

    def plain(x):
        x = reference.fake_quant_activation(x, *first)
        y = reference.conv_block(x, first[0], weights, EPSILON, live, per_channel)
        return reference.fake_quant_activation(y, *last)

    x, layer = tf.constant(images() * 1.1), q.get_layer("conv")
    ours = [layer.kernel, layer.bias, layer.norm.gamma, layer.norm.beta]
    ours = list(map(kqat.core.compat.as_tf_variable, ours))
    expected, expected_gradients = step(plain, x, weights[:4])
    actual, gradients = run(lambda: step(lambda x: q(x, training=True), x, ours))()
    distance = np.round(np.abs(actual - expected) / last[0])
    assert distance.max() <= 1 and np.mean(distance == 0) > 0.999
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-3, atol=5e-4)


@pytest.mark.parametrize("per_channel", [True, False], ids=["per-channel", "per-tensor"])
@pytest.mark.parametrize("live", [True, False], ids=["live", "frozen"])
@mark_kerases(keras=quick)
def test_values_and_gradients(K, live, per_channel):
    check_against_reference(K, live=live, per_channel=per_channel)


@pytest.mark.parametrize("live", [True, False], ids=["live", "frozen"])
@pytest.mark.parametrize("jit", [False, True], ids=["graph", "xla"])
def test_compiled_steps_round_to_the_same_grid(K, jit, live):
    check_against_reference(K, lambda f: tf.function(f, jit_compile=jit, autograph=False), live)


@pytest.fixture
def all_passes_compiled(monkeypatch):
    monkeypatch.setattr(xla, "FUSED_SIZE", 1)


@pytest.mark.parametrize("per_channel", [True, False], ids=["per-channel", "per-tensor"])
@pytest.mark.parametrize("live", [True, False], ids=["live", "frozen"])
def test_the_kernels_for_large_tensors(all_passes_compiled, live, per_channel):
    check_against_reference(keras, live=live, per_channel=per_channel)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [8, 4096], ids=["small", "large"])
@pytest.mark.parametrize("ending", ["bare", "bias", "norm"])
def test_one_faulty_value_shows_in_the_extremes_at_any_size(ending, rows, fault):
    z, ones = np.float32(np.random.default_rng(0).normal(size=(rows, 64))), tf.ones(64)
    options = {"bare": {}, "bias": {"bias": ones}, "norm": {"norm": LiveNorm(ones, ones, 0.0)}}
    exact = {"bare": z, "bias": z + 1, "norm": (z - z.mean(0)) / z.std(0) + 1}[ending]

    def extremes():
        return activate(tf.constant(z), no_grid(), (0, 6), observe=True, **options[ending]).extremes

    np.testing.assert_allclose(extremes(), [0, min(exact.max(), 6)], rtol=1e-4)
    z[3, 5] = fault
    assert not np.isfinite(extremes()).all()


@pytest.mark.parametrize(
    ("shape", "is_compiled"),
    [([None, 4], True), ([None, None, 4], False), ([None, None, 512], True)],
    ids=["fixed", "small and of any length", "large and of any length"],
)
def test_small_tensors_are_not_compiled_anew_for_each_length(shape, is_compiled):
    def rounded(z):
        return activate(z, no_grid()).values

    graph = tf.function(rounded).get_concrete_function(tf.TensorSpec(shape)).graph
    calls = [op for op in graph.get_operations() if op.type == "PartitionedCall"]
    assert {call.node_def.attr["_XlaMustCompile"].b for call in calls} == {is_compiled}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [5, 2**18], ids=["by a mask", "recomputed"])
def test_what_clips_gets_no_gradient_not_even_an_infinite_one(rows, dtype):
    z = tf.cast(tf.tile([[-3.0, -1.0, -0.5, 0.5, 1.0, 3.0]], [rows, 1]), dtype)
    bias, grid = tf.ones(6), Grid(0.25, -1.0, 2.0).packed()
    upstream = tf.cast(tf.tile([[np.inf, np.inf, 2, 3, 4, np.inf]], [rows, 1]), dtype)

    @tf.function
    def run(z, bias):
        values = activate(z, grid, (0, None), bias).values
        return values, *tf.gradients(values, [z, bias], upstream)

    values, d_z, d_bias = (tf.cast(x, tf.float32) for x in run(z, bias))
    np.testing.assert_array_equal(values[-1], [0, 0, 0.5, 1.5, 2, 2])
    np.testing.assert_array_equal(d_z[-1], [0, 0, 2, 3, 4, 0])
    np.testing.assert_array_equal(d_bias, np.float32([0, 0, 2, 3, 4, 0]) * rows)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in (xla, convolution):
        monkeypatch.setattr(module, "on_cpu", lambda: False)


def test_other_devices_get_the_same_results_under_one_compilation(as_on_a_gpu):
    check_against_reference(keras, lambda f: tf.function(f, jit_compile=True, autograph=False))


def test_other_devices_keep_their_stock_convolutions(as_on_a_gpu):
    L = keras.layers
    q = kqat.quantize_model(chain(keras, L.Conv2D(4, 1), L.DepthwiseConv2D(3, padding="same")))

    def gradients(x):
        return tf.gradients(q(x, training=True), x)

    graph = tf.function(gradients).get_concrete_function(tf.constant(images())).graph
    kinds = {operation.type for operation in graph.get_operations()}
    assert {"Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput"} <= kinds
    assert "MatMul" not in kinds


def test_training_works_without_xla(monkeypatch):
    monkeypatch.setattr(xla, "xla_available", lambda: False)
    check_against_reference(keras)


def test_moving_statistics_follow_those_of_the_float_model(K):
    model, q = block(K)
    for network in (model, q):
        network(images(), training=True)
    for name in ("moving_mean", "moving_variance"):
        ours, theirs = (getattr(n, name) for n in (q.get_layer("conv").norm, model.layers[1]))
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=2e-3)


@pytest.mark.parametrize("per_channel", [True, False], ids=["per-channel", "per-tensor"])
def test_the_deployed_integers_follow_the_folding_formula(K, per_channel):
    model, q = block(K, per_channel=(per_channel, False))
    kernel, bias = reference.folded_matrix(*map(np.float64, model.get_weights()), EPSILON)
    scale = reference.weight_scale(kernel, per_channel=per_channel)
    ours = kqat.integer_weights(q)["conv"]
    np.testing.assert_allclose(ours.scale, scale, rtol=1e-6)
    np.testing.assert_array_equal(ours.kernel, np.round(kernel / scale))
    np.testing.assert_array_equal(ours.bias, np.round(bias / (scale * 2 / 255)))

    x = reference.rounded(images(), *reference.activation_grid(-1, 1))
    sums = (
        tf.nn.conv2d(np.float64(x), ours.kernel * scale, 1, "VALID") + ours.bias * ours.bias_scale
    )
    grid = output_grid(q, "conv")
    assert np.mean(np.abs(q(np.float32(x)) - reference.rounded(sums, *grid)) < grid[0] / 2) > 0.999


@pytest.mark.parametrize(
    "options", [{}, {"per_channel": (False, False)}, {"freeze_bn": 0}], ids=str
)
def test_a_gamma_of_zero_gets_a_gradient(K, options):
    model, _ = block(K)
    model.layers[1].gamma.assign(np.float32([0, 0, 1, 1, 1, 1]))
    model.layers[1].beta.assign(np.full(6, 0.5, "float32"))
    q = kqat.quantize_model(model, calibration_data=images(), **options)
    gamma = kqat.core.compat.as_tf_variable(q.get_layer("conv").norm.gamma)
    _, (_, gradient) = step(lambda x: q(x, training=True), tf.constant(images()), [gamma])
    assert np.isfinite(gradient).all() and np.all(np.abs(gradient[:2]) > 1e-3)


@pytest.mark.parametrize("size", [10, 2**16])
@pytest.mark.parametrize(("name", "options"), [("Gelu", {"approximate": False}), ("HardSwish", {})])
def test_compound_functions(name, options, size):
    function, x = OPS[name].evaluate, 3 * noise(size, 2)
    expected = reference.with_gradients(lambda x: function(x, **options), x)
    found = reference.with_gradients(lambda x: xla.run_pointwise(function, x, **options), x)
    assert min(map(decibels, expected, found)) > 100


def test_evaluate_scores_what_predict_gives():
    q, x, y = calibrated(classifier(keras)), images(), noise(16, 5)
    q.compile(loss="mse")
    assert q.evaluate(x, y, verbose=0) == pytest.approx(np.mean((q(x) - y) ** 2), rel=1e-5)
