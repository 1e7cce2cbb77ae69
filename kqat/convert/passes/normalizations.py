"""Layer, group and root-mean-square normalization, however they are spelled.

Squares span too many magnitudes for any grid, so one operator goes from the values straight to
the factor that normalizes them. The arithmetic around it runs in 16 bits.
"""

import math

from kqat.core.numerics.grid import WIDE
from kqat.ir.node import Alone, Graph, Node, post_order, with_constant

# A variance that is rounded indexes the table of its inverse root, which 13 bits keep to 8 KiB.
_VARIANCE_BITS = 13
_LONGEST_UNIT_VECTOR = 256


def recognize_unit_vector(node: Node, alone: Alone) -> Node | None:
    """`l2_normalize` of a short last axis, which has an integer operator of its own."""
    if node.op != "Mul":
        return None
    x, current = node.inputs
    chain = []
    for op in ("Rsqrt", "Maximum", "Sum", "Square"):
        if current.op != op:
            return None
        chain.append(current)
        current = current.inputs[0]
    epsilon, axis = chain[1].inputs[1].scalar, chain[2].inputs[1].scalar
    on_last_axis = axis in (-1, len(x.shape) - 1) and chain[2].attrs["keep_dims"]
    # The integer operator's scale is 1/128, too coarse for the entries of a long unit vector.
    is_short = x.shape[-1] is not None and x.shape[-1] <= _LONGEST_UNIT_VECTOR and len(x.shape) <= 4
    if current is x and on_last_axis and is_short and epsilon is not None and epsilon <= 1e-6:
        return node.becomes("L2Normalize", [x], epsilon=epsilon)
    return None


def recognize_normalizations(graph: Graph) -> Graph:
    """Give each normalization its one operator for the factor, and 16 bits around that."""
    graph = graph.rewrite(_as_inverse_deviation)
    readers = graph.readers()
    for node in graph.nodes():
        statistics = [] if node.inline else _statistics(node)
        for member in statistics:
            member.bits = WIDE
        if statistics:
            _widen_what_it_scales(node, readers)
        if statistics and node.op == "Rsqrt" and (statistics[-1].shape[-1] or 1) < 64:
            node.inputs[0].bits = _VARIANCE_BITS
    return graph


def _as_inverse_deviation(node: Node, alone: Alone) -> Node | None:
    if node.op != "Rsqrt":
        return None
    variance, gain, epsilon, least = node.inputs[0], 1.0, 0.0, 0.0
    if found := _with_scalar(variance, "Maximum"):
        variance, least = found
    if found := _with_scalar(variance, "AddV2"):
        variance, epsilon = found
    if found := _with_scalar(variance, "Mul"):
        variance, gain = found
    if variance.op not in ("Mean", "Sum") or not _is_square(variance.inputs[0]):
        return None
    x, axes = variance.inputs[0].inputs[0], variance.inputs[1]
    if axes.op != "Const" or gain <= 0 or epsilon < 0:
        return None
    reduced = sorted({int(axis) % len(x.shape) for axis in axes.payload.ravel()})
    count = math.prod(x.shape[axis] or 0 for axis in reduced)
    if not count or variance.shape != node.shape:
        return None
    return node.becomes(
        "InverseDeviation",
        [x],
        axes=reduced,
        keep_dims=variance.attrs["keep_dims"],
        gain=gain / count if variance.op == "Mean" else gain,
        epsilon=epsilon,
        least=least,
    )


def _with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    pair = with_constant(node) if node.op == op else None
    return None if pair is None or pair[1].scalar is None else (pair[0], pair[1].scalar)


def _is_square(node: Node) -> bool:
    return node.op == "Square" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _statistics(root: Node) -> list[Node]:
    """If `root` is a normalization's factor: it, and what leads to it from the layer's input."""
    if root.op == "InverseDeviation":
        return [root, *_centring(root.inputs[0])]
    if root.op != "Rsqrt":
        return []

    # A variance in another form, such as the mean square less the squared mean.
    def same_statistic(node: Node) -> list[Node]:
        operands = node.inputs if node.record.pointwise else []
        return [x for x in operands if not x.inline and x.shape == root.shape]

    statistics = post_order([root], same_statistic)
    sums = [node for node in statistics if node.op in ("Mean", "Sum")]
    squares = [node.inputs[0] for node in sums if _is_square(node.inputs[0])]
    return [*statistics, *squares] if squares else []


def _centring(node: Node) -> list[Node]:
    """The nodes of `x - mean(x)`, if that is what `node` is."""
    if node.op != "Sub":
        return []
    x, mean = node.inputs
    mean = mean.inputs[0] if mean.op == "StopGradient" else mean
    return [node, mean] if mean.op == "Mean" and mean.inputs[0] is x else []


def _widen_what_it_scales(factor: Node, readers: dict[Node, list[Node | None]]) -> None:
    """The products with the factor and the learned gains, which often tame the largest channels."""

    def continuations(node: Node) -> list[Node]:
        found = [reader for reader in readers[node] if reader is not None and not reader.inline]
        if node.shape == factor.shape:
            return [reader for reader in found if reader.record.pointwise]
        scaling = [r for r in found if r.op == "Mul" and (r.shape != node.shape or _has_gain(r))]
        return scaling + [reader for reader in found if reader.record.only_reshapes]

    for node in post_order([factor], continuations):
        if not node.record.only_reshapes:
            node.bits = WIDE
        for operand in node.inputs if node.op == "Mul" else ():
            for member in _centring(operand):
                member.bits = WIDE


def _has_gain(product: Node) -> bool:
    return with_constant(product) is not None
