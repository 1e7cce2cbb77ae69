"""Rules, annotations, and the configs and quantizers of tfmot's users."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    compiled,
    decibels,
    images,
    labels,
    operators,
    output_grid,
)

import kqat
from kqat.core.compat import tfmot

tfmot_api = tfmot.quantization.keras


def widths(q):
    return {name: weights.bits for name, weights in kqat.integer_weights(q).items()}


@accepts_loss
def test_an_annotation_comes_first_then_the_first_rule(K):
    L = K.layers
    marked = kqat.annotate_layer(L.Dense(4, name="a1"), kqat.QuantizeConfig(bits=(3, 8)))
    inner = K.Sequential([L.Dense(4, name="c"), L.Dense(4, name="d")], name="inner")
    model = chain(K, marked, L.Dense(4, name="a2"), inner, L.Dense(4, name="e"), shape=(4,))
    rules = [
        kqat.Rule("a?", bits=(4, 8)),
        kqat.Rule("inner/d", bits=(5, 8)),
        kqat.Rule(re.compile("inner|a2"), bits=(6, 8)),
    ]
    q = calibrated(model, rules=rules, bits=(7, 8))
    assert widths(q) == {"a1": 3, "a2": 4, "c": 6, "d": 5, "e": 7}


@accepts_loss
def test_a_pinned_range_stays(K):
    q = calibrated(classifier(K), rules=[kqat.Rule("image", range=(0, 1))])
    q(images() * 5, training=True)
    np.testing.assert_allclose(output_grid(q, "image_quantize"), [1 / 255, 0, 1], rtol=1e-6)


def test_an_annotated_float_model_saves(K, tmp_path):
    layer = kqat.annotate_layer(
        K.layers.Dense(4, name="a"), kqat.QuantizeConfig(["kernel"], bits=(4, 8))
    )
    chain(K, layer, shape=(4,)).save(tmp_path / "float.keras")
    assert widths(calibrated(K.models.load_model(tmp_path / "float.keras"))) == {"a": 4}


def register(cls):
    return keras.saving.register_keras_serializable("user")(
        tf_keras.saving.register_keras_serializable("user")(cls)
    )


@register
class FixedRange(tfmot_api.quantizers.Quantizer):
    def build(self, tensor_shape, name, layer):
        return {}

    def __call__(self, inputs, training, weights, **kwargs):
        return tf.clip_by_value(inputs, -0.1, 0.1)

    def get_config(self):
        return {}


@register
class DenseConfig(tfmot_api.QuantizeConfig):
    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, tfmot_api.quantizers.LastValueQuantizer(4, False, True, True))]

    def get_activations_and_quantizers(self, layer):
        return [
            (layer.activation, tfmot_api.quantizers.MovingAverageQuantizer(8, False, False, False))
        ]

    def set_quantize_weights(self, layer, quantize_weights):
        layer.kernel = quantize_weights[0]

    def set_quantize_activations(self, layer, quantize_activations):
        layer.activation = quantize_activations[0]

    def get_output_quantizers(self, layer):
        return []

    def get_config(self):
        return {}


@register
class ClippedConfig(DenseConfig):
    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, FixedRange())]

    def get_activations_and_quantizers(self, layer):
        return [(layer.activation, FixedRange())]


@pytest.mark.parametrize("config", [DenseConfig, ClippedConfig])
@accepts_loss
def test_a_tfmot_config_trains_saves_and_exports(K, config, tmp_path):
    q = compiled(calibrated(classifier(K), rules=[kqat.Rule("head", config=config())]))
    before = q.get_layer("head").kernel.numpy()
    q.fit(images(), labels(), verbose=0)
    assert not np.array_equal(before, q.get_layer("head").kernel.numpy())
    q.save(tmp_path / "q.keras")
    loaded = K.models.load_model(tmp_path / "q.keras")
    np.testing.assert_array_equal(loaded(images()), q(images()))
    kqat.export(loaded, tmp_path / "q.tflite")
    assert kqat.verify(q, tmp_path / "q.tflite", images()).ok
    weights = kqat.integer_weights(q)["head"]
    if config is DenseConfig:
        assert (np.abs(weights.kernel).max(), weights.scale.size) == (7, 1)
    else:
        assert np.abs(weights.kernel * weights.scale).max() == pytest.approx(0.1)
        assert np.abs(q(images())).max() == pytest.approx(0.1, abs=1e-3)


def test_layers_marked_by_tfmot(tmp_path):
    L, mark = tf_keras.layers, tfmot_api.quantize_annotate_layer
    stem = [mark(L.Conv2D(4, 3, name="conv")), mark(L.BatchNormalization()), L.Flatten()]
    model = chain(tf_keras, *stem, mark(L.Dense(5, name="head"), DenseConfig()))
    q = calibrated(model)
    assert list(widths(q).values()) == [8, 4] and decibels(model(images()), q(images())) > 15
    kqat.export(q, tmp_path / "q.tflite")
    assert operators(tmp_path / "q.tflite") == ["CONV_2D", "RESHAPE", "FULLY_CONNECTED"]


def test_the_summary_says_what_is_quantized(K):
    row = next(
        line for line in kqat.summary(calibrated(classifier(K))).splitlines() if "BN" in line
    )
    assert re.match(
        r"conv +conv \+ BN \+ ReLU +conv, bn, relu +int8 per channel +int8 free +0 to", row
    )


def test_to_float_gives_the_trained_weights_in_stock_layers(K):
    q = compiled(calibrated(classifier(K)))
    q.fit(images(), labels(), verbose=0)
    model = kqat.to_float(q)
    assert all(map(kqat.core.compat.is_stock, model.layers))
    np.testing.assert_array_equal(
        model.get_layer("conv").kernel.numpy(), q.get_layer("conv").kernel.numpy()
    )
    assert decibels(model(images()), q(images())) > 30
