"""One spelling for each thing that a model can write in several ways."""

from collections.abc import Collection

from kqat.convert.passes.decisions import decide_before_rounding
from kqat.convert.passes.last_steps import (
    against_constants,
    drop_detour,
    drop_zero_guard,
    tabulate_casts,
)
from kqat.convert.passes.layouts import delay_transposes, has_channels_first
from kqat.convert.passes.masks import recognize_masks
from kqat.convert.passes.normalizations import recognize_normalizations, recognize_unit_vector
from kqat.convert.passes.pointwise import recognize_activations, tabulate
from kqat.ir.node import Alone, Graph, Node, computed, constant, with_constant
from kqat.ir.ops import DROPOUT_MASK


def simplify(graph: Graph, penalty_inputs: Collection[Node] | None = ()) -> Graph:
    """Drop what does nothing, and respell the rest in operators that have an integer form.

    `penalty_inputs` are those that hold a mask to add. With None, nothing is taken for a mask.
    """
    graph = graph.rewrite(drop_zero_guard).rewrite(drop_detour).rewrite(against_constants)
    if has_channels_first(graph.nodes()):
        graph = graph.rewrite(delay_transposes)
    graph = graph.rewrite(_drop_idle).rewrite(_recognize).rewrite(recognize_unit_vector)
    graph = graph.rewrite(_divide)
    own = set(graph.nodes())  # the thresholds that recognized masks add are safe on any grid
    if penalty_inputs is not None:
        graph = recognize_masks(graph, penalty_inputs)
    graph = recognize_activations(recognize_normalizations(graph.rewrite(_cast_to_grid)))
    graph = tabulate_casts(tabulate(decide_before_rounding(graph, own)))
    return graph.rewrite(_respell).rewrite(_merge_clamps).rewrite(_scale_before_product)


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
    is_from_integers = node.op == "Cast" and node.is_float and node.inputs[0].dtype != "bool"
    return node.becomes("Quantize", node.inputs) if is_from_integers else None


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


def _scale_before_product(node: Node, alone: Alone) -> Node | None:
    """Attention's factor goes on the queries, so that the scores are rounded only once."""
    pair = with_constant(node) if node.op == "Mul" and not node.bits else None
    if pair is None or pair[1].scalar is None or pair[0].op != "BatchMatMulV2":
        return None
    (product, factor), queries = pair, pair[0].inputs[0]
    if not alone(product) or queries.inline or product.scope != node.scope:
        return None
    scaled = node.but(inputs=[queries, factor], shape=queries.shape)
    return product.but(inputs=[scaled, product.inputs[1]])
