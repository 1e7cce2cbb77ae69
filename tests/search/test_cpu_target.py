"""What `target="cpu"` chooses: the form of each layer, its smoothing, and its format in a size."""

import keras
import numpy as np
import pytest
from encoder_models import WIDTH, encoder, sentences
from support import (
    accepts_loss,
    chain,
    classifier,
    decibels,
    disturbed,
    forks_workers,
    images,
    noise,
    operators,
    same,
    sensor,
    variation_kept,
)
from training.launch import command

import kqat
from kqat.layers import Replay

pytestmark = forks_workers
L = keras.layers


def dynamic_layers(q):
    return [call.origin for call in Replay(q).calls if call.site.row_axes]


def with_huge_channels(model, norm):
    """Make two of a normalization's channels 100 times as large, and their readers as small."""
    factors = np.float32(np.where(np.arange(WIDTH) < 2, 100, 1))
    for weight in norm.weights:
        weight.assign(weight * factors)
    kernel = model.get_layer("reader").kernel
    kernel.assign(kernel / factors[:, None])
    return model


def test_a_convolutional_network_stays_static_with_float_ports(path):
    model = classifier(keras)
    q = kqat.quantize_model(model, calibration_data=images(), target="cpu")
    plain = kqat.quantize_model(model, calibration_data=images())
    assert same(q.get_weights(), plain.get_weights()) and not dynamic_layers(q)
    kqat.export(q, path)
    assert operators(path) == ["QUANTIZE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED", "DEQUANTIZE"]


def test_a_transformer_is_dynamic_and_needs_no_data(path):
    model, x = encoder(keras), sentences()
    kqat.export(kqat.quantize_model(model, target="cpu"), path)
    assert "QUANTIZE" not in operators(path)
    assert variation_kept(model(x), kqat.TFLiteModel(path).predict(x)) > 30


def test_convolutions_before_a_recurrent_layer_stay_static():
    front = [L.Conv1D(4, 3, activation="relu"), L.Conv1D(4, 3)]
    model = disturbed(chain(keras, *front, L.GRU(4, name="gru"), shape=(9, 3)))
    q = kqat.quantize_model(model, calibration_data=noise(16, 9, 3), target="cpu")
    assert dynamic_layers(q) == ["gru", "gru"]


def test_unlike_columns_after_a_normalization_need_no_change(path):
    model, x = sensor()
    kqat.export(kqat.quantize_model(disturbed(model), calibration_data=x, target="cpu"), path)
    assert variation_kept(model(x), kqat.TFLiteModel(path).predict(x)) > 30


def test_static_layers_that_lose_the_answers_become_dynamic(capsys):
    """Each example has a loudness of its own, over six orders of magnitude."""
    x = np.float32(images(256) * np.geomspace(1e-3, 1e3, 256)[:, None, None, None])
    body = [L.Conv2D(8, 3, use_bias=False, name=name) for name in ("first", "second")]
    model = chain(keras, *body, L.Flatten(), L.Dense(8, use_bias=False), L.Lambda(keras.ops.tanh))
    model.layers[-2].kernel.assign(model.layers[-2].kernel * 10)
    q = kqat.quantize_model(model, calibration_data=x, target="cpu")
    assert {"first", "second"} <= set(dynamic_layers(q)) and not Replay(q).float_layers
    assert "dynamic" in capsys.readouterr().out and kqat.compare(model, q, x).ok


@pytest.mark.parametrize("has_other_reader", [False, True])
def test_huge_channels_are_smoothed_in_the_weights_where_they_can_be(has_other_reader, path):
    x, inputs, norm = noise(256, 4, WIDTH), keras.Input((4, WIDTH)), L.LayerNormalization()
    y = L.Dense(WIDTH, name="reader")(normalized := norm(inputs))
    model = keras.Model(inputs, y + 1e-3 * normalized if has_other_reader else y)
    with_huge_channels(disturbed(model), norm)
    q, unseen = kqat.auto_quantize(model, x, target="cpu"), noise(1, 64, 4, WIDTH)[0]
    plain = kqat.quantize_model(model, dynamic=True)
    assert decibels(model(unseen), plain(unseen)) < 22 < 36 < decibels(model(unseen), q(unseen))
    assert len(Replay(q).calls) - len(Replay(plain).calls) == has_other_reader
    kqat.export(q, path)
    assert kqat.verify(q, path, unseen).ok


def test_a_head_that_is_tied_to_its_table_is_smoothed_and_stays_tied(path):
    ids, norm = keras.Input((4,), dtype="int32"), L.LayerNormalization()
    table = L.ReversibleEmbedding(900, WIDTH, embeddings_initializer="he_normal")
    model = keras.Model(ids, table(norm(table(ids)), reverse=True)[:, 0])
    sizes = np.where(np.arange(WIDTH) < 2, 300, 1)
    norm.gamma.assign(sizes)
    table.embeddings.assign(table.embeddings / sizes)
    x, unseen = np.random.default_rng(0).integers(0, 900, (2, 256, 4), "int32")
    q, plain = kqat.auto_quantize(model, x, target="cpu"), kqat.quantize_model(model, dynamic=True)
    assert decibels(model(unseen), plain(unseen)) < 25 < 36 < decibels(model(unseen), q(unseen))
    kqat.export(q, path)
    assert kqat.verify(q, path, unseen).ok and path.stat().st_size < 2 * 900 * WIDTH


@accepts_loss
def test_a_size_is_met_by_narrowing_the_kernel_that_matters_least(path):
    inputs = keras.Input((256,))
    loud, quiet = (L.Dense(256, name=name)(inputs) for name in ("loud", "quiet"))
    model, x = disturbed(keras.Model(inputs, loud + 0.05 * quiet)), noise(400, 256)
    q = kqat.auto_quantize(model, x, target="cpu", max_bytes=115_000)
    kqat.export(q, path)
    bits = {name: weights.bits for name, weights in kqat.integer_weights(q).items()}
    assert path.stat().st_size <= 115_000 and bits == {"loud": 8, "quiet": 4}
    assert kqat.verify(q, path, x[:32]).ok


@accepts_loss
def test_blocks_are_chosen_only_where_they_earn_their_time():
    model, x = disturbed(chain(keras, L.Dense(64, name="d"), shape=(64, 256))), noise(64, 64, 256)

    def chosen(x):
        q = kqat.auto_quantize(model, x, target="cpu", max_bytes=13_000)
        return Replay(q).calls[-1].layer.kernel_format

    assert chosen(x).bits == 4 and chosen(x).block_size is None
    # Sizes that alternate from block to block, in a way that no factor on an input can undo.
    sizes = np.where((np.arange(256)[:, None] // 32 + np.arange(64)) % 8, 1, 30)
    model.weights[0].assign(model.weights[0] * np.float32(sizes))
    assert chosen(x).block_size == 32


def test_optimized_rounding_gains_in_blocks():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(2000, 12)) @ random.normal(size=(12, 64)))
    model = disturbed(chain(keras, L.Dense(16), shape=(64,)))
    q = kqat.quantize_model(model, bits=(4, 8), block_size=32)
    nearest = decibels(model(x[1000:]), q(x[1000:]))
    kqat.optimize_rounding(q, x[:1000])
    assert decibels(model(x[1000:]), q(x[1000:])) > nearest + 6


@accepts_loss
def test_steps_improve_a_model_in_blocks():
    model, x, unseen = encoder(keras), sentences(1000), sentences(200, seed=1)
    options = {"target": "cpu", "bits": (4, 8), "block_size": 32}
    rounded, trained = (kqat.auto_quantize(model, x, steps=n, **options) for n in (0, 150))
    assert decibels(model(unseen), trained(unseen)) > decibels(model(unseen), rounded(unseen)) + 0.3


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx"])
def test_the_command(name, tmp_path):
    encoder(keras).save(tmp_path / "m.keras")
    np.save(tmp_path / "x.npy", sentences(60))
    files = (tmp_path / "m.keras", tmp_path / "x.npy", "--out", tmp_path / name)
    status, printed, _ = command("quantize", *files, "--target", "cpu", "--traceback")
    assert status == 0 and printed.count("\nOK: ") == 2
    assert kqat.inspect(tmp_path / name).target == "cpu"
