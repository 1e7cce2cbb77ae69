"""Adding tensors and operators to a file, for a fixed or a free batch size.

A free batch is one whose size the file leaves open. `Builder` has what all formats share. Each back
end subclasses it with the few operators that the code in this package needs between layers.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kqat.core import KqatError
from kqat.core.numerics.grid import NO_CLAMP, Clamp, Grid, zero_point
from kqat.core.targets import Target
from kqat.core.tensor_format import TensorFormat
from kqat.formats.deployed.content import FREE, RESHAPE, File, Operator, Subgraph, Tensor, packed
from kqat.formats.deployed.open_sizes import REMEDY, SizeProgram
from kqat.ir import Names

# For a free batch, the model runs at both of these batch sizes. Whatever differs between the two
# runs depends on the batch size, and is taken to be linear in it.
PROBE_SIZES = (1, 3)
# That assumption is then checked at these batch sizes, on shapes and slices alone.
CHECKED_SIZES = (2, 4, 7, 1021)


class StaticValue(NamedTuple):
    """An operand that does not depend on the data's values, such as a weight or a shape.

    Attributes:
        samples: Its value at each of `PROBE_SIZES`, or just one value if the batch size is fixed.
    """

    samples: Sequence[np.ndarray]

    @property
    def value(self) -> np.ndarray:
        """The value at the fixed batch size, or at a batch of 1."""
        return self.samples[0]

    @property
    def follows_batch(self) -> bool:
        """Whether the value depends on the batch size."""
        small, large = self.samples[0], self.samples[-1]
        return not np.array_equal(small, large, equal_nan=small.dtype.kind == "f")

    def at(self, batch_size: int) -> np.ndarray:
        """Extrapolate the value to another batch size, assuming that it is linear in that."""
        if not self.follows_batch:
            return self.value
        small, large = np.float64(self.samples[0]), np.float64(self.samples[-1])
        slope = (large - small) / np.ptp(PROBE_SIZES)
        return np.asarray(small + slope * (batch_size - PROBE_SIZES[0])).astype(self.value.dtype)


def with_shapes(tensor: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """Copy a tensor with a new shape.

    Args:
        tensor: Gives everything but the shape.
        shapes: The shape at each probed batch size. A size that differs between them becomes FREE.
    """
    sizes = tuple(a if a == b else FREE for a, b in zip(shapes[0], shapes[-1], strict=True))
    return replace(tensor, shape=tuple(shapes[0]), signature=sizes if FREE in sizes else None)


class Builder(ABC):
    """A file that is being written.

    A method that takes an `output` adds the operators that compute that tensor, and returns it. A
    `role` is the last part of a new tensor's name, as in "conv/bias".

    Attributes:
        file: Its content so far.
        graph: The subgraph that new operators go into.
        names: The tensors' names that are taken.
        device: The target, which decides how kernels are stored.
        layer: The name of the layer being lowered. New tensors, operators and errors carry it.
        has_open_sizes: Whether other sizes than the batch's are open. Nothing is then linear.
        sources: The tensors that the layer reads, whose open sizes a reshape may take.
    """

    kind_of_file: str  # how errors name the format, such as "a .tflite file"

    def __init__(self, device: Target) -> None:
        self.file = File([Subgraph()])
        self.graph = self.file.main
        self.names = Names()
        self.device = device
        self.layer = ""
        self.has_open_sizes, self.sources = False, list[Tensor]()
        self._contents: dict[bytes, bytes] = {}  # so that equal constants share their memory
        self._batch: Tensor | None = None  # the batch size, once this subgraph has computed it

    @contextmanager
    def inside(self, graph: Subgraph) -> Iterator[None]:
        """Add operators to another subgraph, whose first input has the batch as its first axis."""
        outer = self.graph, self._batch, self.layer
        self.graph, self._batch = graph, None
        try:
            yield
        finally:
            self.graph, self._batch, self.layer = outer

    def refusal(self, reason: str) -> KqatError:
        """Make the error for the current layer, which cannot be written for this reason."""
        return KqatError(f"Layer '{self.layer}' cannot be written to {self.kind_of_file}: {reason}")

    def batch_refusal(self, reason: str = "it depends on the batch size") -> KqatError:
        """Make the error for a layer that would not be right at every size of a free batch.

        With other open sizes, it is at those that the layer would not be right.
        """
        if self.has_open_sizes:
            return self.refusal(
                f"its form there needs a size that is open. {REMEDY} or batch_size."
            )
        return self.refusal(f"{reason}. Export with a fixed batch_size.")

    def plain_type(self, dtype: str) -> str:
        """Return the file's type for unquantized values that have `dtype` in the model."""
        return "int32" if dtype == "int64" and not self.device.has_int64 else dtype

    def on_grid(self, name: str, packed_grid: Any, codes: TensorFormat) -> Tensor:
        """Make a scalar tensor with a grid, to which the caller then gives a shape.

        Args:
            name: Its full name.
            packed_grid: The grid as the layers pass it on, which `Grid.unpack` reads.
            codes: Its format. Up to 8 bits are held as int8, and more as int16.
        """
        grid = Grid.unpack(packed_grid)
        scale = np.array([grid.scale], "float32")
        zero = np.array([zero_point(grid, codes)], "int64")
        return Tensor(name, (), "int8" if codes.bits <= 8 else "int16", None, scale, zero)

    def name(self, role: str) -> str:
        """Claim a new name for a tensor of the current layer."""
        return self.names.claim(f"{self.layer}/{role}")

    def like(self, tensor: Tensor, role: str, **changes: Any) -> Tensor:
        """Make an intermediate tensor with the type, grid and shape of another.

        Args:
            tensor: The one to copy. Its data is left out.
            role: The last part of the new name.
            **changes: Fields to replace. `open_shape` sets both the shape and the signature. One
                FREE size in it is worked out from the number of elements, as in a reshape. Several
                are the tensor's own.
        """
        if "open_shape" in changes:
            sizes = tuple(changes.pop("open_shape"))
            known = int(np.prod([size for size in sizes if size != FREE]))
            rest = (
                [int(np.prod(tensor.shape)) // known]
                if sizes.count(FREE) == 1
                else tensor.free_sizes
            )
            free = itertools.chain(rest, itertools.repeat(1))
            changes["shape"] = tuple(next(free) if size == FREE else size for size in sizes)
            changes["signature"] = sizes if FREE in sizes and tensor.signature else None
        return replace(tensor, name=self.name(role), data=None, **changes)

    def resized(self, tensor: Tensor, role: str, sizes: Mapping[int, int]) -> Tensor:
        """Make an intermediate tensor like `tensor`, with the new `sizes` given by axis."""

        def changed(shape: Sequence[int]) -> tuple[int, ...]:
            return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

        signature = changed(tensor.open_shape) if FREE in changed(tensor.open_shape) else None
        return self.like(tensor, role, shape=changed(tensor.shape), signature=signature)

    def permuted(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Make an intermediate tensor like `x`, with its axes in this order."""
        signature = x.signature and tuple(x.signature[axis] for axis in order)
        return self.like(x, "moved", shape=tuple(x.shape[i] for i in order), signature=signature)

    def constant(self, role: str, values: Any, dtype: str = "int32", **grid: Any) -> Tensor:
        """Make a constant of these values or codes. `grid` has any further fields of `Tensor`."""
        array = np.asarray(values)
        data = packed(array, dtype)
        data = self._contents.setdefault(data, data)
        return Tensor(self.name(role), array.shape, dtype, data=data, **grid)

    def codes_like(self, tensor: Tensor, role: str, codes: Any) -> Tensor:
        """Make a constant of these codes, with the type and the grid of `tensor`."""
        grid = {"scale": tensor.scale, "zero_point": tensor.zero_point}
        return self.constant(role, codes, tensor.dtype, **grid)

    def reshaped(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Return `x` in another shape, which may have one FREE size. A constant is just copied."""
        if x.data is not None:
            return replace(self.like(x, "constant", open_shape=sizes), data=x.data)
        return self.reshape(x, self.like(x, "reshaped", open_shape=sizes))

    def sizes(self, role: str, operand: StaticValue) -> Tensor:
        """Make a tensor of integers, such as a target shape.

        It is a constant, unless it depends on the batch size. The file then computes it.
        """
        if not operand.follows_batch:
            return self.constant(role, operand.value)
        small, large = operand.samples
        if (
            self.has_open_sizes
            or small.shape != large.shape
            or np.any((large - small) % np.ptp(PROBE_SIZES))
        ):
            raise self.batch_refusal()
        slope = (large - small) // np.ptp(PROBE_SIZES)
        return self.from_batch_size(role, slope, small - slope * PROBE_SIZES[0])

    def repeated(self, row: Tensor, operand: StaticValue) -> Tensor:
        """Repeat the constant `row` for each example, if `operand` has a row for each.

        Args:
            row: The operand at a batch of 1, as the file holds it.
            operand: Its values at each probed batch size.

        Raises:
            KqatError: If the operand depends on the batch size in any other way.
        """
        if not operand.follows_batch:
            return row
        small, large = operand.samples
        if small.shape[:1] != (1,) or small.shape[1:] != large.shape[1:] or np.any(large != small):
            raise self.batch_refusal()
        shapes = [small.shape, large.shape]
        target = self.sizes("shape", StaticValue([np.array(shape) for shape in shapes]))
        return self.broadcast(row, target, with_shapes(self.like(row, "repeated"), shapes))

    def zeros(self, output: Tensor) -> Tensor:
        """Fill `output`, whose first axis is the batch, with the code of zero."""
        zero = self.codes_like(output, "zero", output.codes(np.zeros(1)))
        sizes = PROBE_SIZES if output.signature else output.shape[:1]
        shapes = StaticValue([np.array([n, *output.shape[1:]]) for n in sizes])
        is_open = self.has_open_sizes and output.signature
        shape = self._shape_of(output) if is_open else self.sizes("shape", shapes)
        return self.broadcast(zero, shape, output)

    def joined(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        """Concatenate one or more parts along an axis."""
        if len(parts) == 1:
            return self.reshape(parts[0], output)
        return self.concatenate(parts, axis, output)

    def reshape(self, x: Tensor, output: Tensor, target: Tensor | None = None) -> Tensor:
        """Reshape `x` to the shape of `output`.

        If that has several FREE sizes, `target` holds it, or else `x` or a source has those sizes.
        """
        if output.open_shape.count(FREE) <= 1:
            target = self.constant("shape", np.array(output.open_shape, np.int32))
        elif not self.has_open_sizes:
            raise self.batch_refusal("two of its sizes follow the batch")
        operands: list[Tensor | None] = [x, target or self._shape_of(output, x)]
        self.graph.operators.append(Operator(RESHAPE, operands, [output], layer=self.layer))
        return output

    def _shape_of(self, output: Tensor, *others: Tensor) -> Tensor:
        """Compute the shape of `output` from one of `others` or `sources` with its FREE sizes."""
        alike = (x for x in (*others, *self.sources) if x.free_sizes == output.free_sizes)
        if (x := next(alike, None)) is None:
            raise self.batch_refusal()
        is_free, picks = np.equal(output.open_shape, FREE), np.zeros(len(output.shape), int)
        picks[is_free] = np.flatnonzero(np.equal(x.open_shape, FREE))
        return self.from_shape(x, picks, is_free, np.where(is_free, 0, output.shape))

    def requantized(self, x: Tensor, output: Tensor) -> Tensor:
        """Move `x` to the grid of `output`. Unlike in `converted`, any two widths are allowed."""
        return self.converted(x, output)

    # Each back end supplies these in its own operators. Those that take an `output` return it.

    @abstractmethod
    def slice(self, x: Tensor, begin: Sequence[int], output: Tensor) -> Tensor:
        """Cut out the block of `x` that starts at `begin` and has the shape of `output`."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        """Concatenate two or more parts along an axis."""

    @abstractmethod
    def broadcast(self, x: Tensor, shape: Tensor, output: Tensor) -> Tensor:
        """Broadcast `x` to the sizes that the tensor `shape` holds."""

    @abstractmethod
    def select(self, flag: Tensor, if_true: Tensor, if_false: Tensor, output: Tensor) -> Tensor:
        """Choose each value from `if_true` or `if_false`, by a boolean `flag` that broadcasts."""

    @abstractmethod
    def converted(self, x: Tensor, output: Tensor, limits: Clamp = NO_CLAMP) -> Tensor:
        """Put the values of `x` on the grid of `output`. Either may be a float.

        `limits` are real bounds for the result, where its type would allow more than its grid.
        """

    @abstractmethod
    def from_batch_size(self, role: str, slope: np.ndarray, offset: np.ndarray) -> Tensor:
        """Compute the integers `slope * batch size + offset` when the file runs."""

    @abstractmethod
    def has_run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Tell the first call of a streaming file from the later ones.

        Args:
            state: One int8 value that starts at 0.

        Returns:
            The state's next value, which is 1, and a boolean that says whether it is 1 already.
        """

    # And these for open sizes.

    def from_shape(self, x: Tensor, picks: Any, slope: Any, offset: Any) -> Tensor:
        """Compute the integers `slope * x.shape[picks] + offset` when the file runs."""
        raise NotImplementedError

    def from_sizes(self, sizes: SizeProgram, output: Tensor) -> Tensor:
        """Compute an operand that follows open sizes when the file runs."""
        raise NotImplementedError

    def strided_slice(
        self, x: Tensor, limits: Sequence[Tensor], masks: Any, output: Tensor
    ) -> Tensor:
        """Slice as TensorFlow's StridedSlice does, with its operands `limits` and its `masks`.

        With no masks it is a Slice, whose limits are where it begins and its sizes.
        """
        raise NotImplementedError
