"""How each of TensorFlow's operators in a float layer becomes those that `writer.py` spells."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.numerics.linear import Linear
from kqat.formats.deployed.builder import Fixed, with_shapes
from kqat.formats.deployed.content import FREE, Tensor, for_kinds
from kqat.formats.deployed.slices import kept_spans
from kqat.formats.onnx.builder import Builder
from kqat.formats.onnx.lowerings import in_onnx_layout
from kqat.formats.onnx.pointwise import ON_FLOATS


@dataclass
class Traced:
    """One operation. `tensors` has the computed ones by name, and `values` samples of them all."""

    builder: Builder
    operation: tf.Operation
    tensors: Mapping[str, Tensor]
    values: Mapping[str, Fixed]

    @property
    def kind(self) -> str:
        return self.operation.type

    @property
    def count(self) -> int:
        return len(self.operation.inputs)

    def attr(self, name: str) -> Any:
        value = self.operation.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def attrs(self, *names: str) -> dict[str, Any]:
        return {name: self.attr(name) for name in names}

    def is_computed(self, index: int) -> bool:
        return self.operation.inputs[index].name in self.tensors

    def fixed(self, index: int) -> Fixed:
        if self.is_computed(index):
            raise self.refusal("with sizes or weights that depend on the data")
        return self.values[self.operation.inputs[index].name]

    def value(self, index: int) -> np.ndarray:
        if self.fixed(index).follows_batch:
            raise self.builder.batch_refusal()
        return self.fixed(index).value

    def tensor(self, index: int) -> Tensor:
        b, source = self.builder, self.operation.inputs[index]
        if self.is_computed(index):
            x = self.tensors[source.name]
            is_ids = source.dtype.is_floating and x.scale is None and not x.is_float
            return b.add("Cast", [x], b.like(x, "floats", dtype="float32")) if is_ids else x
        fixed = self.fixed(index)
        return b.repeated(b.constant("constant", fixed.value, _type_of(fixed)), fixed)

    def result(self, index: int = 0) -> Tensor:
        found = self.values[self.operation.outputs[index].name]
        blank = Tensor(self.builder.name(self.kind), (), _type_of(found))
        return with_shapes(blank, [sample.shape for sample in found.samples])

    def add(self, kind: str, inputs: Sequence[Tensor], **options: Any) -> Tensor:
        return self.builder.add(kind, inputs, self.result(), **options)

    def axes(self, index: int, of: int = 0) -> list[int]:
        rank = self.values[self.operation.inputs[of].name].value.ndim
        return [int(axis) % rank for axis in self.value(index).ravel()]

    def check_channels_last(self) -> None:
        if not self.attr("data_format").endswith("C"):
            raise self.refusal("with channels_first")

    def refusal(self, how: str) -> Exception:
        return self.builder.refusal(
            f"it is kept in float, and uses {self.kind} {how}. Quantize the layer, or export to "
            ".tflite or .pb."
        )


def _type_of(fixed: Fixed) -> str:
    return "float32" if fixed.value.dtype.kind in "fV" else fixed.value.dtype.name


def _on_all(*attrs: str) -> Callable[[Traced], Tensor]:
    return lambda op: op.add(op.kind, list(map(op.tensor, range(op.count))), **op.attrs(*attrs))


def _windowed(*attrs: str) -> Callable[[Traced], Tensor]:
    def lower(op: Traced) -> Tensor:
        op.check_channels_last()
        return _on_all(*attrs)(op)

    return lower


def _reshape(op: Traced) -> Tensor:
    return op.builder.reshape(op.tensor(0), op.result())


def _bias(op: Traced) -> Tensor:
    op.check_channels_last()
    return op.add("AddV2", [op.tensor(0), op.tensor(1)])


def _sum_of_all(op: Traced) -> Tensor:
    total = op.tensor(0)
    for index in range(1, op.count):
        total = op.add("AddV2", [total, op.tensor(index)])
    return total


def _convolution(op: Traced) -> Tensor:
    op.check_channels_last()
    if op.attr("padding") == "EXPLICIT":
        raise op.refusal("with explicit padding")
    kinds: Any = {"DepthwiseConv2dNative": "depthwise", "Conv2DBackpropInput": "transposed"}
    kind, strides = kinds.get(op.kind, "conv"), op.attr("strides")[1:-1]
    form = Linear(kind, strides, op.attr("dilations")[1:-1], op.attr("padding"))
    kernel = op.builder.constant("kernel", in_onnx_layout(form, op.value(1))[0], "float32")
    return op.add("Linear", [op.tensor(2 if kind == "transposed" else 0), kernel], form=form)


def _batch_norm(op: Traced) -> Tensor:
    op.check_channels_last()
    if op.attr("is_training"):
        raise op.refusal("on the batch's own statistics")
    gamma, beta, mean, variance = map(op.value, range(1, 5))
    gain = gamma / np.sqrt(variance + op.attr("epsilon"))
    factors, offsets = (
        op.builder.constant("norm", x, "float32") for x in (gain, beta - mean * gain)
    )
    return op.add("AddV2", [op.add("Mul", [op.tensor(0), factors]), offsets])


def _product(op: Traced) -> Tensor:
    flags = ("transpose_a", "transpose_b") if op.kind == "MatMul" else ("adj_x", "adj_y")
    adj_x, adj_y = map(op.attr, flags)
    return op.add("BatchMatMulV2", [op.tensor(0), op.tensor(1)], adj_x=adj_x, adj_y=adj_y)


def _along_axes(op: Traced) -> Tensor:
    return op.add(op.kind, [op.tensor(0)], axes=op.axes(1))


def _concatenation(op: Traced) -> Tensor:
    return op.add("ConcatV2", list(map(op.tensor, range(op.count - 1))), axis=op.axes(-1)[0])


def _pack(op: Traced) -> Tensor:
    b, y = op.builder, op.result()
    axis = op.attr("axis") % len(y.shape)
    parts = [b.reshape(op.tensor(i), b.resized(y, "part", {axis: 1})) for i in range(op.count)]
    return b.joined(parts, axis, y)


def _cut(op: Traced, x: Tensor, spans: Sequence[range | None], y: Tensor) -> Tensor:
    b, sizes = op.builder, {axis: len(span) for axis, span in enumerate(spans) if span is not None}
    return b.reshape(
        b.add("Slice", [x], b.resized(x, "sliced", sizes), spans=spans) if sizes else x, y
    )


def _slice(op: Traced) -> Tensor:
    shape = Fixed([np.array(x.shape) for x in op.values[op.operation.inputs[0].name].samples])
    masks = (f"{flag}_mask" for flag in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"))
    attrs = op.attrs(*masks) if op.kind == "StridedSlice" else {}
    spans = kept_spans(op.builder, shape, list(map(op.fixed, range(1, op.count))), attrs)
    return _cut(op, op.tensor(0), spans, op.result())


def _split(op: Traced) -> list[Tensor]:
    place = int(op.kind == "Split")
    x, parts, first = op.tensor(place), [], 0
    axis = op.attr("axis") if op.kind == "Unpack" else op.value(0 if place else 2).item()
    axis %= len(x.shape)
    if x.open_shape[axis] == FREE:
        raise op.builder.batch_refusal("it splits the batch")
    for y in map(op.result, range(len(op.operation.outputs))):
        span = range(first, first + (1 if op.kind == "Unpack" else y.shape[axis]))
        parts.append(_cut(op, x, [span if i == axis else None for i in range(len(x.shape))], y))
        first = span.stop
    return parts


def _space_to_batch(op: Traced) -> Tensor:
    """With `_batch_to_space`, how TensorFlow spells a dilated convolution."""
    b, x, blocks = op.builder, op.tensor(0), op.value(1).tolist()
    spatial = range(1, 1 + len(blocks))
    paddings = np.pad(op.value(2), [(1, len(x.shape) - len(blocks) - 1), (0, 0)])
    sizes = {axis: x.shape[axis] + int(paddings[axis].sum()) for axis in spatial}
    x = b.add("Pad", [x], b.resized(x, "padded", sizes), paddings=paddings, mode=None)
    split = [
        n
        for axis, block in zip(spatial, blocks, strict=True)
        for n in (sizes[axis] // block, block)
    ]
    x = b.reshaped(x, (FREE, *split, math.prod(x.shape[spatial.stop :])))
    order = [
        *(2 * axis for axis in spatial),
        0,
        *(2 * axis - 1 for axis in spatial),
        len(split) + 1,
    ]
    return b.reshape(_transposed(b, x, order), op.result())


def _batch_to_space(op: Traced) -> Tensor:
    b, x, blocks, y = op.builder, op.tensor(0), op.value(1).tolist(), op.result()
    rank = len(blocks)
    parts = b.reshaped(x, (*blocks, FREE, *x.shape[1 : 1 + rank], math.prod(x.shape[1 + rank :])))
    order = [rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), 2 * rank + 1]
    sizes = {axis: x.shape[axis] * block for axis, block in enumerate(blocks, 1)}
    whole = b.reshape(_transposed(b, parts, order), b.resized(y, "uncropped", sizes))
    spans = [
        range(first, first + n) for (first, _), n in zip(op.value(2), y.shape[1:], strict=False)
    ]
    return _cut(op, whole, [None, *spans], y)


def _transposed(b: Builder, x: Tensor, order: list[int]) -> Tensor:
    shape, signature = (
        sizes and tuple(sizes[axis] for axis in order) for sizes in (x.shape, x.signature)
    )
    return b.add("Transpose", [x], b.like(x, "moved", shape=shape, signature=signature), axes=order)


def _pad(op: Traced) -> Tensor:
    mode = op.attr("mode") if op.kind == "MirrorPad" else None
    operands = list(map(op.tensor, range(0, op.count, 2)))
    return op.add("Pad", operands, paddings=op.value(1), mode=mode)


def _gather(op: Traced) -> Tensor:
    options = {"axis": op.axes(2)[0], **op.attrs("batch_dims")}
    return op.add("GatherV2", [op.tensor(0), op.tensor(1)], **options)


def _with_sizes(op: Traced) -> Tensor:
    return op.add(op.kind, [op.tensor(0), op.builder.sizes("sizes", op.fixed(1))])


def _resize(op: Traced) -> Tensor:
    op.value(1)  # which refuses sizes that change
    return op.add(op.kind, [op.tensor(0)], **op.attrs("align_corners", "half_pixel_centers"))


FLOAT_LOWERINGS: dict[str, Callable[[Traced], Tensor | list[Tensor]]] = {
    **dict.fromkeys(ON_FLOATS, _on_all()),
    **for_kinds("Softmax LogSoftmax", _on_all()),
    **for_kinds("Identity StopGradient EnsureShape CheckNumerics", lambda op: op.tensor(0)),
    "IdentityN": lambda op: list(map(op.tensor, range(op.count))),
    "LeakyRelu": _on_all("alpha"),
    "Einsum": _on_all("equation"),
    "BiasAdd": _bias,
    "AddN": _sum_of_all,
    **for_kinds("Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput", _convolution),
    "FusedBatchNormV3": _batch_norm,
    **for_kinds("MatMul BatchMatMulV2", _product),
    **for_kinds("MaxPool AvgPool", _windowed("ksize", "strides", "padding")),
    **for_kinds("DepthToSpace SpaceToDepth", _windowed("block_size")),
    **for_kinds("Mean Sum Max Min All Any ArgMax ArgMin Transpose", _along_axes),
    **for_kinds("Reshape Squeeze ExpandDims", _reshape),
    "ConcatV2": _concatenation,
    "Pack": _pack,
    **for_kinds("Slice StridedSlice", _slice),
    **for_kinds("Split SplitV Unpack", _split),
    **for_kinds("Pad PadV2 MirrorPad", _pad),
    "SpaceToBatchND": _space_to_batch,
    "BatchToSpaceND": _batch_to_space,
    "GatherV2": _gather,
    **for_kinds("Tile BroadcastTo", _with_sizes),
    **for_kinds("ResizeBilinear ResizeNearestNeighbor", _resize),
}
