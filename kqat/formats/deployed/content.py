"""The content of a file in any format, as plain objects that refer to each other.

A back end builds these records when it exports a model, and then encodes them. It decodes a file
into the same records to run, inspect or verify it.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from kqat.analysis.language import Language

LOWERING_VERSION = 2
"""The version of the lowering: the rules by which kqat turns a quantized model into a file.

`kqat.verify` exports the model again, and pairs the result with the file's tensors by name. Raise
this number whenever a change gives the same model other operators, tensor names, shapes, grids or
constants, in any format. `verify` can then tell a file of another release from a bad one.
"""

FREE = -1  # in a shape, a size that depends on the batch size, or on another open size
RESHAPE = "RESHAPE"  # the kind of a reshape, which is the same in every back end
# The relative difference up to which two scales count as equal. Folding batch normalization on
# another processor can move a scale by a unit in the last place.
SCALE_TOLERANCE = 2.0**-22
PACKED_BITS = {"int4": 4, "int2": 2}  # the types that NumPy lacks


@dataclass(eq=False)
class Tensor:
    """An activation, or a constant if it has `data`. Tensors compare by identity.

    Attributes:
        name: Its name in the file.
        shape: Its sizes. If the batch is free, these are the sizes at a batch of 1.
        dtype: NumPy's name for the type, or a key of `PACKED_BITS`.
        signature: The shape with FREE for each size that depends on the batch. None if none does.
        scale: A float32 vector, with one entry or one for each channel. None if there is no grid.
        zero_point: An integer vector of the same length. None if there is no grid.
        axis: The axis of the channels, if each has its own scale.
        data: A constant's bytes, as the function `packed` lays them out.
        is_variable: Whether the runtime keeps its values from one run to the next.
        decoded_bits: The width in which a constant is stored, if an operator has to unpack it.
        block_scales: For a matrix of codes with a scale for each block of a row, the constant that
            holds those, of shape [rows, blocks]. `scale` is then None.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    signature: tuple[int, ...] | None = None
    scale: Any = None
    zero_point: Any = None
    axis: int = 0
    data: bytes | None = None
    is_variable: bool = False
    decoded_bits: int | None = None
    block_scales: "Tensor | None" = None

    @property
    def open_shape(self) -> tuple[int, ...]:
        """The shape, with FREE for each size that depends on the batch."""
        return self.signature or self.shape

    @property
    def free_sizes(self) -> list[int]:
        """The sizes in `shape` that are FREE, in order."""
        return [n for n, size in zip(self.shape, self.open_shape, strict=True) if size == FREE]

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def block_size(self) -> int | None:
        """How many codes share each of the `block_scales`. None if there are none."""
        return self.shape[-1] // self.block_scales.shape[-1] if self.block_scales else None

    @property
    def size_in_bytes(self) -> int:
        """The memory that its values take."""
        digits = "".join(filter(str.isdigit, self.dtype))
        return -(-int(np.prod(self.shape)) * int(digits or 8) // 8)

    def array(self) -> np.ndarray:
        """Return a constant's codes or values, in its shape."""
        assert self.data is not None
        return unpacked(self.data, self.dtype)[: int(np.prod(self.shape))].reshape(self.shape)

    def with_values(self, values: np.ndarray, dtype: str | None = None) -> "Tensor":
        """Copy a constant, with the same name and grid, to hold other codes or another type."""
        dtype = dtype or self.dtype
        return replace(self, shape=values.shape, dtype=dtype, data=packed(values, dtype))

    def real(self, codes: np.ndarray) -> np.ndarray:
        """Dequantize codes on this tensor's per-tensor grid. With no grid, they pass unchanged."""
        if self.scale is None or self.zero_point is None:
            return codes
        return (codes.astype(np.float32) - np.float32(self.zero_point[0])) * self.scale[0]

    def codes(self, values: np.ndarray) -> np.ndarray:
        """Quantize real values to this tensor's per-tensor grid, rounding as training does.

        If the tensor has no grid, the values are only cast to its type.
        """
        if self.scale is None or self.zero_point is None:
            return np.asarray(values).astype(self.dtype)
        units = np.floor(np.float32(values) * (1 / self.scale[0]) + 0.5) + self.zero_point[0]
        limits = np.iinfo(self.dtype)
        return np.clip(units, limits.min, limits.max).astype(self.dtype)


def packed(values: np.ndarray, dtype: str) -> bytes:
    """Encode an array as the bytes of a constant.

    Args:
        values: An array of any shape, whose values fit the type.
        dtype: NumPy's name for the type, or a key of `PACKED_BITS`. Values of those narrow types
            share a byte, with the first in its lowest bits. Zeros fill the last byte.
    """
    if dtype not in PACKED_BITS:
        return np.ascontiguousarray(values, dtype).tobytes()
    bits = PACKED_BITS[dtype]
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = values.astype(np.int8).view(np.uint8).ravel() & (2**bits - 1)
    by_byte = np.pad(fields, (0, -values.size % len(shifts))).reshape(-1, len(shifts))
    return np.bitwise_or.reduce(by_byte << shifts, 1).tobytes()


def unpacked(data: bytes, dtype: str) -> np.ndarray:
    """Decode the bytes that `packed` gives into a flat array, which includes any padding.

    Values of a narrow type come back as int8.
    """
    if dtype not in PACKED_BITS:
        return np.frombuffer(data, dtype)
    bits = PACKED_BITS[dtype]
    to_the_top = np.arange(8 - bits, -1, -bits, dtype=np.int8)
    return ((np.frombuffer(data, np.int8)[:, None] << to_the_top) >> (8 - bits)).ravel()


@dataclass(eq=False)
class Operator:
    """One operator of a file. Operators compare by identity.

    Attributes:
        kind: What it computes, in its back end's terms, such as "CONV_2D".
        inputs: Its operands. None stands for an optional one that is left out.
        outputs: Its results.
        options: Its attributes, in its back end's terms.
        version: TFLite's version of the operator. For one that kqat writes, this is None until the
            file is complete.
        layer: The name of the quantized model's layer that it belongs to.
        in_float_layer: Whether that layer is kept in float.
        custom: Its name, if its kind is "CUSTOM".
        source: The schema's object, for an operator that was read from a file.
        intermediates: Empty tensors that state the inner grids of a fused kernel.
    """

    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Any = None
    version: int | None = None
    layer: str = ""
    in_float_layer: bool = False
    custom: str | None = None
    source: Any = None
    intermediates: Sequence[Tensor] = ()

    @property
    def tensors(self) -> list[Tensor]:
        """The operands that are present, and then the results."""
        return [tensor for tensor in (*self.inputs, *self.outputs) if tensor is not None]


@dataclass
class Subgraph:
    """Operators in the order in which they run."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        """List every tensor once, in the order of first use."""
        used = [x for op in self.operators for x in (*op.tensors, *op.intermediates)]
        scales = (x.block_scales for x in used if x.block_scales)
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs, *scales]))

    def merge_reshapes(self) -> dict[Tensor, Tensor]:
        """Make each reshape read the start of its chain, and bypass those that change nothing.

        This only rewires operands. `prune` then drops the reshapes that nothing reads.

        Returns:
            For the result of each reshape, the tensor that its chain starts from.
        """
        origins: dict[Tensor, Tensor] = {}
        undone: dict[Tensor | None, Tensor] = {}
        for operator in self.operators:
            operator.inputs = [undone.get(x, x) for x in operator.inputs]
            if operator.kind == RESHAPE and not operator.in_float_layer:
                x, y = operator.tensors[0], operator.outputs[0]
                operator.inputs[0] = origins[y] = origins.get(x, x)
                if origins[y].open_shape == y.open_shape and operator.tensors[1].data is not None:
                    undone[y] = origins[y]
        return origins

    def prune(self) -> None:
        """Drop the operators that no output depends on, except those of float layers."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if operator.in_float_layer or needed.intersection(operator.outputs):
                needed.update(operator.tensors)
                kept.append(operator)
        self.operators = kept[::-1]


@dataclass(frozen=True)
class Stream:
    """How a streaming file takes a clip, which is a whole sequence of frames.

    The file's inputs and outputs are the model's, followed by the states. This record is stored in
    the file's metadata, so its field names cannot change.

    Attributes:
        states: The number of states.
        clip: The number of frames in the model's clips. None if it takes any number.
        inputs: For each input of the model, whether its axis 1 is time.
        outputs: For each output of the model, its axis of time. None for an output that sums up the
            whole clip.
        lengths: For each output, its size on that axis for a clip of `clip` frames, or None.
        kept: The indices of the states that a stateful model keeps from one batch to the next.
        batch: The batch size of a stateful model, or 0 for any other.
    """

    states: int
    clip: int | None
    inputs: Sequence[bool]
    outputs: Sequence[int | None]
    lengths: Sequence[int | None]
    kept: Sequence[int] = ()
    batch: int = 0


@dataclass(frozen=True)
class Decoding:
    """What a language model's file says of itself, beside its signatures.

    This record is stored in the file's metadata, so its field names cannot change.

    Attributes:
        context: The most tokens that a text may have.
        length: How many positions the caches have. It is more for a model of a fixed length.
        language: How the model took its text.
        inputs: The name and the type of each of the model's inputs.
        output: The name of its output.
    """

    context: int
    length: int
    language: Language
    inputs: Sequence[Sequence[str]]
    output: str


@dataclass(frozen=True)
class Usage:
    """What a caller must know of a file's inputs and outputs, beyond their shapes and types.

    This record is stored in the file's metadata, so its field names cannot change.

    Attributes:
        nan_inputs: The names of the inputs whose missing values the model fills in.
        tokenizer: The class of the tokenizer whose tokens the file takes, if the model had one.
        heads: If the file goes on to decode a detector's boxes, the names of the tensors that are
            the outputs of the network itself.
    """

    nan_inputs: Sequence[str] = ()
    tokenizer: str | None = None
    heads: Sequence[str] = ()

    @property
    def json(self) -> str:
        """The record as JSON. It is empty if there is nothing to say, to save a file the bytes."""
        fields = {name: value for name, value in vars(self).items() if value}
        return json.dumps(fields) if fields else ""

    @property
    def sentences(self) -> list[str]:
        """The record in words."""
        said = [f"Input '{name}' may be NaN where a value is missing." for name in self.nan_inputs]
        if self.tokenizer:
            said.append(f"It takes the tokens of the model's {self.tokenizer}, and not text.")
        if self.heads:
            said.append("It gives a detector's decoded boxes, after non-maximum suppression.")
        return said


class Signature(NamedTuple):
    """A further way to call a file: the `name` of its subgraph, and of its ports in their order."""

    name: str
    input_names: Sequence[str]
    output_names: Sequence[str]


@dataclass
class File:
    """The content of one exported file.

    Attributes:
        subgraphs: The model, and then the parts of its loops.
        input_names: The names by which a caller gives the inputs.
        output_names: The names of the outputs.
        producer: The program that wrote it.
        target: The name of the target that kqat wrote it for. None if the file does not say.
        least_release: The oldest release of the runtime that runs it. None if the file does not
            say.
        stream: How it takes a clip. None unless it is a streaming file.
        lowering_version: The `LOWERING_VERSION` of the kqat that wrote it. None if the file does
            not say, as with other producers and the earliest releases.
        signature: The name by which a caller finds the first subgraph.
        further_signatures: By the index of a subgraph that a caller can run too, its signature.
        decoding: How it takes a text. None unless it is a language model's file with a cache.
        usage: What else it says of its inputs and outputs.
    """

    subgraphs: list[Subgraph]
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    producer: str = "kqat"
    target: str | None = None
    least_release: str | None = None
    stream: Stream | None = None
    lowering_version: int | None = LOWERING_VERSION
    signature: str = "serving_default"
    further_signatures: dict[int, Signature] = field(default_factory=dict)
    decoding: Decoding | None = None
    usage: Usage = Usage()

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[0]

    @property
    def has_blocks(self) -> bool:
        """Whether any of its weights have a scale for each block."""
        return any(tensor.block_scales for tensor in self.tensors())

    def tensors(self) -> Iterator[Tensor]:
        for subgraph in self.subgraphs:
            yield from subgraph.tensors()

    def operators(self) -> Iterator[Operator]:
        for subgraph in self.subgraphs:
            yield from subgraph.operators


def for_kinds(kinds: str, entry: Any) -> dict[str, Any]:
    """Make the rows of a table of operators that share one entry.

    Args:
        kinds: The keys, separated by spaces.
        entry: The value for each of them.
    """
    return dict.fromkeys(kinds.split(), entry)
