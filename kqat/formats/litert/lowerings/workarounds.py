"""Rewrites of operators that some runtime refuses or gets wrong. None of them changes a result.

They run after all the layers and loops are lowered, and `targets.py` says which ones a target
needs. Each takes the builder and one operator. It adds the replacement and returns True, or adds
nothing and returns False if the operator is fine.

CMSIS-NN is Arm's library of kernels, which TFLite Micro uses on Cortex-M processors.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.formats.deployed.content import FREE, Operator, Tensor
from kqat.formats.litert.lowerings.builder import Builder

Workaround = Callable[[Builder, Operator], bool]

_MOST_JOINED = 10  # by TFLite Micro's CONCATENATION
# With more input channels and a stride of at most 2, CMSIS-NN transposes in another way.
_FEW_CHANNELS = 16


def apply_workarounds(b: Builder, workarounds: Sequence[Workaround]) -> None:
    """Apply each workaround to the whole file in turn, so that it sees what earlier ones added.

    The operators of float layers stay as the converter wrote them.
    """
    for workaround, graph in itertools.product(workarounds, b.file.subgraphs):
        operators, graph.operators = graph.operators, []
        with b.inside(graph):
            for op in operators:
                b.layer = op.layer
                if op.in_float_layer or not workaround(b, op):
                    graph.operators.append(op)


def short_concatenations(b: Builder, op: Operator) -> bool:
    """Split a concatenation of more than ten tensors into a chain of shorter ones."""
    if op.kind != "CONCATENATION" or len(op.inputs) <= _MOST_JOINED:
        return False
    parts, y, axis = op.tensors[:-1], op.outputs[0], op.options.axis
    while len(parts) > _MOST_JOINED:
        first, rest = parts[:_MOST_JOINED], parts[_MOST_JOINED:]
        joined = b.resized(y, "joined", {axis: sum(x.shape[axis] for x in first)})
        joined.signature = y.signature if y.open_shape[axis] == FREE else joined.signature
        parts = [b.add_like(op, first, joined), *rest]
    b.add_like(op, parts, y)
    return True


def tile_as_concatenations(b: Builder, op: Operator) -> bool:
    """Write a TILE as concatenations, for a runtime that has no TILE."""
    if op.kind != "TILE" or op.tensors[1].data is None:
        return False
    x, y = op.tensors[0], op.outputs[0]
    repeats = {axis: int(count) for axis, count in enumerate(op.tensors[1].array()) if count != 1}
    if not all(count and x.open_shape[axis] != FREE for axis, count in repeats.items()):
        return False
    for axis, count in repeats.items():
        # Doubling keeps both the operators and their lists of inputs few.
        powers = [x]
        while 2 ** len(powers) <= count:
            doubled = b.resized(x, "tiled", {axis: 2 * powers[-1].shape[axis]})
            b.concatenate([powers[-1]] * 2, axis, doubled)
            powers.append(doubled)
        parts = [power for bit, power in enumerate(powers) if count >> bit & 1]
        x = parts[0]
        if len(parts) > 1:
            x = b.resized(x, "tiled", {axis: y.shape[axis]})
            b.concatenate(parts, axis, x)
    b.reshape(x, y)
    return True


def wide_tile_as_concatenations(b: Builder, op: Operator) -> bool:
    """Write an int16 TILE as concatenations, as older releases of LiteRT have none."""
    return op.outputs[0].dtype == "int16" and tile_as_concatenations(b, op)


def any_as_not_all(b: Builder, op: Operator) -> bool:
    """Write `any(x)` as `not all(not x)`, as TFLite Micro has no REDUCE_ANY."""
    if op.kind != "REDUCE_ANY":
        return False
    (x, axes), y = op.tensors[:2], op.outputs[0]
    negated = b.add("LOGICAL_NOT", [x], b.like(x, "negated"))
    none = b.add_like(replace(op, kind="REDUCE_ALL"), [negated, axes], b.like(y, "none"))
    b.add("LOGICAL_NOT", [none], y)
    return True


def _is_per_channel_dense(op: Operator) -> bool:
    return op.kind == "FULLY_CONNECTED" and np.size(op.tensors[1].scale) > 1


def wide_dense_on_a_matrix(b: Builder, op: Operator) -> bool:
    """Flatten the input of a per-channel int16 Dense to a matrix.

    On more axes, `tflite-runtime` 2.14 computes only one row.
    """
    x, y = op.tensors[0], op.outputs[0]
    if not _is_per_channel_dense(op) or x.dtype != "int16" or len(x.shape) == 2:
        return False
    operands = [b.reshaped(x, (FREE, x.shape[-1])), *op.inputs[1:]]
    rows = b.like(y, "rows", open_shape=(FREE, y.shape[-1]))
    b.reshape(b.add_like(op, operands, rows, keepNumDims=False), y)
    return True


def dense_as_convolution(b: Builder, op: Operator) -> bool:
    """Write a per-channel Dense with 4-bit weights or 16-bit activations as a 1x1 convolution.

    With TFLite Micro and CMSIS-NN, only an int8 FULLY_CONNECTED has a scale for each channel.
    """
    if not _is_per_channel_dense(op):
        return False
    (x, kernel), y = op.tensors[:2], op.outputs[0]
    if x.dtype == kernel.dtype == "int8":
        return False
    grid = {"scale": x.scale * kernel.scale, "zero_point": kernel.zero_point}
    bias = op.inputs[2] or b.constant("bias", np.zeros(y.shape[-1]), **grid)
    operands = [
        b.reshaped(x, (1, 1, FREE, x.shape[-1])),
        replace(kernel, shape=(kernel.shape[0], 1, 1, kernel.shape[1])),
        bias.with_values(bias.array(), "int64" if x.dtype == "int16" else bias.dtype),
    ]
    image = b.like(y, "image", open_shape=(1, 1, FREE, y.shape[-1]))
    options = {"strideH": 1, "strideW": 1, "padding": schema.Padding.VALID}
    options["fusedActivationFunction"] = op.options.fusedActivationFunction
    b.reshape(b.add("CONV_2D", operands, image, **options), y)
    return True


def lone_depthwise_as_convolution(b: Builder, op: Operator) -> bool:
    """Write a 4-bit depthwise convolution on one channel as a plain one. CMSIS-NN misreads it."""
    if op.kind != "DEPTHWISE_CONV_2D":
        return False
    x, kernel, bias, y = op.tensors
    if kernel.dtype != "int4" or x.shape[-1] != 1:
        return False
    moved = replace(kernel.with_values(kernel.array().transpose(3, 1, 2, 0)), axis=0)
    options = {name: value for name, value in vars(op.options).items() if name != "depthMultiplier"}
    b.add("CONV_2D", [x, moved, bias], y, **options)
    return True


def groups_apart(b: Builder, op: Operator) -> bool:
    """Write a grouped convolution as a convolution for each group, and concatenate the results."""
    if op.kind != "CONV_2D" or op.tensors[0].shape[-1] == op.tensors[1].shape[-1]:
        return False
    x, kernel, bias, y = op.tensors
    depth = kernel.shape[-1]
    width = y.shape[-1] * depth // x.shape[-1]

    def rows(constant: Tensor, role: str, group: int) -> Tensor:
        picked = slice(group * width, (group + 1) * width)
        part = replace(constant.with_values(constant.array()[picked]), name=b.name(role))
        if constant.scale.size > 1:
            part.scale, part.zero_point = constant.scale[picked], constant.zero_point[picked]
        return part

    results = []
    for group in range(x.shape[-1] // depth):
        part = b.slice(x, [0, 0, 0, group * depth], b.resized(x, "group", {3: depth}))
        operands = [part, rows(kernel, "kernel", group), rows(bias, "bias", group)]
        results.append(b.add_like(op, operands, b.resized(y, "result", {3: width})))
    b.concatenate(results, 3, y)
    return True


def groups_apart_unless_int8(b: Builder, op: Operator) -> bool:
    """Split a grouped convolution on int4 or int16, where CMSIS-NN ignores the groups."""
    return any(x.dtype in ("int4", "int16") for x in op.tensors) and groups_apart(b, op)


def transposed_then_cropped(b: Builder, op: Operator) -> bool:
    """Write an int8 transposed convolution without padding, and slice out the wanted part.

    CMSIS-NN's `arm_transpose_conv_s8` goes wrong where it pads by part of a stride. It also reads
    beyond its buffer for a result that the kernel does not cover. So the kernel is extended with
    zeros until it covers the whole result.
    """
    if op.kind != "TRANSPOSE_CONV" or op.outputs[0].dtype != "int8" or op.outputs[0].signature:
        return False
    _, kernel, x, bias, y = op.tensors
    strides = np.array([op.options.strideH, op.options.strideW])
    if x.shape[-1] > _FEW_CHANNELS and strides.max() <= 2:
        return False
    before, size, after = (np.array(tensor.shape[1:3]) for tensor in (x, kernel, y))
    last_start = (before - 1) * strides
    is_padded = op.options.padding == schema.Padding.SAME
    padding = np.maximum(last_start + size - after, 0) // 2 * is_padded
    covering = np.maximum.reduce([size, strides, padding + after - last_start])
    if not padding[0] % strides[0] and np.array_equal(covering, size):
        return False

    zeros = [(0, 0), *((0, extra) for extra in covering - size), (0, 0)]
    whole = b.resized(y, "uncropped", dict(enumerate((last_start + covering).tolist(), 1)))
    shape = b.constant("shape", whole.shape)
    operands = [shape, kernel.with_values(np.pad(kernel.array(), zeros)), x, bias]
    b.add_like(op, operands, whole, padding=schema.Padding.VALID)
    b.slice(whole, [0, *padding, 0], y)
    return True


def frame_as_slice(b: Builder, op: Operator) -> bool:
    """Write the GATHER that picks a loop's current frame as a SLICE.

    TFLite Micro's GATHER takes no int16, but its SLICE takes a start that is computed.
    """
    x, y = op.tensors[0], op.outputs[0]
    is_frame = op.kind == "GATHER" and op.options.axis == 1 and op.tensors[1].shape == (1,)
    if not is_frame or x.dtype == "int8" or op.tensors[1].dtype != "int32":
        return False
    one_hot = b.constant("axis", np.arange(len(x.shape)) == 1)
    begin = b.add("MUL", [op.tensors[1], one_hot], b.like(one_hot, "begin"))
    b.add("SLICE", [x, begin, b.constant("size", y.shape)], y)
    return True
