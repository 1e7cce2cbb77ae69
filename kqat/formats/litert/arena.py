"""The size of the tensor arena that TFLite Micro needs for a file, as its allocator would plan it.

`kqat.inspect` reports this size, and the C export states it. The arena has two sections. One holds
the tensors and the kernels' scratch space, which share memory where their lifetimes do not overlap.
The other holds the allocator's records, which stay for good.

All sizes here are in bytes, for the reference kernels on a 64-bit processor. `benchmarks/arena.py`
checks them against the real allocator.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kqat.formats.deployed.content import PACKED_BITS, File, Operator, Subgraph, Tensor
from kqat.formats.litert.flatbuffer import called_subgraphs

_ALIGNMENT = 16
_FIXED = 464  # the allocator, the planner and the graph
# The record of each tensor, input or output, operator, scratch buffer and further subgraph.
_A_TENSOR, _A_PORT, _AN_OPERATOR, _A_SCRATCH = 24, 128, 64, 8
_A_SUBGRAPH = 48
_KEPT_BY_KINDS = {  # what an operator keeps of its options and its multipliers
    0: "ARG_MAX ARG_MIN BROADCAST_TO CAST MAXIMUM MINIMUM RSQRT SLICE",
    16: "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR "
    "L2_NORMALIZATION RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT_V2 TRANSPOSE",
    32: "RESHAPE WHILE",
    48: "DEPTH_TO_SPACE DEQUANTIZE GATHER HARD_SWISH LEAKY_RELU LOGISTIC LOG_SOFTMAX MIRROR_PAD "
    "MUL PRELU QUANTIZE RELU RELU6 SPACE_TO_DEPTH TANH",
    64: "MEAN SUM REDUCE_ALL REDUCE_MAX REDUCE_MIN",
    96: "ADD AVERAGE_POOL_2D CONCATENATION CUSTOM MAX_POOL_2D PAD PADV2 SOFTMAX SUB",
    120: "FULLY_CONNECTED",
    176: "BATCH_MATMUL",
    272: "ELU",
    784: "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
_KEPT = {kind: size for size, kinds in _KEPT_BY_KINDS.items() for kind in kinds.split()}
_KEPT_BY_OTHERS = 128
_WITH_KERNEL = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_SOFTMAX_TABLES = 2 * 1040  # at 16 bits
# While it prepares the operators and plans, the allocator borrows the tensors' end for these.
_PLANNING_A_TENSOR, _PLANNING_A_BUFFER = 32, 40
_REQUESTS, _A_REQUEST, _A_FULL_TENSOR = 128, 16, 96


class _Buffer(NamedTuple):
    """Memory that is in use from the turn `first` to the turn `last`. Each operator has a turn."""

    size: int
    first: int
    last: int


def arena_bytes(file: File) -> int:
    """Work out how much memory TFLite Micro needs to load and run a file.

    Args:
        file: The file as it is stored, with the operators that `with_decoders` adds.

    Returns:
        The bytes that `AllocateTensors` needs, including those it only borrows while it plans.
    """
    tensors, operators = list(file.tensors()), list(file.operators())
    schedule = _Schedule(file)
    scratch = [
        _Buffer(_aligned(size), turn, turn)
        for operator, turn in schedule.turns.items()
        for size in _scratch_sizes(operator)
    ]
    lives = ((x, schedule.lives[x]) for x in tensors if x in schedule.lives)
    buffers = [*(_Buffer(_aligned(x.size_in_bytes), *life) for x, life in lives), *scratch]
    kept = _FIXED + _A_TENSOR * len(tensors) + _A_SCRATCH * len(scratch)
    kept += _A_PORT * (len(file.main.inputs) + len(file.main.outputs))
    kept += _A_SUBGRAPH * (len(file.subgraphs) - 1) + sum(map(_kept_by, operators))
    kept += sum(_aligned(x.size_in_bytes) for x in tensors if x.is_variable)
    # The allocator's own working memory is free again before any tensor needs it.
    planning = _PLANNING_A_TENSOR * (len(tensors) + len(scratch))
    planning += _PLANNING_A_BUFFER * len(buffers)
    preparing = max(map(_borrowed_by, operators), default=0)
    borrowed = max(planning, preparing) + _A_REQUEST * (len(scratch) + 1)
    return _aligned(kept + max(_packed_size(buffers), borrowed))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Schedule:
    """When each operator runs, and from when to when each tensor is needed.

    A subgraph has its turns within that of the operator which calls it.
    """

    def __init__(self, file: File) -> None:
        self._file, self._turn = file, 0
        self.turns: dict[Operator, int] = {}
        self.lives: dict[Tensor, list[int]] = {}
        self._add(file.main)

    def _add(self, graph: Subgraph) -> None:
        self._use(graph.inputs)
        for operator in graph.operators:
            self.turns[operator] = self._turn = self._turn + 1
            self._use(operator.outputs)
            for index in called_subgraphs(operator):
                self._turn += 1
                self._add(self._file.subgraphs[index])
            self._use(operator.tensors)
        self._use(graph.outputs)

    def _use(self, tensors: Sequence[Tensor]) -> None:
        for tensor in (x for x in tensors if x.data is None and not x.is_variable):
            self.lives.setdefault(tensor, [self._turn] * 2)[1] = self._turn


def _packed_size(buffers: list[_Buffer]) -> int:
    """The memory that the buffers need under TFLite Micro's greedy planner.

    The largest go first. Each takes the lowest gap that is free for its whole lifetime.
    """
    placed: list[tuple[int, _Buffer]] = []
    # Of equal ones, Micro's planner takes the last first.
    for buffer in sorted(reversed(buffers), key=lambda x: -x.size):
        offset = 0
        for start, other in sorted(placed):
            if other.first <= buffer.last and buffer.first <= other.last:
                if start - offset >= buffer.size:
                    break
                offset = max(offset, start + other.size)
        placed.append((offset, buffer))
    return max((offset + buffer.size for offset, buffer in placed), default=0)


def _scratch_sizes(operator: Operator) -> Iterator[int]:
    """The bytes of each scratch buffer that the operator's kernel asks for."""
    kind, x, y = operator.kind, operator.tensors[0], operator.outputs[0]
    if kind in _WITH_KERNEL and operator.tensors[1].dtype in PACKED_BITS:
        yield math.prod(operator.tensors[1].shape)
    if kind == "TRANSPOSE_CONV" and not y.is_float:
        yield math.prod(y.shape) * (8 if y.dtype == "int16" else 4)
    if kind in ("MEAN", "SUM") and not y.is_float:
        yield 4 * math.prod(y.shape)
    if kind in ("MEAN", "SUM", "MIRROR_PAD") or kind.startswith("REDUCE_"):
        yield from [4 * len(x.shape)] * 2
    if kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield from [4 * y.shape[0] * y.shape[-1]] * 4


def _kept_by(operator: Operator) -> int:
    """The bytes of the records that the operator keeps for good."""
    kind, y = operator.kind, operator.outputs[0]
    size = _AN_OPERATOR + _KEPT.get(kind, _KEPT_BY_OTHERS)
    if kind in _WITH_KERNEL and (kind != "FULLY_CONNECTED" or _scales(operator.tensors[1]) > 1):
        size += 2 * _aligned(4 * y.shape[-1])  # a multiplier and a shift for each channel
    if kind == "SOFTMAX" and y.dtype == "int16":
        size += _SOFTMAX_TABLES
    if kind == "BATCH_MATMUL":  # it keeps room to transpose its operands
        x, w = operator.tensors[:2]
        size += _aligned(x.size_in_bytes) * operator.options.adjX
        size += _aligned(w.size_in_bytes) * (not operator.options.adjY)
    return size


def _borrowed_by(operator: Operator) -> int:
    """The bytes that the operator borrows while it is prepared.

    Each of its tensors then has a full record, with its zero points.
    """
    records = sum(_A_FULL_TENSOR + 4 * _scales(tensor) for tensor in operator.tensors)
    if "CONV" in operator.kind:  # it holds its input, its kernel and its output twice
        return records + 2 * _REQUESTS + 4 * _scales(operator.tensors[1])
    if operator.kind == "CONCATENATION":  # it holds its first input twice
        return records + _REQUESTS
    is_large = operator.kind in _WITH_KERNEL or any(_scratch_sizes(operator))
    return records + (_REQUESTS if is_large else 0)


def _scales(tensor: Tensor) -> int:
    return 0 if tensor.scale is None else len(tensor.scale)
