"""Collecting a model's operators for an ONNX file, in the first stage of an export.

These operators are not ONNX nodes yet. They keep kqat's names and its channels-last layout, and
their options are a dict. `operators.ROWS` says how each kind then becomes nodes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kqat.core.numerics.grid import NARROW, NO_CLAMP, Clamp
from kqat.core.tensor_format import TensorFormat
from kqat.formats.deployed import builder
from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.deployed.open_sizes import SizeProgram


class Builder(builder.Builder):
    """An `.onnx` file that is being written. The base class documents the methods."""

    kind_of_file = "an .onnx file"

    def add(self, kind: str, inputs: Sequence[Tensor], output: Tensor, **options: Any) -> Tensor:
        """Add an operator of a kind in `operators.ROWS`, and return its `output`."""
        operator = Operator(kind, list(inputs), [output], options, layer=self.layer)
        self.graph.operators.append(operator)
        return output

    def on_grid(self, name: str, packed_grid: Any, codes: TensorFormat) -> Tensor:
        if codes.bits > NARROW and self.device.keeps_16_bits_in_float:
            return Tensor(name, (), "float32")
        return super().on_grid(name, packed_grid, codes)

    def slice(self, x: Tensor, begin: Sequence[int], output: Tensor) -> Tensor:
        sizes = zip(begin, x.shape, output.shape, strict=True)
        spans = [None if n == whole else range(first, first + n) for first, whole, n in sizes]
        if not any(spans):
            return self.reshape(x, output)
        return self.add("Slice", [x], output, spans=spans)

    def concatenate(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        return self.add("ConcatV2", parts, output, axis=axis)

    def broadcast(self, x: Tensor, shape: Tensor, output: Tensor) -> Tensor:
        return self.add("BroadcastTo", [x, shape], output)

    def select(self, flag: Tensor, if_true: Tensor, if_false: Tensor, output: Tensor) -> Tensor:
        return self.add("SelectV2", [flag, if_true, if_false], output)

    def converted(self, x: Tensor, output: Tensor, limits: Clamp = NO_CLAMP) -> Tensor:
        return self.add("Quantize", [x], output, limits=limits)

    def from_batch_size(self, role: str, slope: np.ndarray, offset: np.ndarray) -> Tensor:
        result = Tensor(self.name(role), slope.shape, "int64")
        return self.add("FromBatchSize", self.graph.inputs[:1], result, slope=slope, offset=offset)

    def from_shape(self, x: Tensor, picks: Any, slope: Any, offset: Any) -> Tensor:
        result = Tensor(self.name("sizes"), (len(picks),), "int64")
        return self.add("FromShape", [x], result, picks=picks, slope=slope, offset=offset)

    def from_sizes(self, sizes: SizeProgram, output: Tensor) -> Tensor:
        return self.add("FromSizes", sizes.tensors, output, sizes=sizes)

    def strided_slice(
        self, x: Tensor, limits: Sequence[Tensor], masks: Any, output: Tensor
    ) -> Tensor:
        return self.add("StridedSlice", [x, *limits], output, **masks)

    def has_run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        one, flag = self.codes_like(state, "one", [1]), Tensor(self.name("goes_on"), (1,), "bool")
        following = self.add("Maximum", [state, one], self.like(state, "has_run"))
        return following, self.add("Equal", [state, one], flag)
