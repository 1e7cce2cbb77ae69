"""Finds what a `.tflite` file's outputs are made of, so that `kqat.compare` can judge each part.

This is the counterpart, for LiteRT's operators, of `kqat.analysis.judging.output_parts.layouts`.
"""

from functools import partial

import numpy as np

from kqat.analysis.judging.output_parts import Layout, TensorOrigin, ValueKind, trace_layout
from kqat.formats.deployed.content import File, Tensor

_COPIES = ("QUANTIZE", "DEQUANTIZE")
# With one computed operand, these leave each value in its place.
_IN_PLACE = (*_COPIES, "LOGISTIC", "TANH", "RELU", "RELU6", "ADD", "SUB", "MUL")
# What an operator's values are, as for `TensorOrigin.gives`.
_GIVES = {**dict.fromkeys(_COPIES), "LOGISTIC": ValueKind.SIGMOID, "SOFTMAX": ValueKind.SOFTMAX}


def file_layouts(file: File) -> list[Layout]:
    """Describe the parts of each output of a file, in order. The file need not be from kqat."""
    if file.decoding:
        return [Layout(file.decoding.output, {}, language=file.decoding.language)]
    producers = {y: operator for operator in file.main.operators for y in operator.outputs}

    def step_for(y: Tensor) -> TensorOrigin:
        op, step = producers.get(y), partial(TensorOrigin, y.name, y.shape)
        if op is None:
            return step()
        data = [x for x in op.inputs if x is not None and x.data is None]
        if op.kind == "CONCATENATION":
            return step(op.inputs, lambda xs: np.concatenate(xs, op.options.axis))
        if op.kind == "PACK":
            return step(op.inputs, lambda xs: np.stack(xs, op.options.axis))
        if op.kind == "RESHAPE":
            return step(op.inputs[:1], lambda xs: xs[0].reshape(y.shape))
        if op.kind == "TRANSPOSE" and len(data) == 1:
            return step(data, lambda xs: xs[0].transpose(op.tensors[1].array()))
        gives = _GIVES.get(op.kind, ValueKind.ANY)
        if op.kind in _IN_PLACE and [x.shape for x in data] == [y.shape]:
            return step(data, gives=gives)
        is_dense = op.kind == "FULLY_CONNECTED" and len(y.shape) == 2
        return step(scores_classes=is_dense or op.kind.endswith("SOFTMAX"), gives=gives)

    pairs = zip(file.output_names, file.main.outputs, strict=True)
    return [trace_layout(name, tensor, step_for) for name, tensor in pairs]
