"""The steps that turn real values into a model's decisions: indices, flags and whole numbers."""

from collections.abc import Iterable

import numpy as np

from kqat.convert.passes.support import holds_ids
from kqat.ir.node import Alone, Graph, Node, constant, post_order

_MIRRORED = {
    "Less": "Greater",
    "LessEqual": "GreaterEqual",
    "Greater": "Less",
    "GreaterEqual": "LessEqual",
}
_WHOLE = ("Round", "Rint")
_ROUNDED_IDS = (
    "takes ids or categories from computed real values, and rounding would change them: give "
    "them to the model as an input, or keep all the layers that compute them in float"
)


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
    if node.dtype != "int32":
        return None
    return node.but(inputs=[x]) if x.is_float else x if x.dtype == "int32" else None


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


def tabulate_casts(graph: Graph) -> Graph:
    """A cast of real values to integers becomes a table, together with a table before it.

    A grid between a `round` and its cast would put whole numbers just below themselves.
    """
    nodes, readers = graph.nodes(), graph.readers()
    # A grid holds too few ids. It will do for categories, if they are rounded and not cut off.
    ids = _integer_sources(node.inputs[1] for node in nodes if node.op == "GatherV2")
    categories = _integer_sources(node for node in nodes if node.op in ("Equal", "NotEqual"))
    for node in nodes:
        if node.op != "Cast" or node.inline or node.is_float or node.reads_unrounded:
            continue
        (x,) = node.inputs
        if not x.is_float or holds_ids(x, readers[x]):
            continue
        source, values = x.inputs if x.op == "Table" else (x, x)
        if node in ids or (node in categories and values.op not in _WHOLE):
            node.op, node.attrs = "Refused", {"reason": _ROUNDED_IDS}
        else:
            node.inputs = [source, node.but(inputs=[values], inline=True)]
            node.op, node.attrs = "Table", {}
    return graph


def _integer_sources(nodes: Iterable[Node]) -> set[Node]:
    """The nodes and all the integers that they are computed from, as far as any real values."""
    return set(post_order(nodes, lambda node: [] if node.is_float else node.inputs))
