"""A dynamic model's files compute what was trained, on LiteRT and on ONNX Runtime."""

import keras
import pytest
import sequence_models
from ai_edge_litert.interpreter import Interpreter
from encoder_models import TOKENS, WIDTH, WORDS, encoder, sentences
from formats.conformance.samples import ON_REALS, SAMPLES, model_of
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    decibels,
    disturbed,
    forks_workers,
    images,
    noise,
    operators,
    quick,
    read,
    refused,
    slow,
)

import kqat
from kqat.formats.litert import flatbuffer

pytestmark = forks_workers
L = keras.layers
BLOCKS = {"bits": (4, 8), "block_size": 32}
SCHEMES = {
    "int8": {"dynamic": True},
    "int4": {"dynamic": True, "bits": (4, 8)},
    "int2": {"dynamic": True, "bits": (2, 8)},
    "per tensor": {"dynamic": True, "per_channel": (False, False)},
    "int4 blocks": BLOCKS,
    "int8 blocks": {"block_size": 32},
}


def assert_both_files_hold(q, x, folder, **options):
    for path in (folder / "q.onnx", folder / "q.tflite"):
        kqat.export(q, path, **options)
        report = kqat.verify(q, path, x)
        assert report.is_the_model, str(report)
        assert any(layer.steps for layer in report.layers) or not report.layers
    return report


def partitions(path):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    return sum(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())


@pytest.mark.parametrize(
    "name", [x if x in ON_REALS else pytest.param(x, marks=slow) for x in SAMPLES]
)
def test_each_operator_runs_in_float(name, tmp_path):
    model, x = model_of(SAMPLES[name].steps, SAMPLES[name].x), SAMPLES[name].x
    q = kqat.quantize_model(model, dynamic=True)
    assert_both_files_hold(q, x, tmp_path)
    for file in (kqat.TFLiteModel(tmp_path / "q.tflite"), kqat.ONNXModel(tmp_path / "q.onnx")):
        assert decibels(model(x), file.predict(x)) > 35


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_encoder_in_each_form_is_one_partition_that_gives_what_was_trained(scheme, tmp_path):
    q, x = kqat.quantize_model(encoder(keras), **SCHEMES[scheme]), sentences()
    assert_both_files_hold(q, x, tmp_path)
    assert decibels(q(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 55
    assert decibels(q(x), kqat.ONNXModel(tmp_path / "q.onnx").predict(x)) > 30
    assert partitions(tmp_path / "q.tflite") == 1


def test_a_free_batch(tmp_path):
    q = kqat.quantize_model(encoder(keras, row=0), **BLOCKS)
    assert_both_files_hold(q, sentences(5), tmp_path, batch_size=None)


@pytest.mark.parametrize("row", [0, 2, -1])
def test_a_classifier_s_last_block_computes_only_the_row_that_is_read(row, tmp_path):
    q, x = kqat.quantize_model(encoder(keras, row, blocks=2), dynamic=True), sentences()
    report = assert_both_files_hold(q, x, tmp_path)
    assert decibels(q(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 55
    macs = {layer["name"]: layer["macs"] for layer in kqat.inspect(tmp_path / "q.tflite").layers}
    assert macs["down0"] == TOKENS * macs["down1"] == TOKENS * 2 * WIDTH**2
    assert next(layer for layer in report.layers if layer.name == "down1").steps
    assert operators(tmp_path / "q.tflite").count("SELECT_V2") == 1  # for both blocks' masks


@pytest.mark.parametrize("scheme", ["int8", "int4 blocks"])
def test_a_tied_table_is_stored_once(scheme, tmp_path):
    sizes = []
    for tied in (False, True):
        q = kqat.quantize_model(encoder(keras, tied=tied), **SCHEMES[scheme])
        assert_both_files_hold(q, sentences(), tmp_path)
        sizes.append(sum(layer["bytes"] for layer in kqat.inspect(tmp_path / "q.tflite").layers))
        sizes.append(sum(layer["bytes"] for layer in kqat.inspect(tmp_path / "q.onnx").layers))
    assert max(sizes[2] - sizes[0], sizes[3] - sizes[1]) <= 4 * WORDS


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gru", {}),
        ("gru", {"batch_size": None}),
        ("gru", {"streaming": True}),
        ("masked bidirectional", {}),
        ("encoder and decoder", {}),
    ],
)
def test_a_recurrent_layer(name, options, tmp_path):
    model, q, x = sequence_models.quantized(name, target="cpu")
    assert_both_files_hold(q, x, tmp_path, **options)
    assert decibels(model(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 30


def test_a_short_loop_is_written_out_after_one_product_for_all_frames(path):
    kqat.export(sequence_models.quantized("lstm", target="cpu")[1], path)
    assert operators(path).count("FULLY_CONNECTED") == 1 + sequence_models.CLIP[0]
    assert partitions(path) == 1
    long = kqat.quantize_model(disturbed(chain(keras, L.GRU(4), shape=(200, 3))), dynamic=True)
    kqat.export(long, path)
    assert "WHILE" in operators(path) and kqat.verify(long, path, noise(2, 200, 3)).ok


def test_a_streamed_convolution_is_verified_for_its_other_range(path):
    q = kqat.quantize_model(
        disturbed(sequence_models.STREAMS["ragged end"][0](keras)), dynamic=True
    )
    kqat.export(q, path, streaming=True)
    report = kqat.verify(q, path, sequence_models.data_of(q))
    assert report.ok and "otherwise than training does" in str(report)


def test_static_and_dynamic_layers_mix(tmp_path):
    q = calibrated(classifier(keras), rules=[kqat.Rule("head", dynamic=True)])
    assert_both_files_hold(q, images(), tmp_path)
    found = ["QUANTIZE", "CONV_2D", "RESHAPE", "DEQUANTIZE", "FULLY_CONNECTED"]
    assert operators(tmp_path / "q.tflite") == found


@accepts_loss
@pytest.mark.parametrize("part", ["codes", "scales"])
def test_verify_finds_a_changed_block(part, path):
    q = kqat.quantize_model(encoder(keras), **BLOCKS)
    kqat.export(q, path)
    file = read(path)
    kernel = next(x for x in file.tensors() if x.name == "down0/kernel")
    changed = kernel if part == "codes" else kernel.block_scales
    values = changed.array().copy()
    values[0] = values[1]
    changed.data = changed.with_values(values).data
    path.write_bytes(flatbuffer.encode(file))
    (failed,) = kqat.verify(q, path, sentences()).failed
    assert failed.name == "down0" and failed.mismatches and failed.steps["xnnpack"] > 10


def test_inspect_and_verify_name_the_forms_and_what_they_need(tmp_path):
    q = kqat.quantize_model(encoder(keras), dynamic=True, rules=[kqat.Rule("down0", **BLOCKS)])
    assert "otherwise" not in str(assert_both_files_hold(q, sentences(), tmp_path))
    assert "steps off, where a step" in str(kqat.verify(q, tmp_path / "q.onnx", sentences()))
    for name, needs in (("q.tflite", "LiteRT 2.1.3"), ("q.onnx", "ONNX Runtime 1.22")):
        found = kqat.inspect(tmp_path / name)
        layers = {layer["name"]: layer for layer in found.layers}
        assert layers["down0"]["weights"] == "int4 in blocks of 32, dynamic"
        assert layers["down0"]["macs"] == TOKENS * 2 * WIDTH**2
        assert needs in found.runs_on and found.target == "cpu" and found.arena_bytes is None
        assert found.outputs[0]["dtype"] == "float32"
    assert found.operators["MatMulNBits"] == 6


@quick
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q.tflite", {"target": "litert"}, "is dynamic.*integer-only.*target='cpu'"),
        ("q.onnx", {"target": "tensorrt"}, "is dynamic"),
        ("q.cc", {}, "TFLite Micro, which reads a C file"),
        ("q.tflite", {"io_dtype": "int8"}, "no range for an integer input"),
    ],
)
def test_an_integer_only_file_is_refused(name, options, message, tmp_path):
    with refused(message):
        kqat.export(
            kqat.quantize_model(classifier(keras), dynamic=True), tmp_path / name, **options
        )
    assert not list(tmp_path.iterdir())


def test_a_default_file_that_is_slower_than_float_says_so(path, capsys):
    q = kqat.quantize_model(encoder(keras), calibration_data=sentences(), bits=(8, 16))
    kqat.export(q, path)
    assert "target='cpu'" in capsys.readouterr().out
    kqat.export(q, path, target="litert")
    kqat.export(calibrated(classifier(keras)), path)
    assert not capsys.readouterr().out
