"""Lowering TensorFlow operators to more basic ones, so that later stages meet fewer kinds.

`reader.py` looks each operator up in `EXPANSIONS`. A rule builds the replacement in the traced
graph, where TensorFlow works out the shapes, and returns its results. The reader then reads those
in turn, so a rule may use operators that have rules themselves. A rule returns None to leave the
operator as it is.

Products and convolutions with a weight become "Linear" leaves here. That is how a user's own layer
gets its kernel quantized, with no recorder or annotation.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from kqat.convert.capture.recording import Recording
from kqat.core.compat.tracing import inlined_call
from kqat.core.numerics.buckets import bucketize
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.volumes import Window, pooled, sizes_of
from kqat.ir.axes import channels_last_shape, with_channels_last
from kqat.ir.program import parameter_names

CALLS = ("PartitionedCall", "StatefulPartitionedCall")  # of a graph, such as a SavedModel's

Result: TypeAlias = tf.Tensor | Sequence[tf.Tensor] | None


def _is_kernel(trace: Recording, tensor: tf.Tensor) -> bool:
    """Tell whether a tensor can be stored as a kernel: it is inline, and its shape is known."""
    return trace.node(tensor).inline and tensor.shape.is_fully_defined()


def _is_channels_last(op: tf.Operation) -> bool:
    return op.get_attr("data_format").endswith(b"C")


def _matmul(trace: Recording, op: tf.Operation) -> Result:
    """Lower a product with a weight matrix to "Linear", and any other to `BatchMatMulV2`."""
    a, b = op.inputs
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    flip_a, flip_b = map(op.get_attr, names)
    if _is_kernel(trace, b) and b.shape.rank == 2:
        a = tf.linalg.matrix_transpose(a) if flip_a else a
        b = tf.transpose(b) if flip_b else b
        return trace.linear(Linear("dense"), [a, b], op.outputs[0].shape)
    if op.type == "BatchMatMulV2":
        return None
    return tf.raw_ops.BatchMatMulV2(x=a, y=b, adj_x=flip_a, adj_y=flip_b)


def _in_layout(op: tf.Operation, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Apply a channels-last function to the first operand, between transposes if it needs them."""
    x = op.inputs[0]
    return function(x) if _is_channels_last(op) else with_channels_last(function, x)


def _by_axis(op: tf.Operation, values: Any) -> tuple[Any, ...]:
    """Reorder values that the operator has for each axis, such as strides, to channels last."""
    return tuple(values) if _is_channels_last(op) else channels_last_shape(values)


def _convolution(trace: Recording, op: tf.Operation) -> Result:
    """Lower a convolution with a weight to "Linear". Explicit padding becomes a `Pad` before it."""
    kernel, padding = op.inputs[1], op.get_attr("padding").decode()
    if not _is_kernel(trace, kernel):
        return None
    strides, dilations = (_by_axis(op, op.get_attr(x))[1:-1] for x in ("strides", "dilations"))
    kind: Any = "depthwise" if op.type.startswith("Depthwise") else "conv"
    linear = Linear(kind, strides, dilations, padding.replace("EXPLICIT", "VALID"))

    def convolve(x: tf.Tensor) -> tf.Tensor:
        if padding == "EXPLICIT":
            x = tf.pad(x, _by_axis(op, np.reshape(op.get_attr("explicit_paddings"), (4, 2))))
        return trace.linear(linear, [x, kernel], _by_axis(op, op.outputs[0].shape))

    return _in_layout(op, convolve)


def _pool(trace: Recording, op: tf.Operation) -> Result:
    """Lower channels-first and 3-D pooling to channels-last 2-D pooling."""
    window, strides = (_by_axis(op, op.get_attr(x)) for x in ("ksize", "strides"))
    padding, is_volume = op.get_attr("padding").decode(), op.type.endswith("3D")
    is_plain = window[0] == window[-1] == strides[0] == strides[-1] == 1 and padding != "EXPLICIT"
    if not is_plain or (_is_channels_last(op) and not is_volume):
        return None
    pool = tf.nn.max_pool2d if op.type.startswith("Max") else tf.nn.avg_pool2d
    pool = functools.partial(pooled, pool) if is_volume else pool
    return _in_layout(op, lambda x: pool(x, window[1:-1], strides[1:-1], padding))


def _transposed_convolution(trace: Recording, op: tf.Operation) -> Result:
    """Lower a channels-last, undilated transposed convolution of known size to "Linear"."""
    _, kernel, x = op.inputs
    shape, padding = op.outputs[0].shape, op.get_attr("padding").decode()
    is_undilated = max(op.get_attr("dilations")) == 1
    is_plain = _is_channels_last(op) and padding != "EXPLICIT" and is_undilated
    if not (is_plain and _is_kernel(trace, kernel) and None not in (*shape[1:], *x.shape[1:])):
        return None
    strides = op.get_attr("strides")[1:3]
    overhang = tuple(shape[1 + i] - x.shape[1 + i] * strides[i] for i in range(2))
    linear = Linear("transposed", strides, (1, 1), padding, overhang)
    return trace.linear(linear, [x, kernel], shape)


def _einsum(trace: Recording, op: tf.Operation) -> Result:
    """Lower an einsum of two operands to one matrix product, between transposes and reshapes.

    Each axis label belongs to one of four groups, by where it appears. The product is then [batch,
    rows, summed] x [batch, summed, columns].
    """
    if len(op.inputs) != 2:
        return None
    terms = op.get_attr("equation").decode().replace("->", ",").split(",")
    tensors = (*op.inputs, op.outputs[0])
    left, right, out = (_axis_labels(t, x.shape.rank) for t, x in zip(terms, tensors, strict=True))
    a, b = op.inputs
    if trace.node(a).inline:  # a kernel must be the right operand
        a, b, left, right = b, a, right, left
    batch = [k for k in out if k in left and k in right]
    rows = [k for k in out if k in left and k not in right]
    columns = [k for k in out if k in right and k not in left]
    summed = [k for k in left if k in right and k not in out]
    for labels, free in ((left, rows), (right, columns)):
        if sorted(labels) != sorted(batch + free + summed):
            return None  # a label is repeated, or is summed within one operand

    sizes = dict(zip(left + right, sizes_of(a) + sizes_of(b), strict=True))

    def group_axes(x: tf.Tensor, labels: list[str], groups: list[list[str]]) -> tf.Tensor:
        """Transpose and reshape `x` so that it has one axis for each group of labels."""
        x = _permute(x, labels, [k for group in groups for k in group])
        if all(len(group) == 1 for group in groups):
            return x
        return tf.reshape(x, [math.prod(sizes[k] for k in group) for group in groups])

    leading = [[k] for k in batch]
    row_groups = [rows] if batch or not rows else [[k] for k in rows]
    a = group_axes(a, left, [*leading, *row_groups, summed])
    b = group_axes(b, right, [*leading, summed, columns])
    product = tf.raw_ops.BatchMatMulV2(x=a, y=b)
    order = batch + rows + columns
    if len(columns) != 1 or any(len(group) != 1 for group in row_groups):
        product = tf.reshape(product, [sizes[k] for k in order])
    return _permute(product, order, out)


def _axis_labels(term: str, rank: int) -> list[str]:
    """Return a label for each axis of an einsum term. "..." becomes the labels "-2", "-1", etc."""
    head, _, tail = term.partition("...")
    return [*head, *(str(i) for i in range(len(head) + len(tail) - rank, 0)), *tail]


def _permute(x: tf.Tensor, labels: list[str], wanted: list[str]) -> tf.Tensor:
    return x if labels == wanted else tf.transpose(x, [labels.index(k) for k in wanted])


def _slice_axis(x: tf.Tensor, axis: int, index: int | slice) -> tf.Tensor:
    """Index or slice `x` along one axis."""
    return x[(slice(None),) * (axis % x.shape.rank) + (index,)]


def _split(trace: Recording, op: tf.Operation) -> Result:
    """Lower a split into pieces of known size to slices."""
    x, axis = (op.inputs[1], op.inputs[0]) if op.type == "Split" else (op.inputs[0], op.inputs[2])
    position = trace.value(axis)
    sizes = [None if position is None else part.shape[int(position)] for part in op.outputs]
    if position is None or None in sizes:
        return None
    edges = np.cumsum([0, *sizes]).tolist()
    return [_slice_axis(x, int(position), slice(*edges[i : i + 2])) for i in range(len(sizes))]


def _unpack(trace: Recording, op: tf.Operation) -> Result:
    return [_slice_axis(op.inputs[0], op.get_attr("axis"), i) for i in range(len(op.outputs))]


def _pack(trace: Recording, op: tf.Operation) -> Result:
    axis = op.get_attr("axis")
    return tf.concat([tf.expand_dims(x, axis) for x in op.inputs], axis)


def _bias_add(trace: Recording, op: tf.Operation) -> Result:
    return _in_layout(op, lambda x: tf.raw_ops.AddV2(x=x, y=op.inputs[1]))


def _top_k(trace: Recording, op: tf.Operation) -> Result:
    """Lower top-k to a leaf that gives the indices, and a gather of the values at those."""
    x, k, (_, indices) = op.inputs[0], trace.value(op.inputs[1]), op.outputs
    if k is None:
        return None
    found = trace.record("TopK", [x], indices.shape, tf.int32, attrs={"k": int(k)})
    last = x.shape.rank - 1
    values = tf.raw_ops.GatherV2(params=x, indices=found, axis=last, batch_dims=last)
    return [values, tf.cast(found, indices.dtype)]


def _one_hot(trace: Recording, op: tf.Operation) -> Result:
    """Lower a one-hot encoding with the values 0 and 1 to a comparison with each class number."""
    indices, (depth, on, off), result = op.inputs[0], map(trace.value, op.inputs[1:]), op.outputs[0]
    if depth is None or on != 1 or off != 0:
        return None
    axis = op.get_attr("axis") % result.shape.rank
    classes = np.arange(int(depth)).reshape(-1, *[1] * (result.shape.rank - 1 - axis))
    is_hot = tf.equal(tf.expand_dims(tf.cast(indices, tf.int32), axis), np.int32(classes))
    return tf.cast(is_hot, result.dtype)


def _patches(trace: Recording, op: tf.Operation) -> Result:
    """Lower `tf.image.extract_patches` to a transpose, or to concatenated strided slices."""
    x, (_, height, width, depth) = op.inputs[0], op.outputs[0].shape
    if None in x.shape[1:]:
        return None
    fields = zip(*(op.get_attr(name)[1:3] for name in ("ksizes", "strides", "rates")), strict=True)
    is_padded = op.get_attr("padding") == b"SAME"
    rows, columns = (Window(taps, stride, rate, is_padded) for taps, stride, rate in fields)
    padding = [(0, 0), rows.padding(x.shape[1]), columns.padding(x.shape[2]), (0, 0)]
    x = tf.pad(x, padding) if np.any(padding) else x
    if all(window.stride == window.taps == window.span for window in (rows, columns)):
        # The patches tile the image, so one transpose gathers them.
        if x.shape[1:3] != [height * rows.taps, width * columns.taps]:
            x = x[:, : height * rows.taps, : width * columns.taps]
        strips = tf.reshape(x, [-1, rows.taps, width, depth // rows.taps])
        return tf.reshape(tf.transpose(strips, [0, 2, 1, 3]), [-1, height, width, depth])
    for axis, window, count in ((2, columns, width), (1, rows, height)):
        span = (count - 1) * window.stride + 1
        firsts = range(0, window.span, window.dilation)
        x = tf.concat([_slice_axis(x, axis, slice(i, i + span, window.stride)) for i in firsts], -1)
    return x


def _frozen_norm(trace: Recording, op: tf.Operation) -> Result:
    """Lower an inference-mode fused batch normalization to a multiplication and an addition."""
    if op.get_attr("is_training"):
        return None
    gamma, beta, mean, variance = op.inputs[1:]
    gain = gamma * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    y = _in_layout(op, lambda x: tf.cast(x, gain.dtype) * gain + (beta - mean * gain))
    # The other results are statistics and scratch space, which inference does not read.
    return [y, *[mean, variance] * 3][: len(op.outputs)]


def _known_branch(trace: Recording, op: tf.Operation) -> Result:
    """Inline the branch of a `tf.cond` whose condition is constant, as one on fixed sizes is."""
    if (condition := trace.value(op.inputs[0])) is None:
        return None
    return inlined_call(op, "then_branch" if condition else "else_branch", first=1)


def _bucketize(trace: Recording, op: tf.Operation) -> Result:
    """Lower buckets of integers to a search. Those of real values are left to the passes."""
    x, boundaries = op.inputs[0], op.get_attr("boundaries")
    # Keras 3 makes floats of integers first, which moves none across a boundary of this size.
    if x.op.type == "Cast" and x.dtype.is_floating and np.abs(boundaries).max(initial=0) < 2**24:
        x = x.op.inputs[0]
    return bucketize(x, boundaries) if x.dtype in (tf.int32, tf.int64) else None


def _smooth_resize(trace: Recording, op: tf.Operation) -> Result:
    """Lower a bicubic or an antialiased resize of known sizes, which no integer runtime has.

    It is linear and treats each axis alone, so it is a product with one matrix for each.
    """
    x, *others = op.inputs
    operands = [value for value in map(trace.value, others) if value is not None]
    if None in x.shape[1:] or len(operands) < len(others):
        return None
    x = tf.cast(x, tf.float32)
    for axis, equation in ((0, "bhwc,nh->bnwc"), (1, "bhwc,nw->bhnc")):
        # The size, and any scale and shift, for a resize of one column.
        along = [
            np.array([pair[axis], one], pair.dtype)
            for pair, one in zip(operands, (1, 1, 0), strict=False)
        ]
        unit = np.eye(x.shape[1 + axis], dtype=np.float32)
        with tf.init_scope():
            options = {key: op.get_attr(key) for key in parameter_names(op.type)[len(op.inputs) :]}
            arguments = zip(parameter_names(op.type), [unit[None, :, None], *along], strict=False)
            matrix = getattr(tf.raw_ops, op.type)(**dict(arguments), **options).numpy()[0, :, 0]
        if matrix.shape != unit.shape or not np.allclose(matrix, unit, atol=1e-6):
            x = tf.einsum(equation, x, matrix)
    return x


EXPANSIONS: dict[str, Callable[[Recording, tf.Operation], Result]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _convolution),
    **dict.fromkeys(("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"), _pool),
    "Conv2DBackpropInput": _transposed_convolution,
    **dict.fromkeys(CALLS, lambda _, op: inlined_call(op)),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _frozen_norm),
    **dict.fromkeys(("If", "StatelessIf"), _known_branch),
    "ExtractImagePatches": _patches,
    **dict.fromkeys(("ResizeBicubic", "ScaleAndTranslate"), _smooth_resize),
    "Bucketize": _bucketize,
    "Einsum": _einsum,
    "TopKV2": _top_k,
    "OneHot": _one_hot,
    "Split": _split,
    "SplitV": _split,
    "Unpack": _unpack,
    "Pack": _pack,
    "BiasAdd": _bias_add,
    "AddN": lambda _, op: functools.reduce(tf.add, op.inputs),
    "Add": lambda _, op: tf.raw_ops.AddV2(x=op.inputs[0], y=op.inputs[1]),
    "ClipByValue": lambda _, op: tf.minimum(tf.maximum(*op.inputs[:2]), op.inputs[2]),
    "SquaredDifference": lambda _, op: tf.square(tf.subtract(*op.inputs)),
}
