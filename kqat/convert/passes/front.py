"""Keeping the front of a model in float, where it makes decisions that no grid would leave intact.

A model for a table may sort a column into buckets, fill in its missing values, or work out an id.
Rounding would move a value across a boundary, and no integer stands for NaN. So all that is
computed from such an input, up to the first kernel, becomes one float layer. Arithmetic on integers
is exact anyway, and stays outside it.

This pass comes first, so that the front keeps the model's own operators, bit for bit.
`decisions.py` handles the simpler decisions that need no float arithmetic.
"""

from kqat.convert.passes.decisions import MOVING
from kqat.convert.passes.integer_results import integer_sources
from kqat.core import compat
from kqat.ir import Graph, Node, compile_program, dependencies, post_order
from kqat.layers import ExactFront
from kqat.layers.kept import TENSOR

_NAN_TESTS = ("IsNan", "IsFinite")
_EQUALITIES = ("Equal", "NotEqual")


def keep_front_exact(graph: Graph, keras: compat.Keras, has_floats: bool) -> Graph:
    """Replace a graph's front by one float layer, if it makes any such decision.

    Args:
        graph: A captured graph. Its nodes are changed in place.
        keras: The model's Keras.
        has_floats: Whether the target runs floats. If not, no input can be NaN.
    """
    nodes = graph.nodes()
    origins = _front_origins(nodes)
    front = [node for node in origins if not _is_source(node)]
    nan_tests = [node for node in front if has_floats and _tests_for_nan(node)]
    decisions = [
        *nan_tests,
        *(x for x in front if x.op == "Bucketize"),
        *_computed_ids(nodes, front),
    ]
    if not decisions:
        return graph
    sources = {source for node in decisions for source in origins[node]}
    inside = set(post_order((x for x in front if origins[x] & sources), _computed_operands))
    inside.intersection_update(front)
    for source in {source for node in nan_tests for source in origins[node]}:
        source.attrs = {**source.attrs, "takes_nan": True}

    readers = graph.readers()
    ends = [x for x in front if x in inside and not inside.issuperset(readers[x])]
    for node in inside:
        node.inline = True
    program, operands = compile_program(ends, lambda _: None)
    results = [[list(end.shape), end.dtype] for end in ends]
    owner = decisions[0].owner_name
    layer = ExactFront.of(keras)(program, results, name=owner or "front", dtype="float32")
    attrs = {"args": [[{TENSOR: i} for i in range(len(operands))]], "kwargs": {}}
    specs = [[list(x.shape), x.dtype] for x in operands]
    whole = Node("FloatLayer", operands, (), scope=decisions[0].scope, payload=layer)
    whole.attrs = {**attrs, "takes_training": False, "specs": specs, "results": results}
    # The ends become the layer's results in place, so that their readers need no change.
    for index, end in enumerate(ends):
        end.op, end.inputs, end.inline = "Item", [whole], False
        end.attrs = {"index": index, "has_probabilities": False}
    return graph


def _is_source(node: Node) -> bool:
    return node.op in ("Input", "Item")


def _computed_operands(node: Node) -> list[Node]:
    return [] if _is_source(node) else node.layer_inputs


def _front_origins(nodes: list[Node]) -> dict[Node, set[Node]]:
    """For each node that could be in a front, the unrounded tensors that it is computed from."""
    origins: dict[Node, set[Node]] = {}
    for node in (x for x in nodes if not x.inline):
        read = [x for x in dependencies(node.inputs) if not x.inline]
        is_simple = node.record.pointwise or node.op in (*MOVING, "Bucketize")
        is_simple &= not (node.op == "GatherV2" and node.inputs[0].inline)  # an embedding
        has_reals = any(x.is_float for x in (node, *node.inputs))
        # Flags and ids that the front has made may go on to choose among its real values.
        is_needed = has_reals or any(x.dtype == "bool" for x in node.inputs)
        if _is_source(node):
            origins[node] = {node}
        elif is_simple and is_needed and all(x in origins for x in read):
            origins[node] = {source for x in read for source in origins[x]}
    return origins


def _tests_for_nan(node: Node) -> bool:
    is_with_itself = node.op in _EQUALITIES and node.inputs[0] is node.inputs[1]
    return node.op in _NAN_TESTS or (is_with_itself and node.inputs[0].is_float)


def _computed_ids(nodes: list[Node], front: list[Node]) -> list[Node]:
    """The casts in the front that take ids or categories from arithmetic on real values."""
    used = [x.inputs[1] for x in nodes if x.op == "GatherV2"]
    exact = integer_sources([*used, *(x for x in nodes if x.op in _EQUALITIES)])
    casts = (x for x in front if x.op == "Cast" and x in exact and x.dtype.startswith("int"))

    def computes(node: Node) -> bool:
        return node.is_float and node.op not in (*MOVING, "Cast") and not _is_source(node)

    return [x for x in casts if any(map(computes, post_order([x], _computed_operands)))]
