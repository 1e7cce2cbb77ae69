"""The lowering of layers that have a kernel: Dense, the convolutions, and per-channel scalings.

LiteRT's integer convolutions are all 2-D. So a 1-D convolution runs on an image of height 1, and a
3-D one on the planes of its input, stacked as channels.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.linear import Linear
from kqat.core.numerics.volumes import Window, plane_kernel
from kqat.core.numerics.weights import has_short_sums, sums_fit_32_bits
from kqat.core.targets import Storage
from kqat.formats.deployed.builder import StaticValue
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.lowerings import dynamic
from kqat.formats.litert.lowerings.builder import Builder, centred_grid
from kqat.formats.litert.lowerings.layer_view import LayerView
from kqat.layers import IntegerWeights

PB_ONLY = "Export to .pb or .onnx, which hold any scheme."
_ALL_BUT_DEPTH = 0b1101  # a STRIDED_SLICE's mask for the axes that it keeps to their end


def lower_linear(view: LayerView) -> Tensor:
    """Add the operator that applies the layer's kernel, with its bias and its clamp.

    Raises:
        KqatError: If the weights are not symmetric, with a narrow range and at most 8 bits.
    """
    b, layer = view.builder, view.call.layer
    weights, form, is_dynamic = view.weights(), layer.kernel_format, view.call.site.is_float
    # A dynamic product reads the lowest code of a narrow kernel too.
    is_narrow = form.narrow or (is_dynamic and weights.bits < 8)
    is_allowed = layer.custom is not None or (form.symmetric and is_narrow)
    if weights.bits > 8 or weights.zero_point.any() or not is_allowed:
        raise b.refusal(
            "TFLite's weights have at most 8 bits, and are symmetric with a narrow range. "
            f"Quantize with such a scheme. {PB_ONLY}"
        )
    x, linear = view.tensor(0), layer.linear
    if x.dtype != view.output.dtype:  # on the same scale, which the bias has
        x = b.requantized(x, b.like(x, "wide", dtype="int16", **centred_grid(x.scale[0])))
    is_wide_dense = x.dtype == "int16" and linear.kind == "dense" and weights.bits > 4
    if is_wide_dense and has_short_sums(weights.kernel, weights.bias):
        weights = weights._replace(bias=weights.bias.astype(np.int32))

    storage = b.device.storage(layer.describe_kernel(x.shape[-1], form, x.dtype == "int16"))
    kernel, stored = weights.kernel, functools.partial(_weights, b, weights, storage)
    if is_dynamic:
        stored = functools.partial(dynamic.convolution_weights, view, weights)

    def emit(output: Tensor, fused: int) -> None:
        if is_dynamic and linear.kind == "dense":
            dynamic.dense(view, weights, storage.bits, output, fused)
        elif is_dynamic and linear.kind == "scale":
            dynamic.scaling(view, weights, output, fused)
        # Only FULLY_CONNECTED reads two bits, so a pointwise convolution then becomes one.
        elif linear.kind == "dense" or storage == Storage(2):
            codes, bias = stored(kernel.reshape(kernel.shape[-2:]).T, 0)
            is_int8 = x.dtype == "int8"
            # Without a 64-bit bias, LiteRT adds in 32 bits.
            is_bare = view.is_bare_head and (is_int8 or sums_fit_32_bits(kernel, weights.bias))
            operands = [x, codes, None if is_bare else bias]
            options = {"fusedActivationFunction": fused, "keepNumDims": len(x.shape) != 2}
            b.add("FULLY_CONNECTED", operands, output, **options)
        elif len(linear.strides) == 3:
            planes = _stacked_planes(b, x, linear.depth_window(len(kernel)), kernel.shape[-2])
            image = b.like(output, "image", open_shape=(FREE, *output.shape[2:]))
            _convolve(view, plane_kernel(kernel).numpy(), stored, planes, image, fused)
            b.reshape(image, output)
        elif len(x.shape) == 4:
            _convolve(view, kernel, stored, x, output, fused)
        else:
            image = b.like(output, "image", open_shape=_as_image(output))
            _convolve(view, kernel, stored, b.reshaped(x, _as_image(x)), image, fused)
            b.reshape(image, output)

    # CMSIS-NN and OpenVINO ignore a transposed convolution's fused activation.
    # Without XNNPACK, some releases ignore that of a Dense with blocks.
    can_fuse = linear.kind != "transposed" and not form.block_size
    return view.clamped(emit, view.call.site.clamp, can_fuse)


def _as_image(x: Tensor) -> tuple[int, ...]:
    """The shape of `x` as a batch of images of height 1."""
    if FREE in x.open_shape[1:-1]:
        return (x.open_shape[0], 1, FREE, x.shape[-1])
    return (FREE, 1, int(np.prod(x.shape[1:-1])), x.shape[-1])


def _weights(
    b: Builder, weights: IntegerWeights, storage: Storage, kernel: np.ndarray, axis: int
) -> list[Tensor]:
    """Make the constants for a kernel and its bias.

    `kernel` holds the codes of `weights` in LiteRT's layout, with the output channels on `axis`.
    """
    dtype = "int8" if storage.is_decoded else f"int{storage.bits}"
    zeros, axis = np.zeros(len(weights.scale), np.int64), axis if len(weights.scale) > 1 else 0
    stored = b.constant("kernel", kernel, dtype, scale=weights.scale, zero_point=zeros, axis=axis)
    stored.decoded_bits = storage.bits if storage.is_decoded else None
    grid = {"scale": weights.bias_scale, "zero_point": zeros}
    return [stored, b.constant("bias", weights.bias, weights.bias.dtype.name, **grid)]


def _convolve(
    view: LayerView,
    kernel: np.ndarray,
    stored: Callable[[np.ndarray, int], list[Tensor]],
    x: Tensor,
    output: Tensor,
    fused: int,
) -> None:
    """Add the 2-D convolution that computes the layer on the images `x`.

    Args:
        view: The layer's call.
        kernel: The kernel's codes in Keras's layout. A 3-D kernel is already arranged as a 2-D one.
        stored: Makes the constants, from the codes in LiteRT's layout and their channel axis.
        x: The input, of shape (batch, height, width, channels).
        output: The tensor for the result, which also has four axes.
        fused: The schema's number for the fused activation.
    """
    b, linear = view.builder, view.call.layer.linear
    if linear.kind == "scale":
        linear, kernel = Linear("depthwise", (1, 1), (1, 1)), kernel.reshape(1, 1, -1, 1)
    elif len(linear.strides) == 3:
        linear = linear.over_planes()
    elif len(linear.strides) == 1:
        linear, kernel = linear.in_two_dimensions(), kernel[None]
    if linear.kind == "conv" and kernel.shape[2] == 1 < x.shape[-1]:  # a group for each channel
        linear = replace(linear, kind="depthwise")
        kernel = kernel.reshape(*kernel.shape[:2], x.shape[-1], -1)
    options: dict[str, Any] = {
        "padding": getattr(schema.Padding, linear.padding),
        "strideH": linear.strides[0],
        "strideW": linear.strides[1],
        "fusedActivationFunction": fused,
    }
    if linear.kind == "transposed":
        codes, bias = stored(kernel.transpose(2, 0, 1, 3), 0)
        shapes = [np.array([r[0].values.shape[0], *output.shape[1:]]) for r in view.results]
        if b.has_open_sizes:
            slope = np.array([1, *linear.strides, 0])
            shape = b.from_shape(x, range(4), slope, output.shape - slope * x.shape)
        else:
            shape = b.sizes("shape", StaticValue(shapes))
        b.add("TRANSPOSE_CONV", [shape, codes, x, bias], output, **options)
        return
    options.update(dilationHFactor=linear.dilations[0], dilationWFactor=linear.dilations[1])
    if linear.kind == "conv":
        operands = [x, *stored(kernel.transpose(3, 0, 1, 2), 0)]
        b.add("CONV_2D", operands, output, **options)
    else:
        operands = [x, *stored(kernel.reshape(1, *kernel.shape[:2], -1), 3)]
        options.update(depthMultiplier=kernel.shape[3])
        b.add("DEPTHWISE_CONV_2D", operands, output, **options)


def _stacked_planes(b: Builder, x: Tensor, window: Window, group_size: int) -> Tensor:
    """Arrange a 3-D convolution's input for a 2-D one, as `core/numerics/volumes.py` does.

    `x` has the shape (batch, depth, height, width, channels). The result has an image for each
    depth of the output, whose channels hold all the planes that this depth reads.
    """
    _, depth, height, width, channels = x.shape
    grouped = b.reshaped(x, (FREE, depth, math.prod(x.shape[2:]) // group_size, group_size))
    if any(padding := window.padding(depth)):
        paddings = b.constant("paddings", [(0, 0), padding, (0, 0), (0, 0)])
        depth += sum(padding)
        grouped = b.add("PAD", [grouped, paddings], b.resized(grouped, "padded", {1: depth}))
    span = depth - window.span + 1
    count = len(range(0, span, window.stride))

    def tap(first: int) -> Tensor:
        limits = {"start": (0, first), "stop": (0, first + span), "step": (1, window.stride)}
        operands = [b.constant(role, [rest, at, rest, rest]) for role, (rest, at) in limits.items()]
        planes = b.resized(grouped, "planes", {1: count})
        return b.add("STRIDED_SLICE", [grouped, *operands], planes, endMask=_ALL_BUT_DEPTH)

    stacked, *others = taps = list(map(tap, range(0, window.span, window.dilation)))
    if others:
        stacked = b.resized(stacked, "stacked", {3: window.taps * group_size})
        b.concatenate(taps, 3, stacked)
    return b.reshaped(stacked, (FREE, height, width, window.taps * channels))
