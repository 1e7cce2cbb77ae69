"""Adding tensors and operators to a file, for a fixed or a free batch size."""

from collections.abc import Sequence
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


class Fixed(NamedTuple):
    """An operand that does not depend on the data's values, at each probed batch size."""

    samples: Sequence[np.ndarray]

    @property
    def value(self) -> np.ndarray:
        return self.samples[0]

    @property
    def follows_batch(self) -> bool:
        return not np.array_equal(self.samples[0], self.samples[-1])


def with_shapes(tensor: Tensor, shapes: Sequence[Sequence[int]]) -> Tensor:
    """A new tensor like `tensor`, from its shape at each probed batch size."""
    sizes = tuple(a if a == b else FREE for a, b in zip(shapes[0], shapes[-1], strict=True))
    return replace(tensor, shape=tuple(shapes[0]), signature=sizes if FREE in sizes else None)


class Builder:
    """A file that is being written.

    Attributes:
        file: Its content so far.
        names: The tensors' names that are taken.
        device: The target whose forms it stores the kernels in.
        layer: The layer being lowered. New tensors, operators and errors carry its name.
    """

    def __init__(self, names: Names, device: Device) -> None:
        self.file = File([Subgraph()])
        self.names = names
        self.device = device
        self.layer = ""
        self._batch: Tensor | None = None

    def refusal(self, reason: str) -> KqatError:
        """The error for a layer that cannot be written."""
        return KqatError(f"Layer '{self.layer}' cannot be written to a .tflite file: {reason}")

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
        self.file.main.operators.append(operator)
        return output

    def reshape(self, x: Tensor, output: Tensor) -> Tensor:
        if output.open_shape.count(FREE) > 1:
            raise self.refusal("two of its sizes follow the batch. Export with a fixed batch_size.")
        target = self.constant("shape", np.array(output.open_shape, np.int32))
        return self.add("RESHAPE", [x, target], output)

    def reshaped(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        return self.reshape(x, self.like(x, "reshaped", open_shape=sizes))

    def sizes(self, role: str, operand: Fixed) -> Tensor:
        """Integers such as a target shape. The file computes those that follow the batch."""
        if not operand.follows_batch:
            return self.constant(role, operand.value)
        small, large = operand.samples
        if small.shape != large.shape or np.any((large - small) % np.ptp(PROBE_SIZES)):
            raise self.refusal("it depends on the batch size. Export with a fixed batch_size.")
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
            raise self.refusal("it depends on the batch size. Export with a fixed batch_size.")
        shapes = [small.shape, large.shape]
        target = self.sizes("shape", Fixed([np.array(shape) for shape in shapes]))
        return self.add(
            "BROADCAST_TO", [row, target], with_shapes(self.like(row, "repeated"), shapes)
        )

    def _batch_size(self) -> Tensor:
        if self._batch is None:
            x = self.file.main.inputs[0]
            shape = Tensor(self.name("input_shape"), (len(x.shape),), "int32")
            self.add("SHAPE", [x], shape, "Shape", outType=schema.TensorType.INT32)
            operands = [shape, self.constant("begin", [0]), self.constant("size", [1])]
            self._batch = self.add("SLICE", operands, Tensor(self.name("batch"), (1,), "int32"))
        return self._batch
