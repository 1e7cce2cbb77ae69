"""Adding tensors and operators to a file, for a fixed or a free batch size."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kqat.core.errors import KqatError
from kqat.core.numerics.grid import NO_CLAMP, Clamp, Grid, zero_point
from kqat.core.targets import Device
from kqat.core.tensor_format import TensorFormat
from kqat.formats.deployed.content import FREE, RESHAPE, File, Operator, Subgraph, Tensor, packed
from kqat.ir.names import Names

# A free batch is told from a constant by running the model at both of these sizes.
PROBE_SIZES = (1, 3)
# What those two suggest of sizes and slices is then checked at these, without any data.
CHECKED_SIZES = (2, 4, 7, 1021)


class Fixed(NamedTuple):
    """An operand that does not depend on the data's values, at each probed batch size."""

    samples: Sequence[np.ndarray]

    @property
    def value(self) -> np.ndarray:
        return self.samples[0]

    @property
    def follows_batch(self) -> bool:
        small, large = self.samples[0], self.samples[-1]
        return not np.array_equal(small, large, equal_nan=small.dtype.kind == "f")

    def at(self, batch_size: int) -> np.ndarray:
        """Its value at another size, if it grows evenly with the batch."""
        if not self.follows_batch:
            return self.value
        small, large = np.float64(self.samples[0]), np.float64(self.samples[-1])
        slope = (large - small) / np.ptp(PROBE_SIZES)
        return np.asarray(small + slope * (batch_size - PROBE_SIZES[0])).astype(self.value.dtype)


def with_shapes(tensor: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """A new tensor like `tensor`, from its shape at each probed batch size."""
    sizes = tuple(a if a == b else FREE for a, b in zip(shapes[0], shapes[-1], strict=True))
    return replace(tensor, shape=tuple(shapes[0]), signature=sizes if FREE in sizes else None)


class Builder(ABC):
    """A file that is being written.

    Attributes:
        file: Its content so far.
        graph: The subgraph that new operators go into.
        names: The tensors' names that are taken.
        device: The target whose forms it stores the kernels in.
        layer: The layer being lowered. New tensors, operators and errors carry its name.
    """

    kind_of_file: str  # for errors

    def __init__(self, device: Device) -> None:
        self.file = File([Subgraph()])
        self.graph = self.file.main
        self.names = Names()
        self.device = device
        self.layer = ""
        self._batch: Tensor | None = None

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
        """The error for a layer that cannot be written."""
        return KqatError(f"Layer '{self.layer}' cannot be written to {self.kind_of_file}: {reason}")

    def batch_refusal(self, reason: str = "it depends on the batch size") -> KqatError:
        """The error for a layer that would not be right at every size of a free batch."""
        return self.refusal(f"{reason}. Export with a fixed batch_size.")

    def plain_type(self, dtype: str) -> str:
        """The type in which the file holds integers that have this one in the model."""
        return "int32" if dtype == "int64" and not self.device.has_int64 else dtype

    def on_grid(self, name: str, packed_grid: Any, codes: TensorFormat) -> Tensor:
        """A scalar of the file that holds codes of this grid."""
        grid = Grid.unpack(packed_grid)
        scale, zero = (
            np.array([grid.scale], "float32"),
            np.array([zero_point(grid, codes)], "int64"),
        )
        return Tensor(name, (), "int8" if codes.bits <= 8 else "int16", None, scale, zero)

    def name(self, role: str) -> str:
        return self.names.claim(f"{self.layer}/{role}")

    def like(self, tensor: Tensor, role: str, **changes: Any) -> Tensor:
        """An intermediate tensor. An `open_shape` is taken from `tensor`'s number of elements."""
        if "open_shape" in changes:
            sizes = tuple(changes.pop("open_shape"))
            known = int(np.prod([size for size in sizes if size != FREE]))
            rest = int(np.prod(tensor.shape)) // known if sizes.count(FREE) == 1 else 1
            changes["shape"] = tuple(rest if size == FREE else size for size in sizes)
            changes["signature"] = sizes if FREE in sizes and tensor.signature else None
        return replace(tensor, name=self.name(role), data=None, **changes)

    def resized(self, tensor: Tensor, role: str, sizes: Mapping[int, int]) -> Tensor:
        """An intermediate tensor with other sizes on some axes."""

        def changed(shape: Sequence[int]) -> tuple[int, ...]:
            return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))

        signature = tensor.signature and changed(tensor.signature)
        return self.like(tensor, role, shape=changed(tensor.shape), signature=signature)

    def constant(self, role: str, values: Any, dtype: str = "int32", **grid: Any) -> Tensor:
        array = np.asarray(values)
        return Tensor(self.name(role), array.shape, dtype, data=packed(array, dtype), **grid)

    def codes_like(self, tensor: Tensor, role: str, codes: Any) -> Tensor:
        """A constant of these codes, with the type and the grid of `tensor`."""
        grid = {"scale": tensor.scale, "zero_point": tensor.zero_point}
        return self.constant(role, codes, tensor.dtype, **grid)

    def reshaped(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        if x.data is not None:
            return replace(self.like(x, "constant", open_shape=sizes), data=x.data)
        return self.reshape(x, self.like(x, "reshaped", open_shape=sizes))

    def sizes(self, role: str, operand: Fixed) -> Tensor:
        """Integers such as a target shape. The file computes those that follow the batch."""
        if not operand.follows_batch:
            return self.constant(role, operand.value)
        small, large = operand.samples
        if small.shape != large.shape or np.any((large - small) % np.ptp(PROBE_SIZES)):
            raise self.batch_refusal()
        slope = (large - small) // np.ptp(PROBE_SIZES)
        return self.from_batch_size(role, slope, small - slope * PROBE_SIZES[0])

    def repeated(self, row: Tensor, operand: Fixed) -> Tensor:
        """`row`, which holds the operand for one example, once for each example of the batch."""
        if not operand.follows_batch:
            return row
        small, large = operand.samples
        if small.shape[:1] != (1,) or small.shape[1:] != large.shape[1:] or np.any(large != small):
            raise self.batch_refusal()
        shapes = [small.shape, large.shape]
        target = self.sizes("shape", Fixed([np.array(shape) for shape in shapes]))
        return self.broadcast(row, target, with_shapes(self.like(row, "repeated"), shapes))

    def zeros(self, output: Tensor) -> Tensor:
        """Fill a tensor whose first axis is the batch, from a constant of one value."""
        zero = self.codes_like(output, "zero", output.codes(np.zeros(1)))
        sizes = PROBE_SIZES if output.signature else output.shape[:1]
        shape = self.sizes("shape", Fixed([np.array([n, *output.shape[1:]]) for n in sizes]))
        return self.broadcast(zero, shape, output)

    def last_steps(self, rows: Tensor, output: Tensor) -> Tensor:
        """The last of each example's rows."""
        steps, size = rows.shape[0] // output.shape[0], int(np.prod(rows.shape[1:]))
        clips = self.reshaped(rows, (FREE, steps, size))
        last = self.slice(clips, [0, steps - 1, 0], self.resized(clips, "last", {1: 1}))
        return self.reshape(last, output)

    def joined(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        if len(parts) == 1:
            return self.reshape(parts[0], output)
        return self.concatenate(parts, axis, output)

    def reshape(self, x: Tensor, output: Tensor) -> Tensor:
        if output.open_shape.count(FREE) > 1:
            raise self.batch_refusal("two of its sizes follow the batch")
        target = self.constant("shape", np.array(output.open_shape, np.int32))
        self.graph.operators.append(Operator(RESHAPE, [x, target], [output], layer=self.layer))
        return output

    def requantized(self, x: Tensor, output: Tensor) -> Tensor:
        """`converted`, between two grids of any width."""
        return self.converted(x, output)

    # What joins the layers, in the back end's own operators. Each returns its result.

    @abstractmethod
    def slice(self, x: Tensor, begin: Sequence[int], output: Tensor) -> Tensor: ...

    @abstractmethod
    def concatenate(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor: ...

    @abstractmethod
    def broadcast(self, x: Tensor, shape: Tensor, output: Tensor) -> Tensor: ...

    @abstractmethod
    def select(self, flag: Tensor, if_true: Tensor, if_false: Tensor, output: Tensor) -> Tensor: ...

    @abstractmethod
    def converted(self, x: Tensor, output: Tensor, limits: Clamp = NO_CLAMP) -> Tensor:
        """The values of `x` on the grid of `output`. Either may be a float."""

    @abstractmethod
    def from_batch_size(self, role: str, slope: np.ndarray, offset: np.ndarray) -> Tensor:
        """The integers `slope * batch size + offset`."""

    @abstractmethod
    def has_run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """For a state that starts at 0: its next value, which is 1, and whether it is 1 already."""
