"""The builder with which the lowerings add LiteRT's operators to a file.

Its base class makes the tensors and constants, in the same way for every format. The methods here
also supply the few operators that the format-independent passes need, and the base class documents
those.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.targets import Target
from kqat.formats.deployed import builder
from kqat.formats.deployed.content import File, Operator, Tensor, for_kinds

# The schema names an operator's table of options by the operator in camel case, but for these.
_OPTIONS_NAMES = {
    **for_kinds("MAX_POOL_2D AVERAGE_POOL_2D", "Pool2D"),
    **for_kinds("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY", "Reducer"),
    "BATCH_MATMUL": "BatchMatMul",
    "L2_NORMALIZATION": "L2Norm",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
# These get their table even if every option has its default.
_ALWAYS_WITH_OPTIONS = ("ADD", "SUB", "MUL", "GATHER", "FULLY_CONNECTED", "L2_NORMALIZATION")


class FloatLayerTest(NamedTuple):
    """A float layer as a file of its own, with the data to test it on.

    Attributes:
        layer: The layer's name in the float model.
        file: What TensorFlow's converter made of the layer.
        content: The bytes of that file.
        runs: For each test run, an array for each of the file's inputs.
        expected: For each run, what the Keras layer gave. None if it draws random numbers.
    """

    layer: str
    file: File
    content: bytes
    runs: Sequence[Sequence[np.ndarray]]
    expected: Sequence[Sequence[np.ndarray]] | None


class Builder(builder.Builder):
    """A `.tflite` file that is being written.

    Attributes:
        float_tests: A test for each float layer, to check what the converter made of it.
    """

    kind_of_file = "a .tflite file"

    def __init__(self, device: Target) -> None:
        super().__init__(device)
        self.float_tests: list[FloatLayerTest] = []

    def add(
        self, kind: str, inputs: Sequence[Tensor | None], output: Tensor, **options: Any
    ) -> Tensor:
        """Add a builtin operator to the current subgraph.

        Args:
            kind: The operator's name in LiteRT's schema, such as "CONV_2D".
            inputs: Its operands. None leaves out an optional one.
            output: The tensor for its result.
            **options: Fields of its table of options, by their names in the schema.

        Returns:
            `output`, so that calls can be chained.
        """
        operator = Operator(kind, list(inputs), [output], layer=self.layer)
        if options or kind in _ALWAYS_WITH_OPTIONS:
            table = _OPTIONS_NAMES.get(kind, kind.title().replace("_", ""))
            operator.options = getattr(schema, f"{table}OptionsT")(**options)
        self.graph.operators.append(operator)
        return output

    def add_like(
        self, operator: Operator, inputs: Sequence[Tensor | None], output: Tensor, **options: Any
    ) -> Tensor:
        """Add a copy of `operator` on other tensors, with `options` changed. Returns `output`."""
        fields = copy.copy(operator.options)
        for name, value in options.items():
            setattr(fields, name, value)
        changed = replace(operator, inputs=list(inputs), outputs=[output], options=fields)
        self.graph.operators.append(changed)
        return output

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Add a TRANSPOSE of `x` by the permutation `order`, and return its result."""
        signature = x.signature and tuple(x.signature[axis] for axis in order)
        moved = self.like(x, "moved", shape=tuple(x.shape[i] for i in order), signature=signature)
        return self.add("TRANSPOSE", [x, self.constant("order", order)], moved)

    def slice(self, x: Tensor, begin: Sequence[int], output: Tensor) -> Tensor:
        limits = [self.constant("begin", begin), self.constant("size", output.open_shape)]
        return self.add("SLICE", [x, *limits], output)

    def concatenate(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        return self.add("CONCATENATION", parts, output, axis=axis)

    def broadcast(self, x: Tensor, shape: Tensor, output: Tensor) -> Tensor:
        return self.add("BROADCAST_TO", [x, shape], output)

    def select(self, flag: Tensor, if_true: Tensor, if_false: Tensor, output: Tensor) -> Tensor:
        return self.add("SELECT_V2", [flag, if_true, if_false], output)

    def converted(self, x: Tensor, output: Tensor, limits: Clamp = NO_CLAMP) -> Tensor:
        return self.add("DEQUANTIZE" if output.is_float else "QUANTIZE", [x], output)

    def from_batch_size(self, role: str, slope: np.ndarray, offset: np.ndarray) -> Tensor:
        scaled, result = (Tensor(self.name(role), slope.shape, "int32") for _ in range(2))
        self.add("MUL", [self._batch_size(), self.constant("slope", slope)], scaled)
        return self.add("ADD", [scaled, self.constant("offset", offset)], result)

    def has_run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        one = self.codes_like(state, "one", [1])
        following = self.add("MAXIMUM", [state, one], self.like(state, "has_run"))
        flag = Tensor(self.name("goes_on"), (1,), "bool")
        code = self.add("CAST", [state], Tensor(self.name("codes"), (1,), "int32"))
        return following, self.add("EQUAL", [code, self.constant("one", [1])], flag)

    def _batch_size(self) -> Tensor:
        """The batch size as a tensor of shape (1,). Each subgraph reads it from its first input."""
        if self._batch is None:
            x = self.graph.inputs[0]
            shape = Tensor(self.name("input_shape"), (len(x.shape),), "int32")
            self.add("SHAPE", [x], shape, outType=schema.TensorType.INT32)
            operands = [shape, self.constant("begin", [0]), self.constant("size", [1])]
            self._batch = self.add("SLICE", operands, Tensor(self.name("batch"), (1,), "int32"))
        return self._batch
