"""The ONNX nodes that compute an operand from open sizes, and that slice by such operands.

`deployed/open_sizes.py` states the computation in TensorFlow's operators. Its values are small,
have no grid, and keep the model's own order of axes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kqat.core import KqatError
from kqat.formats.deployed.content import Operator, Tensor, for_kinds
from kqat.formats.deployed.open_sizes import REMEDY, SizeProgram, new_axes, slice_flags
from kqat.formats.onnx.pointwise import ON_FLOATS
from kqat.formats.onnx.writer import Writer

_FAR = np.iinfo(np.int32).max  # as a slice's limit, beyond either end


class Value(NamedTuple):
    """A value's `name` in the file, and a `sample` of it, which has its type and its rank."""

    name: str
    sample: np.ndarray

    def int64(self, w: Writer) -> str:
        return w.cast(self.name, self.sample.dtype.name, "int64")


def shape_of(w: Writer, x: Tensor) -> str:
    """Add the nodes that give a tensor's shape in the model, whichever layout it is stored in."""
    stored = w.stored[x]
    shape = w.node("Shape", [stored.name])
    if stored.padding is not None:
        shape = w.node("Add", [shape, w.integers("padding", stored.padding.sum(1))])
    return w.node("Gather", [shape, w.integers("order", np.argsort(stored.order))])


def from_shape(w: Writer, op: Operator) -> None:
    """Write the integers `slope * shape[picks] + offset`."""
    picks, slope, offset = (
        w.integers(key, op.options[key]) for key in ("picks", "slope", "offset")
    )
    sizes = w.node("Gather", [shape_of(w, op.tensors[0]), picks])
    w.put(op.outputs[0], w.node("Add", [w.node("Mul", [sizes, slope]), offset]))


def strided_slice(w: Writer, op: Operator) -> None:
    """Write a slice whose limits are operands, with TensorFlow's masks as its options."""
    x, *limits, y = op.tensors
    values = [Value(w.read(limit), np.zeros(limit.shape, limit.dtype)) for limit in limits]
    whole, masks = Value(w.read(x), np.zeros([1] * len(x.shape))), op.options
    w.put(y, (_strided_slice if masks else _slice)(w, None, whole, *values, **masks))


def _strided_slice(
    w: Writer, _: Any, x: Value, begin: Value, end: Value, strides: Value, **masks: int
) -> str:
    flagged = slice_flags(masks, len(begin.sample))
    is_slice = ~(flagged["new_axis_mask"] | flagged["ellipsis_mask"])
    is_index = flagged["shrink_axis_mask"] & is_slice
    spanned = flagged["ellipsis_mask"] * (x.sample.ndim - is_slice.sum())
    axes, added = np.cumsum(is_slice + spanned) - 1, new_axes(flagged, x.sample.ndim)

    def where(flags: Any, if_true: str, if_false: str) -> str:
        condition = flags if isinstance(flags, str) else w.array("flags", flags, "bool")
        return w.node("Where", [condition, if_true, if_false])

    first, steps, one = begin.int64(w), strides.int64(w), w.integers("one", 1)
    last = w.node("Mul", [w.node("Sign", [steps]), w.integers("far", _FAR)])
    starts = where(flagged["begin_mask"] & ~is_index, w.node("Neg", [last]), first)
    is_final = w.node("Equal", [first, w.integers("final", -1)])
    after_index = where(is_final, last, w.node("Add", [first, one]))
    ends = where(is_index, after_index, where(flagged["end_mask"], last, end.int64(w)))
    name, used = x.name, w.integers("used", np.flatnonzero(is_slice))
    if is_slice.any():
        starts, ends, steps = (w.node("Gather", [vector, used]) for vector in (starts, ends, steps))
        name = w.node("Slice", [name, starts, ends, w.integers("axes", axes[is_slice]), steps])
    if is_index.any():
        name = w.node("Squeeze", [name, w.integers("axes", axes[is_index])])
    return w.unsqueezed(name, added.tolist()) if added.size else name


def _slice(w: Writer, _: Any, x: Value, begin: Value, size: Value) -> str:
    first, count = begin.int64(w), size.int64(w)
    is_rest = w.node("Less", [count, w.integers("zero", 0)])
    ends = w.node("Where", [is_rest, w.integers("far", _FAR), w.node("Add", [first, count])])
    return w.node("Slice", [x.name, first, ends])


def _with_sizes(kind: str) -> Callable[..., str]:
    return lambda w, _, x, sizes, **__: w.node(kind, [x.name, sizes.int64(w)])


def _pack(w: Writer, _: Any, *parts: Value, axis: int) -> str:
    return w.node("Concat", [w.unsqueezed(part.name, [axis]) for part in parts], axis=axis)


def _concatenation(w: Writer, _: Any, *operands: Value) -> str:
    return w.node("Concat", [part.name for part in operands[:-1]], axis=int(operands[-1].sample))


def _gather(w: Writer, _: Any, x: Value, ids: Value, axis: Value, **__: Any) -> str:
    return w.node("Gather", [x.name, ids.name], axis=int(axis.sample))


def _unpack(w: Writer, _: Any, x: Value, axis: int, output: int, **__: Any) -> str:
    return w.node("Gather", [x.name, w.integers("index", output)], axis=axis)


def _product(w: Writer, result: np.ndarray, x: Value, *_: Value, **__: Any) -> str:
    """Multiply a vector of sizes out."""
    return w.node("ReduceProd", [x.name], keepdims=result.ndim)


def _squeeze(w: Writer, _: Any, x: Value, axis: Sequence[int]) -> str:
    return w.node("Squeeze", [x.name, *([w.integers("axes", axis)] if axis else [])])


def _cumulative_sum(w: Writer, _: Any, x: Value, axis: Value, **options: bool) -> str:
    flags: dict[str, Any] = {name: int(flag) for name, flag in options.items()}
    return w.node("CumSum", [x.name, axis.name], **flags)


def _band(w: Writer, result: np.ndarray, x: Value, below: Value, above: Value) -> str:
    """Keep a band about the diagonal of each matrix, as a causal mask does."""
    shape, zero, one = w.node("Shape", [x.name]), w.integers("zero", 0), w.integers("one", 1)
    sizes = (w.node("Gather", [shape, w.integers("axis", axis)]) for axis in (-2, -1))
    rows, columns = (w.node("Range", [zero, size, one]) for size in sizes)
    offsets = w.node("Sub", [columns, w.unsqueezed(rows, [1])])
    low, high = (int(n.sample) if n.sample >= 0 else _FAR for n in (below, above))
    sides = [
        w.node(kind, [offsets, w.integers("limit", n)])
        for kind, n in (("GreaterOrEqual", -low), ("LessOrEqual", high))
    ]
    kept = w.cast(w.node("And", sides), "bool", result.dtype.name)
    return w.node("And" if result.dtype == bool else "Mul", [x.name, kept])


# Each takes the writer, a sample of the result, the operands and the attributes.
_RULES: dict[str, Callable[..., str]] = {
    "Shape": lambda w, y, x, **_: w.cast(w.node("Shape", [x.name]), "int64", y.dtype.name),
    **for_kinds(
        "Cast Identity StopGradient",
        lambda w, y, x, **_: w.cast(x.name, x.sample.dtype.name, y.dtype.name),
    ),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Pack": _pack,
    "Unpack": _unpack,
    "ConcatV2": _concatenation,
    "GatherV2": _gather,
    "Prod": _product,
    "Reshape": _with_sizes("Reshape"),
    "Tile": _with_sizes("Tile"),
    "BroadcastTo": _with_sizes("Expand"),
    "Fill": lambda w, _, sizes, value: w.node("Expand", [value.name, sizes.int64(w)]),
    "ExpandDims": lambda w, _, x, axis: w.unsqueezed(x.name, axis.sample.ravel()),
    "Squeeze": _squeeze,
    "Transpose": lambda w, _, x, order: w.node("Transpose", [x.name], perm=order.sample.tolist()),
    "Range": lambda w, _, *limits: w.node("Range", [limit.name for limit in limits]),
    "Cumsum": _cumulative_sum,
    "MatrixBandPart": _band,
    "Einsum": lambda w, _, *xs, equation: w.node("Einsum", [x.name for x in xs], equation=equation),
}


def from_sizes(w: Writer, op: Operator) -> None:
    """Write the `SizeProgram` that is the operator's option `sizes`."""
    sizes: SizeProgram = op.options["sizes"]
    values: list[Value] = []
    for step, sample in zip(sizes.program.instructions, sizes.samples[0], strict=True):
        operands = [values[i] for i in step.operands]
        attrs = {key: x for key, x in step.attrs.items() if key not in ("DstT", "Truncate")}
        if step.op == "Input":
            name = w.cast(shape_of(w, op.tensors[step.attrs["index"]]), "int64", "int32")
        elif step.op == "Weight":
            name = w.array("constant", sample, sample.dtype.name)
        elif step.op in _RULES:
            name = _RULES[step.op](w, sample, *operands, **attrs)
        elif step.op in ON_FLOATS:
            is_real = operands[-1].sample.dtype.kind == "f"
            name = ON_FLOATS[step.op](w, *(x.name for x in operands), is_real=is_real)
        else:
            raise KqatError(
                f"Layer '{op.layer}' cannot be written to an .onnx file: it uses {step.op} on an "
                f"open size. {REMEDY}, or export to .tflite."
            )
        values.append(Value(name, sample))
    result, y = values[sizes.program.results[0]], op.outputs[0]
    w.put(y, w.cast(result.name, result.sample.dtype.name, y.dtype))
