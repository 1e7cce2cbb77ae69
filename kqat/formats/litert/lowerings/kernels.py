"""How the layers with a kernel are spelled in LiteRT's operators."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.linear import Linear
from kqat.core.numerics.volumes import plane_kernel
from kqat.core.numerics.weights import has_short_sums, sums_fit_32_bits
from kqat.core.targets import Storage
from kqat.formats.deployed.builder import Fixed
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.builder import Builder
from kqat.formats.litert.layer_view import LayerView
from kqat.formats.litert.lowerings.codes import centred_grid, requantized
from kqat.formats.litert.lowerings.volumes import stacked_planes
from kqat.layers.linear import IntegerWeights

PB_ONLY = "Export to .pb or .onnx, which hold any scheme."


def lower_linear(view: LayerView) -> Tensor:
    """Add the operator that applies the layer's kernel, with its bias and its clamp."""
    b, layer = view.builder, view.call.layer
    weights = view.weights()
    is_narrow = layer.custom is not None or layer.rounder.narrow_range
    is_symmetric = layer.custom is not None or layer.rounder.symmetric
    if weights.bits > 8 or weights.zero_point.any() or not (is_narrow and is_symmetric):
        raise b.refusal(
            "TFLite's weights have at most 8 bits, and are symmetric with a narrow range. "
            f"Quantize with such a scheme. {PB_ONLY}"
        )
    x, linear = view.tensor(0), layer.linear
    if x.dtype != view.output.dtype:  # on the same scale, which the bias has
        x = requantized(b, x, b.like(x, "wide", dtype="int16", **centred_grid(x.scale[0])))
    if (
        x.dtype == "int16"
        and linear.kind == "dense"
        and weights.bits > 4
        and has_short_sums(weights.kernel, weights.bias)
    ):
        weights = weights._replace(bias=weights.bias.astype(np.int32))

    facts = layer.kernel_facts(x.shape[-1], layer.kernel_format, x.dtype == "int16")
    storage = b.device.storage(facts)
    kernel, stored = weights.kernel, functools.partial(_weights, b, weights, storage)

    def emit(output: Tensor, fused: int) -> None:
        if linear.kind == "dense" or storage == Storage(2):
            codes, bias = stored(kernel.reshape(kernel.shape[-2:]).T, 0)
            # Without a 64-bit bias, LiteRT adds in 32 bits.
            is_bare = view.is_bare_head and (
                x.dtype == "int8" or sums_fit_32_bits(kernel, weights.bias)
            )
            operands = [x, codes, None if is_bare else bias]
            options = {"fusedActivationFunction": fused, "keepNumDims": len(x.shape) != 2}
            b.add("FULLY_CONNECTED", operands, output, "FullyConnected", **options)
        elif len(linear.strides) == 3:
            planes = stacked_planes(b, x, linear.depth_window(len(kernel)), kernel.shape[-2])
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
    return view.clamped(emit, view.call.site.clamp, can_fuse=linear.kind != "transposed")


def _as_image(x: Tensor) -> tuple[int, ...]:
    return (FREE, 1, int(np.prod(x.shape[1:-1])), x.shape[-1])


def _weights(
    b: Builder, weights: IntegerWeights, storage: Storage, kernel: np.ndarray, axis: int
) -> list[Tensor]:
    dtype = "int8" if storage.is_decoded else f"int{storage.bits}"
    zeros, axis = np.zeros(len(weights.scale), np.int64), axis if len(weights.scale) > 1 else 0
    stored = b.constant("kernel", kernel, dtype, scale=weights.scale, zero_point=zeros, axis=axis)
    stored.decoded_bits = storage.bits if storage.is_decoded else None
    return [
        stored,
        b.constant(
            "bias",
            weights.bias,
            weights.bias.dtype.name,
            scale=weights.bias_scale,
            zero_point=zeros,
        ),
    ]


def _convolve(
    view: LayerView,
    kernel: np.ndarray,
    stored: Callable[[np.ndarray, int], list[Tensor]],
    x: Tensor,
    output: Tensor,
    fused: int,
) -> None:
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
        operands = [b.sizes("shape", Fixed(shapes)), codes, x, bias]
        b.add("TRANSPOSE_CONV", operands, output, "TransposeConv", **options)
        return
    options.update(dilationHFactor=linear.dilations[0], dilationWFactor=linear.dilations[1])
    if linear.kind == "conv":
        operands = [x, *stored(kernel.transpose(3, 0, 1, 2), 0)]
        b.add("CONV_2D", operands, output, "Conv2D", **options)
    else:
        operands = [x, *stored(kernel.reshape(1, *kernel.shape[:2], -1), 3)]
        options.update(depthMultiplier=kernel.shape[3])
        b.add("DEPTHWISE_CONV_2D", operands, output, "DepthwiseConv2D", **options)
