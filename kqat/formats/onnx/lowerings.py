"""From one call of a layer to operators, whose sizes and axes are options and not operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kqat.core.numerics.deviation import LEAST_ENERGY
from kqat.core.numerics.grid import NARROW, Grid
from kqat.core.numerics.linear import Linear
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.onnx.builder import Builder

_PACKED = 4  # the narrowest width that most runtimes read


@dataclass
class View(LayerView):
    builder: Builder

    def add(self, kind: str, inputs: list[Any], **options: Any) -> Tensor:
        """Add the operator that makes the call's result."""
        # Where an operator only moves values about, they are within their limits already.
        may_exceed = self.call.grid is not None or self.call.site.format is None
        if may_exceed or self.output.is_float:
            options["limits"] = self.limits(self.call.site.clamp)
        return self.builder.add(kind, inputs, self.output, **options)

    def data(self) -> list[Tensor]:
        """The operands with values, in one type. Ids that come as floats are integers in a file."""
        places = self.call.op.data.among(range(self.count))
        dtype = next((x.dtype for x in map(self.computed, places) if x), None)
        return [self.tensor(place, dtype) for place in places]

    def axes(self, index: int, rank: int) -> list[int]:
        return [int(axis) % rank for axis in np.ravel(self.value(index))]

    @property
    def input_grid(self) -> Grid:
        return Grid(*np.asarray(self.signals[0][0].grid).tolist())


Lowering = Callable[[View], Tensor]


def as_it_is(view: View) -> Tensor:
    """For an operator whose attributes say all."""
    return view.add(view.call.site.op, view.data(), **view.attrs)


def on_all(view: View) -> Tensor:
    """For one on integers, or on reals and their thresholds."""
    places = range(view.count)
    first = next(filter(None, map(view.computed, places)))
    if first.scale is None and not first.is_float:
        return view.add(view.call.site.op, [view.tensor(i, first.dtype) for i in places])
    operands = [
        view.computed(i) or view.builder.constant("limit", view.value(i), "float32") for i in places
    ]
    return view.add(view.call.site.op, operands)


def along_axes(view: View) -> Tensor:
    x = view.tensor(0)
    return view.add(view.call.site.op, [x], axes=view.axes(1, len(x.shape)))


def concatenation(view: View) -> Tensor:
    return view.add("ConcatV2", view.data(), axis=view.axes(-1, len(view.output.shape))[0])


def reshape(view: View) -> Tensor:
    return view.builder.reshape(view.tensor(0), view.output)


def last_step(view: View) -> Tensor:
    return view.builder.last_steps(view.tensor(0), view.output)


def sliced(view: View) -> Tensor:
    b, x, spans = view.builder, view.tensor(0), view.spans()
    if not any(span is not None for span in spans):
        return reshape(view)
    y = b.resized(
        x, "sliced", {axis: len(span) for axis, span in enumerate(spans) if span is not None}
    )
    if y.shape == view.output.shape:
        return view.add("Slice", [x], spans=spans)
    return b.reshape(b.add("Slice", [x], y, spans=spans), view.output)


def reverse(view: View) -> Tensor:
    x = view.tensor(0)
    axes = view.axes(1, len(x.shape))
    if any(x.open_shape[axis] == FREE for axis in axes):
        raise view.builder.batch_refusal("it reverses the batch")
    spans = [range(size)[::-1] if axis in axes else None for axis, size in enumerate(x.shape)]
    return view.add("Slice", [x], spans=spans)


def pad(view: View) -> Tensor:
    return view.add(
        "Pad", view.data(), paddings=np.array(view.value(1)), mode=view.attrs.get("mode")
    )


def with_sizes(view: View) -> Tensor:
    """For an operator whose second operand may follow the batch."""
    return view.add(view.call.site.op, [view.tensor(0), view.sizes(1, "sizes")])


def resize(view: View) -> Tensor:
    if FREE in view.output.open_shape[1:]:
        raise view.builder.batch_refusal()
    return as_it_is(view)


def select(view: View) -> Tensor:
    return view.add("SelectV2", [view.tensor(0), *view.data()])


def mask(view: View) -> Tensor:
    lowest = view.builder.codes_like(
        view.output, "masked", view.output.codes(np.array(view.input_grid.low))
    )
    return view.add("SelectV2", [view.tensor(1), view.tensor(0), lowest])


def quantize(view: View) -> Tensor:
    return view.add("Quantize", [x]) if (x := view.computed(0)) else view.rounded_constant()


def inverse_root(view: View) -> Tensor:
    return view.add("Rsqrt", [view.tensor(0)], least=view.input_grid.scale / 2)


def inverse_deviation(view: View) -> Tensor:
    greatest = 1 / (math.sqrt(view.attrs["gain"] * LEAST_ENERGY) * view.input_grid.scale)
    return view.add("InverseDeviation", [view.tensor(0)], **view.attrs, greatest=greatest)


def looked_up(view: View) -> Tensor:
    """A function of one value, by a table of its result for each point of its operand's grid."""
    scale, low, high, _ = view.input_grid
    first, last = round(low / scale), round(high / scale)
    results = view.results_for(np.arange(first, last + 1, dtype=np.float32) * np.float32(scale))
    entries = view.builder.codes_like(view.output, "table", results)
    return view.builder.add(
        "Table", [view.tensor(0)], view.output, entries=entries, scale=scale, first=first
    )


def gather(view: View) -> Tensor:
    b, site = view.builder, view.call.site
    if site.table_bits:
        rows = view.call.layer.table(view.signals[0], view.call.site_index)
        scales = rows.scales.numpy().ravel()
        grid = {"scale": scales, "zero_point": np.zeros(len(scales), np.int64)}
        x = b.constant("table", rows.codes.numpy(), _weight_type(b, site.table_bits), **grid)
    else:
        x = view.tensor(0)
    axis, shared = view.axes(2, len(x.shape))[0], view.attrs.get("batch_dims", 0)
    return view.add("GatherV2", [x, view.tensor(1)], axis=axis, batch_dims=shared)


def linear(view: View) -> Tensor:
    b, weights, form = view.builder, view.weights(), view.call.layer.linear
    codes, axis = in_onnx_layout(form, weights.kernel)
    grid = {"scale": weights.scale, "zero_point": weights.zero_point.astype(np.int64)}
    kernel = b.constant("kernel", codes, _weight_type(b, weights.bits), axis=axis, **grid)
    if view.is_bare_head and not b.device.has_float_biases:
        return view.add("Linear", [view.tensor(0), kernel], form=form)
    # DequantizeLinear takes no int64, and TensorRT's no int32.
    if b.device.has_float_biases or np.abs(np.int64(weights.bias)).max() >= 2**31:
        bias = b.constant("bias", np.float32(weights.bias) * weights.bias_scale, "float32")
    else:
        grid = {"scale": weights.bias_scale, "zero_point": np.zeros_like(grid["zero_point"])}
        bias = b.constant("bias", weights.bias, "int32", **grid)
    return view.add("Linear", [view.tensor(0), kernel, bias], form=form)


def in_onnx_layout(form: Linear, kernel: np.ndarray) -> tuple[np.ndarray, int]:
    """A kernel from Keras's layout, and its axis of output channels."""
    if form.kind == "scale":
        return kernel, 0
    if form.kind == "dense":
        return kernel.T, 0
    if form.kind == "depthwise":
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    return np.moveaxis(kernel, (-1, -2), (0, 1)), int(form.kind == "transposed")


def _weight_type(b: Builder, bits: int) -> str:
    if bits <= _PACKED and _PACKED in b.device.widths:
        return "int4"
    return "int8" if bits <= NARROW else "int16"
