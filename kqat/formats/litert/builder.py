"""Adding LiteRT's operators to a file."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.targets import Device
from kqat.formats.deployed import builder
from kqat.formats.deployed.content import File, Operator, Tensor


class Trial(NamedTuple):
    """A layer as a file of its own, and what that must give for each list of inputs.

    `expected` is None for a layer that draws random numbers.
    """

    layer: str
    file: File
    content: bytes
    runs: Sequence[Sequence[np.ndarray]]
    expected: Sequence[Sequence[np.ndarray]] | None


class Builder(builder.Builder):
    """A `.tflite` file that is being written.

    Attributes:
        trials: A run for each float layer, by which to check what the converter made of it.
    """

    kind_of_file = "a .tflite file"

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.trials: list[Trial] = []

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

    def concatenate(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        return self.add("CONCATENATION", parts, output, "Concatenation", axis=axis)

    def broadcast(self, x: Tensor, shape: Tensor, output: Tensor) -> Tensor:
        return self.add("BROADCAST_TO", [x, shape], output)

    def select(self, flag: Tensor, if_true: Tensor, if_false: Tensor, output: Tensor) -> Tensor:
        return self.add("SELECT_V2", [flag, if_true, if_false], output)

    def converted(self, x: Tensor, output: Tensor, limits: Clamp = NO_CLAMP) -> Tensor:
        return self.add("DEQUANTIZE" if output.is_float else "QUANTIZE", [x], output)

    def from_batch_size(self, role: str, slope: np.ndarray, offset: np.ndarray) -> Tensor:
        scaled, result = (Tensor(self.name(role), slope.shape, "int32") for _ in range(2))
        self.add("MUL", [self._batch_size(), self.constant("slope", slope)], scaled, "Mul")
        return self.add("ADD", [scaled, self.constant("offset", offset)], result, "Add")

    def has_run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        one = self.codes_like(state, "one", [1])
        following = self.add("MAXIMUM", [state, one], self.like(state, "has_run"))
        flag, code = (
            Tensor(self.name("goes_on"), (1,), "bool"),
            Tensor(self.name("codes"), (1,), "int32"),
        )
        self.add("CAST", [state], code)
        return following, self.add("EQUAL", [code, self.constant("one", [1])], flag)

    def _batch_size(self) -> Tensor:
        if self._batch is None:
            x = self.graph.inputs[0]
            shape = Tensor(self.name("input_shape"), (len(x.shape),), "int32")
            self.add("SHAPE", [x], shape, "Shape", outType=schema.TensorType.INT32)
            operands = [shape, self.constant("begin", [0]), self.constant("size", [1])]
            self._batch = self.add("SLICE", operands, Tensor(self.name("batch"), (1,), "int32"))
        return self._batch
