"""Adding tensors and operators to a file, for a fixed or a free batch size."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.backends.litert.content import FREE, File, Operator, Subgraph, Tensor, packed
from kqat.devices import Device
from kqat.errors import KqatError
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


class Trial(NamedTuple):
    """A layer as a file of its own, and what that must give for each list of inputs.

    `expected` is None for a layer that draws random numbers.
    """

    layer: str
    file: File
    content: bytes
    runs: Sequence[Sequence[np.ndarray]]
    expected: Sequence[Sequence[np.ndarray]] | None


def with_shapes(tensor: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """A new tensor like `tensor`, from its shape at each probed batch size."""
    sizes = tuple(a if a == b else FREE for a, b in zip(shapes[0], shapes[-1], strict=True))
    return replace(tensor, shape=tuple(shapes[0]), signature=sizes if FREE in sizes else None)


class Builder:
    """A file that is being written.

    Attributes:
        file: Its content so far.
        graph: The subgraph that new operators go into.
        names: The tensors' names that are taken.
        device: The target whose forms it stores the kernels in.
        layer: The layer being lowered. New tensors, operators and errors carry its name.
        trials: A run for each float layer, by which to check what the converter made of it.
    """

    def __init__(self, names: Names, device: Device) -> None:
        self.file = File([Subgraph()])
        self.graph = self.file.main
        self.names = names
        self.device = device
        self.layer = ""
        self.trials: list[Trial] = []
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
        return KqatError(f"Layer '{self.layer}' cannot be written to a .tflite file: {reason}")

    def batch_refusal(self, reason: str = "it depends on the batch size") -> KqatError:
        """The error for a layer that would not be right at every size of a free batch."""
        return self.refusal(f"{reason}. Export with a fixed batch_size.")

    def plain_type(self, dtype: str) -> str:
        """The type in which the file holds integers that have this one in the model."""
        return "int32" if dtype == "int64" and not self.device.has_int64 else dtype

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

    def add(
        self,
        kind: str,
        inputs: Sequence[Tensor | None],
        output: Tensor,
        table: str = "",
        **options: Any,
    ) -> Tensor:
        """`table` names the schema's options for the operator, if it has any."""
        fields = getattr(schema, f"{table}OptionsT")(**options) if table else None
        operator = Operator(kind, list(inputs), [output], fields, layer=self.layer)
        self.graph.operators.append(operator)
        return output

    def add_like(
        self, operator: Operator, inputs: Sequence[Tensor | None], output: Tensor, **options: Any
    ) -> Tensor:
        """Add an operator of the same kind, with the same options but for these."""
        fields = copy.copy(operator.options)
        for name, value in options.items():
            setattr(fields, name, value)
        changed = replace(operator, inputs=list(inputs), outputs=[output], options=fields)
        self.graph.operators.append(changed)
        return output

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        signature = x.signature and tuple(x.signature[axis] for axis in order)
        moved = self.like(x, "moved", shape=tuple(x.shape[i] for i in order), signature=signature)
        return self.add("TRANSPOSE", [x, self.constant("order", order)], moved)

    def slice(self, x: Tensor, begin: Sequence[int], output: Tensor) -> Tensor:
        limits = [self.constant("begin", begin), self.constant("size", output.open_shape)]
        return self.add("SLICE", [x, *limits], output)

    def reshape(self, x: Tensor, output: Tensor) -> Tensor:
        if output.open_shape.count(FREE) > 1:
            raise self.batch_refusal("two of its sizes follow the batch")
        target = self.constant("shape", np.array(output.open_shape, np.int32))
        return self.add("RESHAPE", [x, target], output)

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
        scaled, result = (Tensor(self.name(role), small.shape, "int32") for _ in range(2))
        self.add("MUL", [self._batch_size(), self.constant("slope", slope)], scaled, "Mul")
        offset = self.constant("offset", small - slope * PROBE_SIZES[0])
        return self.add("ADD", [scaled, offset], result, "Add")

    def repeated(self, row: Tensor, operand: Fixed) -> Tensor:
        """`row`, which holds the operand for one example, once for each example of the batch."""
        if not operand.follows_batch:
            return row
        small, large = operand.samples
        if small.shape[:1] != (1,) or small.shape[1:] != large.shape[1:] or np.any(large != small):
            raise self.batch_refusal()
        shapes = [small.shape, large.shape]
        target = self.sizes("shape", Fixed([np.array(shape) for shape in shapes]))
        return self.add(
            "BROADCAST_TO", [row, target], with_shapes(self.like(row, "repeated"), shapes)
        )

    def zeros(self, output: Tensor) -> Tensor:
        """Fill a tensor whose first axis is the batch, from a constant of one value."""
        zero = self.codes_like(output, "zero", output.codes(np.zeros(1)))
        sizes = PROBE_SIZES if output.signature else output.shape[:1]
        shape = self.sizes("shape", Fixed([np.array([n, *output.shape[1:]]) for n in sizes]))
        return self.add("BROADCAST_TO", [zero, shape], output)

    def _batch_size(self) -> Tensor:
        if self._batch is None:
            x = self.graph.inputs[0]
            shape = Tensor(self.name("input_shape"), (len(x.shape),), "int32")
            self.add("SHAPE", [x], shape, "Shape", outType=schema.TensorType.INT32)
            operands = [shape, self.constant("begin", [0]), self.constant("size", [1])]
            self._batch = self.add("SLICE", operands, Tensor(self.name("batch"), (1,), "int32"))
        return self._batch
