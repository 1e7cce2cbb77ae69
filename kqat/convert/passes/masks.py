"""Recognizing masks by what they do: push some scores so far down that their reader ignores them.

Models write an attention mask in many ways, such as `where(keep, x, -1e9)` or `x + (1 - keep) *
-1e9`. The large negative value is called the penalty here. No grid can hold both it and the scores.
So all the masks on the way to a softmax become one "Mask" operator just before it, which gives the
masked scores the lowest code. `simplify.py` calls this pass, and `placement.py` makes room for that
code.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from kqat.ir import Alone, Graph, Node, apply, constant, dependencies, post_order, with_constant

# How far down a value must be pushed, for each reader to ignore it.
_LEAST_PENALTY = 100.0
_IGNORED_FROM = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Exp"), _LEAST_PENALTY),
    **dict.fromkeys(("Max", "MaxPool", "ArgMax", "Sigmoid"), 1e4),
}
# Float32 forgets a score that is added to so large a number.
_ERASING = 1e8
# The penalty from which each of these operators counts as a mask, whatever reads its result.
_ALWAYS_MASK_FROM = {"SelectV2": 1e4, "AddV2": _ERASING, "Sub": _ERASING}
_MOST_STEPS = 12  # operators between a mask and its reader, which bounds the recursion
_REARRANGING = ("Reshape", "Squeeze", "ExpandDims", "Transpose")
PICKING = (*_REARRANGING, "StridedSlice", "Slice", "Tile", "BroadcastTo")


class _Mask(NamedTuple):
    """One mask on some scores."""

    keep: Node  # booleans, true for the scores that stay
    erases: bool  # whether masked scores all become equal, and are not just lowered alike


class _Split(NamedTuple):
    """A tensor, taken apart into its ordinary values (None for zeros) and the masks on them."""

    values: Node | None
    masks: tuple[_Mask, ...] = ()


def recognize_masks(graph: Graph, penalty_inputs: Collection[Node]) -> Graph:
    """Replace the masks in a graph by "Mask" nodes.

    Args:
        graph: The graph. Its nodes are changed in place.
        penalty_inputs: The inputs whose data is an additive mask, as `is_penalty` tells.
    """
    splitters = {limit: _Splitter(limit, penalty_inputs) for limit in _IGNORED_FROM.values()}

    def mask_operand(node: Node, alone: Alone) -> None:
        """Gather the masks before an operator that ignores very low values."""
        if node.op in _IGNORED_FROM:
            splitter = splitters[_IGNORED_FROM[node.op]]
            node.inputs[0] = splitter.masked(node.inputs[0], node.op.endswith("Softmax"))

    def mask_in_place(node: Node, alone: Alone) -> Node | None:
        """Replace a mask that has some other reader, such as a loss on the model's outputs."""
        limit = _ALWAYS_MASK_FROM.get(node.op)
        return None if limit is None else _Splitter(limit, ()).masked(node, False)

    return graph.rewrite(mask_operand).rewrite(mask_in_place)


def is_penalty(values: np.ndarray) -> bool:
    """Whether an array is an additive mask: it has both zeros and penalties, and nothing else."""
    is_low = values <= -_LEAST_PENALTY
    return bool(is_low.any() and not is_low.all() and not values[~is_low].any())


class _Splitter:
    """Takes tensors apart into values and masks. A penalty of `limit` or more is a mask."""

    def __init__(self, limit: float, penalty_inputs: Collection[Node]) -> None:
        self._limit = limit
        self._penalty_inputs = penalty_inputs
        self._splits: dict[tuple[Node, float], _Split] = {}

    def masked(self, node: Node, is_softmax: bool) -> Node:
        """Return the tensor as one "Mask" node, or unchanged if it has no masks."""
        values, masks = self._split(node, 1.0, _MOST_STEPS)
        if not masks or values is None or values.inline:
            return node
        both = functools.partial(_logic, "LogicalAnd", node)
        keep = functools.reduce(both, [mask.keep for mask in masks])
        erasing = [mask.keep for mask in masks if mask.erases]
        if is_softmax and len(erasing) < len(masks):
            # A softmax is blind to an offset, so a row that is lowered whole stays as it was.
            keep = _logic("LogicalOr", node, keep, _nowhere_in_row(keep, node))
            keep = functools.reduce(both, erasing, keep)
        return node.becomes("Mask", [values, keep])

    def _split(self, node: Node, gain: float, steps: int) -> _Split:
        """Take a node apart, looking at most `steps` operators back.

        `gain` is what the node is multiplied by on its way to the reader.
        """
        if not node.is_float or not steps:
            return _Split(node)
        if (node, gain) not in self._splits:
            found = self._penalty(node, gain) or self._split_operands(node, gain, steps - 1)
            self._splits[node, gain] = found if found and found.masks else _Split(node)
        return self._splits[node, gain]

    def _split_operands(self, node: Node, gain: float, steps: int) -> _Split | None:
        """Take apart the node's operands, and apply its operator to their values and masks."""
        if node.op in ("AddV2", "Sub"):
            sign = 1 if node.op == "AddV2" else -1
            a = self._split(node.inputs[0], gain, steps)
            b = self._split(node.inputs[1], sign * gain, steps)
            if a.values is None or b.values is None:
                values = a.values or (b.values and _signed(b.values, sign, node))
            else:
                values = _with_operands(node, [a.values, b.values])
            return _Split(values, a.masks + b.masks)
        if node.op == "Mul" and (pair := with_constant(node)) and pair[1].scalar:
            values, masks = self._split(pair[0], gain * pair[1].scalar, steps)
            return _Split(values and _with_operands(node, [values, pair[1]]), masks)
        if node.op in _REARRANGING:
            x, *others = node.inputs
            values, masks = self._split(x, gain, steps)

            def move(tensor: Node) -> Node:
                return _with_operands(node, [_broadcast_like(tensor, x), *others], rearranges=True)

            moved = tuple(_Mask(move(mask.keep), mask.erases) for mask in masks)
            return _Split(values and move(values), moved)
        if node.op == "SelectV2":
            return self._split_select(node, gain, steps)
        if node.op == "Minimum" and gain > 0:
            return self._split_minimum(node, gain, steps)
        return None

    def _split_select(self, node: Node, gain: float, steps: int) -> _Split | None:
        """Take apart `where(condition, scores, penalty)`, with the two branches in either order."""
        condition, if_true, if_false = node.inputs
        for x, filler, kept_where in ((if_true, if_false, True), (if_false, if_true, False)):
            value = _uniform_value(filler)
            if value is not None and gain * value <= -self._limit:
                keep = _condition(condition)
                keep = keep if kept_where else _logic("LogicalNot", node, keep)
                values, masks = self._split(x, gain, steps)
                is_zero = values is not None and _uniform_value(values) == 0
                erases = not is_zero or gain * value <= -_ERASING
                return _Split(None if is_zero else values, (*masks, _Mask(keep, erases)))
        return None

    def _split_minimum(self, node: Node, gain: float, steps: int) -> _Split | None:
        """Take apart `minimum(scores, bound)`, where the bound is very high or very low."""
        for x, bound in (node.inputs, node.inputs[::-1]):
            switch = _as_switch(bound)
            if switch and gain * min(-min(switch.values), max(switch.values)) >= self._limit:
                values, masks = self._split(x, gain, steps)
                return _Split(values, (*masks, _Mask(switch.where(max(switch.values)), True)))
        return None

    def _penalty(self, node: Node, gain: float) -> _Split | None:
        """Read the node as an additive mask. None if it is not one."""
        if node in self._penalty_inputs and gain > 0:
            keep = _logic("Greater", node, node, constant(-_LEAST_PENALTY))
            return _Split(None, (_Mask(keep, True),))
        if node.inline:
            return self._fixed_penalty(node, gain)
        switch = _as_switch(node)
        if switch is None or 0 not in switch.values or gain * sum(switch.values) > -self._limit:
            return None
        return _Split(None, (_Mask(switch.where(0), gain * sum(switch.values) <= -_ERASING),))

    def _fixed_penalty(self, node: Node, gain: float) -> _Split | None:
        """Read an inline node, which the data's values do not affect, as an additive mask."""
        if node.op == "Const":
            is_low = np.float64(node.payload) * gain <= -self._limit
            lows = node.payload[is_low]
            # Low values that differ are a bias, such as one that falls with distance.
            if is_low.all() or not is_low.any() or not _are_masks(lows, gain):
                return None
            rest = np.where(is_low, 0, node.payload)
            mask = _Mask(constant(~is_low), bool(np.all(np.float64(lows) * gain <= -_ERASING)))
            return _Split(constant(rest) if rest.any() else None, (mask,))
        # Otherwise it may be computed from the data's shape, as a causal mask for any length is.
        parts = dependencies([node])
        if any(part.op == "Variable" for part in parts) or node.op in ("AddV2", "Sub"):
            return None
        scalars = [abs(gain * part.scalar) for part in parts if part.is_float and part.scalar]
        if max(scalars, default=0) < self._limit:
            return None
        keep = _logic("Greater" if gain > 0 else "Less", node, node, constant(-self._limit / gain))
        others = _with_operands(node.becomes("SelectV2", []), [keep, node, constant(0.0)])
        return _Split(others, (_Mask(keep, max(scalars) >= _ERASING),))


def _are_masks(lows: np.ndarray, gain: float) -> bool:
    """Whether low values are penalties: they are all equal, or all very low."""
    return lows.min() == lows.max() or bool(np.all(np.float64(lows) * gain <= -1e4))


class _Switch(NamedTuple):
    """A tensor that is `values[1]` where `flag` is true, and `values[0]` elsewhere."""

    flag: Node
    values: tuple[float, float]

    def where(self, value: float) -> Node:
        """Make the booleans that are true where the tensor has this one of its two values."""
        return self.flag if self.values[1] == value else _logic("LogicalNot", self.flag, self.flag)


def _as_switch(node: Node) -> _Switch | None:
    """Read the node as a function of one tensor of zeros and ones, with no weights. Else None."""
    source, chain = node, []
    while (operand := _only_operand(source)) and (source.dtype != "bool" or operand.is_float):
        chain.append(source)
        source = operand
    if source.inline or not chain or not _is_free_of_weights(source):
        return None
    flag, values = source, tf.constant(np.array([0, 1], source.dtype))
    if source.is_float:
        flag = _logic("Greater", node, source, constant(0.5))
    elif source.dtype != "bool":
        flag = _logic("NotEqual", node, source, constant(0, source.dtype))
    for link in reversed(chain):
        if link.record.pointwise:
            operands = [tf.constant(x.payload) if x.inline else values for x in link.inputs]
            values = apply(link.op, operands, link.attrs)
        else:
            flag = _with_operands(link, [flag, *link.inputs[1:]], rearranges=True)
    return _Switch(flag, (float(values[0]), float(values[1])))


def _only_operand(node: Node) -> Node | None:
    """The one tensor that the node picks values from, or is an elementwise function of, if any."""
    data = node.layer_inputs
    if node.inline or len(data) != 1:
        return None
    if node.op in PICKING:
        return data[0] if data[0] is node.inputs[0] else None
    has_scalars = all(x.scalar is not None for x in node.inputs if x.inline)
    return data[0] if node.record.pointwise and has_scalars else None


def _is_free_of_weights(node: Node) -> bool:
    """Whether no layer with weights takes part in the real values that lead to the node."""
    weighted = ("Linear", "Variable", "Item", "BatchNorm")
    sources = post_order([node], lambda n: n.inputs if n.is_float and n.op not in weighted else [])
    return not any(source.is_float and source.op in weighted for source in sources)


def _condition(node: Node) -> Node:
    """Restate a condition so that integer kernels can compute it. They lack equality of reals."""
    source = node
    while source.op in PICKING:
        source = source.inputs[0]
    switch = _as_switch(node) if source.op in ("Equal", "NotEqual") else None
    return switch.where(1) if switch and sum(switch.values) == 1 else node


def _uniform_value(node: Node) -> float | None:
    """The one value that a tensor has everywhere, or None if that is not known."""
    if node.op == "Const":
        values = np.unique(node.payload)
        return float(values[0]) if len(values) == 1 else None
    if node.op in ("ZerosLike", "OnesLike"):
        return float(node.op == "OnesLike")
    if node.op in ("Fill", "BroadcastTo"):
        return _uniform_value(node.inputs[1 if node.op == "Fill" else 0])
    if node.inline and node.record.pointwise and node.is_float:
        operands = [_uniform_value(x) for x in node.inputs]
        if None not in operands and all(x.is_float for x in node.inputs):
            return float(apply(node.op, list(map(tf.constant, operands)), node.attrs))
    return None


def _with_operands(node: Node, operands: list[Node], rearranges: bool = False) -> Node:
    """Copy the node onto other operands.

    An operator that `rearranges` keeps its shape and takes their type. Any other broadcasts them.
    """
    node = node.but(inputs=operands, inline=all(x.inline for x in operands))
    if rearranges:
        return node.but(dtype=operands[0].dtype)
    shapes = (tf.TensorShape(x.shape) for x in operands)
    return node.but(shape=tuple(functools.reduce(tf.broadcast_static_shape, shapes)))


def _logic(op: str, beside: Node, *operands: Node) -> Node:
    """Make a boolean node, in the same layer as `beside`."""
    return _with_operands(beside.becomes(op, []).but(dtype="bool"), list(operands))


def _signed(node: Node, sign: int, beside: Node) -> Node:
    """Return the node, or its negative if `sign` is -1."""
    return node if sign > 0 else _with_operands(beside.becomes("Neg", []), [node])


def _broadcast_like(node: Node, like: Node) -> Node:
    """Broadcast `node` to the shape of `like`, without making it depend on the values of `like`."""
    if node.shape == like.shape:
        return node
    spread = like.becomes("BroadcastTo", [node, _shape_of(like)])
    return spread.but(dtype=node.dtype, inline=node.inline)


def _shape_of(node: Node) -> Node:
    """Make an inline node that gives the node's shape."""
    if None not in node.shape:
        return constant(node.shape, "int32")
    source = node
    # A sum with a mask is about to go, so an operand of the same shape stands for it.
    while source.record.pointwise and not source.inline:
        alike = [x for x in source.layer_inputs if x.shape == node.shape and x.is_float]
        if not alike:
            break
        source = alike[0]
    return Node("Shape", [source], (len(node.shape),), "int32", {"out_type": "int32"}, inline=True)


def _nowhere_in_row(keep: Node, beside: Node) -> Node:
    """Make a boolean for each row along the last axis, which is true if nothing in it is kept."""
    dropped = _logic("LogicalNot", beside, keep)
    shape = (*keep.shape[:-1], 1)
    everywhere = dropped.becomes("All", [dropped, constant([-1], "int32")], keep_dims=True)
    return everywhere.but(shape=shape)
