"""Choosing, for a CPU, which nodes are static int8 and which are dynamic or float.

XNNPACK, LiteRT's library of fast kernels, runs convolutions and the sums, pools and activations
between them fastest in static int8. It has no int8 kernel for a softmax, a GELU or a normalization,
and none at all for 16 bits. Those are fastest in float, with dynamic products between them, which
is also more accurate. `choices.py` takes this as the default where the user has not chosen.
"""

from collections.abc import Iterable

from kqat.ir import Graph, Node, post_order

_SLOW_IN_INT8 = (
    *("Softmax", "LogSoftmax", "Mask", "Gelu", "Table", "GatherV2"),
    *("InverseDeviation", "Rsqrt", "L2Normalize"),
)


def static_nodes(graph: Graph, excluded: frozenset[str]) -> set[Node]:
    """Find the nodes that are fastest in static int8, but for those of the `excluded` layers.

    An input belongs with the layers that read it.
    """
    fastest = _fastest_in_int8(graph)
    static = {node for node in fastest if not excluded.intersection(node.origins)}
    readers = graph.readers()
    return static - {x for x in graph.inputs if not static.intersection(readers[x])}


def _fastest_in_int8(graph: Graph) -> set[Node]:
    """Find the nodes that XNNPACK runs fastest in static int8.

    In a convolutional network, that is all but a slow tail, such as a final softmax. In any other
    model, it is the chains of two or more convolutions, with whatever lies between them.
    """
    nodes = [node for node in graph.nodes() if not node.inline]
    convolutions = list(filter(_is_convolution, nodes))
    kernels = [node for node in nodes if node.op == "Linear"]
    if convolutions and not any(map(_is_slow, post_order(kernels, lambda x: x.layer_inputs))):
        tail = _after(filter(_is_slow, nodes), nodes)
        return set(nodes) - tail
    fast = [node for node in nodes if not _is_slow(node)]
    after = _after(convolutions, fast)

    def sources(node: Node) -> list[Node]:
        return [x for x in node.layer_inputs if x in after]

    ends = [node for node in convolutions if node in after and sources(node) and not _is_slow(node)]
    return set(post_order(ends, sources))


def _is_convolution(node: Node) -> bool:
    return node.op == "Linear" and node.attrs["kind"] not in ("dense", "scale")


def _is_slow(node: Node) -> bool:
    """Whether the node has no fast static form. A recurrent cell's would need 16 bits."""
    return node.is_float and (node.op in _SLOW_IN_INT8 or node.loop is not None or bool(node.bits))


def _after(starts: Iterable[Node], nodes: list[Node]) -> set[Node]:
    """Collect `starts`, and all that depends on them by way of `nodes`, which are in order."""
    found = set(starts)
    for node in nodes:
        if found.intersection(node.layer_inputs):
            found.add(node)
    return found
