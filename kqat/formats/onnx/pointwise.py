"""The ONNX nodes of the elementwise operators.

`pointwise` does what they share: layouts, types and rounding. `FORMULAS` has the nodes of each.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.onnx.writer import Writer, held_as, working_type

# Adds the nodes of one operator. It takes the writer, the names of the operands and the operator's
# options, and returns the name of the result.
Formula = Callable[..., str]
_WITH_GELU = 20  # the first opset with a Gelu node
# The operators that take their operands in the types that they have.
_AS_STORED = ("Cast", "Quantize", "LogicalAnd", "LogicalOr", "LogicalNot")
_SELECTIONS = ("Select", "SelectV2")


def _node(kind: str) -> Formula:
    """Make the formula of an operator that is a single ONNX node with no attributes."""
    return lambda w, *operands, **_: w.node(kind, operands)


def _with(w: Writer, kind: str, x: str, value: float) -> str:
    """Add a node whose second operand is a float constant."""
    return w.node(kind, [x, w.array("constant", value)])


def _clip(w: Writer, x: str, low: float | None, high: float | None, **_: Any) -> str:
    if (low, high) == (0, None):
        return w.node("Relu", [x])
    limits = ["" if end is None else w.array("limit", end) for end in (low, high)]
    return w.node("Clip", [x, *limits])


def _gelu(w: Writer, x: str, approximate: bool, **_: Any) -> str:
    """Write GELU (Hendrycks and Gimpel, 2016, arXiv:1606.08415), exactly or in its tanh form."""
    if w.opset >= _WITH_GELU:
        return w.node("Gelu", [x], approximate="tanh" if approximate else "none")
    if approximate:
        cubic = w.node("Add", [x, _with(w, "Mul", _with(w, "Pow", x, 3), 0.044715)])
        curve = w.node("Tanh", [_with(w, "Mul", cubic, math.sqrt(2 / math.pi))])
    else:
        curve = w.node("Erf", [_with(w, "Div", x, math.sqrt(2))])
    return _with(w, "Mul", w.node("Mul", [x, _with(w, "Add", curve, 1)]), 0.5)


def inverse_root(w: Writer, x: str, least: float = 0.0, **_: Any) -> str:
    """Write `1 / sqrt(max(x, least))`, and return its name. A `least` of 0 adds no clamp."""
    return w.node("Reciprocal", [w.node("Sqrt", [_clip(w, x, least, None) if least else x])])


def _square(w: Writer, x: str, **_: Any) -> str:
    return w.node("Mul", [x, x])


def _safe_division(w: Writer, x: str, y: str, **_: Any) -> str:
    zero = w.array("zero", 0)
    return w.node("Where", [w.node("Equal", [y, zero]), zero, w.node("Div", [x, y])])


def _floor_division(w: Writer, x: str, y: str, is_real: bool = False, **_: Any) -> str:
    """ONNX's Div rounds integers toward zero, so the remainder is taken off first."""
    if is_real:
        return w.node("Floor", [w.node("Div", [x, y])])
    return w.node("Div", [w.node("Sub", [x, w.node("Mod", [x, y])]), y])


def _remainder(w: Writer, x: str, y: str, is_real: bool = False, **_: Any) -> str:
    if not is_real:
        return w.node("Mod", [x, y])
    return w.node("Sub", [x, w.node("Mul", [_floor_division(w, x, y, True), y])])


def _is_finite(w: Writer, x: str, **_: Any) -> str:
    return _with(w, "Less", w.node("Abs", [x]), math.inf)


def _table(w: Writer, x: str, entries: Tensor, scale: float, first: int, **_: Any) -> str:
    """Look up each value in `entries`, which start at the grid point `first * scale`."""
    position = w.node("Round", [_with(w, "Sub", _with(w, "Div", x, scale), first)])
    index = w.cast(position, "float32", "int32")
    dtype = "float32" if entries.scale is not None else entries.dtype
    return w.node("Gather", [w.array("table", entries.real(entries.array()), dtype), index])


# The operators that have the same name in TensorFlow and in ONNX.
_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Equal Erf Exp Floor Greater Less Log "
    "Mul Neg Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub "
    "Tan Tanh"
)
_RENAMED = {
    "AddV2": "Add",
    "RealDiv": "Div",
    "Maximum": "Max",
    "Minimum": "Min",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
    "SelectV2": "Where",
    "IsNan": "IsNaN",
    "IsInf": "IsInf",
    "Select": "Where",
    "Rint": "Round",
}
# TensorFlow's elementwise operators that need no attributes. A float layer may use any of them.
ON_FLOATS: dict[str, Formula] = {
    **{kind: _node(kind) for kind in _SAME_NAME.split()},
    **{ours: _node(theirs) for ours, theirs in _RENAMED.items()},
    "Cast": lambda w, x, **_: x,
    "NotEqual": lambda w, x, y, **_: w.node("Not", [w.node("Equal", [x, y])]),
    "Relu6": lambda w, x, **_: _clip(w, x, 0, 6),
    "Rsqrt": inverse_root,
    "Square": _square,
    "SquaredDifference": lambda w, x, y, **_: _square(w, w.node("Sub", [x, y])),
    "Erfc": lambda w, x, **_: w.node("Sub", [w.array("one", 1), w.node("Erf", [x])]),
    "Log1p": lambda w, x, **_: w.node("Log", [_with(w, "Add", x, 1)]),
    "Expm1": lambda w, x, **_: _with(w, "Sub", w.node("Exp", [x]), 1),
    "DivNoNan": _safe_division,
    "FloorDiv": _floor_division,
    "FloorMod": _remainder,
    "IsFinite": _is_finite,
}
# Every elementwise operator, including kqat's own.
FORMULAS: dict[str, Formula] = {
    **ON_FLOATS,
    "Quantize": ON_FLOATS["Cast"],
    "Fence": lambda w, x, **_: w.fenced(x),
    "Clamp": _clip,
    "Prelu": _node("PRelu"),
    "LeakyRelu": lambda w, x, alpha, **_: w.node("LeakyRelu", [x], alpha=float(alpha)),
    "HardSwish": lambda w, x, **_: w.node("Mul", [x, w.node("HardSigmoid", [x], alpha=1 / 6)]),
    "Gelu": _gelu,
    "Table": _table,
}


def pointwise(w: Writer, op: Operator) -> None:
    """Write an elementwise operator, in the layout that its largest operand has.

    ONNX needs operands of one type, so they are cast to a common one. The condition of a SelectV2
    stays boolean.
    """
    operands, y = op.tensors[:-1], op.outputs[0]
    order, conditions = w.order_of(*operands), int(op.kind in _SELECTIONS)
    names = [w.read(x, order) for x in operands]
    dtype = held_as(operands[-1])
    if op.kind not in _AS_STORED:
        common = np.result_type(*map(working_type, operands[conditions:])).name
        dtype = "float32" if common == "float64" else common
        for place, x in enumerate(operands[conditions:], conditions):
            names[place] = w.cast(names[place], held_as(x), dtype)
    name = FORMULAS[op.kind](w, *names, **op.options, is_real=dtype == "float32")
    has_own_type = op.kind == "Table" or (
        y.dtype == "bool" and op.kind not in ("Cast", *_SELECTIONS)
    )
    w.finish(op, name if has_own_type else w.cast(name, dtype, held_as(y)), order)
