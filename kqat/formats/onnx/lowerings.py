"""Lowering one call of a quantized layer, in the first stage of an ONNX export.

`operators.LOWERINGS` says which function serves each of kqat's operators. Each takes a `View` of
the call, adds operators of the kinds in `operators.ROWS`, and returns the result. Constant operands
such as axes and paddings become options of those operators.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kqat.core.numerics.deviation import LEAST_ENERGY
from kqat.core.numerics.grid import NARROW, Grid
from kqat.core.numerics.linear import Linear
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.deployed.layer_view import LayerView, lower_open_slice, lower_reshape
from kqat.formats.onnx.builder import Builder
from kqat.ir import MASKED_LOGIT
from kqat.layers import IntegerWeights

_PACKED = 4  # the narrowest width, in bits, that most runtimes read


@dataclass
class View(LayerView):
    """One call of a quantized layer, with the helpers that the ONNX lowerings share."""

    builder: Builder

    @property
    def kind(self) -> str:
        return self.call.site.op

    def add(self, kind: str, inputs: list[Any], **options: Any) -> Tensor:
        """Add the operator that makes the call's result, with the limits that it must enforce."""
        # Where an operator only moves values about, they are within their limits already.
        may_exceed = self.call.grid is not None or self.call.site.format is None
        if may_exceed or self.output.is_float:
            options["limits"] = self.limits(self.call.site.clamp)
        return self.builder.add(kind, inputs, self.output, **options)

    def data(self) -> list[Tensor]:
        """Return the operands that hold data, in one type."""
        return self.alike(self.call.op.data.among(range(self.count)))

    @property
    def is_dynamic(self) -> bool:
        return self.call.site.is_float

    @property
    def input_grid(self) -> Grid:
        return Grid(*np.asarray(self.signals[0][0].grid).tolist())


Lowering = Callable[[View], Tensor]


def direct(view: View) -> Tensor:
    """Lower a call to one operator of the same kind, with the same attributes."""
    return view.add(view.kind, view.data(), **view.attrs)


def comparison(view: View) -> Tensor:
    """Lower a comparison, or an operator on integers. A threshold for reals stays a float."""
    b, places = view.builder, range(view.count)
    first = next(filter(None, map(view.computed, places)))
    if first.scale is None and not first.is_float:
        return view.add(view.kind, view.alike(places))
    operands = [view.computed(i) or b.constant("limit", view.value(i), "float32") for i in places]
    return view.add(view.kind, operands)


def along_axes(view: View) -> Tensor:
    """Lower a reduction or a transpose, whose second operand lists axes."""
    x = view.tensor(0)
    return view.add(view.kind, [x], axes=view.axes(1, len(x.shape)))


def concatenation(view: View) -> Tensor:
    return view.add("ConcatV2", view.data(), axis=view.axes(-1, len(view.output.shape))[0])


def sliced(view: View) -> Tensor:
    if view.has_open_slice:
        return lower_open_slice(view)
    b, x, spans = view.builder, view.tensor(0), view.spans()
    sizes = {axis: len(span) for axis, span in enumerate(spans) if span is not None}
    if not sizes:
        return lower_reshape(view)
    y = b.resized(x, "sliced", sizes)
    if y.shape == view.output.shape:
        return view.add("Slice", [x], spans=spans)
    return b.reshape(b.add("Slice", [x], y, spans=spans), view.output)


def reverse(view: View) -> Tensor:
    """Lower a reversal as a slice with a step of -1."""
    x = view.tensor(0)
    axes = view.axes(1, len(x.shape))
    if any(x.open_shape[axis] == FREE for axis in axes) and not view.builder.has_open_sizes:
        raise view.builder.batch_refusal("it reverses the batch")
    # ONNX counts a negative start from the end.
    backward = [range(-1, -2, -1) if size == FREE else range(size)[::-1] for size in x.open_shape]
    spans = [span if axis in axes else None for axis, span in enumerate(backward)]
    return view.add("Slice", [x], spans=spans)


def pad(view: View) -> Tensor:
    mode = view.attrs.get("mode")
    if view.computed(1):
        return view.add("PadBy", [*view.data(), view.sizes(1, "paddings")], mode=mode)
    return view.add("Pad", view.data(), paddings=np.array(view.value(1)), mode=mode)


def with_sizes(view: View) -> Tensor:
    """Lower a Tile or a BroadcastTo, whose sizes may depend on the batch size."""
    return view.add(view.kind, [view.tensor(0), view.sizes(1, "sizes")])


def resize(view: View) -> Tensor:
    if view.builder.has_open_sizes:
        return view.add(view.kind, [view.tensor(0), view.sizes(1, "sizes")], **view.attrs)
    if FREE in view.output.open_shape[1:]:
        raise view.builder.batch_refusal()
    return direct(view)


def select(view: View) -> Tensor:
    return view.add("SelectV2", [view.tensor(0), *view.data()])


def mask(view: View) -> Tensor:
    """Lower an attention mask: a masked position gets the lowest value of any grid it has."""
    code = view.output.codes(np.array(MASKED_LOGIT if view.is_dynamic else view.input_grid.low))
    lowest = view.builder.codes_like(view.output, "masked", code)
    return view.add("SelectV2", [view.tensor(1), view.tensor(0), lowest])


def quantize(view: View) -> Tensor:
    return view.add("Quantize", [x]) if (x := view.computed(0)) else view.rounded_constant()


def inverse_root(view: View) -> Tensor:
    """Lower an Rsqrt. Its operand counts as at least half a quantization step, and never as 0."""
    least = 0 if view.is_dynamic else view.input_grid.scale / 2
    return view.add("Rsqrt", [view.tensor(0)], least=least)


def inverse_deviation(view: View) -> Tensor:
    greatest = 1 / (math.sqrt(view.attrs["gain"] * LEAST_ENERGY) * view.input_grid.scale)
    greatest = math.inf if view.is_dynamic else greatest
    return view.add("InverseDeviation", [view.tensor(0)], **view.attrs, greatest=greatest)


def lookup_table(view: View) -> Tensor:
    """Lower an elementwise function as a table, with an entry for each point of the input grid."""
    scale, low, high, _ = view.input_grid
    first, last = round(low / scale), round(high / scale)
    results = view.results_for(np.arange(first, last + 1, dtype=np.float32) * np.float32(scale))
    entries = view.builder.codes_like(view.output, "table", results)
    options = {"entries": entries, "scale": scale, "first": first}
    return view.builder.add("Table", [view.tensor(0)], view.output, **options)


def gather(view: View) -> Tensor:
    """Lower a gather. An embedding's table becomes a constant of its trained codes and scales."""
    b, site = view.builder, view.call.site
    if site.table_format:
        table = view.table()
        stored = _in_blocks(b, "table", table.kernel, table.scale, table.bits)
        return view.add("Embedding", [stored, view.tensor(1, "int32")], axis=0, batch_dims=0)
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
    """Lower a layer with a kernel, which becomes a constant of its trained codes and scales."""
    b, weights, form = view.builder, view.weights(), view.call.layer.linear
    codes, axis = in_onnx_layout(form, weights.kernel)
    if view.is_dynamic and form.kind == "dense" and weights.bits <= NARROW:
        return _dynamic_dense(view, weights)
    grid = {"scale": weights.scale, "zero_point": weights.zero_point.astype(np.int64)}
    kernel = b.constant("kernel", codes, _weight_type(b, weights.bits), axis=axis, **grid)
    has_float_bias = b.device.has_float_biases or view.is_dynamic
    if view.is_bare_head and not has_float_bias:
        return view.add("Linear", [view.tensor(0), kernel], form=form)
    # DequantizeLinear takes no int64, and TensorRT's no int32.
    if has_float_bias or np.abs(np.int64(weights.bias)).max() >= 2**31:
        bias = b.constant("bias", np.float32(weights.bias) * weights.bias_scale, "float32")
    else:
        grid = {"scale": weights.bias_scale, "zero_point": np.zeros_like(grid["zero_point"])}
        bias = b.constant("bias", weights.bias, "int32", **grid)
    return view.add("Linear", [view.tensor(0), kernel, bias], form=form)


def _dynamic_dense(view: View, weights: IntegerWeights) -> Tensor:
    b, channels = view.builder, weights.kernel.shape[1]
    if weights.zero_point.any():
        raise b.refusal("a dynamic Dense needs symmetric weights. Leave out symmetric.")
    scales = np.broadcast_to(
        np.atleast_2d(weights.scale).T, (channels, len(np.atleast_2d(weights.scale)))
    )
    operands = [view.tensor(0), _in_blocks(b, "kernel", weights.kernel.T, scales, weights.bits)]
    if view.count > 2 or view.call.layer.norm is not None:
        operands.append(b.constant("bias", weights.bias, "float32"))
    return view.add("DynamicDense", operands)


def _in_blocks(b: Builder, role: str, codes: np.ndarray, scales: np.ndarray, bits: int) -> Tensor:
    """Make a constant of codes [channels, inputs], with the scales [channels, blocks or 1]."""
    block_scales = b.constant("scales", scales, "float32")
    return b.constant(role, codes, _weight_type(b, bits), block_scales=block_scales)


def in_onnx_layout(form: Linear, kernel: np.ndarray) -> tuple[np.ndarray, int]:
    """Transpose a kernel from Keras's layout, and also return its axis of output channels.

    A Dense kernel becomes [out, in], and a convolution's [out, in / groups, *window]. That of a
    transposed convolution becomes [in, out, *window].
    """
    if form.kind == "scale":
        return kernel, 0
    if form.kind == "dense":
        return kernel.T, 0
    if form.kind == "depthwise":
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    return np.moveaxis(kernel, (-1, -2), (0, 1)), int(form.kind == "transposed")


def _weight_type(b: Builder, bits: int) -> str:
    """Choose the narrowest type for weights of this width that the target reads."""
    if bits <= _PACKED and _PACKED in b.device.widths:
        return "int4"
    return "int8" if bits <= NARROW else "int16"
