"""The short lowerings, of operators that LiteRT has as they are or nearly so.

Each takes the view of one call of a layer, and returns the tensor of its result. The table in
`operators.py` says which lowering serves which operator, and `view.kind` is the name of that row.
`direct` and `arithmetic` make a lowering from a description.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.formats.deployed.content import FREE, Operator, Tensor
from kqat.formats.deployed.layer_view import lower_open_slice
from kqat.formats.litert.flatbuffer import type_code
from kqat.formats.litert.lowerings.builder import NO_GRID
from kqat.formats.litert.lowerings.embeddings import scaled_rows
from kqat.formats.litert.lowerings.layer_view import LayerView

Lowering = Callable[[LayerView], Tensor]


def direct(*roles: str, **options: str) -> Lowering:
    """Make the lowering of an operator on one tensor, which LiteRT has just as it is.

    Args:
        *roles: A name for each of the integer operands that follow the tensor, such as "axes".
        **options: For each option in LiteRT's schema, the call's attribute that holds its value.
    """

    def lower(view: LayerView) -> Tensor:
        operands = [view.tensor(0), *(view.sizes(i, role) for i, role in enumerate(roles, 1))]
        values = {field: view.attrs[attr] for field, attr in options.items()}
        return view.clamped(lambda y, _: view.builder.add(view.kind, operands, y, **values))

    return lower


reduction = direct("axes", keepDims="keep_dims")
resize = direct("size", alignCorners="align_corners", halfPixelCenters="half_pixel_centers")


def on_all(view: LayerView) -> Tensor:
    """Lower an operator that has no options, on all the call's operands as they are."""
    return view.builder.add(view.kind, view.alike(range(view.count)), view.output)


def comparison(view: LayerView) -> Tensor:
    """Lower an inequality. Real values are compared with a constant by their codes.

    The codes are in the order of the values, so the threshold becomes a code too.
    """
    b, x = view.builder, view.computed(0)
    if x is None or x.scale is None:
        return integer_comparison(view)
    stored = np.iinfo(x.dtype)
    values = x.real(np.arange(stored.min, stored.max + 1))
    side: Any = "right" if view.kind in ("GREATER", "LESS_EQUAL") else "left"
    first_above = stored.min + np.searchsorted(values, np.float32(view.value(1)), side)
    threshold = b.constant("threshold", first_above - 1 if side == "right" else first_above)
    return b.add(view.kind, [b.plain_codes(x), threshold], view.output)


def integer_comparison(view: LayerView) -> Tensor:
    """Lower a comparison of plain integers.

    The kernels take integers of one or two bytes for codes, and would look for their grid. So those
    are cast to int32 first.
    """
    b, operands = view.builder, view.alike(range(2))
    if operands[0].dtype in ("int8", "uint8", "int16"):
        operands = [
            b.add("CAST", [x], b.like(x, "integers", dtype="int32", **NO_GRID))
            if (x := view.computed(index))
            else view.tensor(index, "int32")
            for index in range(2)
        ]
    return b.add(view.kind, operands, view.output)


def division(view: LayerView) -> Tensor:
    """Lower `//` or `%` on integers. TFLite Micro has them only for floats, exact up to 2**24."""
    b, operands = view.builder, view.alike(range(2))
    dtype = "int32" if b.device.has_int64 else "float32"
    if operands[0].dtype == dtype or (operands[0].dtype, view.kind) == ("int64", "FLOOR_MOD"):
        return b.add(view.kind, operands, view.output)
    converted = [
        x.with_values(x.array(), dtype)
        if x.data
        else b.add("CAST", [x], b.like(x, "operand", dtype=dtype))
        for x in operands
    ]
    result = b.add(view.kind, converted, b.like(view.output, "result", dtype=dtype))
    return b.add("CAST", [result], view.output)


def arithmetic(**options: Any) -> Lowering:
    """Make the lowering of an operator on two tensors, with these options and a fused clamp."""

    def lower(view: LayerView) -> Tensor:
        operands = view.alike(range(2))

        def emit(y: Tensor, fused: int) -> None:
            view.builder.add(view.kind, operands, y, fusedActivationFunction=fused, **options)

        return view.clamped(emit, view.call.site.clamp)

    return lower


def matmul(view: LayerView) -> Tensor:
    options = {"adjX": view.attrs["adj_x"], "adjY": view.attrs["adj_y"]}
    operands = [view.tensor(0), view.tensor(1)]
    return view.builder.add("BATCH_MATMUL", operands, view.output, **options)


def concatenation(view: LayerView) -> Tensor:
    operands, axis = view.alike(range(view.count - 1)), view.value(-1) % len(view.output.shape)
    return view.builder.concatenate(operands, axis, view.output)


def pool(view: LayerView) -> Tensor:
    """Lower a 2-D pool. TensorFlow gives its window and strides for all four axes."""
    (_, height, width, _), strides = view.attrs["ksize"], view.attrs["strides"]
    window = {"filterHeight": height, "filterWidth": width}
    steps = {"strideH": strides[1], "strideW": strides[2]}
    x, padding = view.tensor(0), getattr(schema.Padding, view.attrs["padding"])
    return view.builder.add(view.kind, [x], view.output, padding=padding, **window, **steps)


def position(view: LayerView) -> Tensor:
    """Lower an arg-max or an arg-min."""
    b, x = view.builder, view.tensor(0)
    if x.dtype == "int16":  # the kernel takes no int16, but codes are in the order of their values
        x = b.plain_codes(x)
    operands = [x, view.sizes(1, "axis")]
    return b.add(view.kind, operands, view.output, outputType=type_code(view.output.dtype))


def top_k(view: LayerView) -> Tensor:
    """Lower the indices of a top-k. TOPK_V2's values are left unread, as a GatherV2 gives those."""
    b, x, indices = view.builder, view.tensor(0), view.output
    values = b.like(x, "greatest", shape=indices.shape, signature=indices.signature)
    operands: list[Tensor | None] = [x, b.constant("count", view.attrs["k"])]
    b.graph.operators.append(Operator(view.kind, operands, [values, indices], layer=b.layer))
    return indices


def pad_with_value(view: LayerView) -> Tensor:
    operands = [view.tensor(0), view.sizes(1, "paddings"), view.tensor(2)]
    return view.builder.add("PADV2", operands, view.output)


def mirror_pad(view: LayerView) -> Tensor:
    mode = getattr(schema.MirrorPadMode, view.attrs["mode"])
    operands = [view.tensor(0), view.sizes(1, "paddings")]
    return view.builder.add("MIRROR_PAD", operands, view.output, mode=mode)


def mask(view: LayerView) -> Tensor:
    """Lower a mask on logits: where the second operand is false, the result is the lowest code."""
    lowest = view.builder.codes_like(view.output, "masked", [np.iinfo(view.output.dtype).min])
    return view.builder.add("SELECT_V2", [view.tensor(1), view.tensor(0), lowest], view.output)


def select(view: LayerView) -> Tensor:
    return view.builder.add("SELECT_V2", [view.tensor(0), *view.alike(range(1, 3))], view.output)


def gather(view: LayerView) -> Tensor:
    """Lower a lookup. `embeddings.py` handles a table that has a scale for each row."""
    if view.call.site.table_bits:
        return scaled_rows(view)
    x = view.tensor(0)
    options = {"axis": view.value(2) % len(x.shape), "batchDims": view.attrs.get("batch_dims", 0)}
    return view.builder.add("GATHER", [x, view.tensor(1)], view.output, **options)


def reverse(view: LayerView) -> Tensor:
    """Lower a reversal, with one operator for each axis."""
    b, x, axes = view.builder, view.tensor(0), view.value(1)
    for count, axis in enumerate(axes, 1):
        y = view.output if count == len(axes) else b.like(x, "reversed")
        x = b.add("REVERSE_V2", [x, b.constant("axis", [axis % len(x.shape)])], y)
    return x


def strided_slice(view: LayerView) -> Tensor:
    """Lower a strided slice with one plain range for each axis, which every runtime understands.

    A RESHAPE then adds or drops any axes of size 1.
    """
    if view.has_open_slice:
        return lower_open_slice(view)
    b, x, output = view.builder, view.tensor(0), view.output
    kept = view.spans()
    spans = [range(x.shape[axis]) if span is None else span for axis, span in enumerate(kept)]
    sizes = [x.open_shape[axis] if span is None else len(span) for axis, span in enumerate(kept)]
    to_the_end = sum(1 << axis for axis, span in enumerate(kept) if span is None or span.stop < 0)
    shape, signature = tuple(map(len, spans)), tuple(sizes) if FREE in sizes else None
    y = output if shape == output.shape else b.like(x, "sliced", shape=shape, signature=signature)
    operands = [b.constant(f, [getattr(s, f) for s in spans]) for f in ("start", "stop", "step")]
    b.add("STRIDED_SLICE", [x, *operands], y, endMask=to_the_end)
    return y if y is output else b.reshape(y, output)
