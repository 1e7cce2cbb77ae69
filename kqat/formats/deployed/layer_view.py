"""One call of a quantized layer as it is deployed: its operands, numbers, shapes and grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.formats.deployed.builder import Builder, Fixed, with_shapes
from kqat.formats.deployed.content import Tensor
from kqat.formats.deployed.slices import kept_spans
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import IntegerWeights
from kqat.layers.operator import QuantizedOperator, constant_format
from kqat.layers.replay import LayerCall


@dataclass
class LayerView:
    """What a back end needs to know of one call.

    Attributes:
        builder: Adds to the file.
        call: The layer, and which of its calls this is.
        inputs: The file's tensor for each of the call's inputs. None for a tied weight.
        signals: What the call read, at each probed batch size.
        results: What it gave, likewise.
    """

    builder: Builder
    call: LayerCall
    inputs: Sequence[Tensor | None]
    signals: Sequence[Sequence[Signal]]
    results: Sequence[Sequence[Signal]]

    @property
    def attrs(self) -> dict[str, Any]:
        return self.call.site.attrs

    @cached_property
    def output(self) -> Tensor:
        """The tensor for the call's result, on its grid."""
        site, first = self.call.site, self.results[0][0]
        name = self.builder.names.claim(self.call.name)
        if site.format is None:
            tensor = Tensor(name, (), self.builder.plain_type(site.dtype))
        else:
            tensor = self.builder.on_grid(name, first.grid, site.format)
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
            grid = self.builder.on_grid("", self._operands[0][index].grid, constant_format(site))
            row = self.builder.codes_like(grid, "constant", grid.codes(operand.value))
        else:
            is_id = operand.value.dtype.kind == "f" and dtype != "float32"
            values = np.floor(operand.value) if is_id else operand.value
            dtype = dtype or self.builder.plain_type(values.dtype.name)
            row = self.builder.constant("constant", values, dtype)
        return self.builder.repeated(row, operand)

    def rounded_constant(self) -> Tensor:
        """The result of a call that only puts a constant on its grid."""
        rounded = Fixed([self.output.codes(results[0].values) for results in self.results])
        row = self.builder.codes_like(self.output, "constant", rounded.value)
        return self.builder.repeated(row, rounded)

    def spans(self) -> list[range | None]:
        """The positions that a slice keeps on each axis. None where it keeps them all."""
        shape_of_x = Fixed([np.array(operands[0].values.shape) for operands in self._operands])
        limits = [self.fixed(index) for index in range(1, self.count)]
        return kept_spans(self.builder, shape_of_x, limits, self.attrs)

    def weights(self) -> IntegerWeights:
        """Those of a layer with a kernel."""
        return self.call.layer.integers(self.signals[0], self.call.site_index)

    @property
    def is_bare_head(self) -> bool:
        """Whether it reuses an embedding table as its kernel, and has no bias.

        Zeros for a whole vocabulary would take a large part of what the sharing saves.
        """
        return self.call.layer.rounder.format.is_table and self.count == 2

    def results_for(self, values: np.ndarray) -> np.ndarray:
        """What a function of one value makes of these, as the file holds its result."""
        signal = Signal(tf.constant(values), self.signals[0][0].grid)
        return self.output.codes(np.nan_to_num(self.call.run([signal], Mode.DEPLOYED)[0].values))

    def limits(self, clamp: Clamp = NO_CLAMP) -> Clamp:
        """The result's least and greatest value, each only if its type would allow more."""
        if self.call.site.format is None:
            return clamp
        scale, *ends, _ = np.asarray(self.results[0][0].grid).tolist()
        low, high = (
            end if x is None else min(max(x, ends[0]), ends[1])
            for x, end in zip(clamp, ends, strict=True)
        )
        if self.output.is_float:
            return low, high
        stored = np.iinfo(self.output.dtype)
        least, greatest = self.output.real(np.array([stored.min, stored.max]))
        return (
            low if low > least + scale / 2 else None,
            high if high < greatest - scale / 2 else None,
        )
