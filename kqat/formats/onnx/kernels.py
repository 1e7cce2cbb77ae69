"""The ONNX nodes of convolutions, matrix products and pools.

`operators.ROWS` names these functions. They choose the patterns that ONNX Runtime fuses into
integer kernels, and avoid those that it would compute inexactly.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kqat.core.numerics.volumes import Window
from kqat.formats.deployed.content import FREE, Operator, Tensor
from kqat.formats.onnx.writer import Writer, as_in_model, channels_first

_SPLIT_SIZE = 2**14  # from this many weights, two integer products are faster than one in float
Attrs = dict[str, Any]  # the attributes of a node


def windows_of(op: Operator) -> list[Window]:
    """List the window of a convolution or a pool, on each axis between batch and channels."""
    if op.kind == "Linear":
        form = op.options["form"]
        fields = zip(op.tensors[1].shape[2:], form.strides, form.dilations, strict=True)
        return [Window(*each, form.padding == "SAME") for each in fields]
    pairs = zip(op.options["ksize"][1:-1], op.options["strides"][1:-1], strict=True)
    return [Window(taps, stride, 1, op.options["padding"] == "SAME") for taps, stride in pairs]


def linear(w: Writer, op: Operator) -> None:
    """Write a Dense layer, a convolution, or a scale and a bias for each channel.

    The last becomes a depthwise convolution if its operand is stored with the channels first.
    """
    x, kind = op.tensors[0], op.options["form"].kind
    if kind == "dense":
        _dense(w, op)
    elif kind == "transposed":
        _transposed(w, op)
    elif kind != "scale":
        _convolution(w, op, windows_of(op), op.tensors[1].array())
    elif 2 < len(x.shape) < 6 and w.order_of(x) == channels_first(len(x.shape)):
        kernel = op.tensors[1].array().reshape(-1, *[1] * (len(x.shape) - 1))
        _convolution(w, op, [Window(1, 1, 1, False)] * (len(x.shape) - 2), kernel)
    else:
        order = w.order_of(x)
        name = w.node("Mul", [w.read(operand, order) for operand in op.tensors[:2]])
        if op.tensors[2].array().any():
            name = w.node("Add", [name, w.read(op.tensors[2], order)])
        w.finish(op, name, order)


def _weights(w: Writer, op: Operator, kernel: np.ndarray, bias_axes: int) -> list[str]:
    """Write the kernel and any bias. A float bias is shaped to broadcast over `bias_axes` axes.

    As a vector, ONNX Runtime would round a float bias to int32, in which it may overflow. It would
    also run the signed kernels of a file for TensorRT in integers, where their sums saturate.
    """
    _, stored, *biases, y = op.tensors
    may_fuse = y.dtype == stored.dtype == "int8"
    names = [w.constant(stored, kernel, stored.axis, may_fuse, is_kernel=True)]
    for bias in biases:
        shape = (1, -1, *[1] * (bias_axes - 2)) if bias.is_float else (-1,)
        names.append(w.constant(bias, bias.array().reshape(shape), 0, may_fuse, is_kernel=True))
    return names


def _conv(w: Writer, op: Operator, kind: str, x: str, kernel: np.ndarray, attrs: Attrs) -> None:
    """Write a Conv or a ConvTranspose. It takes only a vector as bias, so a float one is added."""
    weights = _weights(w, op, kernel, kernel.ndim)
    if len(weights) > 1 and op.tensors[2].is_float:
        # ONNX Runtime would drop an Add of a single zero.
        name = w.node("Sum", [w.node(kind, [x, weights[0]], **attrs), weights[1]])
    else:
        name = w.node(kind, [x, *weights], **attrs)
    w.finish(op, name, channels_first(kernel.ndim))


def _dense(w: Writer, op: Operator) -> None:
    """Write a Dense layer as a Gemm, which has an integer bias where MatMul has none.

    The kernel has a row for each output. With a column for each, ONNX Runtime would take a layer of
    16 bits for one that quantizes only weights, and round its input to 8 bits.
    """
    x, y = op.tensors[0], op.outputs[0]
    if y.open_shape.count(FREE) > 1:  # no Reshape could undo the rows
        kernel, *biases = _weights(w, op, op.tensors[1].array(), 2)
        product = w.node("Einsum", [w.read(x), kernel], equation="...i,oi->...o")
        return w.finish(op, w.node("Add", [product, *biases]) if biases else product)
    rows = w.read(x)
    if len(x.shape) != 2:
        rows = w.rounded(w.reshaped(rows, [FREE, x.shape[-1]]), x)
    weights = _weights(w, op, op.tensors[1].array(), 2)
    is_large = op.tensors[1].dtype == "int8" and np.prod(op.tensors[1].shape) >= _SPLIT_SIZE
    if x.dtype == "int16" and not x.zero_point[0] and is_large and w.outer is None:
        high, low = _split_bytes(w, rows, x)
        upper = w.node("Gemm", [high, weights[0]], transB=1)
        product = w.node("Add", [upper, w.node("Gemm", [low, *weights], transB=1)])
    else:
        product = w.node("Gemm", [rows, *weights], transB=1)
    if len(x.shape) != 2:
        # ONNX Runtime's integer Gemm gives 8 bits or floats, so a wider result is rounded later.
        product = w.reshaped(w.rounded(product, y) if y.dtype == "int8" else product, y.open_shape)
    return w.finish(op, product)


def _split_bytes(w: Writer, name: str, x: Tensor) -> tuple[str, str]:
    """Split 16-bit values into the exact sum of two 8-bit ones, which have integer kernels."""
    high = replace(x, dtype="int8", scale=x.scale * 256)
    low = replace(x, dtype="int8", zero_point=x.zero_point - 128)
    floored = w.rounded(w.node("Sub", [name, w.array("half", 127.5 * x.scale[0])]), high)
    return floored, w.rounded(w.node("Sub", [name, floored]), low)


def _padded(w: Writer, x: Tensor, windows: Sequence[Window], may_pad: bool) -> tuple[str, Attrs]:
    """Return the name of a window's operand with the channels first, and the node's attributes.

    With `may_pad`, the node takes over the zeros that an earlier Pad has left to its reader.
    """
    order, stored = channels_first(len(x.shape)), w.stored.get(x)
    pads = np.array([window.padding(n) for window, n in zip(windows, x.shape[1:-1], strict=True)])
    attrs: Attrs = {
        "kernel_shape": [window.taps for window in windows],
        "strides": [window.stride for window in windows],
    }
    pairs = zip(windows, x.open_shape[1:-1], strict=True)
    if any(n == FREE and win.is_padded and min(win.stride, win.taps) > 1 for win, n in pairs):
        return w.read(x, order), attrs | {"auto_pad": "SAME_UPPER"}  # as the pads follow the size
    is_left = stored and stored.padding is not None and stored.order == order
    if stored and is_left and may_pad and not stored.padding[:2].any():
        name, pads = stored.name, pads + stored.padding[2:]
    else:
        name = w.read(x, order)
    return name, attrs | {"pads": pads.T.ravel().tolist()}


def _convolution(w: Writer, op: Operator, windows: Sequence[Window], kernel: np.ndarray) -> None:
    x = op.tensors[0]
    name, attrs = _padded(w, x, windows, may_pad=True)
    attrs["dilations"] = [window.dilation for window in windows]
    attrs["group"] = x.shape[-1] // kernel.shape[1]
    _conv(w, op, "Conv", name, kernel, attrs)


def _transposed(w: Writer, op: Operator) -> None:
    x, y, windows = op.tensors[0], op.outputs[0], windows_of(op)
    sizes = zip(windows, x.shape[1:-1], y.shape[1:-1], strict=True)
    # How much longer the full result is than the wanted one. ONNX's `pads` cut that off.
    excess = np.array([(old - 1) * win.stride + win.span - new for win, old, new in sizes])
    cut, order = np.maximum(excess, 0), channels_first(len(x.shape))
    attrs = {
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads": [*(cut // 2).tolist(), *(cut - cut // 2).tolist()],
        "output_padding": (cut - excess).tolist(),
    }
    _conv(w, op, "ConvTranspose", w.read(x, order), op.tensors[1].array(), attrs)


def pool(w: Writer, op: Operator) -> None:
    """Write a MaxPool or an AveragePool."""
    x, windows = op.tensors[0], windows_of(op)
    padding = w.stored[x].padding
    # A maximum ignores its padding, which is the same as zeros if no value is less.
    is_rectified = x.scale is not None and x.zero_point[0] == np.iinfo(x.dtype).min
    widest = np.inf if padding is None else padding.max()
    is_narrow = all(not window.is_padded and widest < window.taps for window in windows)
    name, attrs = _padded(w, x, windows, op.kind == "MaxPool" and is_rectified and is_narrow)
    kind = "MaxPool" if op.kind == "MaxPool" else "AveragePool"
    w.finish(op, w.node(kind, [name], **attrs), channels_first(len(x.shape)))


def product(w: Writer, op: Operator) -> None:
    """Write a batched matrix product, whose operands may be transposed."""

    def operand(x: Tensor, is_turned: bool) -> str:
        *batch, rows, columns = as_in_model(len(x.shape))
        return w.read(x, (*batch, columns, rows) if is_turned else None)

    left, right = map(operand, op.tensors[:2], (op.options["adj_x"], op.options["adj_y"]))
    if w.device.is_symmetric and op.tensors[1].dtype == "int8" and not op.tensors[1].zero_point[0]:
        # ONNX Runtime makes only codes with one reader unsigned, and signed ones would saturate.
        right = w.rounded(w.fenced(right), op.tensors[1])
    w.finish(op, w.node("MatMul", [left, right]))


def einsum(w: Writer, op: Operator) -> None:
    operands = list(map(w.read, op.tensors[:-1]))
    w.finish(op, w.node("Einsum", operands, equation=op.options["equation"]))
