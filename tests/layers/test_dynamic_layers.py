"""A dynamic model computes what its description says, learns as its float model does, and saves."""

import keras
import numpy as np
import pytest
import sequence_models
import tensorflow as tf
from core.numerics.test_dynamic_rows import by_formula
from encoder_models import WIDTH, WORDS, encoder, sentences
from learning import assert_learns_alike
from support import (
    chain,
    classifier,
    compiled,
    decibels,
    disturbed,
    images,
    labels,
    noise,
    quick,
    refused,
    same,
    slow_on_tf_keras,
    state,
)

import kqat

L = keras.layers
BLOCKS = {"bits": (4, 8), "block_size": 32}


def dense(inputs=64, units=5):
    return disturbed(chain(keras, L.Dense(units, name="dense"), shape=(3, inputs)))


@quick
@pytest.mark.parametrize("scheme", [{"dynamic": True}, {"dynamic": True, "bits": (4, 8)}, BLOCKS])
@pytest.mark.parametrize("training", [False, True])
def test_a_dense_multiplies_rounded_rows_by_its_integer_weights(scheme, training):
    model, x = dense(), noise(8, 3, 64) * np.float32([1, 100, 0.01])[:, None]
    q = kqat.quantize_model(model, **scheme)
    weights = kqat.integer_weights(q)["dense"]
    assert weights.scale.shape == ((2, 5) if "block_size" in scheme else (5,))
    assert np.abs(weights.kernel).max() == 2 ** (weights.bits - 1) - 1
    scales = np.atleast_2d(weights.scale)
    kernel = weights.kernel * np.repeat(scales, 64 // len(scales), 0)
    assert decibels(model.get_weights()[0], kernel) > 6 * weights.bits - 4
    rows, step = by_formula(x)
    expected = rows @ kernel + model.get_weights()[1]
    assert np.max(np.abs(q(x, training=training) - expected) / (step * np.abs(kernel).max())) < 0.05


def test_blocks_keep_the_small_weights_that_one_scale_loses():
    model, x = dense(), noise(8, 3, 64) * np.float32(np.arange(64) >= 32)
    model.weights[0].assign(model.weights[0] * np.float32([100] * 32 + [1] * 32)[:, None])
    model.weights[1].assign(np.zeros(5))
    in_blocks = kqat.quantize_model(model, **BLOCKS)
    by_channel = kqat.quantize_model(model, bits=(4, 8), dynamic=True)
    assert decibels(model(x), in_blocks(x)) > 20 and decibels(model(x), by_channel(x)) < 1


@pytest.mark.parametrize(("inputs", "units"), [(48, 5), (64, 3)])
def test_a_kernel_without_whole_blocks_keeps_a_scale_for_each_channel(inputs, units):
    assert "int4 per channel" in kqat.summary(kqat.quantize_model(dense(inputs, units), **BLOCKS))


@slow_on_tf_keras
@pytest.mark.parametrize("scheme", [{"dynamic": True}, {"block_size": 32}], ids=str)
def test_an_encoder_learns_as_its_float_model_does(K, scheme):
    model = encoder(K, row=0)
    assert_learns_alike(model, kqat.quantize_model(model, **scheme), sentences())


@pytest.mark.parametrize("name", ["masked gru", "lstm"])
def test_a_recurrent_layer_learns_as_its_float_model_does(name):
    model, q, x = sequence_models.quantized(name, dynamic=True)
    assert_learns_alike(model, q, x, share=0.03)


def test_live_batch_normalization_learns_as_in_float():
    model = classifier(keras)
    assert_learns_alike(model, kqat.quantize_model(model, dynamic=True), images(), share=0.15)


@slow_on_tf_keras
def test_a_model_in_blocks_is_trained_saved_and_made_float_again(K, tmp_path):
    x, q = sentences(32), kqat.quantize_model(encoder(K, row=0), **BLOCKS)
    losses = compiled(q, K.optimizers.Adam(3e-3)).fit(x, labels(32), epochs=25, verbose=0)
    assert losses.history["loss"][-1] < losses.history["loss"][0] / 3
    q.save(tmp_path / "q.keras")
    loaded = K.models.load_model(tmp_path / "q.keras")
    assert same(state(loaded), state(q)) and np.array_equal(loaded(x), q(x))
    assert kqat.summary(loaded) == kqat.summary(q)
    floats = kqat.to_float(q)
    assert not kqat.is_quantized(floats) and 10 < decibels(q(x), floats(x)) < 40


def test_distillation_brings_blocks_nearer_the_teacher():
    model, x = encoder(keras), sentences(64)
    q = kqat.quantize_model(model, **BLOCKS)
    before, distiller = decibels(model(x), q(x)), kqat.distill(q, model)
    distiller.compile(keras.optimizers.Adam(3e-4))
    distiller.fit(x, epochs=30, verbose=0)
    assert decibels(model(x), q(x)) > before + 1


def test_a_frozen_graph_rounds_as_the_model_does(tmp_path):
    q, x = kqat.quantize_model(encoder(keras, row=0), **BLOCKS), sentences()
    kqat.export(q, tmp_path / "q.pb", batch_size=None)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        definition = tf.compat.v1.GraphDef.FromString((tmp_path / "q.pb").read_bytes())
        tf.import_graph_def(definition, name="")
        found = session.run("head:0", {"ids:0": x})
    assert decibels(q(x), found) > 50


def test_summary_and_integer_weights_show_a_table():
    model = encoder(keras)
    q = kqat.quantize_model(model, dynamic=True, rules=[kqat.Rule("up0", **BLOCKS)])
    rows = {line.split()[0]: line for line in kqat.summary(q).splitlines() if line}
    assert "int8 per row" in rows["words"] and "dynamic" in rows["down0"]
    assert "int4 per block of 32" in next(x for name, x in rows.items() if name.startswith("up0"))
    table, exact = kqat.integer_weights(q)["words"], model.get_layer("words").get_weights()[0]
    assert table.kernel.shape == (WORDS, WIDTH)
    assert np.max(np.abs(table.kernel - exact / table.scale)) < 0.501


def test_the_delay_holds_back_both_kinds_of_rounding():
    model, x = dense(), noise(8, 3, 64)
    q = kqat.quantize_model(model, dynamic=True, bits=(4, 8), quant_delay=(2, 1))
    kept = [decibels(model(x), q(x, training=True)) for _ in range(3)]
    assert kept[0] > 100 and 35 < kept[1] < 60 and kept[2] < 30


@quick
@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"block_size": 16}, "Give 32 or a multiple"),
        ({"block_size": 32, "dynamic": False}, "block_size needs a dynamic layer"),
        ({"block_size": 32, "per_channel": (False, False)}, "needs symmetric, per-channel"),
        ({"dynamic": True, "bits": (8, 16)}, "rounds its input to 8 bits"),
        ({"dynamic": "yes"}, "Give True or False"),
        *(({"dynamic": True, "target": x}, "is integer-only") for x in ("litert", "micro")),
        ({"block_size": 32, "target": "onnxruntime"}, "Use target='cpu'"),
    ],
)
def test_options_that_contradict_each_other_are_refused(scheme, message):
    with refused(message):
        kqat.quantize_model(dense(), **scheme)
