"""Rewriting the steps that turn real values into indices, flags and whole numbers.

These are an argmax, a comparison and a cast to integers. `simplify.py` calls `canonicalize` first
of all, and `tabulate_casts` once the lookup tables have been made.
"""

from collections.abc import Iterable

import numpy as np

from kqat.convert.passes.support import holds_ids
from kqat.ir import Alone, Graph, Node, constant, post_order

# For each comparison, the one that gives the same result with the operands swapped.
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


def canonicalize(graph: Graph) -> Graph:
    """Drop Keras's detours around an argmax, and make each comparison one with a constant."""
    graph = graph.rewrite(_drop_zero_guard).rewrite(_drop_int64_detour)
    return graph.rewrite(_compare_with_constant)


def _drop_zero_guard(node: Node, alone: Alone) -> Node | None:
    """Drop Keras 3's guard before an argmax. It moves -0.0 by less than any grid can hold."""
    if node.op != "SelectV2" or node.inputs[0].op != "LogicalAnd":
        return None
    (condition, tiny, x), is_zero = node.inputs, node.inputs[0].inputs[0]
    if tiny.scalar is None or abs(tiny.scalar) > np.finfo(np.float32).tiny:
        return None
    tests_zero = is_zero.op == "Equal" and is_zero.inputs[0] is x and is_zero.inputs[1].scalar == 0
    return x if tests_zero and condition.shape == x.shape else None


def _drop_int64_detour(node: Node, alone: Alone) -> Node | None:
    """Drop Keras 3's cast of indices to int64 and back, since microcontrollers lack that type."""
    inner = node.inputs[0] if node.op == "Cast" and node.dtype == "int32" else None
    if inner is None or inner.op != "Cast" or inner.dtype != "int64":
        return None
    (x,) = inner.inputs
    if x.is_float:
        return node.but(inputs=[x])
    return x if x.dtype == "int32" else None


def _compare_with_constant(node: Node, alone: Alone) -> Node | None:
    """Give a comparison of real values a constant second operand: `a < b` becomes `a - b < 0`."""
    if node.op not in _MIRRORED or not node.inputs[0].is_float or node.inputs[1].inline:
        return None
    a, b = node.inputs
    if a.inline:
        return node.becomes(_MIRRORED[node.op], [b, a])
    difference = node.becomes("Sub", [a, b]).but(dtype="float32")
    return node.becomes(node.op, [difference, constant(0.0)])


def tabulate_casts(graph: Graph) -> Graph:
    """Make each cast of rounded real values to integers or buckets a lookup table, in place.

    A table just before the cast is merged into it. A grid between a `round` and its cast would put
    whole numbers just below themselves. A cast whose results must be exact becomes a "Refused"
    node.
    """
    nodes, readers = graph.nodes(), graph.readers()
    # A grid has too few points for ids. It will do for categories, if the model rounds those to
    # the nearest whole number, and does not just truncate them.
    ids = integer_sources(node.inputs[1] for node in nodes if node.op == "GatherV2")
    categories = integer_sources(node for node in nodes if node.op in ("Equal", "NotEqual"))
    for node in nodes:
        if (
            node.op not in ("Cast", "Bucketize")
            or node.inline
            or node.is_float
            or node.reads_unrounded
        ):
            continue
        (x,) = node.inputs
        if not x.is_float or holds_ids(x, readers[x]):
            continue
        source, values = x.inputs if x.op == "Table" else (x, x)
        is_exact = node in ids or (node in categories and values.op not in _WHOLE)
        if is_exact and node.op == "Cast":
            node.op, node.attrs = "Refused", {"reason": _ROUNDED_IDS}
        else:
            node.inputs = [source, node.but(inputs=[values], inline=True)]
            node.op, node.attrs = "Table", {}
    return graph


def integer_sources(nodes: Iterable[Node]) -> set[Node]:
    """Collect the nodes and all the integers that they are computed from, up to any real values."""
    return set(post_order(nodes, lambda node: [] if node.is_float else node.inputs))
