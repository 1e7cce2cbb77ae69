"""How each of LiteRT's operators treats the time axis, for a streaming export.

The streaming pass in `formats/deployed/` works for any format. It asks these rules two things:
which frames an operator needs, and what the operator becomes when it sees only one call's frames.
An operator with no rule here cannot be streamed.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kqat.formats.deployed.content import Operator, for_kinds
from kqat.formats.deployed.streaming import receptive_fields as fields
from kqat.formats.deployed.streaming.timing import ReceptiveField, TimeRules, Unstreamable

ELEMENTWISE = (
    "ADD SUB MUL MAXIMUM MINIMUM PRELU SELECT SELECT_V2 RELU LEAKY_RELU HARD_SWISH ELU GELU "
    "LOGISTIC TANH QUANTIZE DEQUANTIZE CAST EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL "
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT ABS ADD_N CEIL COS DIV EXP FLOOR LOG NEG POW RELU6 ROUND "
    "RSQRT SIN SQRT SQUARE SQUARED_DIFFERENCE"
)
REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY ARG_MAX ARG_MIN"
_RESHAPES = "RESHAPE SQUEEZE EXPAND_DIMS"
_FILLS = {"PAD": "zero", "PADV2": "value", "MIRROR_PAD": "mirror"}


def _parameter(op: Operator, position: int = 1) -> Any:
    """The value of an operand that must be a constant, such as a list of axes."""
    if op.tensors[position].data is None:
        raise Unstreamable(op.layer, f"needs {op.kind} with sizes that kqat cannot follow")
    return op.tensors[position].array()


def _slice(op: Operator, read: fields.Timings) -> ReceptiveField:
    rank = len(op.tensors[0].shape)
    if rank != len(op.outputs[0].shape) or op.tensors[2].data is None:
        raise Unstreamable(op.layer, "takes a slice that kqat cannot follow")
    steps = _parameter(op, 3) if op.kind == "STRIDED_SLICE" else [1] * rank
    return fields.sliced(op, read, _parameter(op), steps)


def _windowed(op: Operator, read: fields.Timings) -> ReceptiveField:
    options = op.options
    if op.kind.endswith("POOL_2D"):
        spans = [options.filterHeight, options.filterWidth]
    else:
        dilations = options.dilationHFactor, options.dilationWFactor
        sizes = op.tensors[1].shape[1:3]
        spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
    return fields.windowed(op, read, spans, [options.strideH, options.strideW])


def _resize(op: Operator, read: fields.Timings) -> ReceptiveField:
    interpolates = op.kind == "RESIZE_BILINEAR" or op.options.alignCorners
    return fields.enlargement(op, read, 0, [math.inf if interpolates else 1] * 2)


def _table_first(op: Operator) -> Operator:
    """An EMBEDDING_LOOKUP with its operands in a GATHER's order."""
    return replace(op, inputs=op.inputs[::-1])


def _pad(op: Operator, read: fields.Timings) -> ReceptiveField:
    return fields.pad(op, read, _parameter(op), _FILLS[op.kind])


_RECEPTIVE_FIELDS = {
    **for_kinds(ELEMENTWISE, fields.elementwise),
    **for_kinds("QUANTIZE DEQUANTIZE", partial(fields.elementwise, keeps_zeros=True)),
    **for_kinds(REDUCTIONS, lambda op, read: fields.reduction(op, read, _parameter(op).ravel())),
    **for_kinds(_RESHAPES, fields.reshape),
    **dict.fromkeys(_FILLS, _pad),
    **for_kinds("SLICE STRIDED_SLICE", _slice),
    **for_kinds("CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D AVERAGE_POOL_2D", _windowed),
    **for_kinds("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _resize),
    **for_kinds("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION TOPK_V2", fields.on_last_axis),
    **for_kinds("TILE BROADCAST_TO DEPTH_TO_SPACE SPACE_TO_DEPTH", fields.rearrangement),
    "REVERSE_V2": lambda op, read: fields.rearrangement(op, read, _parameter(op).tolist()),
    "TRANSPOSE_CONV": lambda op, read: fields.enlargement(op, read, 2, op.tensors[1].shape[1:3]),
    "CONCATENATION": lambda op, read: fields.concatenation(op, read, op.options.axis),
    "TRANSPOSE": lambda op, read: fields.transpose(op, read, _parameter(op)),
    "FULLY_CONNECTED": lambda op, read: fields.dense(op, read, op.options.keepNumDims),
    "BATCH_MATMUL": lambda op, read: fields.product(op, read, op.options.adjX),
    "GATHER": lambda op, read: fields.gather(op, read, op.options.axis, op.options.batchDims),
    "EMBEDDING_LOOKUP": lambda op, read: fields.gather(_table_first(op), read, 0, 0),
    "LOOP": fields.loop,
}


def _on_frames(op: Operator, axis: int) -> Operator | None:
    """Adapt an operator's constants to one call's frames, which lie along `axis`.

    Its tensors already have their shapes for one call. It returns None if a reshape will do.
    """
    x, y, inputs = op.tensors[0], op.outputs[0], list(op.tensors[: len(op.inputs)])
    is_forward = op.kind == "STRIDED_SLICE" and np.all(_parameter(op, 3) > 0)
    only_moves_ends = (is_forward or op.kind in ("PAD", "SLICE")) and x.shape == y.shape
    if op.kind in _RESHAPES.split() or only_moves_ends:  # the stream's timing does that
        return None
    if op.kind in (*ELEMENTWISE.split(), "CONCATENATION"):
        return fields.with_frame_constants(op, axis)

    def with_entry(position: int, index: int, value: int) -> Operator:
        """The operator, with one entry changed in the constant operand at `position`."""
        values = inputs[position].array().copy()
        values[index] = value
        inputs[position] = inputs[position].with_values(values)
        return replace(op, inputs=[*inputs[: position + 1], *op.inputs[position + 1 :]])

    if op.kind == "PAD":
        return with_entry(1, axis, 0)
    if op.kind in ("SLICE", "STRIDED_SLICE"):
        with_entry(1, axis, 0)
        return with_entry(2, axis, x.shape[axis])
    if op.kind in ("BROADCAST_TO", "TRANSPOSE_CONV"):
        return with_entry(int(op.kind == "BROADCAST_TO"), axis, y.shape[axis])
    return with_entry(1, axis - 1, y.shape[axis]) if op.kind.startswith("RESIZE") and axis else op


TIME_RULES = TimeRules(_RECEPTIVE_FIELDS, _on_frames)
