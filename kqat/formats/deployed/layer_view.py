"""One call of a quantized layer as it is deployed: its operands, weights, shapes and grids.

`lowering.py` makes a `LayerView` for each call, and a back end's lowerings read nothing else of the
model. The lowerings that are the same in every format are here too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.numerics.grid import NO_CLAMP, Clamp
from kqat.formats.deployed.builder import CHECKED_SIZES, Builder, StaticValue, with_shapes
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.deployed.open_sizes import size_program
from kqat.layers import IntegerWeights, LayerCall, Mode, QuantizedOperator, Signal, constant_format

_HUGE_BATCH = 2**20  # larger than any limit that a slice of the batch axis is likely to have


@dataclass
class LayerView:
    """What a back end needs to know of one call.

    A call's inputs are the tensors that the Keras layer receives. Its operands are the arguments of
    its operator, which also include constants such as axes and weights. An `index` counts operands.

    Attributes:
        builder: Adds to the file.
        call: The layer, and which of its calls this is.
        inputs: The file's tensor for each of the call's inputs. None for a tied weight.
        signals: For each probed batch size, the values and grids that the call read.
        results: For each probed batch size, the values and grids that it gave.
    """

    builder: Builder
    call: LayerCall
    inputs: Sequence[Tensor | None]
    signals: Sequence[Sequence[Signal]]
    results: Sequence[Sequence[Signal]]

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of the call's operator."""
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
        """For each probed batch size, every operand, with real constants rounded to their grids."""
        layer, site = self.call.layer, self.call.site_index
        if isinstance(layer, QuantizedOperator):
            return [layer.rounded_operands(probe, site, Mode.DEPLOYED) for probe in self.signals]
        return [[Signal(x, None) for x in layer.operands(probe, site)] for probe in self.signals]

    @property
    def count(self) -> int:
        """The number of operands."""
        return len(self.call.site.program.results)

    def computed(self, index: int) -> Tensor | None:
        """Return an operand's tensor if the file computes it, or None if it is a constant."""
        source = self.call.site.program.source(index % self.count)
        if source is None and self.builder.has_open_sizes and self.fixed(index).follows_batch:
            return self._from_sizes(index % self.count)
        return None if source is None else self.inputs[source]

    def _from_sizes(self, index: int) -> Tensor:
        """Have the file compute an operand that follows open sizes, the first time it is needed."""
        if index not in self._made:
            b, site, samples = self.builder, self.call.site, self.fixed(index).samples
            blank = Tensor(b.name("operand"), (), b.plain_type(samples[0].dtype.name))
            output = with_shapes(blank, [sample.shape for sample in samples])
            x = b.from_sizes(size_program(self.call, index, self.inputs, self.signals), output)
            if index in site.constants:
                grid = b.on_grid("", self._operands[0][index].grid, constant_format(site))
                x = b.converted(x, b.like(grid, "rounded", shape=x.shape, signature=x.signature))
            self._made[index] = x
        return self._made[index]

    @cached_property
    def _made(self) -> dict[int, Tensor]:
        return {}

    def fixed(self, index: int) -> StaticValue:
        """Return an operand that does not depend on the data, at each probed batch size."""
        return StaticValue([np.asarray(operands[index].values) for operands in self._operands])

    def value(self, index: int) -> Any:
        """Return a constant operand as Python numbers, for use as an operator's option.

        Raises:
            KqatError: If it depends on the size of a free batch.
        """
        if self.fixed(index).follows_batch:
            raise self.builder.batch_refusal()
        return self.fixed(index).value.tolist()

    def axes(self, index: int, rank: int) -> list[int]:
        """Return an operand of axes as non-negative numbers, for a tensor of this rank."""
        return [int(axis) % rank for axis in np.ravel(self.value(index))]

    def sizes(self, index: int, role: str) -> Tensor:
        """Return an operand of integers, such as a shape, as a tensor. `role` names a new one."""
        return self.computed(index) or self.builder.sizes(role, self.fixed(index))

    def tensor(self, index: int, dtype: str | None = None) -> Tensor:
        """Return an operand as a tensor of the file, and make a constant for it if need be.

        Args:
            index: Which operand.
            dtype: The type of a constant that has no grid, such as ids. None keeps its own. A
                constant with a grid is always held as codes.
        """
        if tensor := self.computed(index):
            return tensor
        site, operand = self.call.site, self.fixed(index)
        if index in site.constants:
            grid = self.builder.on_grid("", self._operands[0][index].grid, constant_format(site))
            row = self.builder.codes_like(grid, "constant", grid.codes(operand.value))
        else:
            if site.is_float and index in site.record.data.among(range(self.count)):
                dtype = "float32"
            is_id = operand.value.dtype.kind == "f" and dtype != "float32"
            values = np.floor(operand.value) if is_id else operand.value
            dtype = dtype or self.builder.plain_type(values.dtype.name)
            row = self.builder.constant("constant", values, dtype)
        return self.builder.repeated(row, operand)

    def alike(self, indices: Sequence[int]) -> list[Tensor]:
        """Return these operands as tensors, with each constant in the type of the computed ones.

        The types can differ, as ids that a model takes as floats are integers in the file.
        """
        dtype = next((x.dtype for x in map(self.computed, indices) if x), None)
        return [self.tensor(index, dtype) for index in indices]

    def rounded_constant(self) -> Tensor:
        """Return the result of a call that only puts a constant on its grid."""
        rounded = StaticValue([self.output.codes(results[0].values) for results in self.results])
        row = self.builder.codes_like(self.output, "constant", rounded.value)
        return self.builder.repeated(row, rounded)

    @property
    def has_open_slice(self) -> bool:
        """For a slice, whether `spans` cannot say what it keeps, as that follows open sizes."""
        return self.builder.has_open_sizes and bool(self.tensor(0).signature)

    def spans(self) -> list[range | None]:
        """For a slice, list the positions that it keeps on each axis, or None for all of them."""
        return kept_spans(self.builder, list(map(self.fixed, range(self.count))), self.attrs)

    def weights(self) -> IntegerWeights:
        """Return the integer kernel and bias of a Dense or convolutional layer."""
        return self.call.layer.integer_weights(self.signals[0], self.call.site_index)

    def table(self) -> IntegerWeights:
        """Return the codes and the float scales of a dynamic embedding's table."""
        return self.call.layer.float_table(self.signals[0], self.call.site_index)

    @property
    def is_bare_head(self) -> bool:
        """Whether the layer reuses an embedding table as its kernel, and has no bias.

        Such a layer gets no bias in the file. Zeros for a whole vocabulary would take a large part
        of what the sharing saves.
        """
        return self.call.layer.kernel_format.is_table and self.count == 2

    def results_for(self, values: np.ndarray) -> np.ndarray:
        """Apply an elementwise call to real `values`, and return the codes for a lookup table."""
        signal = Signal(tf.constant(values), self.signals[0][0].grid)
        return self.output.codes(np.nan_to_num(self.call.run([signal], Mode.DEPLOYED)[0].values))

    def limits(self, clamp: Clamp = NO_CLAMP) -> Clamp:
        """Find the real bounds that the file must enforce on the call's result.

        Args:
            clamp: The bounds of the layer's activation, with None for an open end.

        Returns:
            The least and the greatest value that both the clamp and the grid allow. Either is None
            if the result's integer type saturates there anyway.
        """
        if self.call.site.format is None:
            return clamp
        scale, first, last, _ = np.asarray(self.results[0][0].grid).tolist()
        low = first if clamp[0] is None else min(max(clamp[0], first), last)
        high = last if clamp[1] is None else min(max(clamp[1], first), last)
        if self.output.is_float:
            return low, high
        stored = np.iinfo(self.output.dtype)
        least, greatest = self.output.real(np.array([stored.min, stored.max]))
        return (
            low if low > least + scale / 2 else None,
            high if high < greatest - scale / 2 else None,
        )


def lower_reshape(view: LayerView) -> Tensor:
    """Lower a call that only changes its operand's shape, in any format."""
    is_computed = view.call.site.op == "Reshape" and len(view.output.free_sizes) > 1
    target = view.sizes(1, "shape") if is_computed and view.builder.has_open_sizes else None
    return view.builder.reshape(view.tensor(0), view.output, target)


def lower_open_slice(view: LayerView) -> Tensor:
    """Lower a slice as the model states it, as the ranges that it keeps depend on open sizes."""
    limits = [view.sizes(index, "limits") for index in range(1, view.count)]
    return view.builder.strided_slice(view.tensor(0), limits, view.attrs, view.output)


def lower_last_step(view: LayerView) -> Tensor:
    """Lower the choice of each example's last step, from rows of examples times steps."""
    b, rows = view.builder, view.tensor(0)
    steps, size = rows.shape[0] // view.output.shape[0], int(np.prod(rows.shape[1:]))
    if b.has_open_sizes and rows.signature:
        clips = b.reshaped(rows, (view.output.shape[0], FREE, size))
        limits = [b.constant("limits", x) for x in ([0, -1], [0, 0], [1, 1])]
        masks = {"begin_mask": 0b01, "end_mask": 0b11}
        return b.reshape(
            b.strided_slice(clips, limits, masks, b.resized(clips, "last", {1: 1})), view.output
        )
    clips = b.reshaped(rows, (FREE, steps, size))
    last = b.slice(clips, [0, steps - 1, 0], b.resized(clips, "last", {1: 1}))
    return b.reshape(last, view.output)


def kept_spans(
    builder: Builder, operands: Sequence[StaticValue], attrs: dict[str, Any]
) -> list[range | None]:
    """Work out what a Slice or a StridedSlice keeps, as one plain range for each axis.

    Every format can state such ranges, so no back end has to interpret StridedSlice's five masks.

    Args:
        builder: Names the layer in an error.
        operands: The sliced tensor. Then the begin and size of a Slice, or the begin, end and
            strides of a StridedSlice.
        attrs: The masks of a StridedSlice.

    Returns:
        For each axis of the sliced tensor, a range, or None if the whole axis is kept.

    Raises:
        KqatError: If the positions depend on the size of a free batch.
    """
    x, *limits = operands
    if builder.has_open_sizes and any(each.follows_batch for each in limits) | (
        x.samples[0].shape != x.samples[-1].shape
    ):
        raise builder.batch_refusal()
    shape, found = StaticValue([np.array(sample.shape) for sample in x.samples]), []
    for batch_size in (1, *CHECKED_SIZES, _HUGE_BATCH):
        values, sizes = [limit.at(batch_size) for limit in limits], shape.at(batch_size)
        if len(limits) == 2:
            triples = zip(*values, sizes, strict=True)
            spans = [range(first, size if n < 0 else first + n) for first, n, size in triples]
        else:
            spans = _strided_spans(values, sizes, attrs)
        found.append([(span, span == range(size)) for span, size in zip(spans, sizes, strict=True)])
    kept: list[range | None] = []
    for probes in zip(*found, strict=True):
        ranges, are_whole = zip(*probes, strict=True)
        if not all(are_whole) and len(set(ranges)) > 1:
            raise builder.batch_refusal("it slices the batch axis")
        kept.append(None if all(are_whole) else ranges[0])
    return kept


def _strided_spans(limits: Any, shape: Any, attrs: dict[str, Any]) -> list[range]:
    """List the positions that a StridedSlice keeps along each axis of its operand."""
    begin, end, strides = limits

    def has(flag: str, index: int) -> bool:
        return bool(attrs[f"{flag}_mask"] & (1 << index))

    used = [i for i in range(len(begin)) if has("ellipsis", i) or not has("new_axis", i)]
    slices: list[slice] = []
    for i in used:
        if has("ellipsis", i):
            slices += [slice(None)] * (len(shape) - len(used) + 1)
        elif has("shrink_axis", i):
            slices.append(slice(begin[i], begin[i] + 1 or None))
        else:
            start, stop = None if has("begin", i) else begin[i], None if has("end", i) else end[i]
            slices.append(slice(start, stop, strides[i]))
    slices += [slice(None)] * (len(shape) - len(slices))
    return [range(size)[part] for size, part in zip(shape, slices, strict=True)]
