"""`auto_quantize` recovers what plain quantization loses, and gives an ordinary model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from model_table import MODELS
from support import (
    boxes_and_scores,
    chain,
    data_for,
    decibels,
    disturbed,
    graph,
    images,
    lossy,
    noise,
    same,
    sensor,
    state,
    variation_kept,
)

import kqat
from kqat.core.data.sampling import Sample
from kqat.core.numerics.histogram import GradientProfile, Histogram
from kqat.core.numerics.linear import Linear
from kqat.core.tensor_format import TensorFormat

L = keras.layers


def file_of(q, x, tmp_path):
    path = tmp_path / "q.tflite"
    kqat.export(q, path)
    report = kqat.verify(q, path, x[:8])
    assert report.ok, str(report)
    return kqat.TFLiteModel(path).predict(x), kqat.inspect(path)


def test_uneven_channels_are_equalized_in_8_bits(K, tmp_path):
    layers = K.layers
    stem = [layers.Conv2D(6, 3), layers.BatchNormalization(name="bn"), layers.ReLU()]
    model = chain(K, *stem, layers.MaxPool2D(), layers.Flatten(), layers.Dense(5, name="head"))
    sizes = np.float32([300, 1, 1, 1, 1, 1])
    model.get_layer("bn").gamma.assign(sizes)
    head = model.get_layer("head").kernel
    head.assign(head.numpy() / np.tile(sizes, 9)[:, None])
    x, before = images(128), state(model)
    assert not kqat.compare(model, lossy(model, x), x).ok
    q = kqat.auto_quantize(model, x)
    got, facts = file_of(q, images(64, seed=1), tmp_path)
    assert variation_kept(model(images(64, seed=1)), got) > 23 and "int16" not in facts.types
    assert "equalized" in kqat.summary(q) and same(before, state(model))


def transformer_with_outliers():
    def body(x):
        x = x + L.Dense(16, name="down")(L.Dense(32, "gelu", name="up")(L.LayerNormalization()(x)))
        return L.Dense(4, name="head")(L.LayerNormalization(name="last")(x)[:, 1:])

    model, x = disturbed(graph(keras, body, (5, 16))), noise(64, 5, 16)
    x[:, 0, 0] = 300
    up, down = model.get_layer("up").kernel, model.get_layer("down").kernel
    sizes = np.float32([100, *[1] * 31])
    up.assign(up.numpy() * sizes)
    down.assign(down.numpy() / sizes[:, None])
    return model, x


def test_a_transformer_with_outliers_keeps_its_answers_trains_and_saves(tmp_path):
    model, x = transformer_with_outliers()
    assert not kqat.compare(model, lossy(model, x), x).ok
    q = kqat.auto_quantize(model, x)
    got, facts = file_of(q, x, tmp_path)
    assert variation_kept(model(x), got) > 19 and facts.integer_only
    assert "16 bits" in kqat.summary(q) and decibels(model(x), kqat.to_float(q)(x)) > 20
    q.save(tmp_path / "q.keras")
    loaded = keras.models.load_model(tmp_path / "q.keras")
    assert kqat.summary(loaded) == kqat.summary(q)
    loaded.compile(keras.optimizers.SGD(1e-4), "mse", run_eagerly=True)
    before = state(loaded)
    assert np.isfinite(loaded.train_on_batch(x, model(x))) and not same(before, state(loaded))


def test_an_activation_between_uneven_channels_stays_in_8_bits(tmp_path):
    model = chain(keras, L.Dense(256, "gelu", name="up"), L.Dense(64, name="down"), shape=(4, 64))
    up, down = model.get_layer("up").kernel, model.get_layer("down").kernel
    sizes = np.float32([300, *[2] * 255])
    up.assign(up.numpy() * sizes)
    down.assign(down.numpy() / sizes[:, None])
    x = noise(128, 4, 64)
    got, facts = file_of(kqat.auto_quantize(model, x, bits=(8, 8)), x, tmp_path)
    assert variation_kept(model(x), got) > 25 and "int16" not in facts.types
    assert facts.operators["GELU"] == 1 and facts.operators["DEPTHWISE_CONV_2D"] == 3


def test_small_scores_beside_large_boxes_get_a_16_bit_output(tmp_path):
    model, x = boxes_and_scores()
    got, facts = file_of(kqat.auto_quantize(model, x), x, tmp_path)
    assert variation_kept(model(x)[:, 4:], got[:, 4:]) > 25 and facts.outputs[0]["dtype"] == "int16"
    with pytest.warns(kqat.AccuracyWarning):
        bound = kqat.auto_quantize(model, x, rules=[kqat.Rule("*", bits=(8, 8))])
    assert "int16" not in kqat.summary(bound)


def test_a_first_layer_stays_in_float_if_no_integer_input_will_do(tmp_path):
    model, x = sensor()
    with pytest.warns(UserWarning, match="stay in float: norm"):
        q = kqat.auto_quantize(model, tf.data.Dataset.from_tensor_slices(x).batch(50))
    got, facts = file_of(q, x, tmp_path)
    assert variation_kept(model(x), got) > 25 and facts.inputs[0]["dtype"] == "float32"


@pytest.mark.parametrize(
    ("linear", "shape"),
    [
        (Linear("dense"), (4, 3)),
        (Linear("scale"), (4,)),
        (Linear("conv", (1, 1), (1, 1)), (2, 2, 2, 6)),
        (Linear("depthwise", (1, 1), (1, 1)), (2, 2, 4, 2)),
        (Linear("transposed", (1, 1), (1, 1), "SAME", (0, 0)), (2, 2, 3, 4)),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_factors_on_the_input_move_into_any_kernel(linear, shape):
    x, kernel, factors = tf.constant(noise(2, 3, 3, 4)), tf.constant(noise(*shape)), noise(4)
    matrix = linear.as_matrix(kernel) * linear.by_input_channel(factors, kernel.shape)
    moved = linear(x, linear.as_kernel(matrix, kernel.shape))
    assert decibels(linear(x * factors, kernel), moved) > 100


def test_a_range_leaves_out_what_the_reader_ignores():
    values = 10 * noise(100_000)
    histogram, slopes = Histogram(), GradientProfile(True, True)
    histogram.add(values)
    slopes.add(values, np.float32(values > -4))
    low, high = histogram.least_effect_range(TensorFormat(), slopes)
    assert -6 < low < -3.5 and high > 30


def test_a_sample_is_bounded_and_fair():
    sample = Sample(100)
    for start in range(0, 10_000, 100):
        sample.add([np.arange(start, start + 100)])
    ((kept,),) = sample.batches(1000)
    assert len(set(kept)) == 100 and 4000 < kept.mean() < 6000


@pytest.mark.parametrize("name", ["byte_pixels", "masked_tokens", "shared_tower", "dictionaries"])
def test_other_kinds_of_model(name):
    model = disturbed(MODELS[name][0](keras))
    x = data_for(model, 24)
    assert kqat.compare(model, kqat.auto_quantize(model, x), x).ok
