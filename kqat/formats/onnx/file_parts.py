"""The parts of an `.onnx` file's outputs."""

import numpy as np

from kqat.analysis.output_parts import Layout, Step, Values, layout_of
from kqat.core.files import PathLike
from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.onnx.reading import load, operators_of

_IN_PLACE = (
    "QuantizeLinear",
    "DequantizeLinear",
    "Identity",
    "Sigmoid",
    "Tanh",
    "Relu",
    "Clip",
    "Add",
    "Sub",
    "Mul",
)
_GIVES = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Identity")),
    "Sigmoid": Values.SIGMOID,
    "Softmax": Values.SOFTMAX,
}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def file_layouts(path: PathLike) -> list[Layout]:
    """Those of any file's outputs."""
    model = load(path)
    makers = {y: op for op in operators_of(model) for y in op.outputs}
    by_name = {y.name: y for y in makers}

    def is_computed(x: Tensor) -> bool:
        is_dequantized = x in makers and makers[x].kind == "DequantizeLinear"
        return (makers[x].tensors[0] if is_dequantized else x).data is None

    def step_for(y: Tensor) -> Step:
        op: Operator | None = makers.get(y)
        if op is None:
            return Step(y.name, y.shape)
        operands = [x for x in op.inputs if x is not None]
        data = list(filter(is_computed, operands))
        gives = _GIVES.get(op.kind, Values.ANY)
        if not any(x.signature or x.dtype == "unknown" for x in op.tensors):
            if op.kind == "Concat":
                return Step(
                    op.layer, y.shape, operands, lambda xs: np.concatenate(xs, op.options["axis"])
                )
            if op.kind in _RESHAPES:
                return Step(op.layer, y.shape, operands[:1], lambda xs: xs[0].reshape(y.shape))
            if op.kind == "Transpose":
                return Step(
                    op.layer, y.shape, operands, lambda xs: xs[0].transpose(op.options.get("perm"))
                )
            if op.kind in _IN_PLACE and [x.shape for x in data] == [y.shape]:
                return Step(op.layer, y.shape, data, gives=gives)
        is_dense = op.kind in ("Gemm", "MatMul") and len(y.shape) == 2
        scores_classes = is_dense or op.kind.endswith("Softmax")
        return Step(op.layer, y.shape, scores_classes=scores_classes, gives=gives)

    outputs = (by_name.get(y.name) or Tensor(y.name, (), "unknown") for y in model.graph.output)
    return [layout_of(y.name, y, step_for) for y in outputs]
