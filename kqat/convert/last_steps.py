"""The steps that turn real values into a model's decisions: indices, flags and whole numbers."""

import numpy as np

from kqat.convert.support import holds_ids
from kqat.ir.node import Alone, Graph, Node, constant, post_order

_MIRRORED = {
    "Less": "Greater",
    "LessEqual": "GreaterEqual",
    "Greater": "Less",
    "GreaterEqual": "LessEqual",
}
_PADDING = "looks for a value that no grid is sure to hold: pad with zeros, and use mask_value=0"


def drop_zero_guard(node: Node, alone: Alone) -> Node | None:
    """Keras 3 moves -0.0 below 0.0 before an argmax, by less than any grid can hold."""
    if node.op != "SelectV2" or node.inputs[0].op != "LogicalAnd":
        return None
    (condition, tiny, x), is_zero = node.inputs, node.inputs[0].inputs[0]
    if tiny.scalar is None or abs(tiny.scalar) > np.finfo(np.float32).tiny:
        return None
    tests_zero = is_zero.op == "Equal" and is_zero.inputs[0] is x and is_zero.inputs[1].scalar == 0
    return x if tests_zero and condition.shape == x.shape else None


def drop_detour(node: Node, alone: Alone) -> Node | None:
    """Keras 3 casts indices to int64, which microcontrollers lack, only for them to come back."""
    if node.op != "Cast" or node.inputs[0].op != "Cast" or node.inputs[0].dtype != "int64":
        return None
    x = node.inputs[0].inputs[0]
    return x if x.dtype == node.dtype == "int32" else None


def against_constants(node: Node, alone: Alone) -> Node | None:
    """A comparison of real values, with constants as its second operand."""
    if node.op not in _MIRRORED or not node.inputs[0].is_float:
        return None
    a, b = node.inputs
    if b.inline:
        return None
    if a.inline:
        return node.becomes(_MIRRORED[node.op], [b, a])
    difference = node.becomes("Sub", [a, b]).but(dtype="float32")
    return node.becomes(node.op, [difference, constant(0.0)])


def any_but_zero(node: Node, alone: Alone) -> Node | None:
    """A `Masking` layer's mask, by two thresholds. Zero is the one value on every grid."""
    test = node.inputs[0] if node.op == "Any" else None
    if test is None or test.op != "NotEqual" or not test.inputs[0].is_float:
        return None
    if test.inputs[1].scalar != 0:
        return test.becomes("Refused", test.inputs[:1], reason=_PADDING).but(shape=node.shape)
    sides = [test.becomes(op, list(test.inputs)) for op in ("Greater", "Less")]
    return node.but(inputs=[test.becomes("LogicalOr", sides), *node.inputs[1:]])


def tabulate_casts(graph: Graph) -> Graph:
    """A cast of real values to integers becomes a table, together with a table before it.

    A grid between a `round` and its cast would put whole numbers just below themselves.
    """
    nodes, readers = graph.nodes(), graph.readers()
    indices = [node.inputs[1] for node in nodes if node.op == "GatherV2"]
    # A grid holds too few ids, so a cast that makes them stays, and is refused.
    ids = set(post_order(indices, lambda node: [] if node.is_float else node.inputs))
    for node in nodes:
        if node.op != "Cast" or node.inline or node.is_float or node in ids:
            continue
        (x,) = node.inputs
        if x.is_float and not holds_ids(x, readers[x]):
            source, values = x.inputs if x.op == "Table" else (x, x)
            node.inputs = [source, node.but(inputs=[values], inline=True)]
            node.op, node.attrs = "Table", {}
    return graph
