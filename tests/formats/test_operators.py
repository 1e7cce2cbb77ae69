"""The table of operators and that of LiteRT agree. `conformance/` runs each operator."""

import dataclasses
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from formats.conformance.harness import assert_holds_operator
from formats.conformance.samples import ON_INTEGERS, ON_REALS, X, model_of
from support import operators, quick, read

import kqat
from kqat.formats.deployed.lowering import PASS_THROUGH_OPS
from kqat.formats.litert.operators import BUILTINS
from kqat.formats.litert.targets import RUNTIME_RULES
from kqat.ir.ops import OPS, Placement

pytestmark = quick
L = keras.layers
DEPLOYABLE = {name for name, op in OPS.items() if op.is_deployable}


def test_each_deployable_operator_has_one_lowering_and_a_sample():
    lowered = [*PASS_THROUGH_OPS, *(name for row in BUILTINS.values() for name in row.lowers)]
    assert sorted(lowered) == sorted(DEPLOYABLE) == sorted([*ON_REALS, *ON_INTEGERS])


def test_each_record_names_something_that_runs():
    for op in OPS.values():
        assert op.evaluate or hasattr(tf.raw_ops, op.name) or not op.in_programs, op.name
        assert (op.limits is not None) == (op.placement is Placement.FIXED), op.name


def test_each_row_names_a_real_operator_and_real_targets():
    for row in BUILTINS.values():
        assert hasattr(schema.BuiltinOperator, row.kind) and set(row.targets) <= set(RUNTIME_RULES)
        assert row.versions or not (row.lowers or row.tolerance), row.kind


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
    model, path = model_of(function, X), tmp_path / "q.tflite"
    q = kqat.quantize_model(model, calibration_data=X, bits=(8, bits))
    kqat.export(q, path)
    assert_holds_operator(name, model, q, path, X)
    assert operators(path) == ["ABS"]
    assert read(path).main.operators[0].version == version
