"""Recognizing layer, group and root-mean-square normalization, however a model writes them.

Squares span too many magnitudes for any grid. So one operator, "InverseDeviation", goes from the
values straight to the factor that normalizes them. The arithmetic around it runs in 16 bits.
`simplify.py` calls this pass.
"""

import math

from kqat.core.numerics.grid import WIDE
from kqat.ir import Alone, Graph, Node, post_order, with_constant

# A variance that is rounded indexes the table of its inverse root, which 13 bits keep to 8 KiB.
_VARIANCE_BITS = 13
_LONGEST_UNIT_VECTOR = 256  # a typical entry is then 1/16, which is 8 quantization steps


def recognize_unit_vector(node: Node, alone: Alone) -> Node | None:
    """Rewrite `l2_normalize` over a short last axis as "L2Normalize", which has an integer kernel.

    This is a rule for `Graph.rewrite`.
    """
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
    """Give each normalization one operator for its factor, and 16 bits around that."""
    graph = graph.rewrite(_as_inverse_deviation)
    readers = graph.readers()
    for node in graph.nodes():
        if node.inline or not (statistics := _statistics(node)):
            continue
        for member in statistics:
            member.bits = WIDE
        _widen_what_it_scales(node, readers)
        if node.op == "Rsqrt" and (statistics[-1].shape[-1] or 1) < 64:
            node.inputs[0].bits = _VARIANCE_BITS
    return graph


def _as_inverse_deviation(node: Node, alone: Alone) -> Node | None:
    """Rewrite `rsqrt(max(gain * sum(x**2) + epsilon, least))` as one operator.

    A mean may stand for the sum, and each of the three constants may be missing.
    """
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
    gain = gain / count if variance.op == "Mean" else gain  # the operator takes the sum
    reduction = {"axes": reduced, "keep_dims": variance.attrs["keep_dims"]}
    terms = {"gain": gain, "epsilon": epsilon, "least": least}
    return node.becomes("InverseDeviation", [x], **reduction, **terms)


def _with_scalar(node: Node, op: str) -> tuple[Node, float] | None:
    """If the node is `op` on a tensor and a scalar constant, return those two."""
    pair = with_constant(node) if node.op == op else None
    return None if pair is None or pair[1].scalar is None else (pair[0], pair[1].scalar)


def _is_square(node: Node) -> bool:
    return node.op == "Square" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _statistics(root: Node) -> list[Node]:
    """List the nodes that compute a normalization's factor `root`. Empty if `root` is no such."""
    if root.op == "InverseDeviation":
        return [root, *_centring(root.inputs[0])]
    if root.op != "Rsqrt":
        return []

    # A variance in another form, such as the mean square less the squared mean.
    def same_statistic(node: Node) -> list[Node]:
        operands = node.layer_inputs if node.record.pointwise else []
        return [x for x in operands if x.shape == root.shape]

    statistics = post_order([root], same_statistic)
    sums = [node for node in statistics if node.op in ("Mean", "Sum")]
    squares = [node.inputs[0] for node in sums if _is_square(node.inputs[0])]
    return [*statistics, *squares] if squares else []


def _centring(node: Node) -> list[Node]:
    """If the node is `x - mean(x)`, list it and the mean. Otherwise the list is empty."""
    if node.op != "Sub":
        return []
    x, mean = node.inputs
    mean = mean.inputs[0] if mean.op == "StopGradient" else mean
    return [node, mean] if mean.op == "Mean" and mean.inputs[0] is x else []


def _widen_what_it_scales(factor: Node, readers: dict[Node, list[Node | None]]) -> None:
    """Give 16 bits to the products with the factor, and to those with the learned gains.

    The gains often shrink the largest channels, so 8 bits fit better after them than before.
    """

    def continuations(node: Node) -> list[Node]:
        found = [reader for reader in readers[node] if reader is not None and not reader.inline]
        if node.shape == factor.shape:
            return [reader for reader in found if reader.record.pointwise]
        products = [reader for reader in found if reader.op == "Mul"]
        scaling = [x for x in products if x.shape != node.shape or with_constant(x)]
        return scaling + [reader for reader in found if reader.record.only_reshapes]

    for node in post_order([factor], continuations):
        if not node.record.only_reshapes:
            node.bits = WIDE
        for operand in node.inputs if node.op == "Mul" else ():
            for member in _centring(operand):
                member.bits = WIDE
