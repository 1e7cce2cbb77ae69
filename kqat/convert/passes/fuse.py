"""A linear map, its bias, BN and clamp as one node, where nothing else reads between."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from kqat.core.numerics.grid import NO_CLAMP
from kqat.core.numerics.linear import Linear
from kqat.ir.node import Alone, Graph, Node, computed, constant, post_order, with_constant

_SCALE = dataclasses.asdict(Linear("scale"))


def fuse(graph: Graph, may_fold: Callable[[Node, Node], bool]) -> Graph:
    """`may_fold(linear, bn)` is the user's say. A fused node's payload is its BN layer."""
    graph = _take_paddings(graph.rewrite(_scale_channels).rewrite(_take_bias).rewrite(_take_norm))
    return _fold_batch_norms(graph, may_fold).rewrite(_take_clamp)


def kernel_identity(node: Node) -> Hashable:
    """Equal for the calls of one layer, which can therefore be one layer again."""
    variables = [n for n in post_order(node.inputs[1:2], _inline_inputs) if n.op == "Variable"]
    layer = node.scope[-1].layer if variables and node.scope else node
    return id(layer), tuple(map(id, variables)), node.inputs[1].shape, repr(node.attrs)


def _inline_inputs(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.inline]


def _covers_channels(value: Node, shape: tuple, channels: int | None) -> bool:
    """Whether `value` has one entry for each of the `channels` that end a tensor of `shape`."""
    sizes = list(value.shape)
    while len(sizes) > 1 and sizes[0] == 1:
        del sizes[0]
    if None in sizes or not 0 < len(sizes) < len(shape) or len(value.shape) > len(shape):
        return False
    return tuple(sizes) == shape[-len(sizes) :] and math.prod(filter(None, sizes)) == channels


def _as_vector(value: Node, channels: int) -> Node:
    if value.shape == (channels,):
        return value
    flat = computed("Reshape", [value, constant([-1], "int32")], (None,))
    return computed("BroadcastTo", [flat, constant([channels], "int32")], (channels,))


def _scale_channels(node: Node, alone: Alone) -> Node | None:
    """A factor for each channel is exact as a kernel, and would be rounded as an operand."""
    pair = with_constant(node) if node.op == "Mul" and node.is_float else None
    channels = node.shape[-1] if node.shape else None
    if pair is None or not channels or channels == 1 or pair[0].shape != node.shape:
        return None
    x, factor = pair
    if not _covers_channels(factor, node.shape, channels):
        return None
    factor = _as_vector(factor, channels)
    shift = with_constant(x) if x.op == "AddV2" and alone(x) else None
    if shift and shift[0].shape == x.shape and _covers_channels(shift[1], x.shape, channels):
        bias = computed("Mul", [_as_vector(shift[1], channels), factor], (channels,))
        return node.becomes("Linear", [shift[0], factor, bias], **_SCALE).but(absorbed=x.scopes)
    return node.becomes("Linear", [x, factor], **_SCALE)


def _take_bias(node: Node, alone: Alone) -> Node | None:
    pair = with_constant(node) if node.op == "AddV2" and not node.bits else None
    if pair is None or pair[0].shape != node.shape:
        return None
    x, addend = pair
    reshape = x if x.record.only_reshapes and alone(x) else None
    linear = x.inputs[0] if reshape else x
    if linear.op != "Linear" or not alone(linear):
        return None
    channels = linear.shape[-1]
    assert channels is not None
    if addend.shape not in ((), (1,)) and not _covers_channels(addend, node.shape, channels):
        return None
    bias = _as_vector(addend, channels)
    if len(linear.inputs) == 3:
        bias = computed("AddV2", [linear.inputs[2], bias], (channels,))
    fused = linear.but(inputs=[*linear.inputs[:2], bias], absorbed=(*linear.absorbed, node.scope))
    return reshape.but(inputs=[fused, *reshape.inputs[1:]]) if reshape else fused


def _take_norm(node: Node, alone: Alone) -> Node | None:
    """A BN that comes as arithmetic on its variables, as in a SavedModel, joins the kernel too."""
    if node.op != "Linear" or node.attrs["kind"] != "scale" or node.bits:
        return None
    linear, gain, *offset = node.inputs
    if linear.op != "Linear" or not alone(linear) or not _holds_inverse_deviation(gain):
        return None
    x, kernel, *bias = linear.inputs
    shape = {"depthwise": kernel.shape[-2:], "transposed": (*gain.shape, 1)}.get(
        linear.attrs["kind"], gain.shape
    )
    factors = computed("Reshape", [gain, constant(shape, "int32")], shape)
    terms = [*(computed("Mul", [each, gain], gain.shape) for each in bias), *offset]
    terms = [computed("AddV2", terms, gain.shape)] if len(terms) == 2 else terms
    inputs = [x, computed("Mul", [kernel, factors], kernel.shape), *terms]
    return linear.but(inputs=inputs, absorbed=(*linear.absorbed, *node.scopes))


def _holds_inverse_deviation(gain: Node) -> bool:
    roots = [node for node in post_order([gain], _inline_inputs) if node.op == "Rsqrt"]
    return any(node.op == "Variable" for node in post_order(roots, _inline_inputs))


def _take_paddings(graph: Graph) -> Graph:
    # The calls of one layer must stay alike, to remain one layer.
    calls = Counter(kernel_identity(node) for node in graph.nodes() if node.op == "Linear")
    once = {n for n in graph.nodes() if n.op == "Linear" and calls[kernel_identity(n)] == 1}
    return graph.rewrite(lambda node, alone: _take_padding(node, alone) if node in once else None)


def _take_padding(node: Node, alone: Alone) -> Node | None:
    """Zeros that are spelled out before a convolution, where they are what SAME would add."""
    pad = node.inputs[0]
    if pad.op != "Pad" or pad.inputs[1].op != "Const" or not alone(pad):
        return None
    linear, (x, amounts) = Linear(**node.attrs), pad.inputs
    if linear.kind not in ("conv", "depthwise") or linear.padding != "VALID" or None in x.shape[1:]:
        return None
    same = []
    sizes: Any = zip(
        x.shape[1:], node.inputs[1].shape, linear.strides, linear.dilations, strict=False
    )
    for size, window, stride, dilation in sizes:
        total = max((window - 1) * dilation - (size - 1) % stride, 0)
        same.append([total // 2, total - total // 2])
    if amounts.payload.tolist() != [[0, 0], *same, [0, 0]]:
        return None
    attrs = {**node.attrs, "padding": "SAME"}
    return node.but(inputs=[x, *node.inputs[1:]], attrs=attrs)


def _fold_batch_norms(graph: Graph, may_fold: Callable[[Node, Node], bool]) -> Graph:
    readers = graph.readers()
    kernels: dict[int, set[Hashable]] = defaultdict(set)
    for node in graph.nodes():
        if node.op == "BatchNorm":
            x = node.inputs[0]
            foldable = x.op == "Linear" and len(readers[x]) == 1 and may_fold(x, node)
            kernels[id(node.payload)].add(kernel_identity(x) if foldable else None)

    def fold(node: Node, alone: Alone) -> Node | None:
        if node.op != "BatchNorm":
            return None
        # A BN that several kernels share keeps its one set of statistics as a layer of its own.
        if len(kernels[id(node.payload)]) == 1 and None not in kernels[id(node.payload)]:
            linear = node.inputs[0]
            return linear.but(
                payload=node.payload,
                follows_training=node.follows_training,
                absorbed=(*linear.absorbed, node.scope),
            )
        channels = node.shape[-1:]
        ones = computed("Fill", [constant(channels, "int32"), constant(1.0)], channels)
        return node.becomes("Linear", [node.inputs[0], ones], **_SCALE)

    return graph.rewrite(fold)


def _take_clamp(node: Node, alone: Alone) -> Node | None:
    x = node.inputs[0] if node.op == "Clamp" else None
    if x is None or not x.record.takes_clamp or not alone(x):
        return None
    if x.clamp != NO_CLAMP:
        return None
    clamp = (node.attrs["low"], node.attrs["high"])
    return x.but(clamp=clamp, absorbed=(*x.absorbed, *node.scopes), bits=node.bits or x.bits)
