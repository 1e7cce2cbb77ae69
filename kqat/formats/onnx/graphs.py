"""Exporting a quantized model to ONNX: its graph, its loops, and its inputs and outputs.

`build_model` runs both stages that this package's docstring describes. `kqat.export` then
serializes the result, and `kqat.verify` compares it with a file.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper

import kqat
from kqat.core import KqatError, compat
from kqat.core.targets import TENSORRT, Target
from kqat.formats.deployed.content import FREE, File, Operator, Subgraph, Tensor
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.deployed.loops import LOOP, loop_operands
from kqat.formats.deployed.lowering import PASS_THROUGH_OPS, ExportSpec, Lowered, lower_model
from kqat.formats.deployed.open_sizes import size_is_fixed
from kqat.formats.onnx.builder import Builder
from kqat.formats.onnx.dynamic import DOMAIN
from kqat.formats.onnx.float_layers import lower_float_layer
from kqat.formats.onnx.lowerings import View
from kqat.formats.onnx.operators import LOWERINGS, ROWS, TIME_RULES
from kqat.formats.onnx.reading import metadata_of
from kqat.formats.onnx.tensorrt import check_for_tensorrt
from kqat.formats.onnx.writer import FIRST_OPSET, WIDE_OPSET, Writer, held_as, type_code
from kqat.ir import Names
from kqat.layers import Replay

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


class Export(NamedTuple):
    """An ONNX model, with what relates it to the quantized model.

    Attributes:
        model: The ONNX model.
        lowered: The result of the first stage, with a tensor for each of the quantized model's.
        writer: The writer of the second stage, which knows the ONNX value of each such tensor.
    """

    model: onnx.ModelProto
    lowered: Lowered
    writer: Writer


def build_model(replay: Replay, form: ExportSpec, target: Target) -> Export:
    """Convert a quantized model to an ONNX model, in the lowest opset that holds its types.

    Args:
        replay: The quantized model.
        form: The shapes, batch size and types of the file's inputs.
        target: A target that reads ONNX.

    Raises:
        KqatError: If a layer has no form in ONNX or on the target, or the weights exceed 2 GiB.
    """
    builder = Builder(target)

    def lower_call(seen: LayerView) -> Sequence[Tensor]:
        view = View(builder, seen.call, seen.inputs, seen.signals, seen.results)
        if view.kind == "FloatLayer":
            return lower_float_layer(view)
        return [view.tensor(0) if view.kind in PASS_THROUGH_OPS else LOWERINGS[view.kind](view)]

    with compat.in_full_precision():
        lowered = lower_model(replay, form, builder, lower_call, TIME_RULES)
    lowered.tidy()
    file = lowered.file
    file.target = target.name
    operators = [op for graph in lowered.graphs() for op in graph.operators]
    tensors = {x for op in operators for x in op.tensors}
    if target.name == TENSORRT:
        check_for_tensorrt(operators)
    if sum(len(x.data or b"") for x in tensors) > _LARGEST_FILE:
        raise KqatError("The weights exceed the 2 GiB of an .onnx file. Use fewer bits or weights.")
    is_wide = any(x.scale is not None and x.dtype in ("int4", "int16") for x in tensors)
    names = Names([*file.input_names, *file.output_names])
    w = Writer(WIDE_OPSET if is_wide else FIRST_OPSET, target, names)
    opsets = [helper.make_opsetid("", w.opset)]
    has_own_operators = any(op.kind == "DynamicDense" for op in operators)
    model = helper.make_model(
        _main_graph(w, file, replay.model.name),
        opset_imports=opsets + [helper.make_opsetid(DOMAIN, 1)] * has_own_operators,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name=file.producer,
        producer_version=kqat.__version__,
    )
    helper.set_model_props(model, metadata_of(file))
    return Export(model, lowered, w)


def check_same(model: onnx.ModelProto, twin: onnx.ModelProto) -> None:
    """Refuse the first layer that differs between two models which were written for other sizes."""
    for field in ("node", "initializer"):
        for ours, theirs in itertools.zip_longest(
            *(getattr(x.graph, field) for x in (model, twin))
        ):
            if ours != theirs:
                raise size_is_fixed((ours or theirs).name.rpartition("/")[0])


def serialize(model: onnx.ModelProto) -> bytes:
    """Return a model's bytes. Raise a `KqatError` if it breaks ONNX's rules on types or shapes."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise KqatError(
            f"A layer has no valid form in ONNX: {error} Replace it, or export to .tflite or .pb."
        ) from None
    return model.SerializeToString()


def _main_graph(w: Writer, file: File, title: str) -> onnx.GraphProto:
    """Write the model's graph, with its inputs and outputs in the model's own layout.

    The grids of integer inputs and outputs are also stated as annotations, where a caller finds
    them.
    """
    main, grids = file.main, {}
    batch = "batch" if main.inputs[0].open_shape[0] == FREE else None

    def value_info(x: Tensor, name: str) -> onnx.ValueInfoProto:
        is_coded = x.scale is not None and not w.device.is_symmetric
        if is_coded:
            grids[name] = w.grid(x, is_port=True)
        sizes = zip(x.open_shape, x.shape, strict=True)
        shape = [size if size != FREE else batch if unit == 1 else None for size, unit in sizes]
        dtype = x.dtype if is_coded else held_as(x)
        return helper.make_tensor_value_info(name, type_code(dtype), shape)

    inputs, outputs = [], []
    for x, port in zip(main.inputs, file.input_names, strict=True):
        w.layer = port
        inputs.append(value_info(x, port))
        w.put(x, w.node("DequantizeLinear", [port, *grids[port]]) if port in grids else port)
    _write_operators(w, main)
    for y, port in zip(main.outputs, file.output_names, strict=True):
        w.layer = port
        outputs.append(value_info(y, port))
        if port in grids:
            w.node("QuantizeLinear", [w.read(y), *grids[port]], [port])
        else:
            w.node("Identity", [w.read(y)], [port])
    graph = _graph_of(w, title, inputs, outputs, w.initializers)
    for name, (scale, zero_point) in grids.items():
        note = graph.quantization_annotation.add(tensor_name=name).quant_parameter_tensor_names
        note.add(key="SCALE_TENSOR", value=scale)
        note.add(key="ZERO_POINT_TENSOR", value=zero_point)
    return graph


def _graph_of(w: Writer, title: str, *ports_and_constants: Any) -> onnx.GraphProto:
    """Make a graph of the writer's nodes. The other arguments are those of `make_graph`."""
    graph = helper.make_graph(w.nodes, title, *ports_and_constants)
    graph.value_info.extend(_float_info(x, name) for name, x in w.known_shapes.items())
    return graph


def _float_info(x: Tensor, name: str) -> onnx.ValueInfoProto:
    shape = [None if size == FREE else size for size in x.open_shape]
    return helper.make_tensor_value_info(name, type_code("float32"), shape)


def _write_operators(w: Writer, graph: Subgraph) -> None:
    """Write the nodes of each operator in turn.

    A Pad is first told whether all its readers have a window, which could add the zeros for it.
    """
    readers = defaultdict(list)
    for op in graph.operators:
        for x in op.inputs:
            readers[x].append(op.kind)
    for op in graph.operators:
        w.layer = op.layer
        if op.kind == "Pad":
            op.options["feeds_window"] = set(readers[op.outputs[0]]) <= {"Linear", "MaxPool"}
        (_write_scan if op.kind == LOOP else ROWS[op.kind].write)(w, op)


def _write_scan(w: Writer, op: Operator) -> None:
    """Write a LOOP as a Scan node.

    States and frames pass as floats, masks included, because TensorRT's Scan takes no other type.
    """
    (starts, sequences), body, inner = loop_operands(op), op.options.body, w.for_body()

    def start_of(state: Tensor, given: Tensor | None) -> str:
        if given is not None:
            return w.read_as(given, "float32")
        batch = w.node("Gather", [w.node("Shape", [w.read(sequences[0])]), w.integers("axis", [0])])
        shape = w.node("Concat", [batch, w.integers("sizes", state.shape[1:])], axis=0)
        return w.node("Expand", [w.array("zero", 0), shape])

    operands = list(map(start_of, body.inputs, starts))
    operands += [w.unsqueezed(w.read_as(x, "float32"), [2]) for x in sequences]
    inputs = [_float_info(x, inner.name("carried")) for x in body.inputs]
    for x, port in zip(body.inputs, inputs, strict=True):
        inner.put(x, inner.cast(port.name, "float32", held_as(x)))
    _write_operators(inner, body)
    w.layer = inner.layer = op.layer
    names = [inner.node("Identity", [inner.read_as(y, "float32")]) for y in body.outputs]
    outputs = list(map(_float_info, body.outputs, names))
    results = [w.name("Scan") for _ in outputs]
    w.node(
        "Scan",
        operands,
        results,
        body=_graph_of(inner, w.name("step"), inputs, outputs),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_output_axes=[1] * len(op.outputs),
    )
    for y, name in zip(op.outputs, results[len(starts) :], strict=True):
        squeezed = w.node("Squeeze", [name, w.integers("axes", [2])])
        w.put(y, w.cast(squeezed, "float32", held_as(y)))
