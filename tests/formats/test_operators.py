"""The table of operators and that of LiteRT agree, and each operator runs on the interpreter."""

import dataclasses
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from formats.conformance.samples import IDS, ON_INTEGERS, ON_REALS, X, model_of
from support import decibels, operators, read

import kqat
from kqat.formats.deployed.lowering import UNWRITTEN
from kqat.formats.litert.operators import BUILTINS
from kqat.formats.litert.targets import TARGETS
from kqat.ir.ops import OPS, Placement
from kqat.layers.replay import Replay

L = keras.layers
DEPLOYABLE = {name for name, op in OPS.items() if op.is_deployable}


def assert_runs(name, function, x, bits, path):
    model = model_of(function, x)
    q = kqat.quantize_model(model, calibration_data=x, bits=(8, bits))
    assert name in [call.site.op for call in Replay(q).deployed_calls()]
    kqat.export(q, path)
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    assert not any(tensor.is_float for tensor in read(path).main.tensors())
    assert decibels(model(x), kqat.TFLiteModel(path).predict(x)) > 25


def test_each_deployable_operator_has_one_lowering_and_a_sample():
    lowered = [*UNWRITTEN, *(name for row in BUILTINS.values() for name in row.lowers)]
    assert sorted(lowered) == sorted(DEPLOYABLE) == sorted([*ON_REALS, *ON_INTEGERS])


def test_each_record_names_something_that_runs():
    for op in OPS.values():
        assert op.evaluate or hasattr(tf.raw_ops, op.name) or not op.in_programs, op.name
        assert (op.limits is not None) == (op.placement is Placement.FIXED), op.name


def test_each_row_names_a_real_operator_and_real_targets():
    for row in BUILTINS.values():
        assert hasattr(schema.BuiltinOperator, row.kind) and set(row.targets) <= set(TARGETS)
        assert row.versions or not (row.lowers or row.tolerance), row.kind


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", ON_REALS)
def test_on_the_interpreter(name, bits, tmp_path):
    assert_runs(name, ON_REALS[name], X, bits, tmp_path / "q.tflite")


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_with_integers_on_the_interpreter(name, tmp_path):
    assert_runs(name, ON_INTEGERS[name], IDS, 8, tmp_path / "q.tflite")


@pytest.mark.parametrize("forgotten", ["row", "versions"])
def test_a_forgotten_row_is_an_error(forgotten, monkeypatch, tmp_path):
    q = kqat.quantize_model(model_of(L.DepthwiseConv2D(2), X), calibration_data=X)
    row = dataclasses.replace(BUILTINS["DEPTHWISE_CONV_2D"], versions=None)
    monkeypatch.setitem(BUILTINS, row.kind, row)
    if forgotten == "row":
        monkeypatch.delitem(BUILTINS, row.kind)
    with pytest.raises(NotImplementedError, match="DEPTHWISE_CONV_2D needs a row"):
        kqat.export(q, tmp_path / "q.tflite")


@pytest.mark.parametrize(("bits", "version"), [(8, 2), (16, 3)])
def test_the_architecture_s_walk_through_adds_a_working_operator(
    bits, version, monkeypatch, tmp_path
):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    record, row, sample = re.findall(r"```python\n(.*?)\n *```", page, re.DOTALL)
    monkeypatch.setitem(OPS, "Abs", eval(record.strip(), vars(kqat.ir.ops)))
    monkeypatch.setitem(BUILTINS, "ABS", eval(row.strip(), vars(kqat.formats.litert.operators)))
    ((name, function),) = eval(sample.strip()).items()
    assert_runs(name, function, X, bits, tmp_path / "q.tflite")
    assert operators(tmp_path / "q.tflite") == ["ABS"]
    assert read(tmp_path / "q.tflite").main.operators[0].version == version
