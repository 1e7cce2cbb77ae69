"""The lowering of a dynamic layer's weights: its Dense kernels and its embedding tables.

A FULLY_CONNECTED with a float input and integer weights rounds each row of that input as it runs.
An EMBEDDING_LOOKUP dequantizes only the rows that it reads. `kernels.py` lowers a dynamic
convolution as any other, with the constants that `convolution_weights` makes.
"""

import numpy as np

from kqat.core.numerics.blocks import split_nibbles
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.lowerings.builder import NO_GRID, Builder
from kqat.formats.litert.lowerings.layer_view import LayerView
from kqat.layers import IntegerWeights, constant_format


def _terms(b: Builder, role: str, codes: np.ndarray, scales: np.ndarray, bits: int) -> list[Tensor]:
    """Make the constants whose values add up to a rounded matrix.

    There is one, or two for blocks of more than 4 bits.

    Args:
        b: The builder.
        role: The last part of their names.
        codes: The codes, of shape [channels, inputs].
        scales: A vector with one for each channel or one in all, or else [channels, blocks].
        bits: The width in which the file holds a code.
    """
    if scales.ndim == 1:
        zeros = np.zeros(len(scales), np.int64)
        return [b.constant(role, codes, f"int{bits}", scale=scales, zero_point=zeros)]
    parts = zip(split_nibbles(codes), (16, 1), strict=True) if bits > 4 else [(codes, 1)]
    return [
        b.constant(role, part, "int4", block_scales=b.constant("scales", k * scales, "float16"))
        for part, k in parts
    ]


def dense(view: LayerView, weights: IntegerWeights, bits: int, output: Tensor, fused: int) -> None:
    """Add a dynamic Dense, whose codes the file holds in `bits` bits, with a fused activation."""
    b, x = view.builder, view.tensor(0)
    first, *others = _terms(b, "kernel", weights.kernel.T, weights.scale.T, bits)
    has_bias = view.count > 2 or view.call.layer.norm is not None
    bias = b.constant("bias", weights.bias, "float32") if has_bias else None
    # Without this option, LiteRT's own kernel would round on a symmetric grid, unlike XNNPACK.
    options = {"asymmetricQuantizeInputs": True, "keepNumDims": len(x.shape) != 2}
    if not others:
        b.add("FULLY_CONNECTED", [x, first, bias], output, fusedActivationFunction=fused, **options)
        return
    products = [
        b.add("FULLY_CONNECTED", operands, b.like(output, "term"), **options)
        for operands in ([x, first, bias], [x, others[0], None])
    ]
    b.add("ADD", products, output, fusedActivationFunction=fused)


def scaling(view: LayerView, weights: IntegerWeights, output: Tensor, fused: int) -> None:
    """Add a factor and an offset for each channel, as a normalization has, in float."""
    b, has_offset = view.builder, view.count > 2 or view.call.layer.norm is not None
    operands = [view.tensor(0), b.constant("factors", weights.kernel * weights.scale, "float32")]
    if has_offset:
        scaled = b.add("MUL", operands, b.like(output, "scaled"))
        operands = [scaled, b.constant("bias", weights.bias, "float32")]
    b.add("ADD" if has_offset else "MUL", operands, output, fusedActivationFunction=fused)


def convolution_weights(
    view: LayerView, weights: IntegerWeights, kernel: np.ndarray, axis: int
) -> list[Tensor]:
    """Make a dynamic convolution's kernel and bias.

    `kernel` holds the codes in LiteRT's layout, with the output channels on `axis`. If the layer
    does not round its input, the kernel is dequantized, which XNNPACK does once as it loads.
    """
    b, scale = view.builder, np.broadcast_to(weights.scale, kernel.shape[axis])
    grid = {"scale": scale, "zero_point": np.zeros(len(scale), np.int64), "axis": axis}
    stored = b.constant("kernel", kernel, "int8", **grid)
    if not view.call.site.row_axes:
        floats = b.like(stored, "weights", dtype="float32", axis=0, **NO_GRID)
        stored = b.add("DEQUANTIZE", [stored], floats)
    return [stored, b.constant("bias", weights.bias, "float32")]


def embedding(view: LayerView) -> Tensor:
    """Lower the lookup in a table that has a float scale for each row or block."""
    b, ids, table = view.builder, view.tensor(1, "int32"), view.table()
    width, has_blocks = table.kernel.shape[1], constant_format(view.call.site).block_size
    if ids.dtype != "int32":
        ids = b.add("CAST", [ids], b.like(ids, "ids", dtype="int32"))
    bits = table.bits if width % 2 == 0 else 8  # a row must start at a whole byte
    scales = table.scale if has_blocks else table.scale[:, 0]
    flat, rows = b.reshaped(ids, [FREE]), b.like(view.output, "rows", open_shape=(FREE, width))
    found = [
        b.add("EMBEDDING_LOOKUP", [flat, term], b.like(rows, "term"))
        for term in _terms(b, "table", table.kernel, scales, bits)
    ]
    return b.reshape(b.add("ADD", found, rows) if len(found) > 1 else found[0], view.output)
