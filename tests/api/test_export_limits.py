"""Export neither crashes nor writes a wrong file when numbers or sizes are extreme."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_optimization as tfmot
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    data_for,
    decibels,
    disturbed,
    function_model,
    graph,
    noise,
    read,
)

import kqat
from kqat.formats.deployed import verification
from kqat.formats.litert import isolation
from kqat.formats.litert.lowerings import activations

L = keras.layers
LastValue = tfmot.quantization.keras.quantizers.LastValueQuantizer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "q.tflite"


def assert_verified(q, path, x, **options):
    kqat.export(q, path, **options)
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)


def test_weights_that_have_blown_up(path):
    q = calibrated(classifier(keras))
    q.get_layer("conv").kernel.assign(q.get_layer("conv").kernel * 1e20)
    with pytest.raises(kqat.KqatError, match="diverged at layer 'conv'"):
        kqat.export(q, path)


def test_a_range_that_is_not_finite(path):
    q = calibrated(classifier(keras))
    q.get_layer("head").grid_at(0).set_range(np.array([-1, np.inf]), np.ones(2))
    with pytest.raises(kqat.KqatError, match="diverged at layer 'head'"):
        kqat.export(q, path)


def test_a_shared_range_that_the_weights_have_outrun(path):
    def body(x):
        return L.Concatenate()(
            [L.Activation("hard_swish", name="swish")(L.Dense(2, name="d")(x)), x]
        )

    q = calibrated(graph(keras, body, (4,)))
    q.get_layer("d").kernel.assign(q.get_layer("d").kernel * 1e8)
    with pytest.raises(kqat.KqatError, match=r"'swish' has a range.*diverged"):
        kqat.export(q, path)


@pytest.mark.parametrize("function", [tf.nn.softmax, tf.nn.log_softmax])
def test_logits_that_have_died_out(function, path):
    x = noise(8, 5) * 1e-12
    assert_verified(kqat.quantize_model(function_model(function, x), calibration_data=x), path, x)


def test_a_kernel_that_aborts_ends_only_its_own_process(monkeypatch, path):
    monkeypatch.setattr(activations, "_LEAST_LOGIT_SCALE", 0.0)
    x = noise(8, 5) * 1e-12
    model = chain(keras, L.Dense(5), L.Softmax(name="last"), shape=(5,))
    with pytest.raises(kqat.KqatError, match="layer 'last': it crashed"):
        kqat.export(kqat.quantize_model(model, calibration_data=x), path)


def test_a_run_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "_LEAST_SECONDS", 1e-3)
    with pytest.raises(isolation.JobFailed, match="did not finish"):
        isolation.run_isolated([isolation.Job(b"", {"resolver": "AUTO"}, [])])


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("size", [400, 1e5, 1e8])
def test_a_tanh_of_huge_values(bits, size, path):
    x = noise(8, 64) * size
    q = kqat.quantize_model(function_model(tf.tanh, x), calibration_data=x, bits=(8, bits))
    assert_verified(q, path, x)


def test_a_normalization_of_values_far_below_its_epsilon(path):
    x, model = noise(8, 64) * 1e-9, chain(keras, L.LayerNormalization(), shape=(64,))
    assert_verified(kqat.quantize_model(model, calibration_data=x), path, x)


def test_a_dense_with_so_many_inputs_that_full_codes_would_overflow(path):
    x = np.float32([[0], [0.5], [1]]) * np.ones(100_000, "f")
    model = chain(keras, L.Dense(2, kernel_initializer="ones"), shape=x.shape[1:])
    q = kqat.quantize_model(model, calibration_data=x)
    assert_verified(q, path, x)
    np.testing.assert_allclose(kqat.TFLiteModel(path).predict(x), model(x), atol=1e5 / 100)


@pytest.mark.parametrize("reduce", [tf.reduce_mean, tf.reduce_sum])
def test_many_16_bit_values_add_up_right(reduce, path):
    x = np.float32([-1, 0.25, 1]).reshape(3, 1, 1, 1) * np.ones((300, 300, 2), "f")
    model = function_model(lambda x: reduce(x, [1, 2]), x)
    kqat.export(kqat.quantize_model(model, calibration_data=x, bits=(8, 16)), path)
    np.testing.assert_allclose(kqat.TFLiteModel(path).predict(x), model(x), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "shape", "bits"),
    [
        (lambda x: tf.nn.avg_pool2d(x, 300, 300, "VALID"), (300, 300, 1), 16),
        (lambda x: tf.matmul(x, x, transpose_b=True), (1, 140_000), 8),
    ],
)
@accepts_loss
def test_other_sums_that_could_overflow_are_refused(function, shape, bits, path):
    x = noise(2, *shape)
    q = kqat.quantize_model(function_model(function, x), calibration_data=x, bits=(8, bits))
    with pytest.raises(kqat.KqatError, match="32 bits could overflow"):
        kqat.export(q, path)


def count(x):
    return tf.shape(x)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - tf.reduce_mean(x[:4], 0),
        lambda x: x - tf.reduce_mean(x[-50:], 0),
        lambda x: x - tf.reduce_mean(x[::5], 0),
        lambda x: tf.slice(x, [0, 0], [tf.minimum(count(x), 8), -1]),
        lambda x: x * tf.cast(count(x) // 4 + 1, tf.float32),
        lambda x: x * (np.float32([1, 2, 3, 4]) / tf.cast(count(x), tf.float32)),
        lambda x: tf.nn.max_pool1d(x[None], 4, 4, "SAME")[0],
    ],
)
def test_a_free_batch_that_would_be_wrong_at_some_size_is_refused(function, path):
    x = noise(16, 4)
    q = kqat.quantize_model(function_model(function, x), calibration_data=x)
    with pytest.raises(kqat.KqatError, match="fixed batch_size"):
        kqat.export(q, path, batch_size=None)
    assert_verified(q, path, x, batch_size=16)


def test_a_free_batch_is_right_far_from_the_sizes_that_were_tried(path):
    def function(x):
        token = tf.broadcast_to(np.float32([[1, 0, -1, 2]]), [count(x), 4])
        return tf.concat([token, x[: count(x)] - tf.reduce_mean(x, 0) - x[0]], 1)

    x = noise(30, 4)
    q = kqat.quantize_model(function_model(function, x), calibration_data=x)
    kqat.export(q, path, batch_size=None)
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 35


def with_quantizer(quantizer):
    class Config(tfmot.quantization.keras.QuantizeConfig):
        def get_weights_and_quantizers(self, layer):
            return [(layer.weights[0], quantizer)]

        get_activations_and_quantizers = get_output_quantizers = lambda *_: []
        set_quantize_weights = set_quantize_activations = get_config = lambda *_: {}

    return [kqat.Rule("layer", config=Config())]


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        ("Dense", {"units": 4}, (6,)),
        ("Conv1D", {"filters": 4, "kernel_size": 2}, (5, 3)),
        ("DepthwiseConv2D", {"kernel_size": 2}, (4, 4, 4)),
        ("Conv2DTranspose", {"filters": 4, "kernel_size": 2}, (3, 3, 4)),
    ],
)
def test_a_per_axis_quantizer_has_a_scale_for_each_output_channel(K, kind, options, shape, path):
    layer = getattr(K.layers, kind)(**options, name="layer")
    model = disturbed(chain(K, layer, shape=shape))
    rules = with_quantizer(LastValue(8, per_axis=True, symmetric=True, narrow_range=True))
    q, x = calibrated(model, rules=rules), data_for(model)
    expected = kqat.integer_weights(calibrated(model))["layer"].scale
    np.testing.assert_allclose(kqat.integer_weights(q)["layer"].scale, expected, rtol=1e-5)
    q(x, training=True)
    q.save(path.with_suffix(".keras"))
    assert_verified(K.models.load_model(path.with_suffix(".keras")), path, x)


def test_no_weight_has_the_code_minus_128(path):
    model = chain(keras, L.Dense(2, name="layer"), shape=(2,))
    model.layers[0].kernel.assign(np.float32([[-1, 0.5], [0.2, 0.3]]))
    rules = with_quantizer(LastValue(8, per_axis=False, symmetric=True, narrow_range=False))
    assert_verified(calibrated(model, rules=rules), path, data_for(model))
    assert read(path).main.operators[0].inputs[1].array().min() == -127


def test_a_quantizer_that_is_too_fine_for_the_bias_is_refused(path):
    model = chain(keras, L.Dense(2, name="layer"), shape=(2,))
    model.set_weights([np.full((2, 2), 1e-7), np.ones(2)])
    rules = with_quantizer(LastValue(8, per_axis=False, symmetric=True, narrow_range=True))
    with pytest.raises(kqat.KqatError, match="sums of layer 'layer' could overflow"):
        kqat.export(calibrated(model, rules=rules), path)


def test_verify_turns_tf32_off_and_on_again(monkeypatch, path):
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    monkeypatch.setattr(verification, "_measure_noise", lambda *_: seen.append(is_on()))
    q = calibrated(classifier(keras))
    assert_verified(q, path, data_for(q))
    assert seen and not any(seen) and is_on()


def test_a_square_that_is_joined_with_its_root_gets_a_finite_grid(tmp_path):
    x = noise(16, 4) * 300
    model = function_model(lambda x: tf.concat([x * x, x], -1), x)
    q = kqat.quantize_model(model, calibration_data=x)
    kqat.export(q, tmp_path / "q.tflite")
    assert decibels(model(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 30
