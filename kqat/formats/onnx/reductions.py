"""The ONNX nodes of the operators that work along axes."""

from collections.abc import Sequence

from kqat.formats.deployed.content import Operator
from kqat.formats.onnx.pointwise import cast, held_as, inverse_root, working_type
from kqat.formats.onnx.writer import Order, Writer, channels_first

_AXES_AS_OPERAND = 18  # the opset from which all reductions take them so
_REDUCTIONS = {"Mean": "Mean", "Sum": "Sum", "Max": "Max", "Min": "Min", "All": "Min", "Any": "Max"}


def _reduced(w: Writer, kind: str, name: str, axes: Sequence[int], keeps: bool) -> str:
    if kind == "ReduceSum" or w.opset >= _AXES_AS_OPERAND:
        return w.node(kind, [name, w.integers("axes", axes)], keepdims=keeps)
    return w.node(kind, [name], axes=axes, keepdims=keeps)


def _orders(w: Writer, op: Operator) -> tuple[Order, list[int], bool, Order]:
    """The operand's order, the axes in it, whether they are kept, and the result's order."""
    x, axes = op.tensors[0], op.options["axes"]
    order, keeps = w.order_of(x), len(x.shape) == len(op.outputs[0].shape)
    left = [axis for axis in order if keeps or axis not in axes]
    return order, sorted(map(order.index, set(axes))), keeps, tuple(map(sorted(left).index, left))


def reduction(w: Writer, op: Operator) -> None:
    (x, y), (order, axes, keeps, result_order) = op.tensors, _orders(w, op)
    name, rank = cast(w, w.read(x, order), held_as(x), working_type(x)), len(x.shape)
    if (
        op.kind == "Mean"
        and rank > 2
        and order == channels_first(rank)
        and axes == list(range(2, rank))
    ):
        name = w.node("GlobalAveragePool", [name])  # which has an integer kernel
        name = name if keeps else w.node("Flatten", [w.rounded(name, y)])
    elif axes:
        name = _reduced(w, f"Reduce{_REDUCTIONS[op.kind]}", name, axes, keeps)
    w.finish(op, cast(w, name, working_type(x), held_as(y)), result_order)


def position(w: Writer, op: Operator) -> None:
    (x, y), (order, (axis,), _, result_order) = op.tensors, _orders(w, op)
    name = cast(w, w.read(x, order), held_as(x), working_type(x))
    w.put(
        y, cast(w, w.node(op.kind, [name], axis=axis, keepdims=0), "int64", y.dtype), result_order
    )


def top_k(w: Writer, op: Operator) -> None:
    x, y = op.tensors
    operands = [
        cast(w, w.read(x), held_as(x), working_type(x)),
        w.integers("count", [op.options["k"]]),
    ]
    _, indices = w.several("TopK", operands, [w.name("greatest"), w.name("indices")])
    w.put(y, cast(w, indices, "int64", y.dtype))


def softmax(w: Writer, op: Operator) -> None:
    """Or its logarithm."""
    w.finish(op, w.node(op.kind, [w.read(op.inputs[0])], axis=-1))


def unit_vector(w: Writer, op: Operator) -> None:
    x = w.read(op.inputs[0])
    energy = _reduced(w, "ReduceSumSquare", x, [-1], True)
    w.finish(op, w.node("Mul", [x, inverse_root(w, energy, op.options["epsilon"])]))


def inverse_deviation(w: Writer, op: Operator) -> None:
    options, (order, axes, keeps, result_order) = op.options, _orders(w, op)
    energy = _reduced(w, "ReduceSumSquare", w.read(op.inputs[0], order), axes, keeps)
    variance = w.node("Mul", [energy, w.array("gain", options["gain"])])
    variance = w.node("Add", [variance, w.array("epsilon", options["epsilon"])])
    least = max(options["least"], options["greatest"] ** -2)
    w.finish(op, inverse_root(w, variance, least), result_order)
