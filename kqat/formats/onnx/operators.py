"""kqat's operators in ONNX: a row for each, with its lowering, its nodes and its reach in time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from kqat.formats.deployed import receptive_fields
from kqat.formats.deployed.content import RESHAPE, Operator, for_kinds, packed
from kqat.formats.deployed.loops import LOOP
from kqat.formats.deployed.timing import Reach, Read, TimeRules
from kqat.formats.onnx import kernels, lowerings, movements, reductions
from kqat.formats.onnx.float_layers import lower_table
from kqat.formats.onnx.lowerings import Lowering, along_axes, as_it_is
from kqat.formats.onnx.pointwise import FORMULAS, pointwise
from kqat.formats.onnx.writer import Writer


@dataclass(frozen=True)
class Row:
    """One kind of operator between the lowering and the writer.

    Attributes:
        write: Adds its nodes.
        reach: What it makes of frames. None if it cannot be in a streaming file.
    """

    write: Callable[[Writer, Operator], None]
    reach: Callable[[Operator, Read], Reach] | None = None


# For each of kqat's operators, how a call of it becomes operators of `ROWS`.
LOWERINGS: dict[str, Lowering] = {
    "Linear": lowerings.linear,
    **for_kinds("AddV2 Sub Mul Maximum Minimum Prelu BatchMatMulV2 Cast TopK", as_it_is),
    **for_kinds("Clamp LeakyRelu HardSwish Elu Gelu Sigmoid Tanh Softmax LogSoftmax", as_it_is),
    **for_kinds("L2Normalize MaxPool AvgPool DepthToSpace SpaceToDepth", as_it_is),
    **for_kinds("Equal NotEqual Less LessEqual Greater GreaterEqual", lowerings.on_all),
    **for_kinds("LogicalAnd LogicalOr LogicalNot", lowerings.on_all),
    **for_kinds("Mean Sum Max Min All Any ArgMax ArgMin Transpose", along_axes),
    **for_kinds("Reshape Squeeze ExpandDims EveryStep", lowerings.reshape),
    **for_kinds("Slice StridedSlice", lowerings.sliced),
    **for_kinds("Pad PadV2 MirrorPad", lowerings.pad),
    **for_kinds("Tile BroadcastTo", lowerings.with_sizes),
    **for_kinds("ResizeBilinear ResizeNearestNeighbor", lowerings.resize),
    "LastStep": lowerings.last_step,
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


def _windowed(op: Operator, read: Read) -> Reach:
    windows = kernels.windows_of(op)
    return receptive_fields.windowed(
        op, read, [x.reach for x in windows], [x.stride for x in windows]
    )


def _linear(op: Operator, read: Read) -> Reach:
    kind = op.options["form"].kind
    if kind == "transposed":
        return receptive_fields.enlargement(op, read, 0, [x.reach for x in kernels.windows_of(op)])
    return {"dense": receptive_fields.dense, "scale": receptive_fields.on_last_axis}.get(
        kind, _windowed
    )(op, read)  # type: ignore[operator]


def _slice(op: Operator, read: Read) -> Reach:
    spans = [span or range(1) for span in op.options["spans"]]
    return receptive_fields.sliced(op, read, [x.start for x in spans], [x.step for x in spans])


def _pad(op: Operator, read: Read) -> Reach:
    fill = "mirror" if op.options["mode"] else "value" if len(op.inputs) > 1 else "zero"
    return receptive_fields.pad(op, read, op.options["paddings"], fill)


def _resize(op: Operator, read: Read) -> Reach:
    interpolates = op.kind == "ResizeBilinear" or op.options["align_corners"]
    return receptive_fields.enlargement(op, read, 0, [math.inf if interpolates else 1] * 2)


def _along_axes(op: Operator, read: Read) -> Reach:
    return receptive_fields.reduction(op, read, op.options["axes"])


ROWS: dict[str, Row] = {
    **dict.fromkeys(FORMULAS, Row(pointwise, receptive_fields.elementwise)),
    **for_kinds(
        "Quantize Fence",
        Row(pointwise, functools.partial(receptive_fields.elementwise, keeps_zeros=True)),
    ),
    "Linear": Row(kernels.linear, _linear),
    "BatchMatMulV2": Row(
        kernels.product, lambda op, read: receptive_fields.product(op, read, op.options["adj_x"])
    ),
    "Einsum": Row(kernels.einsum),
    **for_kinds("MaxPool AvgPool", Row(kernels.pool, _windowed)),
    **for_kinds("Mean Sum Max Min All Any", Row(reductions.reduction, _along_axes)),
    **for_kinds("ArgMax ArgMin", Row(reductions.position, _along_axes)),
    **for_kinds("Softmax LogSoftmax", Row(reductions.softmax, receptive_fields.on_last_axis)),
    "TopK": Row(reductions.top_k, receptive_fields.on_last_axis),
    "L2Normalize": Row(reductions.unit_vector, receptive_fields.on_last_axis),
    "InverseDeviation": Row(reductions.inverse_deviation, _along_axes),
    RESHAPE: Row(movements.reshape, receptive_fields.reshape),
    "Transpose": Row(
        movements.transpose,
        lambda op, read: receptive_fields.transpose(op, read, op.options["axes"]),
    ),
    "ConcatV2": Row(
        movements.concatenation,
        lambda op, read: receptive_fields.concatenation(op, read, op.options["axis"]),
    ),
    "Slice": Row(movements.sliced, _slice),
    "Pad": Row(movements.pad, _pad),
    "GatherV2": Row(
        movements.gather,
        lambda op, read: receptive_fields.gather(
            op, read, op.options["axis"], op.options["batch_dims"]
        ),
    ),
    **for_kinds("Tile BroadcastTo", Row(movements.repeated, receptive_fields.rearrangement)),
    **for_kinds("DepthToSpace SpaceToDepth", Row(movements.blocks, receptive_fields.rearrangement)),
    **for_kinds("ResizeBilinear ResizeNearestNeighbor", Row(movements.resize, _resize)),
    "FromBatchSize": Row(movements.from_batch_size),
}


def _on_frames(op: Operator, axis: int) -> Operator | None:
    x, y = op.tensors[0], op.outputs[0]
    if op.kind in FORMULAS or op.kind == "ConcatV2":
        return receptive_fields.with_frame_constants(op, axis)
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


TIME_RULES = TimeRules(
    {LOOP: receptive_fields.loop, **{kind: row.reach for kind, row in ROWS.items() if row.reach}},
    _on_frames,
)
