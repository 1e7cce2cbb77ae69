"""Lowering each TensorFlow operation in a float layer to the operators of `operators.ROWS`.

`float_layers.py` traces the layer, and looks up each operation in `FLOAT_LOWERINGS`. The results
are the same kinds of operator as a quantized layer gives, on tensors with no grid.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.numerics.linear import Linear
from kqat.formats.deployed.builder import StaticValue, with_shapes
from kqat.formats.deployed.content import FREE, Tensor, for_kinds
from kqat.formats.deployed.layer_view import kept_spans
from kqat.formats.onnx.builder import Builder
from kqat.formats.onnx.lowerings import in_onnx_layout
from kqat.formats.onnx.pointwise import ON_FLOATS


@dataclass
class Traced:
    """One operation of a traced float layer. An `index` counts its operands.

    Attributes:
        builder: Adds to the file.
        operation: The operation.
        tensors: The file's tensor for each traced one that depends on the data, by name.
        values: The values of every traced tensor at the probed batch sizes, by name.
    """

    builder: Builder
    operation: tf.Operation
    tensors: Mapping[str, Tensor]
    values: Mapping[str, StaticValue]

    @property
    def kind(self) -> str:
        return self.operation.type

    @property
    def count(self) -> int:
        return len(self.operation.inputs)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """All the operation's attributes, with strings decoded."""
        found = {x.name: self.operation.get_attr(x.name) for x in self.operation.op_def.attr}
        return {name: x.decode() if isinstance(x, bytes) else x for name, x in found.items()}

    def is_computed(self, index: int) -> bool:
        return self.operation.inputs[index].name in self.tensors

    def fixed(self, index: int) -> StaticValue:
        """Return an operand at each probed batch size, and refuse one that depends on the data."""
        if self.is_computed(index):
            raise self.refusal("with sizes or weights that depend on the data")
        return self.values[self.operation.inputs[index].name]

    def value(self, index: int) -> np.ndarray:
        """Return an operand that depends neither on the data nor on the batch size."""
        if self.fixed(index).follows_batch:
            raise self.builder.batch_refusal()
        return self.fixed(index).value

    def tensor(self, index: int) -> Tensor:
        """Return an operand as a tensor of the file, and make a constant for it if need be.

        Ids that the model takes as floats are integers in the file, so they are cast back.
        """
        b, source = self.builder, self.operation.inputs[index]
        if self.is_computed(index):
            x = self.tensors[source.name]
            is_ids = source.dtype.is_floating and x.scale is None and not x.is_float
            return b.add("Cast", [x], b.like(x, "floats", dtype="float32")) if is_ids else x
        fixed = self.fixed(index)
        return b.repeated(b.constant("constant", fixed.value, _type_of(fixed)), fixed)

    def result(self, index: int = 0) -> Tensor:
        """Make a new tensor with the type and the shape of one of the operation's results."""
        found = self.values[self.operation.outputs[index].name]
        blank = Tensor(self.builder.name(self.kind), (), _type_of(found))
        return with_shapes(blank, [sample.shape for sample in found.samples])

    def add(self, kind: str, inputs: Sequence[Tensor], **options: Any) -> Tensor:
        """Add an operator whose result is like the operation's first."""
        return self.builder.add(kind, inputs, self.result(), **options)

    def axes(self, index: int) -> list[int]:
        """Return an operand that lists axes of the first operand, as non-negative numbers."""
        rank = self.values[self.operation.inputs[0].name].value.ndim
        return [int(axis) % rank for axis in self.value(index).ravel()]

    def refusal(self, how: str) -> Exception:
        """Make the error for a use of this operation that has no ONNX form."""
        return self.builder.refusal(
            f"it is kept in float, and uses {self.kind} {how}. Quantize the layer, or export to "
            ".tflite or .pb."
        )


def _type_of(fixed: StaticValue) -> str:
    """Return the file's type for a value. Every float, bfloat16 included, becomes float32."""
    return "float32" if fixed.value.dtype.kind in "fV" else fixed.value.dtype.name


def _direct(op: Traced) -> Tensor:
    """Lower an operation to one operator of the same kind, with the same attributes."""
    return op.add(op.kind, list(map(op.tensor, range(op.count))), **op.attrs)


def _reshape(op: Traced) -> Tensor:
    return op.builder.reshape(op.tensor(0), op.result())


def _sum_of_all(op: Traced) -> Tensor:
    total = op.tensor(0)
    for index in range(1, op.count):
        total = op.add("AddV2", [total, op.tensor(index)])
    return total


def _convolution(op: Traced) -> Tensor:
    if op.attrs["padding"] == "EXPLICIT":
        raise op.refusal("with explicit padding")
    kinds: Any = {"DepthwiseConv2dNative": "depthwise", "Conv2DBackpropInput": "transposed"}
    kind, strides = kinds.get(op.kind, "conv"), op.attrs["strides"][1:-1]
    form = Linear(kind, strides, op.attrs["dilations"][1:-1], op.attrs["padding"])
    kernel = op.builder.constant("kernel", in_onnx_layout(form, op.value(1))[0], "float32")
    return op.add("Linear", [op.tensor(2 if kind == "transposed" else 0), kernel], form=form)


def _batch_norm(op: Traced) -> Tensor:
    """Lower an inference batch normalization to a product and a sum."""
    if op.attrs["is_training"]:
        raise op.refusal("on the batch's own statistics")
    gamma, beta, mean, variance = map(op.value, range(1, 5))
    gain = gamma / np.sqrt(variance + op.attrs["epsilon"])
    factors = op.builder.constant("norm", gain, "float32")
    offsets = op.builder.constant("norm", beta - mean * gain, "float32")
    return op.add("AddV2", [op.add("Mul", [op.tensor(0), factors]), offsets])


def _product(op: Traced) -> Tensor:
    flags = ("transpose_a", "transpose_b") if op.kind == "MatMul" else ("adj_x", "adj_y")
    adj_x, adj_y = map(op.attrs.get, flags)
    return op.add("BatchMatMulV2", [op.tensor(0), op.tensor(1)], adj_x=adj_x, adj_y=adj_y)


def _along_axes(op: Traced) -> Tensor:
    return op.add(op.kind, [op.tensor(0)], axes=op.axes(1))


def _concatenation(op: Traced) -> Tensor:
    return op.add("ConcatV2", list(map(op.tensor, range(op.count - 1))), axis=op.axes(-1)[0])


def _pack(op: Traced) -> Tensor:
    b, y = op.builder, op.result()
    axis = op.attrs["axis"] % len(y.shape)
    parts = [b.reshape(op.tensor(i), b.resized(y, "part", {axis: 1})) for i in range(op.count)]
    return b.joined(parts, axis, y)


def _cut(op: Traced, x: Tensor, spans: Sequence[range | None], y: Tensor) -> Tensor:
    """Slice `x` to these spans, with None for a whole axis, and reshape the result to `y`."""
    b, sizes = op.builder, {axis: len(span) for axis, span in enumerate(spans) if span is not None}
    if sizes:
        x = b.add("Slice", [x], b.resized(x, "sliced", sizes), spans=spans)
    return b.reshape(x, y)


def _slice(op: Traced) -> Tensor:
    operands = [op.values[op.operation.inputs[0].name], *map(op.fixed, range(1, op.count))]
    spans = kept_spans(op.builder, operands, op.attrs)
    return _cut(op, op.tensor(0), spans, op.result())


def _split(op: Traced) -> list[Tensor]:
    """Lower a Split, SplitV or Unpack to a slice for each result."""
    place = int(op.kind == "Split")
    x, parts, first = op.tensor(place), [], 0
    axis = op.attrs["axis"] if op.kind == "Unpack" else op.value(0 if place else 2).item()
    axis %= len(x.shape)
    if x.open_shape[axis] == FREE:
        raise op.builder.batch_refusal("it splits the batch")
    for y in map(op.result, range(len(op.operation.outputs))):
        span = range(first, first + (1 if op.kind == "Unpack" else y.shape[axis]))
        parts.append(_cut(op, x, [span if i == axis else None for i in range(len(x.shape))], y))
        first = span.stop
    return parts


def _space_to_batch(op: Traced) -> Tensor:
    """Lower a SpaceToBatchND, with which TensorFlow begins a dilated convolution."""
    b, x, blocks = op.builder, op.tensor(0), op.value(1).tolist()
    spatial = range(1, 1 + len(blocks))
    paddings = np.pad(op.value(2), [(1, len(x.shape) - len(blocks) - 1), (0, 0)])
    sizes = {axis: x.shape[axis] + int(paddings[axis].sum()) for axis in spatial}
    x = b.add("Pad", [x], b.resized(x, "padded", sizes), paddings=paddings, mode=None)
    # Each spatial axis splits in two. The position within a block then moves before the batch.
    pairs = [(sizes[axis] // block, block) for axis, block in zip(spatial, blocks, strict=True)]
    x = b.reshaped(x, (FREE, *chain(*pairs), math.prod(x.shape[spatial.stop :])))
    within, across = [2 * axis for axis in spatial], [2 * axis - 1 for axis in spatial]
    order = [*within, 0, *across, len(x.shape) - 1]
    return b.reshape(_transposed(b, x, order), op.result())


def _batch_to_space(op: Traced) -> Tensor:
    """Lower a BatchToSpaceND, with which TensorFlow ends a dilated convolution."""
    b, x, blocks, y = op.builder, op.tensor(0), op.value(1).tolist(), op.result()
    rank = len(blocks)
    parts = b.reshaped(x, (*blocks, FREE, *x.shape[1 : 1 + rank], math.prod(x.shape[1 + rank :])))
    order = [rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), 2 * rank + 1]
    sizes = {axis: x.shape[axis] * block for axis, block in enumerate(blocks, 1)}
    whole = b.reshape(_transposed(b, parts, order), b.resized(y, "uncropped", sizes))
    crops = zip(op.value(2), y.shape[1:], strict=False)
    spans = [range(first, first + size) for (first, _), size in crops]
    return _cut(op, whole, [None, *spans], y)


def _transposed(b: Builder, x: Tensor, order: list[int]) -> Tensor:
    return b.add("Transpose", [x], b.permuted(x, order), axes=order)


def _pad(op: Traced) -> Tensor:
    operands = list(map(op.tensor, range(0, op.count, 2)))
    return op.add("Pad", operands, paddings=op.value(1), mode=op.attrs.get("mode"))


def _gather(op: Traced) -> Tensor:
    options = {"axis": op.axes(2)[0], **op.attrs}
    return op.add("GatherV2", [op.tensor(0), op.tensor(1)], **options)


def _with_sizes(op: Traced) -> Tensor:
    return op.add(op.kind, [op.tensor(0), op.builder.sizes("sizes", op.fixed(1))])


def _resize(op: Traced) -> Tensor:
    op.value(1)  # which refuses sizes that change
    return op.add(op.kind, [op.tensor(0)], **op.attrs)


# For each type of TensorFlow operation, the function that adds its operators and gives its results.
FLOAT_LOWERINGS: dict[str, Callable[[Traced], Tensor | list[Tensor]]] = {
    **dict.fromkeys(ON_FLOATS, _direct),
    **for_kinds("Softmax LogSoftmax LeakyRelu Einsum", _direct),
    **for_kinds("MaxPool AvgPool DepthToSpace SpaceToDepth", _direct),
    **for_kinds("Identity StopGradient EnsureShape CheckNumerics", lambda op: op.tensor(0)),
    "IdentityN": lambda op: list(map(op.tensor, range(op.count))),
    **for_kinds("BiasAdd AddN", _sum_of_all),
    **for_kinds("Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput", _convolution),
    "FusedBatchNormV3": _batch_norm,
    **for_kinds("MatMul BatchMatMulV2", _product),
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
