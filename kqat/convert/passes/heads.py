"""Giving losses the probabilities of a softmax or sigmoid head as they are before rounding.

The file holds probabilities as multiples of 1/256, so the small ones are 0. A loss takes their
logarithm, and would have neither its value nor its gradient. So each node from the head onward gets
a twin: an inline copy that computes in float. Losses and metrics read the twins, while the model
still returns the rounded values. This pass runs after `placement.py`.
"""

from dataclasses import replace

from kqat.convert.passes.grids import PlacedGraph
from kqat.core.numerics.grid import NO_CLAMP
from kqat.ir import Node, Placement, dependencies, is_stored


def unround_heads(placed: PlacedGraph) -> PlacedGraph:
    """Point the model's own losses at the twins, and set `unrounded` on outputs that have one."""
    graph, readers = placed.graph, placed.graph.readers()
    twins: dict[Node, Node] = {}
    for node in graph.nodes():
        twin = _twin(node, twins)
        if twin is not None:
            twins[node] = twin

    def with_twin(node: Node) -> Node:
        """Attach an output's twin to its own layer if that has all it reads, or to a new one."""
        if node not in twins or twins[node] is node:
            return node
        sources = {x for x in dependencies([twins[node]]) if not x.inline}
        group = placed.groups.get(node)
        is_last = readers[node] == [None] and group is not None and group.producers == [node]
        if is_last and sources <= set(node.inputs):
            node.unrounded = twins[node]
            return node
        return Node("Passthrough", [node], node.shape, unrounded=twins[node])

    def for_keras(node: Node) -> Node:
        """Make a loss, a metric's update or a mask read unrounded values."""
        if node.op == "MetricUpdate":
            return node.but(inputs=[twins.get(source, source) for source in node.inputs])
        return _from_exact_inputs(node) if node.op == "OutputMask" else twins.get(node, node)

    outputs = [with_twin(node) for node in graph.outputs]
    losses = [for_keras(node) for node in graph.losses]
    return replace(placed, graph=replace(graph, outputs=outputs, losses=losses))


def _from_exact_inputs(mask: Node) -> Node:
    """Recompute an output's mask from the inputs as they were given. Rounding would change it."""
    copies: dict[Node, Node] = {}
    for node in dependencies([mask]):
        if node.inline and node.inputs:
            copies[node] = node.but(inputs=[copies.get(x, x) for x in node.inputs])
        elif node.op == "Quantize" and node.inputs[0].op == "Input" and node.inputs[0].is_float:
            copies[node] = node.inputs[0]
    return copies[mask]


def _twin(node: Node, twins: dict[Node, Node]) -> Node | None:
    """Make the node's twin from the `twins` of earlier nodes. None if it is not part of a head."""
    if node.loop is not None:
        return None
    if node.op == "Item":
        return node if node.attrs["has_probabilities"] else None
    if not node.record.gives_probabilities and not _continues_head(node, twins):
        return None
    if node.op == "Table":
        return twins[node.inputs[-1]]
    inputs = [twins.get(source, source) for source in node.inputs]
    if node.op == "Quantize":
        return inputs[0]
    twin = node.but(inputs=inputs, inline=True, clamp=NO_CLAMP)
    if node.clamp == NO_CLAMP:
        return twin
    return twin.becomes("Clamp", [twin], low=node.clamp[0], high=node.clamp[1])


def _continues_head(node: Node, twins: dict[Node, Node]) -> bool:
    """Whether the node only moves or combines probabilities, with no weights of its own."""
    is_attention = node.op == "BatchMatMulV2"
    if is_attention or node.record.reads_shape_only or not node.record.in_programs:
        return False
    if not any(source in twins for source in node.inputs):
        return False
    if node.inline:
        return True
    if not node.is_float or any(map(is_stored, dependencies([x for x in node.inputs if x.inline]))):
        return False
    # Probabilities remain so when concatenated with other values, but not as a gate on them.
    only_moves = node.record.placement is Placement.SHARED
    return only_moves or all(x in twins for x in node.layer_inputs if x.is_float)
