"""Finding the concatenated parts of an `.onnx` file's outputs, for `kqat.compare`.

Each part is judged on its own, so that large values such as boxes cannot hide the loss of small
ones such as scores. This module describes ONNX's nodes to `kqat.analysis.judging.output_parts`.
"""

from functools import partial

import numpy as np

from kqat.analysis.judging.output_parts import Layout, TensorOrigin, ValueKind, trace_layout
from kqat.core import PathLike
from kqat.formats.deployed.content import Tensor
from kqat.formats.onnx.reading import load, read_operators

_COPIES = ("QuantizeLinear", "DequantizeLinear", "Identity")
# The nodes that leave each value at its position.
_IN_PLACE = (*_COPIES, "Sigmoid", "Tanh", "Relu", "Clip", "Add", "Sub", "Mul")
# What a node's values are, as for `TensorOrigin.gives`.
_GIVES = {**dict.fromkeys(_COPIES), "Sigmoid": ValueKind.SIGMOID, "Softmax": ValueKind.SOFTMAX}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def output_layouts(path: PathLike) -> list[Layout]:
    """Return the layout of each output of any `.onnx` file, a stream's states included."""
    model = load(path)
    producers = {y: op for op in read_operators(model) for y in op.outputs}
    by_name = {y.name: y for y in producers}

    def is_computed(x: Tensor) -> bool:
        is_dequantized = x in producers and producers[x].kind == "DequantizeLinear"
        return (producers[x].tensors[0] if is_dequantized else x).data is None

    def step_for(y: Tensor) -> TensorOrigin:
        op = producers.get(y)
        if op is None:
            return TensorOrigin(y.name, y.shape)
        operands = [x for x in op.inputs if x is not None]
        data = list(filter(is_computed, operands))
        gives = _GIVES.get(op.kind, ValueKind.ANY)
        step = partial(TensorOrigin, op.layer, y.shape)
        if not any(x.signature or x.dtype == "unknown" for x in op.tensors):
            if op.kind == "Concat":
                return step(operands, lambda xs: np.concatenate(xs, op.options["axis"]))
            if op.kind in _RESHAPES:
                return step(operands[:1], lambda xs: xs[0].reshape(y.shape))
            if op.kind == "Transpose":
                return step(operands, lambda xs: xs[0].transpose(op.options.get("perm")))
            if op.kind in _IN_PLACE and [x.shape for x in data] == [y.shape]:
                return step(data, gives=gives)
        is_dense = op.kind in ("Gemm", "MatMul") and len(y.shape) == 2
        return step(scores_classes=is_dense or op.kind.endswith("Softmax"), gives=gives)

    outputs = (by_name.get(y.name) or Tensor(y.name, (), "unknown") for y in model.graph.output)
    return [trace_layout(y.name, y, step_for) for y in outputs]
