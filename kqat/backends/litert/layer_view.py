"""One call of a quantized layer, in the terms of the file that it is written to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from kqat.backends.litert.builder import Builder, Fixed, with_shapes
from kqat.backends.litert.content import Tensor
from kqat.layers.base import Mode, Signal
from kqat.layers.operator import QuantizedOperator, constant_codes
from kqat.model.replay import LayerCall
from kqat.numerics.grid import NO_CLAMP, Clamp, Codes, Grid, zero_point

_FUSED = {
    NO_CLAMP: schema.ActivationFunctionType.NONE,
    (0, None): schema.ActivationFunctionType.RELU,
    (0, 6): schema.ActivationFunctionType.RELU6,
    (-1, 1): schema.ActivationFunctionType.RELU_N1_TO_1,
}


def on_grid(name: str, shape: Sequence[int], packed: tf.Tensor, codes: Codes) -> Tensor:
    """A tensor of the file that holds codes of this grid."""
    grid = Grid.unpack(packed)
    scale, zero = np.array([grid.scale], np.float32), np.array([zero_point(grid, codes)], np.int64)
    return Tensor(name, tuple(shape), "int8" if codes.bits <= 8 else "int16", None, scale, zero)


@dataclass
class LayerView:
    """What a lowering needs to know of one call.

    Attributes:
        builder: Adds to the file.
        call: The layer, and which of its calls this is.
        inputs: The file's tensor for each of the call's inputs. None for a tied weight.
        signals: What the call read, at each probed batch size.
        results: What it gave, likewise.
        kind: The builtin operator whose row lowers it.
    """

    builder: Builder
    call: LayerCall
    inputs: Sequence[Tensor | None]
    signals: Sequence[Sequence[Signal]]
    results: Sequence[Sequence[Signal]]
    kind: str = ""

    @property
    def attrs(self) -> dict[str, Any]:
        return self.call.site.attrs

    @cached_property
    def output(self) -> Tensor:
        """The tensor for the call's result, on its grid."""
        site, first = self.call.site, self.results[0][0]
        name = self.builder.names.claim(self.call.name)
        if site.codes is None:
            tensor = Tensor(name, (), self.builder.plain_type(site.dtype))
        else:
            tensor = on_grid(name, (), first.grid, site.codes)
        return with_shapes(tensor, [results[0].values.shape for results in self.results])

    @cached_property
    def _operands(self) -> list[list[Signal]]:
        layer, site = self.call.layer, self.call.site_index
        if isinstance(layer, QuantizedOperator):
            return [
                layer.rounded_operands(signals, site, Mode.DEPLOYED) for signals in self.signals
            ]
        return [
            [Signal(x, None) for x in layer.operands(signals, site)] for signals in self.signals
        ]

    @property
    def count(self) -> int:
        """The number of operands."""
        return len(self.call.site.program.results)

    def computed(self, index: int) -> Tensor | None:
        """The operand, if an earlier operator of the file gives it."""
        source = self.call.site.program.source(index % self.count)
        return None if source is None else self.inputs[source]

    def fixed(self, index: int) -> Fixed:
        """The value of an operand that does not depend on the data."""
        return Fixed([np.asarray(operands[index].values) for operands in self._operands])

    def value(self, index: int) -> Any:
        """An operand that becomes one of the operator's options."""
        if self.fixed(index).follows_batch:
            raise self.builder.batch_refusal()
        return self.fixed(index).value.tolist()

    def sizes(self, index: int, role: str) -> Tensor:
        """An operand of integers, such as axes or a shape, as a tensor."""
        return self.computed(index) or self.builder.sizes(role, self.fixed(index))

    def tensor(self, index: int, dtype: str | None = None) -> Tensor:
        """An operand with real values on its grid, or one with plain integers of `dtype`."""
        if tensor := self.computed(index):
            return tensor
        site, operand = self.call.site, self.fixed(index)
        if index in site.constants:
            grid = on_grid("", (), self._operands[0][index].grid, constant_codes(site))
            row = self.builder.codes_like(grid, "constant", grid.codes(operand.value))
        else:
            values = np.floor(operand.value) if operand.value.dtype.kind == "f" else operand.value
            dtype = dtype or self.builder.plain_type(values.dtype.name)
            row = self.builder.constant("constant", values, dtype)
        return self.builder.repeated(row, operand)

    def clamped(
        self, emit: Callable[[Tensor, int], Any], clamp: Clamp, can_fuse: bool = True
    ) -> Tensor:
        """Have `emit(output, fused activation)` write the operator, then clamp what is left."""
        output, codes = self.output, self.call.site.codes
        fused = _FUSED.get(clamp) if can_fuse else None
        limits = []
        if codes is not None:
            low, high = NO_CLAMP if fused is not None else clamp
            stored = np.iinfo(output.dtype)
            ends = output.codes(np.array([low or 0, high or 0])).tolist()
            lowest = codes.lowest if low is None else max(ends[0], codes.lowest)
            highest = codes.highest if high is None else min(ends[1], codes.highest)
            if lowest > stored.min:
                limits.append(("MAXIMUM", lowest))
            if highest < stored.max:
                limits.append(("MINIMUM", highest))
        stages = [*(self.builder.like(output, "unclamped") for _ in limits), output]
        emit(stages[0], fused or schema.ActivationFunctionType.NONE)
        for (kind, limit), x, y in zip(limits, stages, stages[1:], strict=False):
            self.builder.add(kind, [x, self.builder.codes_like(output, "limit", [limit])], y)
        return output
