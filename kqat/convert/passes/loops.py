"""Finding what must run a step at a time: the nodes on a way from a state to its next value.

All else that a cell computes, such as the product with its input, runs once on all the frames.
"""

from collections import defaultdict

from kqat.core.numerics.grid import WIDE
from kqat.ir.node import Graph, Node, post_order
from kqat.ir.ops import Placement


def mark_loops(graph: Graph) -> Graph:
    """Give those nodes their `loop`, and 16 bits to all of a cell's that round."""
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
    # A slice costs nothing within a step. Outside, its gradient would be padded for all frames.
    for node, readers in graph.readers().items():
        loops = {reader.loop if reader else None for reader in readers}
        if node.op == "StridedSlice" and node.inputs[0].reads_8_bits and len(loops) == 1:
            node.loop = node.loop if node.loop is not None else loops.pop()
    return graph


def previous_of(feedback: Node) -> Node:
    """The leaf that stands for the state which this node gives the next step."""
    return feedback.inputs[1].inputs[0]
