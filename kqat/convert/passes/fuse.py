"""Fusing a linear map with its padding, bias, batch normalization (BN) and clamp.

An integer kernel does all of these in one operator, and rounds only its result. Training must round
in the same place, so they become one "Linear" node. Fusion follows the data flow, not the layers,
and stops wherever something else reads a tensor in between. It runs after `simplify.py`.

Folding BN into the kernel follows Jacob et al., 2018 (arXiv:1712.05877).
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from kqat.core.numerics.grid import NO_CLAMP
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.volumes import Window
from kqat.ir import Alone, Graph, Node, computed, constant, dependencies, variables, with_constant

SCALE = dataclasses.asdict(Linear("scale"))  # the attributes of a factor for each channel


def fuse(graph: Graph, may_fold: Callable[[Node, Node], bool]) -> Graph:
    """Fuse all that can be fused. A node that has taken a BN holds that layer as its payload.

    Args:
        graph: A simplified graph. Its nodes are changed in place.
        may_fold: Called as `may_fold(linear, bn)` on two nodes. Says whether the user allows that
            BN to fold into that kernel.
    """
    graph = graph.rewrite(_scale_channels).rewrite(_fuse_bias).rewrite(_fuse_inline_norm)
    return _fold_batch_norms(_fuse_paddings(graph), may_fold).rewrite(_fuse_clamp)


def kernel_identity(node: Node) -> Hashable:
    """A key that is equal for the "Linear" nodes that are calls of one layer with one kernel."""
    weights = variables(node.inputs[1:2])
    layer = node.scope[-1].layer if weights and node.scope else node
    return id(layer), tuple(map(id, weights)), node.inputs[1].shape, repr(node.attrs)


def _covers_channels(value: Node, shape: tuple, channels: int | None) -> bool:
    """Whether `value` has one entry for each of the `channels` that end a tensor of `shape`."""
    sizes = list(value.shape)
    while len(sizes) > 1 and sizes[0] == 1:
        del sizes[0]
    if None in sizes or not 0 < len(sizes) < len(shape) or len(value.shape) > len(shape):
        return False
    return tuple(sizes) == shape[-len(sizes) :] and math.prod(filter(None, sizes)) == channels


def _as_vector(value: Node, channels: int) -> Node:
    """Reshape or broadcast a weight to the shape (channels,)."""
    if value.shape == (channels,):
        return value
    flat = computed("Reshape", [value, constant([-1], "int32")], (None,))
    return computed("BroadcastTo", [flat, constant([channels], "int32")], (channels,))


def _scale_channels(node: Node, alone: Alone) -> Node | None:
    """Make `(x + shift) * factor`, with a factor for each channel, a "Linear" node of kind "scale".

    Such factors are exact as a kernel with a scale a channel. As an operand they would be rounded.
    """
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
        return node.becomes("Linear", [shift[0], factor, bias], **SCALE).but(absorbed=x.scopes)
    return node.becomes("Linear", [x, factor], **SCALE)


def _fuse_bias(node: Node, alone: Alone) -> Node | None:
    """Make a constant that is added to a kernel's result its bias, even across a reshape."""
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


def _fuse_inline_norm(node: Node, alone: Alone) -> Node | None:
    """Fold a BN that comes as plain arithmetic on its variables, as it does in a SavedModel."""
    if node.op != "Linear" or node.attrs["kind"] != "scale" or node.bits:
        return None
    linear, gain, *offset = node.inputs
    if linear.op != "Linear" or not alone(linear) or not _holds_inverse_deviation(gain):
        return None
    x, kernel, *bias = linear.inputs
    shapes = {"depthwise": kernel.shape[-2:], "transposed": (*gain.shape, 1)}
    shape = shapes.get(linear.attrs["kind"], gain.shape)  # to line up with the output channels
    factors = computed("Reshape", [gain, constant(shape, "int32")], shape)
    terms = [*(computed("Mul", [each, gain], gain.shape) for each in bias), *offset]
    terms = [computed("AddV2", terms, gain.shape)] if len(terms) == 2 else terms
    inputs = [x, computed("Mul", [kernel, factors], kernel.shape), *terms]
    return linear.but(inputs=inputs, absorbed=(*linear.absorbed, *node.scopes))


def _holds_inverse_deviation(gain: Node) -> bool:
    """Whether a gain is computed from the inverse root of a variable, which marks it as a BN's."""
    roots = [node for node in dependencies([gain]) if node.op == "Rsqrt" and node.inline]
    return bool(variables(roots))


def _fuse_paddings(graph: Graph) -> Graph:
    """Fuse explicit paddings into the convolutions that are called only once."""
    # The calls of one layer must stay alike, to remain one layer.
    calls = Counter(kernel_identity(node) for node in graph.nodes() if node.op == "Linear")
    once = {n for n in graph.nodes() if n.op == "Linear" and calls[kernel_identity(n)] == 1}
    return graph.rewrite(lambda node, alone: _fuse_padding(node, alone) if node in once else None)


def _fuse_padding(node: Node, alone: Alone) -> Node | None:
    """Drop a zero padding before a VALID convolution, if it is exactly what SAME would add."""
    pad = node.inputs[0]
    if pad.op != "Pad" or pad.inputs[1].op != "Const" or not alone(pad):
        return None
    linear, (x, amounts) = Linear(**node.attrs), pad.inputs
    if linear.kind not in ("conv", "depthwise") or linear.padding != "VALID" or None in x.shape[1:]:
        return None
    same = []
    axes: Any = (x.shape[1:], node.inputs[1].shape, linear.strides, linear.dilations)
    for size, window, stride, dilation in zip(*axes, strict=False):
        same.append(list(Window(window, stride, dilation, is_padded=True).padding(size)))
    if amounts.payload.tolist() != [[0, 0], *same, [0, 0]]:
        return None
    attrs = {**node.attrs, "padding": "SAME"}
    return node.but(inputs=[x, *node.inputs[1:]], attrs=attrs)


def _fold_batch_norms(graph: Graph, may_fold: Callable[[Node, Node], bool]) -> Graph:
    """Fold each BN layer into the kernel before it, or else into a new kernel of ones."""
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
            folded = node.inputs[0].but(absorbed=(*node.inputs[0].absorbed, node.scope))
            return folded.but(payload=node.payload, follows_training=node.follows_training)
        channels = node.shape[-1:]
        ones = computed("Fill", [constant(channels, "int32"), constant(1.0)], channels)
        return node.becomes("Linear", [node.inputs[0], ones], **SCALE)

    return graph.rewrite(fold)


def _fuse_clamp(node: Node, alone: Alone) -> Node | None:
    """Move a ReLU or another clamp into the operator before it, if that one's kernel can clamp."""
    x = node.inputs[0] if node.op == "Clamp" else None
    if x is None or not x.record.fuses_clamp or not alone(x) or x.clamp != NO_CLAMP:
        return None
    clamp = (node.attrs["low"], node.attrs["high"])
    return x.but(clamp=clamp, absorbed=(*x.absorbed, *node.scopes), bits=node.bits or x.bits)
