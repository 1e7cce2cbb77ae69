"""The file's operators for the layers without a kernel: a row of `LOWERINGS` for each."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kqat.layers.base import Mode, Signal
from kqat.litert.flatbuffer import type_code
from kqat.litert.graph import FREE, Tensor
from kqat.litert.layer_view import LayerView
from kqat.litert.linear_operators import lower_linear
from kqat.numerics.grid import NO_CLAMP

Lowering = Callable[[LayerView], Tensor]
UNIT_GRID: dict[str, Any] = {
    "scale": np.array([1], np.float32),
    "zero_point": np.array([0], np.int64),
}


def _direct(kind: str, table: str = "", roles: tuple[str, ...] = (), **options: Any) -> Lowering:
    """An operator on one tensor. `roles` name its integer operands, `options` its attributes."""

    def lower(view: LayerView) -> Tensor:
        operands = [view.tensor(0), *(view.sizes(i, role) for i, role in enumerate(roles, 1))]
        values = {field: view.attrs[attr] for field, attr in options.items()}
        return view.clamped(
            lambda y, _: view.builder.add(kind, operands, y, table, **values), NO_CLAMP
        )

    return lower


def _on_all(kind: str) -> Lowering:
    def lower(view: LayerView) -> Tensor:
        return view.builder.add(kind, _alike(view, range(view.count)), view.output)

    return lower


def _alike(view: LayerView, indices: range) -> list[Tensor]:
    """Operands of one type. Ids that a model takes as floats are integers in the file."""
    dtype = next((x.dtype for x in map(view.computed, indices) if x), None)
    return [view.tensor(index, dtype) for index in indices]


def _arithmetic(kind: str, table: str, **options: Any) -> Lowering:
    def lower(view: LayerView) -> Tensor:
        operands = _alike(view, range(2))

        def emit(y: Tensor, fused: int) -> None:
            view.builder.add(kind, operands, y, table, fusedActivationFunction=fused, **options)

        return view.clamped(emit, view.step.site.clamp)

    return lower


def _alias(view: LayerView) -> Tensor:
    return view.tensor(0)


def _reshape(view: LayerView) -> Tensor:
    return view.builder.reshape(view.tensor(0), view.output)


def _cast(view: LayerView) -> Tensor:
    x = view.tensor(0)
    return x if x.dtype == view.output.dtype else view.builder.add("CAST", [x], view.output)


def _quantize(view: LayerView) -> Tensor:
    b, x, output = view.builder, view.computed(0), view.output
    if x is None:
        rounded = view.fixed(0)._replace(samples=[output.codes(r[0].values) for r in view.results])
        return b.repeated(b.codes_like(output, "constant", rounded.value), rounded)
    if x.scale is None and x.dtype in ("uint8", "int8") and output.dtype == "int8":
        vars(x).update(UNIT_GRID)
    elif x.scale is None and not x.is_float:
        x = b.add("CAST", [x], b.like(x, "integers", dtype="int32", **UNIT_GRID))
    return view.clamped(lambda y, _: b.add("QUANTIZE", [x], y), NO_CLAMP)


def _clamp(view: LayerView) -> Tensor:
    clamp = (view.attrs["low"], view.attrs["high"])
    kind = {(0, None): "RELU", (0, 6): "RELU6"}.get(clamp)
    return view.clamped(
        lambda y, _: view.builder.add(kind or "QUANTIZE", [view.tensor(0)], y),
        NO_CLAMP if kind else clamp,
        can_fuse=False,
    )


def _table(view: LayerView) -> Tensor:
    """Look the result up: the layer is run here on every code that its input can take."""
    b, x, step = view.builder, view.tensor(0), view.step
    grid = view.signals[0][0].grid
    lowest, highest = (int(code) for code in x.codes(np.asarray(grid)[1:3]))
    index = b.like(x, "index", dtype="int32", scale=None, zero_point=None)
    if step.site.op == "Rsqrt" and x.dtype == "int16":
        # No variance is negative, which halves the table.
        floor = b.codes_like(x, "limit", [0])
        b.add("CAST", [b.add("MAXIMUM", [x, floor], b.like(x, "positive"))], index)
        lowest = 0
    else:
        wide = b.add("CAST", [x], b.like(index, "codes"))
        b.add("ADD", [wide, b.constant("offset", [-lowest])], index, "Add")
    inputs = tf.constant(x.real(np.arange(lowest, highest + 1)))
    results = np.nan_to_num(step.run([Signal(inputs, grid)], Mode.DEPLOYED)[0].values)
    table = b.codes_like(view.output, "table", view.output.codes(results))
    return b.add("GATHER", [table, index], view.output, "Gather")


def _in_8_bits(lowering: Lowering) -> Lowering:
    return lambda view: (lowering if view.tensor(0).dtype == "int8" else _table)(view)


def _softmax(view: LayerView) -> Tensor:
    return view.builder.add("SOFTMAX", [view.tensor(0)], view.output, "Softmax", beta=1.0)


def _matmul(view: LayerView) -> Tensor:
    options = {"adjX": view.attrs["adj_x"], "adjY": view.attrs["adj_y"]}
    operands = [view.tensor(0), view.tensor(1)]
    return view.builder.add("BATCH_MATMUL", operands, view.output, "BatchMatMul", **options)


def _concat(view: LayerView) -> Tensor:
    operands, axis = _alike(view, range(view.count - 1)), view.value(-1) % len(view.output.shape)
    return view.builder.add("CONCATENATION", operands, view.output, "Concatenation", axis=axis)


def _pool(kind: str) -> Lowering:
    def lower(view: LayerView) -> Tensor:
        (_, height, width, _), strides = view.attrs["ksize"], view.attrs["strides"]
        options = {
            "padding": getattr(schema.Padding, view.attrs["padding"]),
            "filterHeight": height,
            "filterWidth": width,
            "strideH": strides[1],
            "strideW": strides[2],
        }
        return view.builder.add(kind, [view.tensor(0)], view.output, "Pool2D", **options)

    return lower


def _reduce(kind: str) -> Lowering:
    return _direct(kind, "Reducer", ("axes",), keepDims="keep_dims")


def _arg(kind: str, table: str) -> Lowering:
    def lower(view: LayerView) -> Tensor:
        operands, dtype = [view.tensor(0), view.sizes(1, "axis")], type_code(view.output.dtype)
        return view.builder.add(kind, operands, view.output, table, outputType=dtype)

    return lower


def _resize(kind: str, table: str) -> Lowering:
    options = {"alignCorners": "align_corners", "halfPixelCenters": "half_pixel_centers"}
    return _direct(kind, table, ("size",), **options)


def _pad_with_value(view: LayerView) -> Tensor:
    operands = [view.tensor(0), view.sizes(1, "paddings"), view.tensor(2)]
    return view.builder.add("PADV2", operands, view.output)


def _mirror_pad(view: LayerView) -> Tensor:
    mode = getattr(schema.MirrorPadMode, view.attrs["mode"])
    operands = [view.tensor(0), view.sizes(1, "paddings")]
    return view.builder.add("MIRROR_PAD", operands, view.output, "MirrorPad", mode=mode)


def _mask(view: LayerView) -> Tensor:
    lowest = view.builder.codes_like(view.output, "masked", [np.iinfo(view.output.dtype).min])
    return view.builder.add("SELECT_V2", [view.tensor(1), view.tensor(0), lowest], view.output)


def _select(view: LayerView) -> Tensor:
    return view.builder.add("SELECT_V2", [view.tensor(0), *_alike(view, range(1, 3))], view.output)


def _gather(view: LayerView) -> Tensor:
    x = view.tensor(0)
    options = {"axis": view.value(2) % len(x.shape), "batchDims": view.attrs.get("batch_dims", 0)}
    return view.builder.add("GATHER", [x, view.tensor(1)], view.output, "Gather", **options)


def _reverse(view: LayerView) -> Tensor:
    b, x, axes = view.builder, view.tensor(0), view.value(1)
    for count, axis in enumerate(axes, 1):
        y = view.output if count == len(axes) else b.like(x, "reversed")
        x = b.add("REVERSE_V2", [x, b.constant("axis", [axis % len(x.shape)])], y)
    return x


def _strided_slice(view: LayerView) -> Tensor:
    """Spelled with one plain range an axis, which every runtime understands."""
    b, x, output = view.builder, view.tensor(0), view.output
    shapes = [signals[0].values.shape for signals in view.signals]
    limits = zip(*(view.fixed(index).samples for index in (1, 2, 3)), strict=True)
    probes = [_spans(*pair, view.attrs) for pair in zip(limits, shapes, strict=True)]
    spans, sizes, to_the_end = probes[0], [], 0
    for axis, span in enumerate(spans):
        is_whole = all(probes[i][axis] == range(shapes[i][axis]) for i in (0, -1))
        if not is_whole and span != probes[-1][axis]:
            raise b.refusal("it slices the batch axis. Export with a fixed batch_size.")
        sizes.append(x.open_shape[axis] if is_whole else len(span))
        to_the_end |= (is_whole or span.stop < 0) << axis
    shape, signature = tuple(map(len, spans)), tuple(sizes) if FREE in sizes else None
    y = output if shape == output.shape else b.like(x, "sliced", shape=shape, signature=signature)
    operands = [b.constant(f, [getattr(s, f) for s in spans]) for f in ("start", "stop", "step")]
    b.add("STRIDED_SLICE", [x, *operands], y, "StridedSlice", endMask=to_the_end)
    return y if y is output else b.reshape(y, output)


def _spans(limits: Any, shape: Any, attrs: dict[str, Any]) -> list[range]:
    begin, end, strides = limits

    def has(mask: str, position: int) -> bool:
        return bool(attrs[f"{mask}_mask"] >> position & 1)

    used = [i for i in range(len(begin)) if has("ellipsis", i) or not has("new_axis", i)]
    slices: list[slice] = []
    for i in used:
        if has("ellipsis", i):
            slices += [slice(None)] * (len(shape) - len(used) + 1)
        elif has("shrink_axis", i):
            slices.append(slice(begin[i], begin[i] + 1 or None))
        else:
            start, stop = None if has("begin", i) else begin[i], None if has("end", i) else end[i]
            slices.append(slice(start, stop, strides[i]))
    slices += [slice(None)] * (len(shape) - len(slices))
    return [range(size)[part] for size, part in zip(shape, slices, strict=True)]


LOWERINGS: dict[str, Lowering] = {
    "Linear": lower_linear,
    "AddV2": _arithmetic("ADD", "Add", potScaleInt16=False),
    "Sub": _arithmetic("SUB", "Sub", potScaleInt16=False),
    "Mul": _arithmetic("MUL", "Mul"),
    "BatchMatMulV2": _matmul,
    "Prelu": _on_all("PRELU"),
    "Quantize": _quantize,
    "Clamp": _clamp,
    "LeakyRelu": _direct("LEAKY_RELU", "LeakyRelu", alpha="alpha"),
    "HardSwish": _in_8_bits(_direct("HARD_SWISH")),
    "Elu": _in_8_bits(_direct("ELU")),
    "Gelu": _in_8_bits(_direct("GELU", "Gelu", approximate="approximate")),
    "Rsqrt": _table,
    "Table": _table,
    "Mean": _reduce("MEAN"),
    "Sum": _reduce("SUM"),
    "Max": _reduce("REDUCE_MAX"),
    "Min": _reduce("REDUCE_MIN"),
    "All": _reduce("REDUCE_ALL"),
    "Any": _reduce("REDUCE_ANY"),
    "Sigmoid": _direct("LOGISTIC"),
    "Softmax": _softmax,
    "Tanh": _direct("TANH"),
    "L2Normalize": _direct("L2_NORMALIZATION", "L2Norm"),
    "LogSoftmax": _direct("LOG_SOFTMAX"),
    "ConcatV2": _concat,
    "Maximum": _on_all("MAXIMUM"),
    "Minimum": _on_all("MINIMUM"),
    "Pad": _direct("PAD", roles=("paddings",)),
    "PadV2": _pad_with_value,
    "MirrorPad": _mirror_pad,
    "SelectV2": _select,
    "Mask": _mask,
    "MaxPool": _pool("MAX_POOL_2D"),
    "AvgPool": _pool("AVERAGE_POOL_2D"),
    "ResizeBilinear": _resize("RESIZE_BILINEAR", "ResizeBilinear"),
    "ResizeNearestNeighbor": _resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "DepthToSpace": _direct("DEPTH_TO_SPACE", "DepthToSpace", blockSize="block_size"),
    "SpaceToDepth": _direct("SPACE_TO_DEPTH", "SpaceToDepth", blockSize="block_size"),
    "Transpose": _direct("TRANSPOSE", roles=("order",)),
    "Slice": _direct("SLICE", roles=("begin", "size")),
    "StridedSlice": _strided_slice,
    "GatherV2": _gather,
    "Tile": _direct("TILE", roles=("repeats",)),
    "BroadcastTo": _direct("BROADCAST_TO", roles=("shape",)),
    "ReverseV2": _reverse,
    **dict.fromkeys(("Reshape", "Squeeze", "ExpandDims"), _reshape),
    **dict.fromkeys(("StopGradient", "CustomGradient", "TrainingOnly", "Passthrough"), _alias),
    "Cast": _cast,
    "ArgMax": _arg("ARG_MAX", "ArgMax"),
    "ArgMin": _arg("ARG_MIN", "ArgMin"),
    "Equal": _on_all("EQUAL"),
    "NotEqual": _on_all("NOT_EQUAL"),
    "Less": _on_all("LESS"),
    "LessEqual": _on_all("LESS_EQUAL"),
    "Greater": _on_all("GREATER"),
    "GreaterEqual": _on_all("GREATER_EQUAL"),
    "LogicalAnd": _on_all("LOGICAL_AND"),
    "LogicalOr": _on_all("LOGICAL_OR"),
    "LogicalNot": _on_all("LOGICAL_NOT"),
}
