"""Making decisions on values that nothing has rounded yet.

A decision is a comparison, or a cast to integers. Rounding turns the category 3 into 2.996 and a
quiet frame into zeros, and no finer grid prevents that. So a decision on a model's input, or on a
float layer's result, reads that tensor itself. If slices, reshapes or concatenations come between,
they are applied to the decision's results instead.

`simplify.py` calls this pass, and `placement.py` lets the decisions bypass the tensor's grid.
"""

import math
from collections.abc import Collection, Hashable

import numpy as np

from kqat.convert.passes.masks import PICKING
from kqat.convert.passes.support import holds_ids
from kqat.core import compat
from kqat.ir import Alone, Graph, Node, constant, with_constant

# These only move values, so a decision can be made before them just as well as after.
MOVING = (*PICKING, "ReverseV2", "ConcatV2", "GatherV2")
_EQUALITIES = ("Equal", "NotEqual")
_IDS = ("int16", "int32", "int64")
# For a comparison of integers with a real limit, the whole limit that gives the same results.
_WHOLE_LIMIT = {
    **dict.fromkeys(("Greater", "LessEqual"), math.floor),
    **dict.fromkeys(("GreaterEqual", "Less"), math.ceil),
    **dict.fromkeys(_EQUALITIES, lambda limit: int(limit) if limit.is_integer() else None),
}
_MOST_LIMITS = 64  # a comparison's limits are saved in its layer's configuration
_PADDING = (
    "looks for a value that no grid is sure to hold: mask the model's input itself, or pad with "
    "zeros and use mask_value=0"
)


def decide_before_rounding(graph: Graph, candidates: Collection[Node]) -> Graph:
    """Move each decision to an unrounded tensor, if it reads only values of such tensors.

    Args:
        graph: The graph. Its nodes are changed in place.
        candidates: The nodes that may be moved. Each that is gets `reads_unrounded`.
    """
    decider = _Decider(graph)
    graph = graph.rewrite(lambda node, _: decider.move(node) if node in candidates else None)
    return graph.rewrite(_any_but_zero).rewrite(_zero_by_thresholds)


def port_needs(decisions: Collection[Node]) -> dict[str, object]:
    """Say what the decisions on one input require of the file's port for that input.

    Integer codes can be compared with thresholds, and the data later tells whether they are fine
    enough. They are no use for a cast, or for a test of equality with any value but zero.

    Returns:
        Attributes for the input's "Quantize" node: "needs_floats", or the thresholds as "tests".
    """
    if any(not node.record.is_threshold for node in decisions):
        return {"needs_floats": True}
    tests = [
        {"op": x.op, "limits": x.inputs[1].payload.tolist(), "frame_axes": list(x.frame_axes)}
        for x in decisions
    ]
    return {"tests": tests} if tests else {}


class _Decider:
    """Moves decisions upstream. Like decisions on several columns of an input share an operator."""

    def __init__(self, graph: Graph) -> None:
        readers = graph.readers()
        self._ids = {node for node in graph.inputs if holds_ids(node, readers[node])}
        self._made: dict[Hashable, Node] = {}

    def move(self, node: Node) -> Node | None:
        """Return the node's replacement, if it is a decision that can precede all rounding."""
        if node.op in _EQUALITIES and (pair := with_constant(node)):
            node.inputs = list(pair)
        if node.is_float or not node.inputs or node.inputs[0] in self._ids:
            return None
        x = node.inputs[0]
        if node.op == "Cast" and x.is_float and node.dtype == "bool":
            return self._decide_on(node.becomes("NotEqual", [x, constant(0.0)]), x)
        if node.op == "Cast" and x.is_float and node.dtype in _IDS:
            return self._decide_on(node, x)
        if node.op not in _WHOLE_LIMIT or not x.is_float or node.inputs[1].op != "Const":
            return None
        if node.inputs[1].scalar is not None and node.shape == x.shape:
            return self._decide_on(node, x)
        is_few = node.inputs[1].payload.size <= _MOST_LIMITS
        return node.but(reads_unrounded=True) if is_few and _is_unrounded(x) else None

    def _decide_on(self, decision: Node, x: Node) -> Node | None:
        """Build the decision's results for the values of `x`. None if those values are rounded."""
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
            return self._decide_on(decision, pair[0]) if pair and pair[1].scalar else None
        if x.op == "TrainingOnly" and _is_dropout(x.payload) and decision.op == "NotEqual":
            # Padding is what the data says, whichever of a frame's values training drops.
            return self._decide_on(decision, x.inputs[0])
        if x.op not in MOVING:
            return None
        operands = list(x.inputs)
        for position in x.data_positions:
            if (results := self._decide_on(decision, operands[position])) is None:
                return None
            operands[position] = results
        return x.but(inputs=operands, dtype=decision.dtype, scope=decision.scope)


def _is_unrounded(x: Node) -> bool:
    """Whether the tensor exists as floats: it is an input, or a float layer's result."""
    return x.op == "Input" or (x.op == "Item" and not x.inputs[0].is_part)


def _is_dropout(layer: compat.Layer) -> bool:
    return isinstance(layer, compat.keras_of(layer).layers.Dropout)


def _on_integers(decision: Node, x: Node) -> Node | None:
    """Make the decision directly on the integers `x`, which the model had cast to floats."""
    if decision.op == "Cast":
        return x if x.dtype == decision.dtype else decision.but(inputs=[x], shape=x.shape)
    limit = decision.inputs[1].scalar
    is_held = limit is not None and abs(limit) < np.iinfo(x.dtype).max
    whole = _WHOLE_LIMIT[decision.op](limit) if is_held else None
    if whole is None:
        return None
    return decision.but(inputs=[x, constant(whole, x.dtype)], shape=x.shape)


def _any_but_zero(node: Node, alone: Alone) -> Node | None:
    """Rewrite a `Masking` layer's mask, which is true for frames that have any value but zero.

    A mask value other than zero is refused, unless the test reads unrounded values.
    """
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
    """Rewrite `x == 0` and `x != 0` on unrounded values as thresholds, which need no float port."""
    if not (node.reads_unrounded and node.op in _EQUALITIES and node.inputs[1].scalar == 0):
        return None
    differs = _either_side(node)
    is_zero = differs.becomes("LogicalNot", [differs])
    return differs if node.op == "NotEqual" else is_zero


def _either_side(test: Node) -> Node:
    """Write `x != 0` as `x > 0 or x < 0`. That also works on codes, as zero is on every grid."""
    sides = [test.becomes(op, list(test.inputs)) for op in ("Greater", "Less")]
    return test.becomes("LogicalOr", sides).but(reads_unrounded=False)
