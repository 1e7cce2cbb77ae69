"""Operators state LiteRT's own versions, and a file says which release it needs."""

import keras
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    data_for,
    function_model,
    images,
    read,
)

import kqat
from kqat.core.targets import TARGETS
from kqat.formats.deployed.content import LOWERING_VERSION
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.lowering import lower
from kqat.layers.replay import Replay

L = keras.layers
DEEP = images(4, (2, 3, 4, 5))
ROWS = images(4, (6,))


# The versions are read from `op_version.cc` in LiteRT's source.
@pytest.mark.parametrize(
    ("kind", "version", "function", "x", "bits"),
    [
        ("FULLY_CONNECTED", 4, L.Dense(2), ROWS, (8, 8)),
        ("FULLY_CONNECTED", 10, L.Dense(2), ROWS, (4, 8)),
        ("FULLY_CONNECTED", 13, L.Dense(2), ROWS, (4, 16)),
        ("FULLY_CONNECTED", 14, L.Dense(2), ROWS, (2, 8)),
        ("DEQUANTIZE", 3, tf.tanh, ROWS, (8, 16)),
        ("CAST", 3, tf.sin, ROWS, (8, 8)),
        ("MUL", 2, lambda x: x * x, ROWS, (8, 8)),
        ("MUL", 3, lambda x: tf.clip_by_value(x * x, 0, 0.001), ROWS, (8, 8)),
        ("PAD", 4, lambda x: tf.pad(x, [[0, 0], *[[1, 0]] * 4]), DEEP, (8, 8)),
        ("STRIDED_SLICE", 4, lambda x: x[:, 1:, 1:, 1:, 1:], DEEP, (8, 8)),
        ("SLICE", 5, lambda x: tf.slice(x, [0, 1, 1, 1, 1], [-1] * 5), DEEP, (8, 8)),
        ("GATHER", 5, lambda x: tf.math.top_k(x, 2).values, ROWS, (8, 8)),
    ],
)
@accepts_loss
def test_an_operator_s_version(kind, version, function, x, bits):
    model = (
        chain(keras, function, shape=(6,))
        if isinstance(function, L.Layer)
        else function_model(function, x)
    )
    q = kqat.quantize_model(model, calibration_data=x, bits=bits)
    file = lower(Replay(q), ExportSpec([x.shape[1:]], 2, "float32"), TARGETS["litert"])[0].file
    assert {op.version for op in file.operators() if op.kind == kind} == {version}


@pytest.mark.parametrize(
    ("options", "version", "words"),
    [
        ({}, "2.14.0", "tflite-runtime 2.14 or later"),
        ({"bits": (4, 8)}, "2.18.0", "for a per-channel Dense of 4 bits"),
        ({"bits": (2, 8)}, "2.21.0", "LiteRT 2.1.3 or later, for 2-bit weights"),
        ({"target": "micro"}, "2.21.0", "for QUANTIZE from int8 to int16"),
    ],
)
@accepts_loss
def test_inspect_and_the_metadata_name_the_release(options, version, words, tmp_path):
    model = chain(keras, L.Dense(8, "softplus"), L.LayerNormalization(), shape=(6,))
    kqat.export(calibrated(model, **options), tmp_path / "q.tflite")
    facts = kqat.inspect(tmp_path / "q.tflite")
    assert facts.min_runtime_version == version and words in str(facts)
    stored = schema.ModelT.InitFromPackedBuf((tmp_path / "q.tflite").read_bytes(), 0)
    entries = {entry.name: stored.buffers[entry.buffer].data.tobytes() for entry in stored.metadata}
    assert entries[b"min_runtime_version"].rstrip(b"\0") == version.encode()


def test_the_file_records_the_lowering_s_version_in_no_extra_bytes(tmp_path):
    path = tmp_path / "q.tflite"
    kqat.export(calibrated(chain(keras, L.Dense(2), shape=(6,))), path)
    file = read(path)
    assert (file.producer, file.lowering_version) == ("kqat", LOWERING_VERSION)
    for producer, version in (("kqat", 99), ("kqat", None), ("MLIR 2", None)):
        file.producer, file.lowering_version = producer, version
        content = flatbuffer.encode(file)
        again = flatbuffer.decode(content)
        assert (again.producer, again.lowering_version) == (producer, version)
        assert len(content) == path.stat().st_size


def test_a_cast_reads_only_codes_that_equal_their_values(tmp_path):
    """OpenVINO casts the values, and LiteRT the codes."""
    model = chain(keras, L.Dense(8, "softplus"), L.LayerNormalization(), shape=(6,))
    kqat.export(calibrated(model), tmp_path / "q.tflite")
    sources = [op.inputs[0] for op in read(tmp_path / "q.tflite").operators() if op.kind == "CAST"]
    assert len(sources) == 2 and all((x.scale[0], x.zero_point[0]) == (1, 0) for x in sources)


def test_verify_checks_every_operator_of_a_file_that_names_no_target(tmp_path):
    model = chain(keras, classifier(keras), L.Dropout(0.1), L.ReLU(6.0))
    q, x, path = calibrated(model), data_for(model), tmp_path / "q.tflite"
    kqat.export(q, path)
    file = read(path)
    file.target = None
    path.write_bytes(flatbuffer.encode(file))
    assert kqat.verify(q, path, x).ok
    file.main.operators[-1].kind = "RELU6"
    path.write_bytes(flatbuffer.encode(file))
    assert not kqat.verify(q, path, x).ok
