"""tfmot's configs and quantizers train, save and export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import (
    accepts_loss,
    assert_verified,
    calibrated,
    chain,
    classifier,
    compiled,
    data_for,
    decibels,
    disturbed,
    file_predictions,
    forks_workers,
    images,
    labels,
    operators,
    read,
    same,
    slow,
    state,
)

import kqat
from kqat.core.compat import tfmot

pytestmark = forks_workers

tfmot_api = tfmot.quantization.keras
LastValue = tfmot_api.quantizers.LastValueQuantizer
L = keras.layers


def register(cls):
    return keras.saving.register_keras_serializable("user")(
        tf_keras.saving.register_keras_serializable("user")(cls)
    )


@register
class DenseConfig(tfmot_api.QuantizeConfig):
    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, LastValue(4, False, True, True))]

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
class FixedRange(tfmot_api.quantizers.Quantizer):
    def build(self, tensor_shape, name, layer):
        return {}

    def __call__(self, inputs, training, weights, **kwargs):
        return tf.clip_by_value(inputs, -0.1, 0.1)

    def get_config(self):
        return {}


@register
class ClippedConfig(DenseConfig):
    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, FixedRange())]

    def get_activations_and_quantizers(self, layer):
        return [(layer.activation, FixedRange())]


@pytest.mark.parametrize(
    ("K", "config"),
    [
        (keras, DenseConfig),
        (keras, ClippedConfig),
        (tf_keras, DenseConfig),
        pytest.param(tf_keras, ClippedConfig, marks=slow),
    ],
    indirect=["K"],
    ids=lambda value: value.__name__,
)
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
    assert [weights.bits for weights in kqat.integer_weights(q).values()] == [8, 4]
    assert decibels(model(images()), q(images())) > 15
    kqat.export(q, tmp_path / "q.tflite")
    assert operators(tmp_path / "q.tflite") == ["CONV_2D", "RESHAPE", "FULLY_CONNECTED"]


class TwoQuantizers(DenseConfig):
    """Both quantizers have variables, under the same names."""

    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, LastValue(8, False, True, True))]


@pytest.mark.parametrize("name", ["q.h5", "saved"])
def test_a_tf_keras_model_comes_back_whole_from_the_old_formats(name, tmp_path):
    layers = tf_keras.layers
    model = chain(
        tf_keras,
        layers.Conv2D(4, 3, kernel_regularizer="l2", kernel_constraint="max_norm"),
        layers.BatchNormalization(),
        layers.Dropout(0.1),
        layers.Reshape((6, 24)),
        layers.SimpleRNN(4),
        layers.Dense(4, name="kept"),
        layers.Dense(5, name="head"),
    )
    rules = [kqat.Rule("head", config=TwoQuantizers()), kqat.Rule("kept", skip=True)]
    q, x = calibrated(disturbed(model), rules=rules), images()
    q.save(tmp_path / name)
    loaded = tf_keras.models.load_model(tmp_path / name)
    assert np.array_equal(file_predictions(loaded, x, tmp_path), file_predictions(q, x, tmp_path))
    assert float(sum(loaded.losses)) == pytest.approx(float(sum(q.losses)))


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5", "checkpoint"])
def test_weights_with_two_custom_quantizers_save(name, tmp_path):
    model, rules = classifier(tf_keras), [kqat.Rule("head", config=TwoQuantizers())]
    q, fresh = calibrated(model, rules=rules), kqat.quantize_model(model, rules=rules)
    q.save_weights(str(tmp_path / name))
    fresh.load_weights(str(tmp_path / name))
    assert same(state(q), state(fresh))


def with_quantizer(quantizer):
    class Config(tfmot_api.QuantizeConfig):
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
