"""What users of tfmot and of Keras do every day: old formats, endless data, ordinary models."""

import itertools
import warnings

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
    disturbed,
    function_model,
    images,
    labels,
    noise,
    same,
    state,
)

import kqat
from kqat.core.compat import tfmot

L = keras.layers
quantizers = tfmot.quantization.keras.quantizers


def deployed(q, x, folder, **options):
    kqat.export(q, folder / "q.tflite", **options)
    return kqat.TFLiteModel(folder / "q.tflite").predict(x)


def assert_integer_only(model, x, folder, **options):
    q = kqat.quantize_model(model, calibration_data=x, **options)
    assert decibels(model(x), deployed(q, x, folder)) > 28
    assert kqat.inspect(folder / "q.tflite").integer_only and kqat.verify(q, folder / "q.tflite", x)
    return q


class TwoQuantizers(tfmot.quantization.keras.QuantizeConfig):
    def get_weights_and_quantizers(self, layer):
        return [(layer.kernel, quantizers.LastValueQuantizer(8, False, True, True))]

    def get_activations_and_quantizers(self, layer):
        return [(layer.activation, quantizers.MovingAverageQuantizer(8, False, False, False))]

    def set_quantize_weights(self, layer, quantize_weights):
        pass

    def set_quantize_activations(self, layer, quantize_activations):
        pass

    def get_output_quantizers(self, layer):
        return []

    def get_config(self):
        return {}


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
    assert np.array_equal(deployed(loaded, x, tmp_path), deployed(q, x, tmp_path))
    assert float(sum(loaded.losses)) == pytest.approx(float(sum(q.losses)))


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5", "checkpoint"])
def test_weights_with_two_custom_quantizers_save(name, tmp_path):
    model, rules = classifier(tf_keras), [kqat.Rule("head", config=TwoQuantizers())]
    q, fresh = calibrated(model, rules=rules), kqat.quantize_model(model, rules=rules)
    q.save_weights(str(tmp_path / name))
    fresh.load_weights(str(tmp_path / name))
    assert same(state(q), state(fresh))


def test_an_image_generator_is_read_for_one_epoch():
    x, model = images(64), classifier(tf_keras)
    flow = tf_keras.preprocessing.image.ImageDataGenerator().flow(x, labels(64), shuffle=False)
    expected = kqat.quantize_model(model, calibration_data=x)
    assert same(state(kqat.quantize_model(model, calibration_data=flow)), state(expected))
    assert kqat.compare(model, expected, flow).examples == 64


def test_a_file_predicts_all_of_a_long_stream(tmp_path):
    q = calibrated(chain(keras, L.Dense(2), shape=(3,)))
    assert len(deployed(q, itertools.repeat(noise(1, 3), 600), tmp_path)) == 600
    with pytest.raises(kqat.KqatError, match=r"without end.*\.take"):
        deployed(q, tf.data.Dataset.from_tensors(noise(1, 3)).repeat(), tmp_path)


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_predictions_keep_all_their_rows(batch_size, tmp_path):
    x = noise(7, 8)
    q = kqat.quantize_model(function_model(lambda x: tf.reshape(x, (-1, 4)), x), calibration_data=x)
    assert decibels(x.reshape(14, 4), deployed(q, x, tmp_path, batch_size=batch_size)) > 35


def test_a_batch_that_cannot_be_filled_up_is_refused(tmp_path):
    x = noise(3, 8)
    q = kqat.quantize_model(function_model(tf.transpose, x), calibration_data=x)
    with pytest.raises(kqat.KqatError, match="multiple of 4 examples"):
        deployed(q, x, tmp_path, batch_size=4)


@pytest.mark.parametrize(("count", "offset"), [(1, 0), (256, 1000)])
@accepts_loss
def test_rounding_on_awkward_data_does_no_harm(count, offset):
    model, x = chain(keras, L.Dense(64, "relu"), L.Dense(8), shape=(64,)), noise(256, 64) + offset
    q = kqat.quantize_model(model, calibration_data=x, bits=(4, 8))
    before = decibels(model(x), q(x))
    kqat.optimize_rounding(q, x[:count])
    assert decibels(model(x), q(x)) > before - 1


def test_fresh_statistics_do_not_depend_on_the_batch_size():
    block = lambda: [L.Dense(6), L.BatchNormalization(), L.ReLU()]  # noqa: E731
    model, x = disturbed(chain(keras, *block(), *block(), shape=(4,))), noise(256, 4)
    whole, single = (kqat.quantize_model(model, calibration_data=x, bits=(8, 16)) for _ in range(2))
    kqat.reestimate_bn(whole, iter([x]))
    kqat.reestimate_bn(single, iter(x[:, None]))
    assert decibels(whole(x), single(x)) > 22
    with pytest.raises(kqat.KqatError, match="too few for a variance"):
        kqat.reestimate_bn(single, x[:1])


def test_a_layer_s_own_name_finds_its_kernel(K):
    model = chain(K, K.layers.Dense(3, "softmax", name="head"), shape=(4,))
    weights = kqat.integer_weights(calibrated(model))
    (listed,) = weights
    assert listed != "head" and "head" in weights and "other" not in weights
    assert weights["head"] is weights.get("head") is weights[listed]
    with pytest.raises(KeyError):
        weights["other"]


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integers_go_into_a_dense(K, dtype, tmp_path):
    model = chain(K, K.layers.Dense(4), shape=(8,), dtype=dtype)
    assert_integer_only(model, np.abs(20 * noise(16, 8)).astype(dtype), tmp_path)


@pytest.mark.parametrize(
    "ramp",
    [lambda: tf.linspace(0.0, 1.0, 8), lambda: tf.sort(tf.range(8.0), direction="DESCENDING")],
)
def test_any_arithmetic_on_constants_is_a_constant(ramp, tmp_path):
    x = noise(16, 8)
    assert_integer_only(function_model(lambda x: x + ramp(), x), x, tmp_path)


@pytest.mark.parametrize(
    ("sizes", "strides", "rates", "padding"),
    [
        ((2, 3), (2, 3), (1, 1), "VALID"),
        ((3, 3), (3, 3), (1, 1), "SAME"),
        ((3, 2), (2, 1), (1, 2), "SAME"),
    ],
)
def test_patches(sizes, strides, rates, padding, tmp_path):
    options, x = [[1, *pair, 1] for pair in (sizes, strides, rates)], images(4)
    model = function_model(lambda x: tf.image.extract_patches(x, *options, padding), x)
    assert_integer_only(model, x, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_token": 0},
        {"output_mode": "multi_hot"},
        {"output_mode": "count", "mask_token": 0},
    ],
    ids=str,
)
def test_a_lookup_gives_the_layer_s_indices(K, options, tmp_path):
    vocabulary = [900, -4, 7, 2**40, 3, 12]
    x = np.random.default_rng(0).choice([*vocabulary, 0, 5, -99, 2**41], (16, 5))
    model = chain(
        K, K.layers.IntegerLookup(vocabulary=vocabulary, **options), shape=(5,), dtype="int64"
    )
    q = kqat.quantize_model(model, calibration_data=x)
    assert np.array_equal(np.round(deployed(q, x, tmp_path)), model(x))


def test_a_saved_model_is_quantized_and_trained_as_a_backbone(K, tmp_path):
    layers = K.layers
    stem = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Activation("swish")]
    stem += [layers.DepthwiseConv2D(2, depth_multiplier=2), layers.BatchNormalization()]
    disturbed(chain(K, *stem, layers.GlobalAveragePooling2D())).export(str(tmp_path / "saved"))
    model = chain(keras, L.TFSMLayer(tmp_path / "saved"), L.Dense(5))
    q = assert_integer_only(model, images(), tmp_path)
    assert kqat.inspect(tmp_path / "q.tflite").operators["DEPTHWISE_CONV_2D"] == 1
    kernels = [weight for weight in q.trainable_weights if len(weight.shape) == 4]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(q(images(), training=True) ** 2)
    assert [np.any(gradient) for gradient in tape.gradient(loss, kernels)] == [True, True]


def test_a_skipped_layer_needs_no_kwargs(K, tmp_path):
    class Gain(K.layers.Layer):
        def __init__(self, start):
            super().__init__(name="odd")
            self.gain = self.add_weight(
                name="gain", shape=(), initializer=K.initializers.Constant(start)
            )

        def call(self, x):
            return x * self.gain

    model, x = chain(K, K.layers.Dense(3), Gain(2.0), K.layers.Dense(2), shape=(4,)), noise(16, 4)
    q = kqat.quantize_model(model, calibration_data=x, rules=[kqat.Rule("odd", skip=True)])
    assert decibels(model(x), deployed(q, x, tmp_path)) > 28


def test_a_partly_annotated_model_warns_until_a_rule_speaks_for_the_rest():
    first = tfmot.quantization.keras.quantize_annotate_layer(tf_keras.layers.Dense(3))
    model = chain(tf_keras, first, tf_keras.layers.Dense(2, name="plain"), shape=(4,))
    with pytest.warns(UserWarning, match=r'Rule\("plain", skip=True\)'):
        kqat.quantize_model(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        kqat.quantize_model(model, rules=[kqat.Rule("plain", skip=True)])


def test_the_converter_warns_of_ranges_without_data(K):
    q = kqat.quantize_model(chain(K, K.layers.Dense(2), shape=(3,)))
    with pytest.warns(UserWarning, match="never seen data"):
        tf.lite.TFLiteConverter.from_keras_model(q).convert()
    kqat.calibrate(q, noise(8, 3))
    with warnings.catch_warnings(record=True, action="always") as said:
        tf.lite.TFLiteConverter.from_keras_model(q).convert()
    assert not [warning for warning in said if "never seen data" in str(warning.message)]


def test_a_small_kernel_keeps_its_clusters_by_channel():
    model = chain(keras, L.Conv2D(12, 3, name="conv"), L.Flatten(), L.Dense(5), shape=(4, 4, 1))
    kernel = model.get_layer("conv").kernel
    kernel.assign(kernel.numpy().reshape(9, 12)[[0, *range(8)]].reshape(kernel.shape))
    q = compiled(calibrated(model))
    q.train_on_batch(images(8, (4, 4, 1)), labels(8))
    trained = q.get_layer("conv").kernel.numpy()
    assert len(np.unique(trained)) == 96 and not np.array_equal(trained, kernel)
