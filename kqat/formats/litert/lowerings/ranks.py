"""The workaround that rewrites an operator on more than four axes as one on at most four.

Older runtimes, CMSIS-NN and Vela refuse five axes, abort on them, or get them wrong. Neighbouring
axes that an operator treats alike can be merged into one, and an axis of size 1 can be dropped. So
each function here reshapes the operands, adds the operator, and reshapes its result back. It
returns False, and adds nothing, if too many axes would remain.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kqat.formats.deployed.content import FREE, Operator, Tensor, for_kinds
from kqat.formats.litert.lowerings.builder import Builder

MOST_AXES = 4
Groups = list[list[int]]  # runs of axes, each of which becomes one


def with_few_axes(b: Builder, op: Operator) -> bool:
    """Add the operator on at most four axes and return True, if it has more and can be merged."""
    is_deep = any(len(tensor.shape) > MOST_AXES for tensor in op.tensors)
    return is_deep and op.kind in _BY_KIND and _BY_KIND[op.kind](b, op)


def _groups(roles: Sequence[Hashable | None]) -> Groups:
    """Group neighbouring axes that have equal roles. The role None drops an axis of size 1."""
    kept = [axis for axis, role in enumerate(roles) if role is not None]
    return [list(run) for _, run in itertools.groupby(kept, roles.__getitem__)] or [[0]]


def _sizes(shape: Sequence[int], groups: Groups) -> list[int]:
    """The shape in which each group of axes is one axis."""
    runs = ([shape[axis] for axis in group] for group in groups)
    return [FREE if FREE in run else math.prod(run) for run in runs]


def _padded(x: Tensor, rank: int) -> tuple[int, ...]:
    """The shape of `x` as broadcasting extends it to `rank` axes."""
    return (1,) * (rank - len(x.shape)) + x.open_shape


def _add(
    b: Builder, op: Operator, inputs: Sequence[Tensor | None], sizes: Sequence[int], **options: Any
) -> bool:
    """Add `op` on the merged `inputs`, and reshape its result from `sizes` to its own shape."""
    y = op.outputs[0]
    b.reshape(b.add_like(op, inputs, b.like(y, "merged", open_shape=sizes), **options), y)
    return True


def _fits(shape: Sequence[int], groups: Groups) -> bool:
    """Whether the merged shape has few enough axes, and at most one whose size is free."""
    return len(groups) <= MOST_AXES and _sizes(shape, groups).count(FREE) <= 1


def _broadcasting(b: Builder, op: Operator) -> bool:
    """Merge the axes along which the same operands are broadcast."""
    y = op.outputs[0].open_shape
    shapes = [_padded(x, len(y)) for x in op.tensors[:-1]]
    roles: list[Hashable] = [
        None if size == 1 else tuple(shape[axis] == 1 for shape in shapes)
        for axis, size in enumerate(y)
    ]
    if op.kind == "BATCH_MATMUL":
        roles[-2:] = ["rows", "columns"]
    groups = _groups(roles)
    if not _fits(y, groups):
        return False
    inputs = [b.reshaped(x, _sizes(s, groups)) for x, s in zip(op.tensors, shapes, strict=False)]
    return _add(b, op, inputs, _sizes(y, groups))


def _around(op: Operator, touched: Sequence[int]) -> Groups:
    """Group the first operand's axes so that each touched axis stays apart, and others merge."""
    roles = [None if size == 1 else "untouched" for size in op.tensors[0].open_shape]
    return _groups([axis if axis in touched else role for axis, role in enumerate(roles)])


def _on_rows(b: Builder, op: Operator) -> bool:
    """Merge all the leading axes, for an operator that works along the last."""
    x, y = op.tensors[0], op.outputs[0]
    return _add(b, op, [b.reshaped(x, (FREE, x.shape[-1])), *op.inputs[1:]], (FREE, y.shape[-1]))


def _concatenation(b: Builder, op: Operator) -> bool:
    y, groups = op.outputs[0].open_shape, _around(op, [op.options.axis])
    if not _fits(y, groups):
        return False
    inputs = [b.reshaped(x, _sizes(x.open_shape, groups)) for x in op.tensors[:-1]]
    return _add(b, op, inputs, _sizes(y, groups), axis=groups.index([op.options.axis]))


def _reduction(b: Builder, op: Operator) -> bool:
    """Merge neighbouring axes that are both reduced, or both kept."""
    x, axes = op.tensors[0], op.tensors[1].array().ravel() % len(op.tensors[0].shape)
    roles = [i in axes if i in axes or size != 1 else None for i, size in enumerate(x.open_shape)]
    groups = _groups(roles)
    if not _fits(x.open_shape, groups):
        return False
    sizes = _sizes(x.open_shape, groups)
    reduced = [position for position, group in enumerate(groups) if group[0] in axes]
    operands = [b.reshaped(x, sizes), b.constant("axes", reduced)]
    left = [1 if position in reduced else size for position, size in enumerate(sizes)]
    return _add(b, op, operands, left, keepDims=True)


def _by_axis(b: Builder, op: Operator) -> bool:
    """Merge the axes that a pad or a slice leaves alone, and its parameters' entries for them."""
    x, y = op.tensors[0], op.outputs[0]
    count = {"SLICE": 2, "STRIDED_SLICE": 3}.get(op.kind, 1)
    parameters, others = op.tensors[1 : 1 + count], op.tensors[1 + count : -1]
    if any(tensor.data is None for tensor in parameters):
        return False
    arrays = [tensor.array() for tensor in parameters]
    is_reversed = arrays[-1] < 0 if op.kind == "STRIDED_SLICE" else np.zeros(len(x.shape), bool)
    touched = [i for i, size in enumerate(x.shape) if size != y.shape[i] or is_reversed[i]]
    groups = _around(op, touched)
    if not _fits(x.open_shape, groups):
        return False
    sizes = _sizes(x.open_shape, groups)
    wholes = {"SLICE": (0, -1), "STRIDED_SLICE": (0, 0, 1)}.get(op.kind, ([0, 0],))
    merged = [
        b.constant("limits", [array[run[0]] if run[0] in touched else whole for run in groups])
        for array, whole in zip(arrays, wholes, strict=True)
    ]
    options = {}
    if op.kind == "STRIDED_SLICE":
        to_the_end = (g[0] not in touched or op.options.endMask >> g[0] & 1 for g in groups)
        options["endMask"] = sum(1 << axis for axis, flag in enumerate(to_the_end) if flag)
    operands = [b.reshaped(x, sizes), *merged, *others]
    return _add(b, op, operands, _sizes(y.open_shape, groups), **options)


def _transpose(b: Builder, op: Operator) -> bool:
    """Move one run of axes after another to its place. Each move is a transpose on four axes."""
    x, shape = op.tensors[0], op.tensors[0].open_shape
    if shape.count(FREE) > 1:
        return False
    wanted = [int(axis) for axis in op.tensors[1].array() % len(shape) if shape[axis] != 1]
    now = sorted(wanted)
    while now != wanted:
        start = next(i for i, axis in enumerate(now) if axis != wanted[i])
        first = last = now.index(wanted[start])
        while last < len(now) and now[last] == wanted[start + last - first]:
            last += 1
        done, passed, moving, rest = now[:start], now[start:first], now[first:last], now[last:]
        merged = b.reshaped(x, _sizes(shape, [done, passed, moving, rest]))
        x, now = b.transposed(merged, (0, 2, 1, 3)), [*done, *moving, *passed, *rest]
    b.reshape(x, op.outputs[0])
    return True


_BY_KIND = {
    **for_kinds("ADD SUB MUL MAXIMUM MINIMUM PRELU SELECT_V2 BATCH_MATMUL", _broadcasting),
    **for_kinds("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", _broadcasting),
    **for_kinds("LOGICAL_AND LOGICAL_OR", _broadcasting),
    **for_kinds("SOFTMAX LOG_SOFTMAX FULLY_CONNECTED", _on_rows),
    **for_kinds("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY", _reduction),
    **for_kinds("PAD PADV2 MIRROR_PAD SLICE STRIDED_SLICE", _by_axis),
    "CONCATENATION": _concatenation,
    "TRANSPOSE": _transpose,
}
FEW_AXES_KINDS = tuple(_BY_KIND)
