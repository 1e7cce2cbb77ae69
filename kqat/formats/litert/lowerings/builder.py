"""The builder with which the lowerings add LiteRT's operators to a file.

Its base class makes the tensors and constants, in the same way for every format. The methods here
also supply the few operators that the format-independent passes need, and the base class documents
those.

Several lowerings need a tensor's codes as plain integers, such as for the index of a table.
LiteRT's CAST gives the codes, but OpenVINO's gives the real values. The two are the same on the
unit grid, whose scale is 1 and whose zero point is 0. So a file for many runtimes moves a tensor
there first.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.core.targets import Target
from kqat.formats.deployed import builder
from kqat.formats.deployed.content import FREE, File, Operator, Tensor, for_kinds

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
# A factor is stored as this code, which keeps the kernels' own rescaling within their limits.
_FACTOR_CODE = 64


def centred_grid(scale: float) -> dict[str, Any]:
    """The `scale` and `zero_point` of a tensor whose zero point is 0, as keyword arguments."""
    return {"scale": np.array([scale], np.float32), "zero_point": np.array([0], np.int64)}


UNIT_GRID = centred_grid(1)
NO_GRID: dict[str, Any] = {"scale": None, "zero_point": None}


def _has_unit_grid(x: Tensor) -> bool:
    return x.scale[0] == 1 and not x.zero_point[0]


Producers = dict[Tensor, Operator]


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

    def rewrite(self, rule: Callable[["Builder", Operator, Producers], bool]) -> None:
        """Offer each operator of the main graph to `rule`, with each tensor's producer.

        The rule either adds operators with the same result and returns True, or leaves it be.
        """
        graph = self.file.main
        producers = {y: op for op in graph.operators for y in op.outputs}
        operators, graph.operators = graph.operators, []
        for op in operators:
            self.layer = op.layer
            if not rule(self, op, producers):
                graph.operators.append(op)

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Add a TRANSPOSE of `x` by the permutation `order`, and return its result."""
        return self.add("TRANSPOSE", [x, self.constant("order", order)], self.permuted(x, order))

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

    def plain_codes(self, x: Tensor) -> Tensor:
        """Add operators that give the codes of `x` as int32 values without a grid."""
        x = self.on_unit_grid(x) if self.device.has_many_runtimes else x
        return self.add("CAST", [x], self.like(x, "codes", dtype="int32", **NO_GRID))

    def requantized(self, x: Tensor, output: Tensor) -> Tensor:
        """Add operators that put the values of `x` on the grid of `output`, and return `output`."""
        if (x.dtype, output.dtype) != ("int8", "int16") or not self.device.has_many_runtimes:
            return self.add("QUANTIZE", [x], output)
        # Before LiteRT 2.1.3, QUANTIZE cannot widen. A Dense of one weight scales and shifts.
        codes = self.on_unit_grid(x)
        if _has_unit_grid(output) and codes is x:
            return self.add("CAST", [x], output)
        wide = self.add("CAST", [codes], self.like(codes, "wide", dtype="int16"))
        column = self.reshaped(wide, (FREE, 1))
        grid = centred_grid(x.scale[0] / _FACTOR_CODE)
        weight = self.constant("factor", [[_FACTOR_CODE]], "int8", **grid)
        bias = self.constant("offset", -_FACTOR_CODE * x.zero_point, "int64", **grid)
        result = self.like(output, "scaled", open_shape=(FREE, 1))
        self.add("FULLY_CONNECTED", [column, weight, bias], result)
        return self.reshape(result, output)

    def on_unit_grid(self, x: Tensor) -> Tensor:
        """Give a tensor with the codes of `x` on the unit grid, by arithmetic that is exact."""
        scale = float(x.scale[0])
        if x.zero_point[0]:
            offset = self.constant("offset", x.zero_point, x.dtype, **centred_grid(scale))
            x = self.add("ADD", [x, offset], self.like(x, "centred", **centred_grid(scale)))
        if scale == 1:
            return x
        return self.scaled(x, 1 / scale, self.like(x, "units", **UNIT_GRID))

    def from_unit_grid(self, units: Tensor, output: Tensor) -> Tensor:
        """Give `output` the codes of `units`, which is on the unit grid. See `on_unit_grid`."""
        scale = float(output.scale[0])
        if not output.zero_point[0]:
            return self.scaled(units, scale, output)
        centred = self.scaled(units, scale, self.like(output, "centred", **centred_grid(scale)))
        offset = self.constant("offset", output.zero_point, output.dtype, **centred_grid(scale))
        return self.add("SUB", [centred, offset], output)

    def scaled(self, x: Tensor, factor: float, output: Tensor) -> Tensor:
        """Add a MUL that multiplies the real values of `x` by `factor`, and return `output`."""
        grid = centred_grid(factor / _FACTOR_CODE)
        constant = self.constant("factor", [_FACTOR_CODE], x.dtype, **grid)
        return self.add("MUL", [x, constant], output)

    def _batch_size(self) -> Tensor:
        """The batch size as a tensor of shape (1,). Each subgraph reads it from its first input."""
        if self._batch is None:
            x = self.graph.inputs[0]
            shape = Tensor(self.name("input_shape"), (len(x.shape),), "int32")
            self.add("SHAPE", [x], shape, outType=schema.TensorType.INT32)
            operands = [shape, self.constant("begin", [0]), self.constant("size", [1])]
            self._batch = self.add("SLICE", operands, Tensor(self.name("batch"), (1,), "int32"))
        return self._batch
