"""Finds what a `.tflite` file's outputs are made of, so that `kqat.compare` can judge each part.

This is the counterpart, for LiteRT's operators, of `kqat.analysis.judging.output_parts.layouts`.
"""

import numpy as np

from kqat.analysis.judging.output_parts import Layout, TensorOrigin, ValueKind, trace_layout
from kqat.formats.deployed.content import File, Tensor

# With one computed operand, these leave each value in its place.
_IN_PLACE = ("QUANTIZE", "DEQUANTIZE", "LOGISTIC", "TANH", "RELU", "RELU6", "ADD", "SUB", "MUL")
_KEEP_VALUES = ("QUANTIZE", "DEQUANTIZE")
_PROBABILITIES = {"LOGISTIC": ValueKind.SIGMOID, "SOFTMAX": ValueKind.SOFTMAX}


def file_layouts(file: File) -> list[Layout]:
    """Describe the parts of each output of a file, in order. The file need not be from kqat."""
    producers = {y: operator for operator in file.main.operators for y in operator.outputs}

    def step_for(y: Tensor) -> TensorOrigin:
        op = producers.get(y)
        if op is None:
            return TensorOrigin(y.name, y.shape)
        data = [x for x in op.inputs if x is not None and x.data is None]
        if op.kind == "CONCATENATION":
            return TensorOrigin(
                y.name, y.shape, op.inputs, lambda xs: np.concatenate(xs, op.options.axis)
            )
        if op.kind == "PACK":
            return TensorOrigin(
                y.name, y.shape, op.inputs, lambda xs: np.stack(xs, op.options.axis)
            )
        if op.kind == "RESHAPE":
            return TensorOrigin(y.name, y.shape, op.inputs[:1], lambda xs: xs[0].reshape(y.shape))
        if op.kind == "TRANSPOSE" and len(data) == 1:
            return TensorOrigin(
                y.name, y.shape, data, lambda xs: xs[0].transpose(op.tensors[1].array())
            )
        gives = None if op.kind in _KEEP_VALUES else _PROBABILITIES.get(op.kind, ValueKind.ANY)
        if op.kind in _IN_PLACE and [x.shape for x in data] == [y.shape]:
            return TensorOrigin(y.name, y.shape, data, gives=gives)
        is_dense = op.kind == "FULLY_CONNECTED" and len(y.shape) == 2
        scores_classes = is_dense or op.kind.endswith("SOFTMAX")
        return TensorOrigin(y.name, y.shape, scores_classes=scores_classes, gives=gives)

    pairs = zip(file.output_names, file.main.outputs, strict=True)
    return [trace_layout(name, tensor, step_for) for name, tensor in pairs]
