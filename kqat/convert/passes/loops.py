"""Finding the nodes of a recurrent layer that must run one time step at a time.

Capture traces a cell once, on rows that hold all frames. Only the nodes on a path from a state to
its next value really need a loop. All else, such as the product with the input, runs once on all
frames. This pass follows `fuse.py`, and `build/loop_layers.py` later gathers each loop into a
layer.
"""

from collections import defaultdict

from kqat.core.numerics.grid import WIDE
from kqat.ir import Graph, Node, Placement, post_order


def mark_loops(graph: Graph) -> Graph:
    """Set `loop` on the nodes that run step by step, in place.

    Those nodes, and all others of the cell with a free or fixed grid, also get 16 bits unless they
    have a width already.
    """
    nodes = graph.nodes()
    feedbacks: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op == "Feedback":
            feedbacks[previous_of(node).attrs["loop"]].append(node)
    for number, ends in feedbacks.items():
        inside = {previous_of(end) for end in ends}
        scope = previous_of(ends[0]).scope
        for node in post_order(ends, lambda node: node.inputs):
            if inside.intersection(node.inputs):
                inside.add(node)
            if node.inline:
                continue
            node.loop = number if node in inside else node.loop
            rounds = node.record.placement in (Placement.FREE, Placement.FIXED)
            is_in_cell = bool(scope) and node.scope[: len(scope)] == scope
            if node.is_float and (node in inside or (is_in_cell and rounds)):
                node.bits = node.bits or WIDE
    # A slice of the input's product joins the loop that reads it. It costs nothing within a step,
    # while outside its gradient would be padded for all frames.
    for node, readers in graph.readers().items():
        loops = {reader.loop if reader else None for reader in readers}
        if node.op == "StridedSlice" and node.inputs[0].reads_8_bits and len(loops) == 1:
            node.loop = node.loop if node.loop is not None else loops.pop()
    return graph


def previous_of(feedback: Node) -> Node:
    """Find the "Previous" node of the state to which a "Feedback" node gives its next value."""
    return feedback.inputs[1].inputs[0]
