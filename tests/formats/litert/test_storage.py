"""Fewer bits give fewer bytes, in forms that the runtimes really compute with."""

import keras
import numpy as np
import pytest
from runtimes import on_micro
from support import accepts_loss, calibrated, chain, data_for, decibels, disturbed, operators, read

import kqat
from kqat.formats.deployed.content import packed, unpacked
from kqat.formats.litert.running.interpreter import Runner

L = keras.layers


def exported(q, path, **options):
    kqat.export(q, path, **options)
    report = kqat.verify(q, path, data_for(q, 4))
    assert report.ok, str(report)
    return path.stat().st_size


def test_narrow_codes_are_packed_from_the_lowest_bits():
    assert packed(np.int8([1, -1, 0, -2, 1]), "int2") == bytes([0b10_00_11_01, 0b01])
    assert packed(np.int8([-7, 3, 5]), "int4") == bytes([0x39, 0x05])
    assert unpacked(bytes([0b10_00_11_01]), "int2").tolist() == [1, -1, 0, -2]


@pytest.mark.parametrize(("channels", "activations"), [(64, 8), (63, 8), (63, 16)])
@accepts_loss
def test_dense_and_pointwise_kernels_take_two_bits(channels, activations, tmp_path):
    model = disturbed(
        chain(keras, L.Conv2D(channels, 1, activation="relu"), L.Dense(32), shape=(3, 3, 64))
    )
    sizes = [
        exported(calibrated(model, bits=(n, activations)), tmp_path / f"{n}.tflite") for n in (4, 2)
    ]
    assert sizes[0] - sizes[1] > (64 + 32) * channels / 4 - 64
    kernels = [op for op in read(tmp_path / "2.tflite").main.operators if op.kind != "RESHAPE"]
    assert [op.version for op in kernels] == [14, 14]


@accepts_loss
def test_firmware_gets_no_two_bit_kernels_unasked(tmp_path):
    q = calibrated(chain(keras, L.Dense(8), shape=(8,)), bits=(2, 8), per_channel=(False, False))
    exported(q, tmp_path / "q.tflite", target="micro")
    assert kqat.inspect(tmp_path / "q.tflite").layers[0]["weights"] == "int4"
    kqat.export(q, tmp_path / "q.h")
    assert "AddFullyConnected" in (tmp_path / "q.h").read_text()


@pytest.mark.parametrize("bits", [(2, 8), (3, 8), (4, 8), (5, 8), (7, 8), (4, 16)], ids=str)
@accepts_loss
def test_tflite_micro_unpacks_any_width(bits, tmp_path):
    stem = [L.Conv2D(63, 3, activation="relu"), L.DepthwiseConv2D(7, padding="same")]
    tail = [L.Conv2DTranspose(7, 3), L.Flatten(), L.Dense(31)]
    model = disturbed(chain(keras, *stem, *tail, shape=(5, 5, 7)))
    q, path, plain = calibrated(model, bits=bits), tmp_path / "q.tflite", tmp_path / "8.tflite"
    size = exported(q, path, target="micro-compressed")
    kqat.export(calibrated(model, bits=(8, bits[1])), plain)
    weights = sum(layer.kernel.numpy().size for layer in model.layers if layer.weights)
    assert size < plain.stat().st_size - weights * (8 - bits[0]) / 8 + 4 * 420
    # Four bits under 8-bit activations need no decoder, but in the transposed kernel.
    assert kqat.inspect(path).operators["TFLM_DECODE"] >= (1 if bits == (4, 8) else 2)

    exported(q, plain)
    codes = [read(plain).main.inputs[0].codes(data_for(q, 1))]
    (expected,), (got,) = Runner(plain.read_bytes(), "reference")(codes), on_micro(path, codes)
    assert np.abs(np.int32(got) - expected).max() <= (1 if bits[1] == 8 else 4)


def test_a_channel_takes_twelve_bytes_besides_its_weights(tmp_path):
    def overhead(width):
        model = disturbed(
            chain(keras, *(L.Dense(width, name=f"d{i}") for i in range(8)), shape=(width,))
        )
        return exported(calibrated(model), tmp_path / "q.tflite") - 8 * width**2

    # A bias and two scales for each of 8 layers, and one list of zero points for all.
    assert overhead(96) - overhead(32) == pytest.approx(64 * (8 * 12 + 8), abs=64)


def embedding(K, width=64):
    model = chain(K, K.layers.Embedding(300, width, name="words"), shape=(6,), dtype="int32")
    random = np.random.default_rng(0)
    table = random.normal(size=(300, width)) * np.geomspace(0.05, 1, 300)[:, None]
    model.set_weights([np.float32(table)])
    return model, table, np.int32(np.arange(300).reshape(-1, 6))


@pytest.mark.parametrize(
    ("bits", "width"), [((8, 16), 64), ((4, 16), 64), ((4, 8), 64), ((4, 16), 63)], ids=str
)
def test_a_table_keeps_the_weights_width_with_a_scale_a_row(bits, width, tmp_path):
    model, table, ids = embedding(keras, width)
    q, path = kqat.quantize_model(model, calibration_data=ids, bits=bits), tmp_path / "q.tflite"
    stored_bits = bits[0] if width % 2 == 0 else 8
    graph_bytes = 3300
    assert exported(q, path, target="micro") < table.size * stored_bits / 8 + graph_bytes
    weights = kqat.integer_weights(q)["words"]
    assert np.abs(weights.kernel).max() == 2 ** (bits[0] - 1) - 1
    assert np.all(np.abs(weights.kernel * weights.scale - table) <= weights.scale * 0.501)
    if bits[1] == 16:  # the smallest rows are as exact as the largest
        got = kqat.TFLiteModel(path).predict(ids).reshape(table.shape)
        assert decibels(table[:10], got[:10]) > 6 * bits[0] - 8
    (expected,) = Runner(path.read_bytes(), "reference")([ids[-1:]])
    assert np.abs(np.int32(on_micro(path, [ids[-1:]])[0]) - expected).max() <= 1
    exported(q, path, batch_size=None)


def test_a_per_tensor_table_has_8_bits_under_16_bit_activations(tmp_path):
    model, table, ids = embedding(keras)
    q = kqat.quantize_model(model, calibration_data=ids, bits=(8, 16), per_channel=(False, False))
    assert exported(q, tmp_path / "q.tflite", target="micro") < table.size + 1500
    assert operators(tmp_path / "q.tflite") == ["GATHER", "QUANTIZE"]


def test_a_narrow_table_trains_and_saves(K, tmp_path):
    model, table, ids = embedding(K)
    q = kqat.quantize_model(model, calibration_data=ids, bits=(4, 8))
    q.compile(K.optimizers.Adam(0.02), "mse")
    losses = q.fit(ids, table[ids] / 2, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    q.save(tmp_path / "q.keras")
    np.testing.assert_array_equal(K.models.load_model(tmp_path / "q.keras")(ids), q(ids))
    assert decibels(kqat.to_float(q)(ids), q(ids)) > 15 and "int4 per row" in kqat.summary(q)


@pytest.mark.parametrize(("scheme", "rule"), [(8, 4), (4, 8)])
def test_a_rule_chooses_a_table_s_width(scheme, rule):
    rules = [kqat.Rule("words", bits=(rule, 8))]
    q = calibrated(embedding(keras)[0], bits=(scheme, 8), rules=rules)
    assert kqat.integer_weights(q)["words"].bits == rule
