"""The table of operators and that of LiteRT agree, and each operator runs on the interpreter."""

import dataclasses
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from support import chain, decibels, images, operators, read

import kqat
from kqat.backends.litert.operators import BUILTINS, UNWRITTEN
from kqat.backends.litert.targets import TARGETS
from kqat.ir.ops import OPS, Placement
from kqat.model.replay import Replay

X = images(8, (4, 4, 4))
IDS = np.int32(np.random.default_rng(0).integers(0, 4, (8, 4, 4)))
PADDING = [[0, 0], [1, 0], [1, 2], [0, 0]]
RAMP = np.float32(np.linspace(-1, 1, 64).reshape(4, 4, 4))
L = keras.layers


def other(x):
    return tf.transpose(x, [0, 2, 1, 3])


@tf.custom_gradient
def steeper(x):
    return tf.identity(x), lambda g: 2 * g


# For each operator, a function of images or a layer that needs it.
ON_REALS = {
    "Linear": L.Conv2D(3, 2),
    "AddV2": lambda x: x + other(x),
    "Sub": lambda x: x - other(x),
    "Mul": lambda x: x * other(x),
    "BatchMatMulV2": lambda x: x @ other(x),
    "Prelu": L.PReLU("random_normal"),
    "Quantize": lambda x: tf.concat([tf.sigmoid(x), x], 1),
    "Clamp": lambda x: tf.nn.relu(x),
    "LeakyRelu": tf.nn.leaky_relu,
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "Mean": lambda x: tf.reduce_mean(x, [1, 2]),
    "Sum": lambda x: tf.reduce_sum(x, 1),
    "Elu": tf.nn.elu,
    "Gelu": tf.nn.gelu,
    "Rsqrt": lambda x: tf.math.rsqrt(x + 2),
    "InverseDeviation": L.LayerNormalization(),
    "Table": tf.sin,
    "Sigmoid": tf.sigmoid,
    "Softmax": tf.nn.softmax,
    "LogSoftmax": tf.nn.log_softmax,
    "Tanh": tf.tanh,
    "L2Normalize": lambda x: tf.math.l2_normalize(x, -1),
    "ConcatV2": lambda x: tf.concat([x, other(x)], 2),
    "Maximum": lambda x: tf.maximum(x, other(x)),
    "Minimum": lambda x: tf.minimum(x, other(x)),
    "PadV2": lambda x: tf.pad(x, PADDING, constant_values=0.5),
    "SelectV2": lambda x: tf.where(RAMP > 0, x, other(x)),
    "Mask": lambda x: tf.nn.softmax(tf.where(np.tri(4, dtype=bool), x, -1e9)),
    "GatherV2": lambda x: tf.gather(x, [3, 0, 0], axis=2),
    "MaxPool": L.MaxPool2D(3, 1, "same"),
    "AvgPool": L.AveragePooling2D(2),
    "ResizeNearestNeighbor": L.UpSampling2D(),
    "ResizeBilinear": L.UpSampling2D(interpolation="bilinear"),
    "DepthToSpace": lambda x: tf.nn.depth_to_space(x, 2),
    "SpaceToDepth": lambda x: tf.nn.space_to_depth(x, 2),
    "Max": lambda x: tf.reduce_max(x, 2),
    "Min": lambda x: tf.reduce_min(x, 2),
    "Pad": lambda x: tf.pad(x, PADDING),
    "MirrorPad": lambda x: tf.pad(x, PADDING, "REFLECT"),
    "ReverseV2": lambda x: tf.reverse(x, [1, 3]),
    "Transpose": other,
    "Slice": lambda x: tf.slice(x, [0, 1, 0, 1], [-1, 2, 3, -1]),
    "StridedSlice": lambda x: x[:, ::-2, 1:],
    "Tile": lambda x: tf.tile(x, [1, 2, 1, 1]),
    "BroadcastTo": lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)),
    "Reshape": L.Flatten(),
    "Squeeze": lambda x: tf.squeeze(x[:, :1], 1),
    "ExpandDims": lambda x: tf.expand_dims(x[:, 0], 2),
    "StopGradient": tf.stop_gradient,
    "CustomGradient": steeper,
    "TrainingOnly": L.Dropout(0.5),
    "Passthrough": L.Identity(),
    "ArgMax": lambda x: tf.argmax(x + RAMP * 200, -1),
    "ArgMin": lambda x: tf.argmin(x + RAMP * 200, -1),
}
ON_INTEGERS = {
    "Cast": lambda i: tf.cast(i, tf.int64),
    "Equal": lambda i: tf.equal(i, 1),
    "NotEqual": lambda i: tf.not_equal(i, 1),
    "Less": lambda i: i < 2,
    "LessEqual": lambda i: i <= 2,
    "Greater": lambda i: i > 2,
    "GreaterEqual": lambda i: i >= 2,
    "LogicalAnd": lambda i: (i > 0) & (i < 3),
    "LogicalOr": lambda i: (i < 1) | (i > 2),
    "LogicalNot": lambda i: ~(i > 1),
    "All": lambda i: tf.reduce_all(i > 0, 1),
    "Any": lambda i: tf.reduce_any(i > 2, 1),
}
DEPLOYABLE = {name for name, op in OPS.items() if op.is_deployable}


def model_of(function, x):
    class Function(L.Layer):
        def call(self, x):
            return function(x)

    layer = function if isinstance(function, L.Layer) else Function()
    return chain(keras, layer, shape=x.shape[1:], dtype=x.dtype.name)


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
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8")
    record, row, sample = re.findall(r"```python\n(.*?)\n *```", page, re.DOTALL)
    monkeypatch.setitem(OPS, "Abs", eval(record.strip(), vars(kqat.ir.ops)))
    monkeypatch.setitem(BUILTINS, "ABS", eval(row.strip(), vars(kqat.backends.litert.operators)))
    ((name, function),) = eval(sample.strip()).items()
    assert_runs(name, function, X, bits, tmp_path / "q.tflite")
    assert operators(tmp_path / "q.tflite") == ["ABS"]
    assert read(tmp_path / "q.tflite").main.operators[0].version == version
