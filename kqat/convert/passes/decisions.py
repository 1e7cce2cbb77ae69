"""Comparisons and casts to integers, made on values that nothing has rounded yet.

Rounding turns the category 3 into 2.996 and a quiet frame into zeros, and no finer grid mends
that. So a decision on a model's input, or on a float layer's result, reads that tensor itself.
Where slices, reshapes or concatenations come between, they move the decision's results instead.
"""

import math
from collections.abc import Collection, Hashable

import numpy as np

from kqat.convert.passes.support import holds_ids
from kqat.core import compat
from kqat.ir.node import Alone, Graph, Node, constant, with_constant

_MOVING = (
    *("Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "Slice"),
    *("Tile", "BroadcastTo", "ReverseV2", "ConcatV2", "GatherV2"),
)
_EQUALITIES = ("Equal", "NotEqual")
_IDS = ("int16", "int32", "int64")
# For a comparison of integers with a real limit, the whole limit that gives the same results.
_WHOLE_LIMIT = {
    **dict.fromkeys(("Greater", "LessEqual"), math.floor),
    **dict.fromkeys(("GreaterEqual", "Less"), math.ceil),
    **dict.fromkeys(_EQUALITIES, lambda limit: int(limit) if limit.is_integer() else None),
}
_MOST_LIMITS = 64  # they are saved in a layer's configuration
_PADDING = (
    "looks for a value that no grid is sure to hold: mask the model's input itself, or pad with "
    "zeros and use mask_value=0"
)


def decide_before_rounding(graph: Graph, candidates: Collection[Node]) -> Graph:
    """Move each decision among `candidates` to an unrounded tensor, if it reads only such values.

    The moved ones have `reads_unrounded` set.
    """
    decider = _Decider(graph)
    graph = graph.rewrite(lambda node, _: decider.moved(node) if node in candidates else None)
    return graph.rewrite(_any_but_zero).rewrite(_zero_by_thresholds)


def port_needs(decisions: Collection[Node]) -> dict[str, object]:
    """What these decisions on an input ask of the file's port, as attributes of its rounding.

    Integer codes can be compared with thresholds, so the data tells whether they will do for
    those. They are no use for a cast, or a test for any value but zero.
    """
    if any(not node.record.is_threshold for node in decisions):
        return {"needs_floats": True}
    tests = [
        {"op": x.op, "limits": x.inputs[1].payload.tolist(), "frame_axes": list(x.frame_axes)}
        for x in decisions
    ]
    return {"tests": tests} if tests else {}


class _Decider:
    """Moves decisions. Those on several columns of one input share one operator."""

    def __init__(self, graph: Graph) -> None:
        readers = graph.readers()
        self._ids = {node for node in graph.inputs if holds_ids(node, readers[node])}
        self._made: dict[Hashable, Node] = {}

    def moved(self, node: Node) -> Node | None:
        """What stands for the node, if it is a decision that can be made before any rounding."""
        if node.op in _EQUALITIES and (pair := with_constant(node)):
            node.inputs = list(pair)
        if node.is_float or not node.inputs or node.inputs[0] in self._ids:
            return None
        x = node.inputs[0]
        if node.op == "Cast" and x.is_float and node.dtype == "bool":
            return self._on(node.becomes("NotEqual", [x, constant(0.0)]), x)
        if node.op == "Cast" and x.is_float and node.dtype in _IDS:
            return self._on(node, x)
        if node.op not in _WHOLE_LIMIT or not x.is_float or node.inputs[1].op != "Const":
            return None
        if node.inputs[1].scalar is not None and node.shape == x.shape:
            return self._on(node, x)
        is_few = node.inputs[1].payload.size <= _MOST_LIMITS
        return node.but(reads_unrounded=True) if is_few and _is_unrounded(x) else None

    def _on(self, decision: Node, x: Node) -> Node | None:
        """The decision's results for the values of `x`. None if those are rounded."""
        limits = decision.inputs[1:]
        if _is_unrounded(x):
            key = (x, decision.op, decision.dtype, *(limit.scalar for limit in limits))
            exact = decision.but(inputs=[x, *limits], shape=x.shape, reads_unrounded=True)
            return self._made.setdefault(key, exact)
        if x.inline:
            return None
        if x.op == "Quantize" and x.inputs[0].dtype in _IDS:
            return _on_integers(decision, x.inputs[0])
        if x.op == "Mul" and decision.op in _EQUALITIES and limits[0].scalar == 0:
            pair = with_constant(x)
            return self._on(decision, pair[0]) if pair and pair[1].scalar else None
        if x.op == "TrainingOnly" and _is_dropout(x.payload) and decision.op == "NotEqual":
            # Padding is what the data says, whichever of a frame's values training drops.
            return self._on(decision, x.inputs[0])
        if x.op not in _MOVING:
            return None
        operands = list(x.inputs)
        for position in x.data_positions:
            if (results := self._on(decision, operands[position])) is None:
                return None
            operands[position] = results
        return x.but(inputs=operands, dtype=decision.dtype, scope=decision.scope)


def _is_unrounded(x: Node) -> bool:
    return x.op == "Input" or (x.op == "Item" and "is_part" not in x.inputs[0].attrs)


def _is_dropout(layer: compat.Layer) -> bool:
    return isinstance(layer, compat.keras_of(layer).layers.Dropout)


def _on_integers(decision: Node, x: Node) -> Node | None:
    """The decision on integers that the model has cast to floats first."""
    if decision.op == "Cast":
        return x if x.dtype == decision.dtype else decision.but(inputs=[x], shape=x.shape)
    limit = decision.inputs[1].scalar
    is_held = limit is not None and abs(limit) < np.iinfo(x.dtype).max
    whole = _WHOLE_LIMIT[decision.op](limit) if is_held else None
    if whole is None:
        return None
    return decision.but(inputs=[x, constant(whole, x.dtype)], shape=x.shape)


def _any_but_zero(node: Node, alone: Alone) -> Node | None:
    """A `Masking` layer's mask, which is true for the frames that have any value but zero."""
    test = node.inputs[0] if node.op == "Any" else None
    if test is None or test.op != "NotEqual" or not test.inputs[0].is_float:
        return None
    if test.inputs[1].scalar != 0:
        refusal = test.becomes("Refused", test.inputs[:1], reason=_PADDING).but(shape=node.shape)
        return None if test.reads_unrounded else refusal
    axes = node.inputs[1].payload if node.inputs[1].op == "Const" else ()
    sides = _either_side(test.but(frame_axes=tuple(map(int, np.ravel(axes)))))
    return node.but(inputs=[sides, *node.inputs[1:]])


def _zero_by_thresholds(node: Node, alone: Alone) -> Node | None:
    if not (node.reads_unrounded and node.op in _EQUALITIES and node.inputs[1].scalar == 0):
        return None
    differs = _either_side(node)
    is_zero = differs.becomes("LogicalNot", [differs])
    return differs if node.op == "NotEqual" else is_zero


def _either_side(test: Node) -> Node:
    """`x != 0` by two thresholds, which also work on codes. Zero is the one value on every grid."""
    sides = [test.becomes(op, list(test.inputs)) for op in ("Greater", "Less")]
    return test.becomes("LogicalOr", sides).but(reads_unrounded=False)
