"""A file's content, in any format, as plain objects that refer to each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

LOWERING_VERSION = 1
"""The version of the lowering: the rules by which kqat turns a quantized model into a file.

`kqat.verify` exports the model again, and pairs the result with the file's tensors by name. Raise
this number whenever a change gives the same model other operators, tensor names, shapes, grids or
constants, in any format. `verify` can then tell a file of another release from a bad one.
"""

FREE = -1  # a size that follows the batch
RESHAPE = "RESHAPE"  # the kind of operator that the passes over any graph know
# Folding on another processor can move a scale by a unit in the last place.
SCALE_TOLERANCE = 2.0**-22
PACKED_BITS = {"int4": 4, "int2": 2}  # the types that NumPy lacks


@dataclass(eq=False)
class Tensor:
    """An activation, or a constant if it has `data`. `axis` is that of a per-channel grid."""

    name: str
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or one of PACKED_BITS
    signature: tuple[int, ...] | None = None  # the shape with FREE sizes, if it has any
    scale: Any = None  # arrays, with one entry or one for each channel; None without a grid
    zero_point: Any = None
    axis: int = 0
    data: bytes | None = None
    is_variable: bool = False
    decoded_bits: int | None = None  # the width in which it is stored, if an operator unpacks it

    @property
    def open_shape(self) -> tuple[int, ...]:
        return self.signature or self.shape

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def size_in_bytes(self) -> int:
        """The memory that its values take."""
        digits = "".join(filter(str.isdigit, self.dtype))
        return -(-int(np.prod(self.shape)) * int(digits or 8) // 8)

    def array(self) -> np.ndarray:
        assert self.data is not None
        return unpacked(self.data, self.dtype)[: int(np.prod(self.shape))].reshape(self.shape)

    def real(self, codes: np.ndarray) -> np.ndarray:
        """The values that this activation's codes stand for."""
        if self.scale is None or self.zero_point is None:
            return codes
        return (codes.astype(np.float32) - np.float32(self.zero_point[0])) * self.scale[0]

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Real values as this activation holds them, rounded as in training."""
        if self.scale is None or self.zero_point is None:
            return np.asarray(values).astype(self.dtype)
        units = np.floor(np.float32(values) * (1 / self.scale[0]) + 0.5) + self.zero_point[0]
        limits = np.iinfo(self.dtype)
        return np.clip(units, limits.min, limits.max).astype(self.dtype)


def packed(values: np.ndarray, dtype: str) -> bytes:
    """A constant's bytes. Narrow values share one, the first in its lowest bits."""
    if dtype not in PACKED_BITS:
        return np.ascontiguousarray(values, dtype).tobytes()
    bits = PACKED_BITS[dtype]
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = values.astype(np.int8).view(np.uint8).ravel() & (2**bits - 1)
    by_byte = np.pad(fields, (0, -values.size % len(shifts))).reshape(-1, len(shifts))
    return np.bitwise_or.reduce(by_byte << shifts, 1).tobytes()


def unpacked(data: bytes, dtype: str) -> np.ndarray:
    """The reverse, as a flat array that includes any padding."""
    if dtype not in PACKED_BITS:
        return np.frombuffer(data, dtype)
    bits = PACKED_BITS[dtype]
    to_the_top = np.arange(8 - bits, -1, -bits, dtype=np.int8)
    return ((np.frombuffer(data, np.int8)[:, None] << to_the_top) >> (8 - bits)).ravel()


@dataclass(eq=False)
class Operator:
    """One operator of the layer named `layer`. `in_island` is True if that is kept in float."""

    kind: str  # in its back end's terms
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Any = None  # likewise
    version: int | None = None  # until the file is whole, for an operator that kqat writes
    layer: str = ""
    in_island: bool = False
    custom: str | None = None  # its name, if its kind is "CUSTOM"
    source: Any = None  # the schema's object for an operator that was read from a file
    intermediates: Sequence[Tensor] = ()  # empty tensors, which state a fused kernel's inner grids

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (*self.inputs, *self.outputs) if tensor is not None]


@dataclass
class Subgraph:
    """Operators in the order in which they run."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        used = (x for op in self.operators for x in (*op.tensors, *op.intermediates))
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def merge_reshapes(self) -> dict[Tensor, Tensor]:
        """Let no reshape read another, nor undo one. Returns what each result was made from."""
        origins: dict[Tensor, Tensor] = {}
        idle: dict[Tensor | None, Tensor] = {}
        for operator in self.operators:
            operator.inputs = [idle.get(x, x) for x in operator.inputs]
            if operator.kind == RESHAPE and not operator.in_island:
                x, y = operator.tensors[0], operator.outputs[0]
                operator.inputs[0] = origins[y] = origins.get(x, x)
                if origins[y].open_shape == y.open_shape:
                    idle[y] = origins[y]
        return origins

    def prune(self) -> None:
        """Drop the operators that no output depends on."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if operator.in_island or needed.intersection(operator.outputs):
                needed.update(operator.tensors)
                kept.append(operator)
        self.operators = kept[::-1]


@dataclass(frozen=True)
class Stream:
    """How a streaming file takes a clip. Its inputs and outputs end in the states.

    Attributes:
        states: How many those are.
        clip: The frames of the clips that the model takes. None if it takes any number.
        inputs: For each of the model's, whether its axis 1 is time.
        outputs: For each of the model's, its axis of time. None if it answers for the whole clip.
        lengths: For each, its size on that axis in such a clip.
        kept: The states that a stateful model keeps from one batch to the next.
        batch: That model's batch size.
    """

    states: int
    clip: int | None
    inputs: Sequence[bool]
    outputs: Sequence[int | None]
    lengths: Sequence[int | None]
    kept: Sequence[int] = ()
    batch: int = 0


@dataclass
class File:
    """The first subgraph is the model. Others are parts of its loops.

    `target` is the one that kqat wrote it for, and `least_release` the oldest runtime for it.
    `lowering_version` is the `LOWERING_VERSION` of the kqat that wrote it. Each of the three is
    None if the file does not say.
    """

    subgraphs: list[Subgraph]
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    producer: str = "kqat"
    target: str | None = None
    least_release: str | None = None
    stream: Stream | None = None
    lowering_version: int | None = LOWERING_VERSION

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    def tensors(self) -> Iterator[Tensor]:
        for subgraph in self.subgraphs:
            yield from subgraph.tensors()

    def operators(self) -> Iterator[Operator]:
        for subgraph in self.subgraphs:
            yield from subgraph.operators


def for_kinds(kinds: str, entry: Any) -> dict[str, Any]:
    """A part of a table of operators: the same entry for each of these space-separated kinds."""
    return dict.fromkeys(kinds.split(), entry)
