"""One spelling for each thing that a model can write in several ways."""

from collections.abc import Callable

import numpy as np

from kqat.convert.pointwise import recognize_activations, tabulate
from kqat.ir.node import Graph, Node, computed, constant, post_order

Alone = Callable[[Node], bool]

_LOOKS_LIKE_A_MASK = -1e4
_WIDE = 16
# A variance indexes the table of its inverse root, which 13 bits keep to 8 KiB.
_VARIANCE_BITS = 13


def simplify(graph: Graph) -> Graph:
    """Drop what does nothing, and respell the rest in operators that have an integer form."""
    graph = graph.rewrite(_drop_idle).rewrite(_recognize).rewrite(_divide)
    _widen_variances(graph)
    graph = tabulate(recognize_activations(graph))
    return graph.rewrite(_respell).rewrite(_merge_clamps)


def with_constant(node: Node) -> tuple[Node, Node] | None:
    """The operands of a commutative operator as (data, weight or constant), if they are such."""
    a, b = node.inputs
    return None if a.inline == b.inline else (b, a) if a.inline else (a, b)


def _drop_idle(node: Node, alone: Alone) -> Node | None:
    if node.record.pointwise and len(node.inputs) == 2:
        for index, (x, other) in enumerate((node.inputs, node.inputs[::-1])):
            if x.op == "BroadcastTo" and x.inline and other.shape == node.shape:
                node.inputs[index] = x.inputs[0]
    if node.op in ("Mul", "AddV2") and (pair := with_constant(node)):
        is_neutral = pair[1].scalar == (1 if node.op == "Mul" else 0)
        return pair[0] if is_neutral and pair[0].shape == node.shape else None
    if node.op == "Transpose" and node.inputs[1].op == "Const":
        x, order = node.inputs[0], node.inputs[1].payload
        if x.op == "Transpose" and x.inputs[1].op == "Const":
            x, order = x.inputs[0], x.inputs[1].payload[order]
        return x if list(order) == list(range(len(order))) else None
    if node.op == "Reshape" and node.inputs[1].op == "Const":
        x = node.inputs[0]
        if x.record.only_reshapes and alone(x):
            node.inputs[0] = x = x.inputs[0]
        return x if x.shape == node.shape else None
    return None


def _recognize(node: Node, alone: Alone) -> Node | None:
    if node.op == "Cast" and node.is_float:
        return node.becomes("Quantize", node.inputs) if node.inputs[0].dtype != "bool" else None
    if node.op == "Select" and node.inputs[0].shape == node.shape:
        node = node.becomes("SelectV2", node.inputs)
    if node.op == "SelectV2":
        keep, x, filler = node.inputs
        is_mask = filler.scalar is not None and filler.scalar <= _LOOKS_LIKE_A_MASK
        return node.becomes("Mask", [x, keep]) if is_mask else node
    if node.op == "AddV2" and (pair := with_constant(node)) and pair[1].op == "Const":
        x, addend = pair[0], pair[1].payload
        masked = addend <= _LOOKS_LIKE_A_MASK
        if masked.any() and not masked.all() and not addend[~masked].any():
            return node.becomes("Mask", [x, constant(~masked)])
    return _l2_normalization(node) if node.op == "Mul" else None


def _l2_normalization(node: Node) -> Node | None:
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
    is_short = x.shape[-1] is not None and x.shape[-1] <= 256 and len(x.shape) <= 4
    if current is x and on_last_axis and is_short and epsilon is not None and epsilon <= 1e-6:
        return node.becomes("L2Normalize", [x], epsilon=epsilon)
    return None


def _divide(node: Node, alone: Alone) -> Node | None:
    if node.op not in ("RealDiv", "DivNoNan"):
        return None
    x, divisor = node.inputs
    if x.scalar is not None:
        return None  # a function of the divisor alone, which becomes a table
    if divisor.op == "Sqrt" and not divisor.inline:
        inverse = divisor.becomes("Rsqrt", divisor.inputs)
    elif divisor.scalar:
        inverse = constant(1 / divisor.scalar)
    else:
        inverse = node.becomes(node.op, [constant(1.0), divisor])
        inverse = inverse.but(shape=divisor.shape, inline=divisor.inline)
    return node.becomes("Mul", [x, inverse])


def _widen_variances(graph: Graph) -> None:
    """Squares span too many magnitudes for 8 bits, so normalizations hold theirs in 16."""
    readers = graph.readers()
    for root in graph.nodes():
        if root.op != "Rsqrt" or root.inline:
            continue

        def same_statistic(node: Node, shape: object = root.shape) -> list[Node]:
            operands = node.inputs if node.record.pointwise else []
            return [x for x in operands if not x.inline and x.shape == shape]

        statistics = post_order([root], same_statistic)
        squares = [
            node.inputs[0]
            for node in statistics
            if node.op in ("Mean", "Sum") and _is_square(node.inputs[0])
        ]
        if squares:
            for node in (*statistics, *squares, *filter(None, readers[root])):
                node.bits = _WIDE
            is_narrow = np.prod([size or 1 for size in squares[0].shape[-1:]]) < 64
            root.inputs[0].bits = _VARIANCE_BITS if is_narrow else _WIDE


def _is_square(node: Node) -> bool:
    return node.op == "Square" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _respell(node: Node, alone: Alone) -> Node | None:
    if node.op == "Cast" and node.is_float:
        return node.becomes("Quantize", node.inputs)
    if not node.is_float:
        return None
    if node.op in ("Relu", "Relu6"):
        return node.becomes("Clamp", node.inputs, low=0.0, high=6.0 if node.op == "Relu6" else None)
    if node.op in ("Maximum", "Minimum") and (pair := with_constant(node)):
        limit = pair[1].scalar
        if limit is not None and pair[0].shape == node.shape:
            low, high = (limit, None) if node.op == "Maximum" else (None, limit)
            return node.becomes("Clamp", [pair[0]], low=low, high=high)
    if node.op == "Neg":
        return node.becomes("Mul", [node.inputs[0], constant(-1.0)])
    if node.op == "Square":
        return node.becomes("Mul", node.inputs * 2)
    if node.op == "Sub" and node.inputs[1].inline:
        x, subtrahend = node.inputs
        return node.becomes("AddV2", [x, computed("Neg", [subtrahend], subtrahend.shape)])
    return None


def _merge_clamps(node: Node, alone: Alone) -> Node | None:
    inner = node.inputs[0] if node.op == "Clamp" else None
    if inner is None or inner.op != "Clamp" or not alone(inner):
        return None
    lows, highs = (
        [n.attrs[k] for n in (inner, node) if n.attrs[k] is not None] for k in ("low", "high")
    )
    if lows and highs and max(lows) > min(highs):
        return None
    merged = node.becomes(
        "Clamp", inner.inputs, low=max(lows, default=None), high=min(highs, default=None)
    )
    return merged.but(absorbed=(*node.absorbed, *inner.scopes))
