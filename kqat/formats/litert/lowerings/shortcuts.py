"""Rewrites that save work in a file for a CPU, and change no result.

They run on the finished operators of the main graph, whichever layers those came from.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kqat.formats.deployed.content import FREE, Operator, Subgraph, Tensor, packed
from kqat.formats.deployed.loops import slice_frames
from kqat.formats.deployed.lowering import KeptRow
from kqat.formats.litert.lowerings.builder import Builder, Producers
from kqat.formats.litert.lowerings.places import Place, moved

_ELEMENTWISE = (
    *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "RSQRT", "SQUARE"),
    *("RELU", "LEAKY_RELU", "ELU", "GELU", "HARD_SWISH", "LOGISTIC", "TANH"),
)
_SMALL_CONSTANT = 2**12  # in bytes. A larger one is a kernel, and not worth comparing.


def share_results(graph: Subgraph) -> None:
    """Compute only once what several operators compute alike, such as each block's mask."""
    first: dict[Any, Tensor] = {}
    same: dict[Tensor | None, Tensor] = {}

    def identity(x: Tensor | None) -> Any:
        is_small = x is not None and x.data is not None and len(x.data) <= _SMALL_CONSTANT
        is_plain = x is not None and x.scale is None and x.block_scales is None
        return (x.data, x.dtype, x.shape) if x and is_small and is_plain else x

    for op in graph.operators:
        op.inputs = [same.get(x, x) for x in op.inputs]
        y = op.outputs[0]
        if op.in_float_layer or len(op.outputs) > 1 or y.scale is not None or y in graph.outputs:
            continue
        options = repr(vars(op.options)) if op.options is not None else ""
        key = (op.kind, options, y.dtype, y.open_shape, *map(identity, op.inputs))
        same[y] = first.setdefault(key, y)


def share_grouped_heads(b: Builder, op: Operator, producers: Producers) -> bool:
    """Multiply each group of query heads by its one head of keys or values, and not by copies.

    That is grouped-query attention (Ainslie et al., 2023, arXiv:2305.13245), as a model writes it:
    with each head of keys repeated. The rows of a group's queries become one matrix instead.
    """
    if op.kind != "BATCH_MATMUL" or op.options.adjX or op.in_float_layer:
        return False
    x, y = op.tensors[0], op.outputs[0]
    is_plain = y.is_float and not y.signature and x.shape[:-2] == y.shape[:-2]
    if not is_plain or (unique := _without_copies(b, op.tensors[1], producers)) is None:
        return False
    groups = (*x.shape[:-3], unique.shape[-3])
    rows = b.reshaped(x, (*groups, FREE, x.shape[-1]))
    grouped = b.like(y, "grouped", open_shape=(*groups, FREE, y.shape[-1]))
    b.reshape(b.add_like(op, [rows, unique], grouped), y)
    return True


def _without_copies(b: Builder, heads: Tensor, producers: Producers) -> Tensor | None:
    """Compute `heads` with each head once, if axis -3 holds runs of copies. Else return None."""
    steps, x = list[Operator](), heads
    while (op := producers.get(x)) and op.kind in ("RESHAPE", "TRANSPOSE"):
        steps, x = [op, *steps], op.tensors[0]
    if op is None or op.kind not in ("TILE", "BROADCAST_TO"):
        return None
    source = op.tensors[0]
    grown = [i for i, sizes in enumerate(zip(source.shape, x.shape, strict=False)) if np.ptp(sizes)]
    if len(source.shape) != len(x.shape) or [source.shape[axis] for axis in grown] != [1]:
        return None
    copies, places = x.shape[grown[0]], [Place(grown[0])]
    for step in steps:
        if (place := moved(step, places[-1], copies)) is None:
            return None
        places.append(place)
    if places[-1] != Place(len(heads.shape) - 3):
        return None
    for step, (axis, _) in zip(steps, places[1:], strict=True):
        y = b.resized(step.outputs[0], "unique", {axis: step.outputs[0].shape[axis] // copies})
        is_reshape = step.kind == "RESHAPE"
        source = (
            b.reshape(source, y) if is_reshape else b.add_like(step, [source, step.inputs[1]], y)
        )
    return source


def compute_only_read_rows(b: Builder) -> dict[str, KeptRow]:
    """Compute only one position of the tensors of which the outputs read no other.

    A classifier reads one token of its last block. All that follows that block's keys and values
    then needs only this token.

    Returns:
        By the name of each tensor that has been cut down, what is left of it.
    """
    graph = b.file.main
    needs = _needed_rows(graph)
    operators, graph.operators = graph.operators, []
    wanted = [_operand_rows(op, needs.get(op.outputs[0])) for op in operators]
    idle_slices = {op for op in operators if _sliced_row(op) and needs.get(op.tensors[0])}
    for y, row in needs.items():
        if row is not None:
            cut = b.resized(y, "row", {row.axis: 1})
            y.shape, y.signature = cut.shape, cut.signature
    for op, rows in zip(operators, wanted, strict=True):
        b.layer, x, y = op.layer, op.tensors[0], op.outputs[0]
        if op in idle_slices:
            b.reshape(x, y)
        elif needs.get(y) is None:
            graph.operators.append(op)
        else:
            pairs = zip(op.inputs, rows, strict=True)
            op.inputs = [_row_of(b, x, r) if x and r and not needs.get(x) else x for x, r in pairs]
            if op.kind == "RESHAPE":
                op.inputs[1] = b.constant("shape", y.open_shape)
            graph.operators.append(op)
    return {y.name: row for y, row in needs.items() if row is not None}


def _row_of(b: Builder, x: Tensor, row: KeptRow) -> Tensor:
    if x.data is None:
        return slice_frames(b, x, row.axis, row.index, 1)
    values = np.take(x.array(), [row.index], row.axis)
    return replace(x, name=b.name("row"), shape=values.shape, data=packed(values, x.dtype))


def _needed_rows(graph: Subgraph) -> dict[Tensor, KeptRow | None]:
    """For each computed tensor, the one position that must be computed, or None for all."""
    read: dict[Tensor | None, KeptRow | None] = dict.fromkeys(graph.outputs)
    needs: dict[Tensor, KeptRow | None] = {}
    for op in reversed(graph.operators):
        y = op.outputs[0]
        if not (op.in_float_layer or any(result in read for result in op.outputs)):
            continue
        rows = _operand_rows(op, read.get(y))
        needs[y] = read.get(y) if any(rows) and not _sliced_row(op) else None
        for x, row in zip(op.inputs, rows, strict=True):
            read[x] = row if read.get(x, row) == row else None
    return needs


def _sliced_row(op: Operator) -> KeptRow | None:
    """The position that a slice keeps, if it keeps one on a single axis and all on the others."""
    if op.kind not in ("SLICE", "STRIDED_SLICE") or op.in_float_layer:
        return None
    x, begin, y = op.tensors[0], op.tensors[1], op.outputs[0]
    axes = [axis for axis, size in enumerate(y.shape) if size != x.shape[axis]]
    if any(operand.data is None for operand in op.tensors[1:-1]) or len(axes) != 1:
        return None
    is_forward = op.kind == "SLICE" or np.all(op.tensors[3].array() > 0)
    (axis,) = axes
    is_row = is_forward and axis > 0 and y.shape[axis] == 1 and x.open_shape[axis] > 0
    return KeptRow(axis, int(begin.array()[axis]), x.shape[axis]) if is_row else None


def _operand_rows(op: Operator, row: KeptRow | None) -> list[KeptRow | None]:
    """For each operand, the position that gives this `row` of the result. None stands for all."""
    whole: list[KeptRow | None] = [None] * len(op.inputs)
    if sliced := _sliced_row(op):
        return [sliced, *whole[1:]]
    if row is None or op.in_float_layer or not op.outputs[0].is_float:
        return whole
    rank = len(op.outputs[0].shape)
    if op.kind in _ELEMENTWISE:
        shapes = [x.shape for x in op.tensors[:-1]]
        axes = [row.axis - rank + len(shape) for shape in shapes]
        pairs = zip(axes, shapes, strict=True)
        return [row._replace(axis=a) if a >= 0 and shape[a] > 1 else None for a, shape in pairs]
    axis = _source_axis(op, row.axis)
    return whole if axis is None else [row._replace(axis=axis), *whole[1:]]


def _source_axis(op: Operator, axis: int) -> int | None:
    """The axis of the first operand that becomes `axis` of the result, position for position."""
    x, y = op.tensors[0], op.outputs[0]
    last = len(y.shape) - 1
    if op.kind in ("FULLY_CONNECTED", "SOFTMAX"):
        return axis if axis < last and len(x.shape) == len(y.shape) else None
    if op.kind in ("MEAN", "SUM"):
        return axis if op.options.keepDims else None
    if op.kind == "BATCH_MATMUL":
        return len(x.shape) - 2 if axis == last - 1 and not op.options.adjX else None
    if op.kind == "TRANSPOSE":
        return int(op.tensors[1].array()[axis])
    if op.kind == "RESHAPE":
        place = (np.prod(y.shape[:axis]), y.shape[axis])
        same = (i for i, size in enumerate(x.shape) if (np.prod(x.shape[:i]), size) == place)
        return next((i for i in same if x.open_shape[i] > 0), None)
    return None
