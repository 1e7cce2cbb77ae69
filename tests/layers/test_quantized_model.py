"""A quantized model works with `fit`, its delays and freezes, and TensorFlow's own exporters."""

import itertools
import warnings

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike
from support import (
    calibrated,
    chain,
    classifier,
    compiled,
    decibels,
    images,
    labels,
    noise,
    output_grid,
    same,
    slow_on_tf_keras,
    state,
)
from tensorflow.python.framework import config as tf_config

import kqat


@slow_on_tf_keras
def test_evaluate_and_predict_change_no_state(K):
    q = compiled(calibrated(classifier(K), freeze_bn=5, quant_delay=(2, 2)))
    before = state(q)
    q.evaluate(images() * 9, labels(), verbose=0)
    q.predict(images() * 9, verbose=0)
    assert same(before, state(q))


def train(q, steps=1, x=None):
    for _ in range(steps):
        y = q(images() if x is None else x, training=True)
    return y.numpy()


def is_on_grid(y, scale):
    return np.allclose(y / scale, np.round(y / scale), atol=1e-3)


@slow_on_tf_keras
def test_quant_delay_puts_off_rounding_in_training_only(K):
    model = classifier(K)
    q = calibrated(model, quant_delay=(2, 2), freeze_bn=0, freeze_ranges=0)
    scale = output_grid(q, "head")[0]
    assert is_on_grid(q(images()), scale)
    for _ in range(2):
        np.testing.assert_allclose(train(q), model(images()), atol=1e-5)
    np.testing.assert_allclose(train(q), q(images()), atol=1.01 * scale)
    assert is_on_grid(train(q), scale)


def test_bn_and_ranges_freeze_at_their_steps(K):
    q = compiled(calibrated(classifier(K), freeze_bn=2, freeze_ranges=3))
    history = []
    for step in range(5):
        history.append((q.get_layer("conv").norm.moving_mean.numpy(), output_grid(q, "head")))
        q.train_on_batch(images(seed=step) * 2, labels())
    moved = [
        [not same([a], [b]) for a, b in zip(*pair, strict=True)]
        for pair in itertools.pairwise(history)
    ]
    assert moved == [[True, True], [True, True], [False, True], [False, False]]
    assert decibels(q(images()), train(q)) > 45


@slow_on_tf_keras
def test_a_backbone_called_for_inference_stays_frozen(K):
    backbone, x = classifier(K), K.Input((8, 8, 3))
    backbone.trainable = False
    q = compiled(calibrated(K.Model(x, K.layers.Dense(5)(backbone(x, training=False)))))
    conv = q.get_layer("conv")
    before = [conv.kernel.numpy(), *state(conv.norm)]
    q.fit(images(), labels(), verbose=0)
    assert len(q.trainable_weights) == 2
    assert same(before, [conv.kernel.numpy(), *state(conv.norm)])


@pytest.mark.parametrize(
    ("frozen", "reloaded"),
    [("conv", True), ("bn", True), ("head", True), ("all", True), ("bn", False), ("all", False)],
)
@slow_on_tf_keras
def test_what_was_frozen_can_be_thawed(K, frozen, reloaded, tmp_path):
    model = classifier(K)
    (model if frozen == "all" else model.get_layer(frozen)).trainable = False
    q = calibrated(model, quant_delay=(1, 1))
    if reloaded:
        q.save(tmp_path / "q.keras")
        q = K.models.load_model(tmp_path / "q.keras")
    assert len(q.trainable_weights) == len(model.trainable_weights) < 6
    assert q.get_layer("head").trainable == model.get_layer("head").trainable
    for layer in [q] if frozen == "all" else q.layers:
        layer.trainable = True
    model.trainable = False
    model.trainable = True
    assert_learns_alike(model, q, images(), share=1e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@slow_on_tf_keras
def test_inference_is_float32_under_mixed_precision(K, policy):
    plain = classifier(K)
    K.mixed_precision.set_global_policy(policy)
    mixed = classifier(K)
    mixed.set_weights(plain.get_weights())
    q = calibrated(mixed)
    assert q.dtype_policy.name == q.get_layer("conv").dtype_policy.name == policy
    np.testing.assert_array_equal(q(images()), calibrated(plain)(images()))
    assert np.isfinite(compiled(q).fit(images(), labels(), verbose=0).history["loss"]).all()


@slow_on_tf_keras
def test_fit_under_xla_and_with_deterministic_operators(K):
    def trained(jit):
        q = compiled(calibrated(model, freeze_bn=1), jit_compile=jit)
        q.fit(images(), labels(), epochs=2, shuffle=False, verbose=0)
        return q.predict(images(), verbose=0), output_grid(q, "head")[0]

    model = classifier(K)
    tf.config.experimental.enable_op_determinism()
    try:
        (plain, step), (compiled_whole, _) = trained(False), trained(True)
    finally:
        tf_config.disable_op_determinism()
    np.testing.assert_allclose(compiled_whole, plain, atol=1.1 * step)
    assert np.mean(np.abs(compiled_whole - plain) < step / 10) > 0.9


def test_the_stock_converter_and_savedmodel_work(K, path, tmp_path):
    depthwise = K.layers.DepthwiseConv2D(3, padding="same")
    q, x = calibrated(chain(K, depthwise, classifier(K))), images()
    converter = tf.lite.TFLiteConverter.from_keras_model(q)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
    assert kqat.inspect(path).integer_only
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 40
    q.export(str(tmp_path / "saved"))
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(x), q(x), atol=1e-5)


def test_the_converter_warns_of_ranges_without_data(K):
    q = kqat.quantize_model(chain(K, K.layers.Dense(2), shape=(3,)))
    with pytest.warns(UserWarning, match="never seen data"):
        tf.lite.TFLiteConverter.from_keras_model(q).convert()
    kqat.calibrate(q, noise(8, 3))
    with warnings.catch_warnings(record=True, action="always") as said:
        tf.lite.TFLiteConverter.from_keras_model(q).convert()
    assert not [warning for warning in said if "never seen data" in str(warning.message)]
