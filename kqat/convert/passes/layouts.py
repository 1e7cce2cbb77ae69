"""Running channels-first layers with channels last, as integer kernels require.

Capture puts a transpose before each such layer, and the reverse after it. This pass then moves the
second transpose on through the operators that do not mind the layout. When it meets the next
layer's first transpose, both vanish.
"""

from typing import Any

import numpy as np

from kqat.ir import Alone, Graph, Node, computed, constant
from kqat.ir.axes import channels_last_shape, to_first, to_last


def cancel_transposes(graph: Graph) -> Graph:
    """Remove the transposes between channels-first layers. Other models stay as they are."""
    layers = (call.layer for node in graph.nodes() for call in node.scope[-1:])
    if any(getattr(layer, "data_format", None) == "channels_first" for layer in layers):
        return graph.rewrite(_delay_transpose)
    return graph


def _delay_transpose(node: Node, alone: Alone) -> Node | None:
    """If all of a node's data was just transposed to channels first, transpose after it instead."""
    rank, data = len(node.shape), node.layer_inputs
    if rank < 3 or not data or not all(len(x.shape) == rank and _puts_first(x) for x in data):
        return None
    if node.op == "Transpose":
        order = node.inputs[1]
        return data[0].inputs[0] if np.array_equal(order.payload, to_last(rank)) else None
    if not (node.record.pointwise or node.op in ("ConcatV2", "Pad", "Prelu")):
        return None
    operands = [_moved_operand(node, x) if x.inline else x.inputs[0] for x in node.inputs]
    if None in operands:
        return None
    inner = node.but(inputs=operands, shape=channels_last_shape(node.shape))
    order = constant(to_first(rank), "int32")
    return Node("Transpose", [inner, order], node.shape, node.dtype, scope=node.scope)


def _puts_first(node: Node) -> bool:
    """Whether the node is a transpose from channels last to channels first."""
    is_known = node.op == "Transpose" and node.inputs[1].op == "Const"
    return is_known and np.array_equal(node.inputs[1].payload, to_first(len(node.shape)))


def _moved_operand(node: Node, x: Node) -> Any:
    """Convert a weight, an axis or paddings to channels last. None if that cannot be done."""
    order = to_last(len(node.shape))
    if node.op == "ConcatV2":
        is_axis = x is node.inputs[-1] and x.op == "Const"
        return constant(order.index(int(x.payload) % len(order)), x.dtype) if is_axis else None
    if node.op == "Pad":
        return constant(x.payload[order], x.dtype) if x.op == "Const" else None
    if x.scalar is not None:
        return x
    if None in x.shape or not x.is_float:
        return None
    shape = (1,) * (len(order) - len(x.shape)) + tuple(x.shape)
    moved = channels_last_shape(shape)
    if all(size == 1 for size in moved[:-1]):  # one value a channel, as a bias has
        return computed("Reshape", [x, constant(moved[-1:], "int32")], moved[-1:])
    full = computed("Reshape", [x, constant(shape, "int32")], shape)
    return computed("Transpose", [full, constant(order, "int32")], moved)
