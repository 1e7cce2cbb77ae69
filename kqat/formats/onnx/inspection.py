"""What an `.onnx` file holds, and how fast it runs on this machine, for `kqat.inspect`."""

import math
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from kqat.core import KqatError, PathLike, expanded
from kqat.formats.deployed.content import File, Operator, Tensor
from kqat.formats.deployed.inspection import (
    Inspection,
    describe_port,
    median_milliseconds,
    weight_form,
)
from kqat.formats.onnx.reading import graphs_in, load, read_interface, read_operators
from kqat.formats.onnx.runtime import open_session

_WITH_KERNELS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulNBits")
_ROUNDING = ("QuantizeLinear", "DequantizeLinear")


def inspect_onnx(path: PathLike) -> Inspection:
    """Describe any `.onnx` file.

    In a file from kqat, nodes are grouped into layers by name. In any other, each is its own layer.

    Raises:
        KqatError: If the file cannot be read.
    """
    model = load(path)
    file, runs = read_interface(model), read_operators(model)
    producers = {y: op for op in runs for y in op.outputs}
    by_layer: dict[str, list[Operator]] = defaultdict(list)
    for op in runs:
        by_layer[op.layer].append(op)

    def kernels(operators: Any) -> list[Tensor]:
        found = (op.tensors[1] for op in operators if op.kind in _WITH_KERNELS)
        sources = (producers[x].tensors[0] if x in producers else x for x in found)
        return [x for x in sources if x.data is not None]

    def weights(operators: list[Operator]) -> str | None:
        for options in (op.options for op in operators if op.kind == "MatMulNBits"):
            return weight_form(f"int{options['bits']}", options["block_size"], is_dynamic=True)
        return next((x.dtype for x in kernels(operators)), None)

    counted: set[Tensor] = set()  # a shared constant counts for the first layer that reads it

    def own_bytes(operators: list[Operator]) -> int:
        constants = {x for op in operators for x in op.tensors} - counted
        counted.update(constants)
        return sum(len(x.data or b"") for x in constants)

    layers: list[dict[str, Any]] = [
        {
            "name": name,
            "operators": [op.kind for op in operators if op.kind not in _ROUNDING],
            "weights": weights(operators),
            "bytes": own_bytes(operators),
            "macs": sum(runs[op] * _multiply_accumulates(op) for op in operators),
        }
        for name, operators in by_layer.items()
    ]
    coded = [op.tensors[0] for op in runs if op.kind == "DequantizeLinear"]
    typed = (*coded, *kernels(runs), *file.main.inputs, *file.main.outputs)
    tensors = {x.name: x.dtype for x in typed}
    opset = max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=1)
    latency, fused = _run_here(path, model, file)
    return Inspection(
        expanded(path).stat().st_size,
        dict(Counter(op.kind for op in runs).most_common()),
        dict(Counter(tensors.values()).most_common()),
        list(map(describe_port, file.input_names, file.main.inputs)),
        list(map(describe_port, file.output_names, file.main.outputs)),
        latency,
        sum(layer["macs"] for layer in layers),
        layers=layers,
        target=file.target,
        runs_on=_needs_onnx_runtime(runs) or f"a runtime with ONNX opset {opset}",
        kernels=fused,
        usage=file.usage.sentences,
    )


def _needs_onnx_runtime(operators: Iterable[Operator]) -> str:
    """Name the oldest ONNX Runtime that has the file's MatMulNBits. Empty if it has none."""
    bits = max((op.options["bits"] for op in operators if op.kind == "MatMulNBits"), default=0)
    release = "1.22" if bits > 4 else "1.17"
    return f"ONNX Runtime {release} or later, for MatMulNBits of {bits} bits" if bits else ""


def _multiply_accumulates(op: Operator) -> int:
    """Count the work of a convolution or a matrix product. It is 0 if the shapes are unknown."""
    if op.kind not in _WITH_KERNELS or not all(x.shape for x in op.tensors[:2]):
        return 0
    (x, kernel), y = op.tensors[:2], op.outputs[0]
    if op.kind == "MatMulNBits":
        return math.prod(x.shape) * op.options["N"]
    if op.kind.startswith("Conv"):
        return math.prod((y if op.kind == "Conv" else x).shape) * math.prod(kernel.shape[1:])
    return math.prod(y.shape) * x.shape[0 if op.options.get("transA") else -1]


def _run_here(
    path: PathLike, model: onnx.ModelProto, file: File
) -> tuple[float | None, dict[str, int]]:
    """Time the file on one thread, and count the operators that the runtime fuses it into.

    The time is None if the runtime cannot run the file.
    """
    zeros = [np.zeros(x.shape, x.dtype) for x in file.main.inputs]
    with tempfile.TemporaryDirectory() as folder:
        optimized = os.path.join(folder, "optimized.onnx")
        try:
            run = open_session(path, model, threads=1, optimized_path=optimized)
        except KqatError:
            return None, {}
        nodes = (node for graph in graphs_in(onnx.load(optimized).graph) for node in graph.node)
        fused = dict(Counter(node.op_type for node in nodes).most_common())
    try:
        return median_milliseconds(lambda: run([zeros])), fused
    except Exception:  # it may need larger sizes than 1 where the file leaves them open
        return None, fused
