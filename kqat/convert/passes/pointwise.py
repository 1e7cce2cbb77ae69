"""Recognizing activations however a model writes them, and making lookup tables of the rest.

A run of elementwise operators on one tensor is a function of one number. Sampling that function
tells whether it is a GELU or a hard-swish, which have integer kernels. A function without a kernel
becomes a lookup table. That is exact, because its quantized input has so few values. `simplify.py`
calls both passes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.ir import Graph, Node, apply, post_order

_LONGEST_RUN = 24  # operators in a chain, which bounds the search for a run's source
# Dense points where activations bend, and sparse ones far out, where a clamp would show.
_FAR = np.logspace(1, 6, 11)
_SAMPLES = np.array([*np.linspace(-8.03, 8.03, 129), *_FAR, *-_FAR], np.float32)
_KNOWN: list[tuple[str, dict[str, Any]]] = [
    ("HardSwish", {}),
    ("Gelu", {"approximate": False}),
    ("Gelu", {"approximate": True}),
]
# `simplify` later lowers these to operators that have an integer form.
_LOWERED = ("Neg", "Square", "Relu", "Relu6")
# Each of their results stands for a whole span of operands, so a table can test it for equality.
_FEW_VALUES = ("Round", "Rint", "Floor", "Ceil", "FloorDiv", "Sign", "Cast")

# Takes a run's source, its last node and all its nodes. It rewrites the last, or returns False.
Replace = Callable[[Node, Node, list[Node]], bool]


def recognize_activations(graph: Graph) -> Graph:
    """Replace each run of operators that is a GELU or a hard-swish by that one operator."""
    return _replace_runs(graph, _as_known_function)


def tabulate(graph: Graph) -> Graph:
    """Replace each run with an operator that has no integer form by one table."""
    return _replace_runs(graph, _as_table)


def _replace_runs(graph: Graph, replace: Replace) -> Graph:
    """Offer each run to `replace`, the longest first, in place.

    A run counts only if nothing outside it reads any of its nodes but the last.
    """
    nodes, readers = graph.nodes(), graph.readers()
    parents: dict[Node, Node] = {}  # the nearest tensor of which a node is a function
    for node in nodes:
        if _is_pointwise(node):
            chains = [list(_ancestry(x, parents)) for x in node.layer_inputs]
            common = [x for x in chains[0] if all(x in chain for chain in chains)]
            if common:
                parents[node] = common[0]

    done: set[Node] = set()
    for end in reversed(nodes):
        if end in done or end not in parents or not end.is_float:
            continue
        for source in reversed(list(_ancestry(parents[end], parents))):
            run = _between(source, end)
            is_closed = all(reader in run for node in run[:-1] for reader in readers[node])
            if source.is_float and is_closed and replace(source, end, run):
                end.absorbed += tuple(node.scope for node in run[:-1])
                done.update(run)
                break
    return graph


def _is_pointwise(node: Node) -> bool:
    """Whether the node can join a run: elementwise, with scalar constants and no set width."""
    if node.inline or not node.record.pointwise or node.bits:
        return False
    return all(x.scalar is not None for x in node.inputs if x.inline)


def _ancestry(node: Node | None, parents: dict[Node, Node]) -> Iterator[Node]:
    """Yield the node, and then each earlier tensor that it is a function of, the nearest first."""
    for _ in range(_LONGEST_RUN):
        if node is None:
            return
        yield node
        node = parents.get(node)


def _between(source: Node, end: Node) -> list[Node]:
    """List the nodes after `source`, up to and including `end`, in the order in which they run."""
    return post_order([end], lambda n: [x for x in n.layer_inputs if x is not source])


def _as_known_function(source: Node, end: Node, run: list[Node]) -> bool:
    """Make `end` a GELU or a hard-swish of `source`, if the run's sampled values match one."""
    if len(run) < 3 or any(node.op == "StopGradient" for node in run):
        return False
    values = {source: tf.constant(_SAMPLES)}
    for node in run:
        operands = [tf.constant(x.payload) if x.inline else values[x] for x in node.inputs]
        values[node] = apply(node.op, operands, node.attrs)
    errors = [
        np.max(np.abs(values[end] - apply(op, [values[source]], attrs)) / (1 + np.abs(_SAMPLES)))
        for op, attrs in _KNOWN
    ]
    # Loose enough for constants such as 0.1667, or those that a float16 policy rounded.
    if not np.min(errors) < 5e-4:
        return False
    end.op, end.attrs = _KNOWN[int(np.argmin(errors))]
    end.inputs = [source]
    return True


def _as_table(source: Node, end: Node, run: list[Node]) -> bool:
    """Make `end` a lookup table on `source`, if any operator of the run has no integer form.

    The run itself becomes inline, so that the table's layer computes the function in its program.
    """
    if all(node.is_float and (node.record.placement or node.op in _LOWERED) for node in run):
        return False
    if _needs_exact_values(source, run):
        return False
    for node in run[:-1]:
        node.inline = True
    end.inputs = [source, end.but(inline=True)]
    end.op, end.attrs = "Table", {}
    return True


def _needs_exact_values(source: Node, run: list[Node]) -> bool:
    """Whether the run makes a decision that a table, which reads rounded values, would change.

    A threshold that only joins the pieces of a function is no such decision.
    """
    for node in run:
        is_equality = node.op in ("Equal", "NotEqual") and node.inputs[0].is_float
        if is_equality and node.inputs[1].scalar and node.inputs[0].op not in _FEW_VALUES:
            return True  # only zero is on every grid
    readers = [node for node in run if source in node.inputs]
    exact = [node for node in readers if node.reads_unrounded]
    joins_pieces = len(exact) < len(readers) and all(x.record.is_threshold for x in exact)
    return bool(exact) and not joins_pieces
