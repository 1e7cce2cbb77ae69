"""The tables of operators for an ONNX export, which `graphs.py` reads.

To support one more of kqat's operators, add it to `LOWERINGS`. If that gives a new kind of
operator, add the kind to `ROWS`, or to `pointwise.FORMULAS` if it is elementwise.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kqat.formats.deployed.content import RESHAPE, Operator, for_kinds, packed
from kqat.formats.deployed.layer_view import lower_last_step, lower_reshape
from kqat.formats.deployed.loops import LOOP
from kqat.formats.deployed.streaming import receptive_fields as fields
from kqat.formats.deployed.streaming.timing import FieldRule, ReceptiveField, TimeRules
from kqat.formats.onnx import dynamic, kernels, lowerings, movements, reductions, size_programs
from kqat.formats.onnx.float_layers import lower_table
from kqat.formats.onnx.lowerings import Lowering, along_axes, direct
from kqat.formats.onnx.pointwise import FORMULAS, pointwise
from kqat.formats.onnx.writer import Writer


class Row(NamedTuple):
    """One kind of operator between the two stages of an export.

    Attributes:
        write: Adds its ONNX nodes.
        field: Finds its receptive field in time. None if it cannot be in a streaming file.
    """

    write: Callable[[Writer, Operator], None]
    field: FieldRule | None = None


# The first stage: for each of kqat's operators, how a call of it becomes operators of `ROWS`.
LOWERINGS: dict[str, Lowering] = {
    "Linear": lowerings.linear,
    **for_kinds("AddV2 Sub Mul Maximum Minimum Prelu BatchMatMulV2 Cast TopK", direct),
    **for_kinds("Clamp LeakyRelu HardSwish Elu Gelu Sigmoid Tanh Softmax LogSoftmax", direct),
    **for_kinds("L2Normalize MaxPool AvgPool DepthToSpace SpaceToDepth", direct),
    **for_kinds("Equal NotEqual Less LessEqual Greater GreaterEqual", lowerings.comparison),
    **for_kinds("LogicalAnd LogicalOr LogicalNot FloorDiv FloorMod", lowerings.comparison),
    **for_kinds("Mean Sum Max Min All Any ArgMax ArgMin Transpose", along_axes),
    **for_kinds("Reshape Squeeze ExpandDims EveryStep", lower_reshape),
    **for_kinds("Slice StridedSlice", lowerings.sliced),
    **for_kinds("Pad PadV2 MirrorPad", lowerings.pad),
    **for_kinds("Tile BroadcastTo", lowerings.with_sizes),
    **for_kinds("ResizeBilinear ResizeNearestNeighbor", lowerings.resize),
    "LastStep": lower_last_step,
    "ReverseV2": lowerings.reverse,
    "ConcatV2": lowerings.concatenation,
    "GatherV2": lowerings.gather,
    "SelectV2": lowerings.select,
    "Mask": lowerings.mask,
    "Quantize": lowerings.quantize,
    "Rsqrt": lowerings.inverse_root,
    "InverseDeviation": lowerings.inverse_deviation,
    "Table": lower_table,
}


def _windowed(op: Operator, read: fields.Timings) -> ReceptiveField:
    windows = kernels.windows_of(op)
    return fields.windowed(op, read, [x.span for x in windows], [x.stride for x in windows])


def _linear(op: Operator, read: fields.Timings) -> ReceptiveField:
    kind = op.options["form"].kind
    if kind == "transposed":
        return fields.enlargement(op, read, 0, [x.span for x in kernels.windows_of(op)])
    if kind == "dense":
        return fields.dense(op, read)
    return fields.on_last_axis(op, read) if kind == "scale" else _windowed(op, read)


def _slice(op: Operator, read: fields.Timings) -> ReceptiveField:
    spans = [span or range(1) for span in op.options["spans"]]
    return fields.sliced(op, read, [x.start for x in spans], [x.step for x in spans])


def _pad(op: Operator, read: fields.Timings) -> ReceptiveField:
    fill = "mirror" if op.options["mode"] else "value" if len(op.inputs) > 1 else "zero"
    return fields.pad(op, read, op.options["paddings"], fill)


def _resize(op: Operator, read: fields.Timings) -> ReceptiveField:
    interpolates = op.kind == "ResizeBilinear" or op.options["align_corners"]
    return fields.enlargement(op, read, 0, [math.inf if interpolates else 1] * 2)


def _with_options(rule: Callable[..., ReceptiveField], *names: str) -> FieldRule:
    """Make a rule take its further arguments from the operator's options of these names."""
    return lambda op, read: rule(op, read, *(op.options[name] for name in names))


_along_axes = _with_options(fields.reduction, "axes")


# The second stage: for each kind of operator, its ONNX nodes and its receptive field in time.
ROWS: dict[str, Row] = {
    **dict.fromkeys(FORMULAS, Row(pointwise, fields.elementwise)),
    **for_kinds("Quantize Fence", Row(pointwise, partial(fields.elementwise, keeps_zeros=True))),
    "Linear": Row(kernels.linear, _linear),
    "DynamicDense": Row(dynamic.dense, fields.dense),
    "Embedding": Row(dynamic.embedding, _with_options(fields.gather, "axis", "batch_dims")),
    "BatchMatMulV2": Row(kernels.product, _with_options(fields.product, "adj_x")),
    "Einsum": Row(kernels.einsum),
    **for_kinds("MaxPool AvgPool", Row(kernels.pool, _windowed)),
    **for_kinds("Mean Sum Max Min All Any", Row(reductions.reduction, _along_axes)),
    **for_kinds("ArgMax ArgMin", Row(reductions.position, _along_axes)),
    **for_kinds("Softmax LogSoftmax", Row(reductions.softmax, fields.on_last_axis)),
    "TopK": Row(reductions.top_k, fields.on_last_axis),
    "L2Normalize": Row(reductions.unit_vector, fields.on_last_axis),
    "InverseDeviation": Row(reductions.inverse_deviation, _along_axes),
    RESHAPE: Row(movements.reshape, fields.reshape),
    "Transpose": Row(movements.transpose, _with_options(fields.transpose, "axes")),
    "ConcatV2": Row(movements.concatenation, _with_options(fields.concatenation, "axis")),
    "Slice": Row(movements.sliced, _slice),
    "Pad": Row(movements.pad, _pad),
    "GatherV2": Row(movements.gather, _with_options(fields.gather, "axis", "batch_dims")),
    **for_kinds("Tile BroadcastTo", Row(movements.repeated, fields.rearrangement)),
    **for_kinds("DepthToSpace SpaceToDepth", Row(movements.blocks, fields.rearrangement)),
    **for_kinds("ResizeBilinear ResizeNearestNeighbor", Row(movements.resize, _resize)),
    "FromBatchSize": Row(movements.from_batch_size),
    "PadBy": Row(movements.pad_by),
    "FromShape": Row(size_programs.from_shape),
    "FromSizes": Row(size_programs.from_sizes),
    "StridedSlice": Row(size_programs.strided_slice),
}


def _on_frames(op: Operator, axis: int) -> Operator | None:
    """Fit an operator's options and constants to one call's frames. See `TimeRules.on_frames`."""
    x, y = op.tensors[0], op.outputs[0]
    if op.kind in FORMULAS or op.kind == "ConcatV2":
        return fields.with_frame_constants(op, axis)
    if op.kind == "Pad":
        paddings = op.options["paddings"].copy()
        paddings[axis] = 0
        return replace(op, options={**op.options, "paddings": paddings}) if paddings.any() else None
    if op.kind == "Slice":
        spans = list(op.options["spans"])
        step = (spans[axis] or range(1)).step
        spans[axis] = None if step == 1 else range(0, x.shape[axis], step)
        return replace(op, options={"spans": spans}) if any(spans) else None
    if op.kind == "BroadcastTo":
        return replace(op, inputs=[x, replace(op.tensors[1], data=packed(y.shape, "int32"))])  # type: ignore[arg-type]
    return None if op.kind == RESHAPE else op


_FIELDS = {kind: row.field for kind, row in ROWS.items() if row.field}
TIME_RULES = TimeRules({LOOP: fields.loop, **_FIELDS}, _on_frames)
