"""A quantized model as an ONNX model: its graph, its loops, and its inputs and outputs."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import helper

import kqat
from kqat.core.errors import KqatError
from kqat.core.targets import DEVICES, TENSORRT
from kqat.formats.deployed.content import FREE, File, Operator, Subgraph, Tensor
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.deployed.loops import LOOP, ends_of
from kqat.formats.deployed.lowering import UNWRITTEN, Form, Lowered, lower_model
from kqat.formats.onnx.builder import Builder
from kqat.formats.onnx.float_layers import lower_float_layer
from kqat.formats.onnx.lowerings import View
from kqat.formats.onnx.operators import LOWERINGS, ROWS, TIME_RULES
from kqat.formats.onnx.pointwise import cast, held_as
from kqat.formats.onnx.reading import STREAM_KEY, TARGET_KEY
from kqat.formats.onnx.tensorrt import check_for_tensorrt
from kqat.formats.onnx.writer import FIRST_OPSET, WIDE_OPSET, Writer, type_code
from kqat.ir.names import Names
from kqat.layers.replay import Replay

_LARGEST_FILE = 2**31 - 2**24
_BATCH = "batch"


class Written(NamedTuple):
    """The model, how it corresponds to the quantized one, and the writer that made it."""

    model: onnx.ModelProto
    lowered: Lowered
    writer: Writer


def written(replay: Replay, form: Form, target: str) -> Written:
    builder = Builder(DEVICES[target])

    def lower_call(seen: LayerView) -> Sequence[Tensor]:
        view = View(builder, seen.call, seen.inputs, seen.signals, seen.results)
        op = view.call.site.op
        if op == "FloatLayer":
            return lower_float_layer(view)
        return [view.tensor(0) if op in UNWRITTEN else LOWERINGS[op](view)]

    lowered = lower_model(replay, form, builder, lower_call, TIME_RULES)
    lowered.tidy()
    file = lowered.file
    operators = list(_with_bodies(file.main))
    tensors = {x for op in operators for x in op.tensors}
    if target == TENSORRT:
        check_for_tensorrt(operators)
    if sum(len(x.data or b"") for x in tensors) > _LARGEST_FILE:
        raise KqatError("The weights exceed the 2 GiB of an .onnx file. Use fewer bits or weights.")
    is_wide = any(x.scale is not None and x.dtype in ("int4", "int16") for x in tensors)
    names = Names([*file.input_names, *file.output_names])
    w = Writer(WIDE_OPSET if is_wide else FIRST_OPSET, builder.device, names)
    opsets = [helper.make_opsetid("", w.opset)]
    model = helper.make_model(
        _main_graph(w, file, replay.model.name),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name=file.producer,
        producer_version=kqat.__version__,
    )
    stream = {STREAM_KEY: json.dumps(dataclasses.asdict(file.stream))} if file.stream else {}
    helper.set_model_props(model, {TARGET_KEY: target, **stream})
    return Written(model, lowered, w)


def check(model: onnx.ModelProto) -> None:
    """Refuse a model that breaks ONNX's rules on types and shapes."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise KqatError(
            f"A layer has no valid form in ONNX: {error} Replace it, or export to .tflite or .pb."
        ) from None


def _with_bodies(graph: Subgraph) -> list[Operator]:
    bodies = (op.options.body for op in graph.operators if op.kind == LOOP)
    return [*graph.operators, *(op for body in bodies for op in body.operators)]


def _main_graph(w: Writer, file: File, title: str) -> onnx.GraphProto:
    main, grids = file.main, {}

    def described(x: Tensor, name: str) -> onnx.ValueInfoProto:
        is_coded = x.scale is not None and not w.device.is_symmetric
        if is_coded:
            grids[name] = w.grid(x, is_port=True)
        sizes = zip(x.open_shape, x.shape, strict=True)
        shape = [size if size != FREE else _BATCH if unit == 1 else None for size, unit in sizes]
        return helper.make_tensor_value_info(
            name, type_code(x.dtype if is_coded else held_as(x)), shape
        )

    inputs, outputs = [], []
    for x, port in zip(main.inputs, file.input_names, strict=True):
        w.layer = port
        inputs.append(described(x, port))
        name = w.node("DequantizeLinear", [port, *grids[port]]) if port in grids else port
        w.put(x, name)
    _write(w, main)
    for y, port in zip(main.outputs, file.output_names, strict=True):
        w.layer = port
        outputs.append(described(y, port))
        if port in grids:
            w.node("QuantizeLinear", [w.read(y), *grids[port]], port)
        else:
            w.node("Identity", [w.read(y)], port)
    graph = helper.make_graph(w.nodes, title, inputs, outputs, w.initializers)
    for name, (scale, zero_point) in grids.items():
        note = graph.quantization_annotation.add(tensor_name=name).quant_parameter_tensor_names
        note.add(key="SCALE_TENSOR", value=scale)
        note.add(key="ZERO_POINT_TENSOR", value=zero_point)
    return graph


def _write(w: Writer, graph: Subgraph) -> None:
    readers = defaultdict(list)
    for op in graph.operators:
        for x in op.inputs:
            readers[x].append(op.kind)
    for op in graph.operators:
        w.layer = op.layer
        if op.kind == "Pad":
            op.options["feeds_window"] = set(readers[op.outputs[0]]) <= {"Linear", "MaxPool"}
        (_scan if op.kind == LOOP else ROWS[op.kind].write)(w, op)


def _scan(w: Writer, op: Operator) -> None:
    """States and frames pass as floats, as TensorRT's Scan takes no other type, masks included."""
    (starts, sequences), body, inner = ends_of(op), op.options.body, w.inner()

    def as_floats(writer: Writer, x: Tensor) -> str:
        return cast(writer, writer.read(x), held_as(x), "float32")

    def start_of(state: Tensor, given: Tensor | None) -> str:
        if given is not None:
            return as_floats(w, given)
        batch = w.node("Gather", [w.node("Shape", [w.read(sequences[0])]), w.integers("axis", [0])])
        shape = w.node("Concat", [batch, w.integers("sizes", state.shape[1:])], axis=0)
        return w.node("Expand", [w.array("zero", 0), shape])

    def described(x: Tensor, name: str) -> onnx.ValueInfoProto:
        shape = [None if size == FREE else size for size in x.open_shape]
        return helper.make_tensor_value_info(name, type_code("float32"), shape)

    operands = list(map(start_of, body.inputs, starts))
    operands += [w.node("Unsqueeze", [as_floats(w, x), w.integers("axes", [2])]) for x in sequences]
    inputs = [described(x, inner.name("carried")) for x in body.inputs]
    for x, port in zip(body.inputs, inputs, strict=True):
        inner.put(x, cast(inner, port.name, "float32", held_as(x)))
    _write(inner, body)
    w.layer = inner.layer = op.layer
    outputs = [described(y, inner.node("Identity", [as_floats(inner, y)])) for y in body.outputs]
    results = w.several(
        "Scan",
        operands,
        [w.name("Scan") for _ in outputs],
        body=helper.make_graph(inner.nodes, w.name("step"), inputs, outputs),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_output_axes=[1] * len(op.outputs),
    )
    for y, name in zip(op.outputs, results[len(starts) :], strict=True):
        w.put(y, cast(w, w.node("Squeeze", [name, w.integers("axes", [2])]), "float32", held_as(y)))
