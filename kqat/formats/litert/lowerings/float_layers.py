"""Writes the layers that are kept in float, with TensorFlow's converter.

Each such layer is converted as a small file of its own, whose operators are then spliced into the
model's file. The small file is kept, so that `smoke_tests.py` can check it against the layer.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.formats.deployed.builder import with_shapes
from kqat.formats.deployed.content import FREE, File, Tensor
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.lowerings.builder import Builder, FloatLayerTest
from kqat.formats.litert.lowerings.layer_view import LayerView
from kqat.layers import LayerCall, Mode, Signal


class Unconvertible(KqatError):
    """A float layer has no form in LiteRT's builtin operators.

    Attributes:
        layer: The layer's name in the float model.
        reason: Why not, as a clause.
    """

    def __init__(self, layer: str, reason: str, has_free_batch: bool = False) -> None:
        remedy = "Try a fixed batch_size, export" if has_free_batch else "Export"
        super().__init__(
            f"Layer '{layer}' cannot be written to a .tflite file: it is kept in float, but "
            f"{reason}. {remedy} to .pb, or replace the layer."
        )
        self.layer, self.reason = layer, reason


def lower_float_layer(view: LayerView) -> list[Tensor]:
    """Add a float layer's operators to the file, and return the tensors of its results."""
    b = view.builder
    pairs = zip(view.inputs, view.signals[0], strict=True)
    inputs = [x and _in_own_type(view, x, signal) for x, signal in pairs]
    shapes = [x.open_shape if x else None for x in inputs]
    b.float_tests.append(convert_float_layer(view.call, view.signals, shapes))
    outputs = splice(b, flatbuffer.decode(b.float_tests[-1].content), list(filter(None, inputs)))
    for position, y in enumerate(outputs):
        vars(y).update(vars(with_shapes(y, [r[position].values.shape for r in view.results])))
        y.name = b.name("result") if y not in inputs else y.name
    return outputs


def splice(b: Builder, converted: File, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add the operators of a small file, which then read `inputs`, and return its outputs."""
    known = dict(zip(converted.main.inputs, inputs, strict=True))
    for tensor in converted.main.tensors():
        if tensor not in known:
            tensor.name = b.name(tensor.name.rsplit("/", 1)[-1])
    for operator in converted.operators():
        operator.layer, operator.in_float_layer = b.layer, True
        operator.inputs = [known.get(x, x) for x in operator.inputs]  # type: ignore[arg-type]
        # Its subgraphs will follow the file's own, so their indices move.
        for field in flatbuffer.SUBGRAPH_FIELDS:
            if hasattr(operator.options, field):
                index = getattr(operator.options, field) + len(b.file.subgraphs) - 1
                setattr(operator.options, field, index)
    b.graph.operators += converted.main.operators
    b.file.subgraphs += converted.subgraphs[1:]
    return [known.get(y, y) for y in converted.main.outputs]


def _in_own_type(view: LayerView, x: Tensor, signal: Signal) -> Tensor:
    """Convert an input to the type that the float layer reads: dequantize it, or cast it."""
    dtype = _type_of(signal)
    if x.dtype == dtype:
        return x
    own = view.builder.like(x, "input", dtype=dtype, scale=None, zero_point=None)
    dequantizes = x.scale is not None and own.is_float
    view.builder.add("DEQUANTIZE" if dequantizes else "CAST", [x], own)
    view.builder.graph.operators[-1].in_float_layer = True
    return own


def _type_of(signal: Signal) -> str:
    return "float32" if signal.values.dtype.is_floating else signal.values.dtype.name


def convert_float_layer(
    call: LayerCall, probes: Sequence[Sequence[Signal]], shapes: Sequence[Sequence[int] | None]
) -> FloatLayerTest:
    """Convert one call of a float layer to a file of its own, and record what it must give.

    Args:
        call: The call to convert.
        probes: The call's inputs in each of one or more test runs.
        shapes: For each input, its shape with FREE for a size that follows the batch. An input with
            None becomes a constant, with its value in the first run.

    Returns:
        The file and its test data. The file's inputs and outputs are in the layer's order.

    Raises:
        Unconvertible: If the converter fails, or the layer holds a resource such as a table.
    """
    fed = {position: shape for position, shape in enumerate(shapes) if shape is not None}

    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        signals = list(probes[0])
        for position, tensor in zip(fed, tensors, strict=True):
            signals[position] = signals[position]._replace(values=tensor)
        return [result.values for result in call.run(signals, Mode.DEPLOYED)]

    specs = [
        tf.TensorSpec([None if n == FREE else n for n in shape], _type_of(probes[0][position]))
        for position, shape in fed.items()
    ]
    file = converted_function(run, specs, call.origin)
    runs = [[np.asarray(signals[position].values) for position in fed] for signals in probes]
    # A layer whose two runs differ draws random numbers, and its results cannot be compared.
    expected, again = (
        [[np.asarray(y) for y in run(*map(tf.constant, arrays))] for arrays in runs]
        for _ in range(2)
    )
    is_random = any(a.tobytes() != b.tobytes() for a, b in zip(expected[0], again[0], strict=True))
    content = flatbuffer.encode(file)
    return FloatLayerTest(call.origin, file, content, runs, None if is_random else expected)


def converted_function(function: Callable[..., Any], specs: Sequence[Any], layer: str) -> File:
    """Convert a function of tensors like `specs` to a file, with its ports in their order.

    Raises:
        Unconvertible: If the converter fails, or the function holds a resource such as a table.
            The error names `layer`.
    """
    try:
        frozen = compat.frozen_function(function, specs)
        converter: Any = tf.lite.TFLiteConverter.from_concrete_functions([frozen], tf.Module())
        file = _in_order(converter.convert())
    except Exception as error:  # the converter's own error class is private
        reason = "TensorFlow's converter cannot write it with LiteRT's own operators"
        is_free = any(None in spec.shape for spec in specs)
        raise Unconvertible(layer, f"{reason} ({_gist(error)})", is_free) from error
    if any(tensor.dtype == "resource" for tensor in file.main.tensors()):
        raise Unconvertible(layer, "it holds a lookup table or a variable that changes")
    return file


def _in_order(content: bytes) -> File:
    """Parse the converter's file, and put its inputs and outputs back in the function's order.

    The converter shuffles them, but their names end in their positions.
    """

    def position(name: str) -> int:
        digits = name.rpartition("_")[2]
        return int(digits) if digits.isdigit() else 0

    file, found = flatbuffer.decode(content), flatbuffer.output_positions(content)
    if not found:  # the converter has taken the graph as it is, with no signature
        return file
    inputs = dict(zip(file.input_names, file.main.inputs, strict=True))
    file.input_names, file.output_names = (sorted(names, key=position) for names in (inputs, found))
    file.main.inputs = [inputs[name] for name in file.input_names]
    file.main.outputs = [file.main.outputs[found[name]] for name in file.output_names]
    return file


def _gist(error: Exception) -> str:
    """The useful part of the converter's long message: the operators that it lacks, or its end."""
    missing = dict.fromkeys(re.findall(r"'tf\.(\w+)' op is neither", str(error)))
    return f"it lacks {', '.join(missing)}" if missing else compat.reason_of(error)[-300:]
