"""The ONNX nodes of the operators that work along axes: reductions and normalizations.

`operators.ROWS` names these functions.
"""

from collections.abc import Sequence

from kqat.formats.deployed.content import Operator
from kqat.formats.onnx.pointwise import inverse_root
from kqat.formats.onnx.writer import Order, Writer, channels_first, held_as, working_type

_AXES_AS_OPERAND = 18  # from this opset, every reduction takes its axes as an operand
_REDUCTIONS = {"Mean": "Mean", "Sum": "Sum", "Max": "Max", "Min": "Min", "All": "Min", "Any": "Max"}


def _reduced(w: Writer, kind: str, name: str, axes: Sequence[int], keeps: bool) -> str:
    if kind == "ReduceSum" or w.opset >= _AXES_AS_OPERAND:
        return w.node(kind, [name, w.integers("axes", axes)], keepdims=keeps)
    return w.node(kind, [name], axes=axes, keepdims=keeps)


def _orders(w: Writer, op: Operator) -> tuple[Order, list[int], bool, Order]:
    """Translate a reduction's axes to the layout in which its operand is stored.

    Returns:
        That layout, the reduced axes in it, whether the result keeps them, and the result's layout.
    """
    x, axes = op.tensors[0], op.options["axes"]
    order, keeps = w.order_of(x), len(x.shape) == len(op.outputs[0].shape)
    left = [axis for axis in order if keeps or axis not in axes]
    return order, sorted(map(order.index, set(axes))), keeps, tuple(map(sorted(left).index, left))


def reduction(w: Writer, op: Operator) -> None:
    """Write a mean, sum, maximum or minimum. All and Any are the last two, on integers."""
    (x, y), (order, axes, keeps, result_order) = op.tensors, _orders(w, op)
    name, rank = w.read_as(x, working_type(x), order), len(x.shape)
    is_over_image = rank > 2 and order == channels_first(rank) and axes == list(range(2, rank))
    if op.kind == "Mean" and is_over_image:
        name = w.node("GlobalAveragePool", [name])  # which has an integer kernel
        name = name if keeps else w.node("Flatten", [w.rounded(name, y)])
    elif axes:
        name = _reduced(w, f"Reduce{_REDUCTIONS[op.kind]}", name, axes, keeps)
    w.finish(op, w.cast(name, working_type(x), held_as(y)), result_order)


def position(w: Writer, op: Operator) -> None:
    """Write an ArgMax or an ArgMin."""
    (x, y), (order, (axis,), _, result_order) = op.tensors, _orders(w, op)
    index = w.node(op.kind, [w.read_as(x, working_type(x), order)], axis=axis, keepdims=0)
    w.put(y, w.cast(index, "int64", y.dtype), result_order)


def top_k(w: Writer, op: Operator) -> None:
    """Write the indices of the `k` greatest values on the last axis."""
    x, y = op.tensors
    operands = [w.read_as(x, working_type(x)), w.integers("count", [op.options["k"]])]
    values, indices = w.name("greatest"), w.name("indices")
    w.node("TopK", operands, [values, indices])
    w.put(y, w.cast(indices, "int64", y.dtype))


def softmax(w: Writer, op: Operator) -> None:
    """Write a Softmax or a LogSoftmax over the last axis."""
    w.finish(op, w.node(op.kind, [w.read(op.tensors[0])], axis=-1))


def unit_vector(w: Writer, op: Operator) -> None:
    """Write an L2 normalization over the last axis."""
    x = w.read(op.tensors[0])
    energy = _reduced(w, "ReduceSumSquare", x, [-1], True)
    w.finish(op, w.node("Mul", [x, inverse_root(w, energy, op.options["epsilon"])]))


def inverse_deviation(w: Writer, op: Operator) -> None:
    """Write a normalization's factor, `1 / sqrt(gain * sum(x**2) + epsilon)`, within its bounds."""
    options, (order, axes, keeps, result_order) = op.options, _orders(w, op)
    energy = _reduced(w, "ReduceSumSquare", w.read(op.tensors[0], order), axes, keeps)
    variance = w.node("Mul", [energy, w.array("gain", options["gain"])])
    variance = w.node("Add", [variance, w.array("epsilon", options["epsilon"])])
    least = max(options["least"], options["greatest"] ** -2)
    w.finish(op, inverse_root(w, variance, least), result_order)
