"""Reading any `.onnx` file into the records of `deployed/content.py`, and kqat's metadata.

The file need not come from kqat. `runtime.py`, `inspection.py`, `verification.py` and
`output_parts.py` all begin here.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from kqat.core import KqatError, PathLike, expanded
from kqat.formats.deployed.content import FREE, File, Operator, Stream, Subgraph, Tensor, Usage

# The keys of kqat's entries in a model's metadata.
_TARGET, _STREAM, _LOWERING = "kqat.target", "kqat.stream", "kqat.lowering"
_USAGE = "kqat.usage"


def metadata_of(file: File) -> dict[str, str]:
    """Encode what kqat records about a file, as the entries that `read_interface` reads back."""
    stream = {_STREAM: json.dumps(dataclasses.asdict(file.stream))} if file.stream else {}
    usage = {_USAGE: file.usage.json} if file.usage.json else {}
    return {_TARGET: str(file.target), _LOWERING: str(file.lowering_version), **stream, **usage}


def load(path: PathLike) -> onnx.ModelProto:
    """Parse a file. Raise a `KqatError` if it is missing, damaged, or has no graph."""
    if not expanded(path).is_file():
        raise KqatError(f"There is no file '{path}'. Write one with kqat.export.")
    try:
        model = onnx.load(expanded(path), "protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise KqatError(f"'{path}' is not a whole ONNX file: {error}. Export it again.") from None
    if not model.graph.output:
        raise KqatError(f"'{path}' is not an ONNX file with a graph. Export it again.")
    return model


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph, and then the bodies of its loops."""
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs_in(attribute.g)


def _type_name(code: int) -> str:
    return helper.tensor_dtype_to_np_dtype(code).name if code else "unknown"


def read_interface(model: onnx.ModelProto) -> File:
    """Read a model's inputs, outputs and metadata, as a `File` with no operators.

    The grid of an integer input or output comes from its annotation, or else from the
    DequantizeLinear that reads it or the QuantizeLinear that writes it.
    """
    graph, metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    constants = {x.name: x for x in graph.initializer}
    grids: dict[str, Any] = {}
    for node in graph.node:
        coded = {"DequantizeLinear": node.input, "QuantizeLinear": node.output}.get(node.op_type)
        if coded and set(node.input[1:]) <= set(constants):
            grids[coded[0]] = node.input[1:]
    for note in graph.quantization_annotation:
        names = {entry.key: entry.value for entry in note.quant_parameter_tensor_names}
        grids[note.tensor_name] = names.get("SCALE_TENSOR"), names.get("ZERO_POINT_TENSOR")

    def port(value: onnx.ValueInfoProto) -> Tensor:
        x = _tensor(value)
        names = [name for name in grids.get(x.name, ()) if name in constants]
        grid = [numpy_helper.to_array(constants[name]) for name in names]
        if grid and not x.is_float:
            x.scale = grid[0].astype(np.float32).ravel()
            x.zero_point = grid[1].astype(np.int64).ravel() if grid[1:] else np.zeros(1, np.int64)
        return x

    inputs = [port(x) for x in graph.input if x.name not in constants]
    outputs = list(map(port, graph.output))
    version = metadata.get(_LOWERING, "")
    return File(
        [Subgraph(inputs, outputs)],
        [x.name for x in inputs],
        [y.name for y in outputs],
        model.producer_name,
        metadata.get(_TARGET),
        stream=Stream(**json.loads(metadata[_STREAM])) if _STREAM in metadata else None,
        lowering_version=int(version) if version.isdecimal() else None,
        usage=Usage(**json.loads(metadata.get(_USAGE, "{}"))),
    )


def read_operators(model: onnx.ModelProto) -> dict[Operator, int]:
    """Read every node as an `Operator`, including those in the body of a Scan.

    Shapes are inferred with 1 for each size that the inputs leave open. A tensor that inference
    does not get to has the type "unknown".

    Returns:
        For each operator, how often it executes in one run of the file.
    """
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    for size in (size for x in sized.graph.input for size in x.type.tensor_type.shape.dim):
        size.dim_value = size.dim_value or 1
    main = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
    tensors: dict[str, Tensor] = {}
    for graph in graphs_in(main):
        tensors |= {x.name: _tensor(x) for x in (*graph.input, *graph.value_info, *graph.output)}
        for x in graph.initializer:
            data = x.raw_data or numpy_helper.to_array(x).tobytes()
            tensors[x.name] = Tensor(x.name, tuple(x.dims), _type_name(x.data_type), data=data)

    def named(name: str) -> Tensor:
        return tensors.setdefault(name, Tensor(name, (), "unknown"))

    def of_graph(graph: onnx.GraphProto, runs: int) -> Iterator[tuple[Operator, int]]:
        for node in graph.node:
            options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            inputs = [named(x) if x else None for x in node.input]
            layer = node.name.rpartition("/")[0] if model.producer_name == "kqat" else ""
            op = Operator(node.op_type, inputs, list(map(named, node.output)), options)
            op.layer = layer or node.name or node.output[0]
            yield op, runs
            if op.kind == "Scan":
                frames, axis = named(node.input[-1]).shape, options.get("scan_input_axes", [0])[-1]
                yield from of_graph(options["body"], frames[axis] if frames else 1)

    return dict(of_graph(main, 1))


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    form = value.type.tensor_type
    sizes = tuple(size.dim_value if size.dim_value > 0 else FREE for size in form.shape.dim)
    shape = tuple(1 if size == FREE else size for size in sizes)
    return Tensor(value.name, shape, _type_name(form.elem_type), sizes if FREE in sizes else None)
