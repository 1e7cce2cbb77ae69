"""The parts of a `.tflite` file's outputs."""

import numpy as np

from kqat.analysis.output_parts import Layout, Step, Values, layout_of
from kqat.formats.deployed.content import File, Tensor

_IN_PLACE = ("QUANTIZE", "DEQUANTIZE", "LOGISTIC", "TANH", "RELU", "RELU6", "ADD", "SUB", "MUL")
_GIVES = {
    "QUANTIZE": None,
    "DEQUANTIZE": None,
    "LOGISTIC": Values.SIGMOID,
    "SOFTMAX": Values.SOFTMAX,
}


def file_layouts(file: File) -> list[Layout]:
    """Those of any file's outputs."""
    makers = {y: operator for operator in file.main.operators for y in operator.outputs}

    def step_for(y: Tensor) -> Step:
        op = makers.get(y)
        if op is None:
            return Step(y.name, y.shape)
        data = [x for x in op.inputs if x is not None and x.data is None]
        if op.kind == "CONCATENATION":
            return Step(y.name, y.shape, op.inputs, lambda xs: np.concatenate(xs, op.options.axis))
        if op.kind == "PACK":
            return Step(y.name, y.shape, op.inputs, lambda xs: np.stack(xs, op.options.axis))
        if op.kind == "RESHAPE":
            return Step(y.name, y.shape, op.inputs[:1], lambda xs: xs[0].reshape(y.shape))
        if op.kind == "TRANSPOSE" and len(data) == 1:
            return Step(y.name, y.shape, data, lambda xs: xs[0].transpose(op.tensors[1].array()))
        gives = _GIVES.get(op.kind, Values.ANY)
        if op.kind in _IN_PLACE and [x.shape for x in data] == [y.shape]:
            return Step(y.name, y.shape, data, gives=gives)
        is_dense = op.kind == "FULLY_CONNECTED" and len(y.shape) == 2
        scores_classes = is_dense or op.kind.endswith("SOFTMAX")
        return Step(y.name, y.shape, scores_classes=scores_classes, gives=gives)

    pairs = zip(file.output_names, file.main.outputs, strict=True)
    return [layout_of(name, tensor, step_for) for name, tensor in pairs]
