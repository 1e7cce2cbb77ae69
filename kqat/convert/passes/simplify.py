"""Canonicalization: one form for each computation that a model can write in several ways.

This is the first pass after capture. It holds the small algebraic rules, and calls the passes that
recognize larger patterns. Each private function is a rule for `Graph.rewrite`. `fuse.py` comes
next.
"""

from collections.abc import Collection

from kqat.convert.passes import integer_results, layouts, masks, normalizations, pointwise
from kqat.convert.passes.decisions import decide_before_rounding
from kqat.ir import DROPOUT_MASK, Alone, Graph, Node, computed, constant, with_constant


def simplify(graph: Graph, penalty_inputs: Collection[Node] | None = ()) -> Graph:
    """Drop what does nothing, and rewrite the rest in operators that have an integer form.

    Args:
        graph: A captured graph. Its nodes are changed in place.
        penalty_inputs: The inputs that hold an additive attention mask. None turns the recognition
            of all masks off.
    """
    graph = integer_results.canonicalize(graph)
    graph = layouts.cancel_transposes(graph)
    graph = graph.rewrite(_drop_no_ops).rewrite(_canonical_operator)
    graph = graph.rewrite(normalizations.recognize_unit_vector).rewrite(_division_to_product)
    own = set(graph.nodes())  # the thresholds that recognized masks add are safe on any grid
    if penalty_inputs is not None:
        graph = masks.recognize_masks(graph, penalty_inputs)
    graph = normalizations.recognize_normalizations(graph.rewrite(_cast_to_grid))
    graph = decide_before_rounding(pointwise.recognize_activations(graph), own)
    graph = integer_results.tabulate_casts(pointwise.tabulate(graph))
    return graph.rewrite(_lower).rewrite(_merge_clamps).rewrite(_scale_before_product)


def _drop_no_ops(node: Node, alone: Alone) -> Node | None:
    """Drop `x * 1`, `x + 0`, and the transposes, reshapes and broadcasts that change nothing."""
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


def _canonical_operator(node: Node, alone: Alone) -> Node | None:
    """Use one operator for each of: a selection, a cell's dropout, a square, an inverse root."""
    if node.op == "Select" and node.inputs[0].shape == node.shape:
        return node.becomes("SelectV2", node.inputs)
    for x, mask in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        if mask.op == DROPOUT_MASK and x.shape[1:] == node.shape[1:]:
            return node.becomes("Dropped", [x, *mask.inputs])
    if node.op == "Pow" and node.inputs[1].scalar == 2:
        return node.becomes("Square", node.inputs[:1])
    if node.op == "Pow" and node.inputs[1].scalar == -0.5:
        return node.becomes("Rsqrt", node.inputs[:1])
    inverts = node.op == "Reciprocal" or (node.op == "RealDiv" and node.inputs[0].scalar == 1)
    if inverts and node.inputs[-1].op == "Sqrt":
        return node.becomes("Rsqrt", node.inputs[-1].inputs)
    return None


def _cast_to_grid(node: Node, alone: Alone) -> Node | None:
    """Make a cast from integers to floats a "Quantize" node, as its result needs a grid."""
    is_from_integers = node.op == "Cast" and node.is_float and node.inputs[0].dtype != "bool"
    return node.becomes("Quantize", node.inputs) if is_from_integers else None


def _division_to_product(node: Node, alone: Alone) -> Node | None:
    """Rewrite `x / y` as `x * (1 / y)`, since kqat has no integer division."""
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


def _lower(node: Node, alone: Alone) -> Node | None:
    """Rewrite the simple operators that have no integer kernel as clamps, products and sums."""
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
    """Merge two clamps in a row into one, if their ranges overlap."""
    inner = node.inputs[0] if node.op == "Clamp" else None
    if inner is None or inner.op != "Clamp" or not alone(inner):
        return None
    lows = [x.attrs["low"] for x in (inner, node) if x.attrs["low"] is not None]
    highs = [x.attrs["high"] for x in (inner, node) if x.attrs["high"] is not None]
    if lows and highs and max(lows) > min(highs):
        return None
    low, high = max(lows, default=None), min(highs, default=None)
    merged = node.becomes("Clamp", inner.inputs, low=low, high=high)
    return merged.but(absorbed=(*node.absorbed, *inner.scopes))


def _scale_before_product(node: Node, alone: Alone) -> Node | None:
    """Move attention's factor from the scores to the queries, so the scores are rounded once."""
    pair = with_constant(node) if node.op == "Mul" and not node.bits else None
    if pair is None or pair[1].scalar is None or pair[0].op != "BatchMatMulV2":
        return None
    (product, factor), queries = pair, pair[0].inputs[0]
    if not alone(product) or queries.inline or product.scope != node.scope:
        return None
    scaled = node.but(inputs=[queries, factor], shape=queries.shape)
    return product.but(inputs=[scaled, product.inputs[1]])
