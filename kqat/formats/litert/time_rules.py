"""How LiteRT's operators work on a stream of frames."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from kqat.formats.deployed import receptive_fields
from kqat.formats.deployed.content import Operator, for_kinds, packed
from kqat.formats.deployed.timing import Reach, Read, TimeRules, Unstreamable

_ELEMENTWISE = (
    "ADD SUB MUL MAXIMUM MINIMUM PRELU SELECT SELECT_V2 RELU LEAKY_RELU HARD_SWISH ELU GELU "
    "LOGISTIC TANH QUANTIZE DEQUANTIZE CAST EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL "
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT ABS ADD_N CEIL COS DIV EXP FLOOR LOG NEG POW RELU6 ROUND "
    "RSQRT SIN SQRT SQUARE SQUARED_DIFFERENCE"
)
_REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY ARG_MAX ARG_MIN"
_RESHAPES = "RESHAPE SQUEEZE EXPAND_DIMS"
_FILLS = {"PAD": "zero", "PADV2": "value", "MIRROR_PAD": "mirror"}


def _parameter(op: Operator, position: int = 1) -> Any:
    if op.tensors[position].data is None:
        raise Unstreamable(op.layer, f"needs {op.kind} with sizes that kqat cannot follow")
    return op.tensors[position].array()


def _slice(op: Operator, read: Read) -> Reach:
    rank = len(op.tensors[0].shape)
    if rank != len(op.outputs[0].shape) or op.tensors[2].data is None:
        raise Unstreamable(op.layer, "takes a slice that kqat cannot follow")
    steps = _parameter(op, 3) if op.kind == "STRIDED_SLICE" else [1] * rank
    return receptive_fields.sliced(op, read, _parameter(op), steps)


def _windowed(op: Operator, read: Read) -> Reach:
    options = op.options
    if op.kind.endswith("POOL_2D"):
        spans = [options.filterHeight, options.filterWidth]
    else:
        dilations = options.dilationHFactor, options.dilationWFactor
        spans = [
            (n - 1) * gap + 1 for n, gap in zip(op.tensors[1].shape[1:3], dilations, strict=True)
        ]
    return receptive_fields.windowed(op, read, spans, [options.strideH, options.strideW])


def _resize(op: Operator, read: Read) -> Reach:
    interpolates = op.kind == "RESIZE_BILINEAR" or op.options.alignCorners
    return receptive_fields.enlargement(op, read, 0, [math.inf if interpolates else 1] * 2)


_REACHES = {
    **for_kinds(_ELEMENTWISE, receptive_fields.elementwise),
    **for_kinds(
        "QUANTIZE DEQUANTIZE", functools.partial(receptive_fields.elementwise, keeps_zeros=True)
    ),
    **for_kinds(
        _REDUCTIONS, lambda op, read: receptive_fields.reduction(op, read, _parameter(op).ravel())
    ),
    **for_kinds(_RESHAPES, receptive_fields.reshape),
    **for_kinds(
        " ".join(_FILLS),
        lambda op, read: receptive_fields.pad(op, read, _parameter(op), _FILLS[op.kind]),
    ),
    **for_kinds("SLICE STRIDED_SLICE", _slice),
    **for_kinds("CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D AVERAGE_POOL_2D", _windowed),
    **for_kinds("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _resize),
    **for_kinds("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION TOPK_V2", receptive_fields.on_last_axis),
    **for_kinds("TILE BROADCAST_TO DEPTH_TO_SPACE SPACE_TO_DEPTH", receptive_fields.rearrangement),
    "REVERSE_V2": lambda op, read: receptive_fields.rearrangement(
        op, read, _parameter(op).tolist()
    ),
    "TRANSPOSE_CONV": lambda op, read: receptive_fields.enlargement(
        op, read, 2, op.tensors[1].shape[1:3]
    ),
    "CONCATENATION": lambda op, read: receptive_fields.concatenation(op, read, op.options.axis),
    "TRANSPOSE": lambda op, read: receptive_fields.transpose(op, read, _parameter(op)),
    "FULLY_CONNECTED": lambda op, read: receptive_fields.dense(op, read, op.options.keepNumDims),
    "BATCH_MATMUL": lambda op, read: receptive_fields.product(op, read, op.options.adjX),
    "GATHER": lambda op, read: receptive_fields.gather(
        op, read, op.options.axis, op.options.batchDims
    ),
    "LOOP": receptive_fields.loop,
}


def _on_frames(op: Operator, axis: int) -> Operator | None:
    x, y, inputs = op.tensors[0], op.outputs[0], list(op.tensors[: len(op.inputs)])
    is_forward = op.kind == "STRIDED_SLICE" and np.all(_parameter(op, 3) > 0)
    only_moves_ends = (is_forward or op.kind in ("PAD", "SLICE")) and x.shape == y.shape
    if op.kind in _RESHAPES.split() or only_moves_ends:  # the timings say that instead
        return None
    if op.kind in (*_ELEMENTWISE.split(), "CONCATENATION"):
        return receptive_fields.with_frame_constants(op, axis)

    def state(position: int, index: int, value: int) -> Operator:
        values = inputs[position].array().copy()
        values[index] = value
        inputs[position] = replace(inputs[position], data=packed(values, values.dtype.name))
        return replace(op, inputs=[*inputs[: position + 1], *op.inputs[position + 1 :]])

    if op.kind == "PAD":
        return state(1, axis, 0)
    if op.kind in ("SLICE", "STRIDED_SLICE"):
        state(1, axis, 0)
        return state(2, axis, x.shape[axis])
    if op.kind in ("BROADCAST_TO", "TRANSPOSE_CONV"):
        return state(int(op.kind == "BROADCAST_TO"), axis, y.shape[axis])
    return state(1, axis - 1, y.shape[axis]) if op.kind.startswith("RESIZE") and axis else op


TIME_RULES = TimeRules(_REACHES, _on_frames)
