"""The ONNX nodes of a dynamic layer's Dense kernels and embedding tables.

A Dense is ONNX Runtime's `MatMulNBits`. That rounds each block of an input row on a symmetric grid,
where training and LiteRT round the whole row on an asymmetric one. The weights are the trained
ones, and `verify` allows for the other rounding. A table is stored in the same layout, so one that
is tied to a Dense is stored once.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kqat.formats.deployed.content import FREE, Operator, Tensor
from kqat.formats.onnx.writer import Writer, working_type

DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128  # it takes only the powers of two between these
_IN_INT8 = 4  # the `accuracy_level` at which it rounds its input, and so is fast


class _Packed(NamedTuple):
    """A matrix as `MatMulNBits` reads it.

    Attributes:
        codes: The name of its unsigned codes, of shape [channels, blocks, bytes of a block].
        scales: The name of its scales, of shape [channels, blocks].
        bits: The width of a code. The code of zero is half of their range.
        block_size: The weights in a block. The last block may be padded.
        blocks: The blocks in a channel.
    """

    codes: str
    scales: str
    bits: int
    block_size: int
    blocks: int


def _pack(w: Writer, matrix: Tensor) -> _Packed:
    """Store a constant [channels, inputs] that has `block_scales`, or one scale in each row."""
    assert matrix.block_scales is not None
    (channels, inputs), scales = matrix.shape, matrix.block_scales.array()
    bits = 4 if matrix.dtype == "int4" else 8
    size = max(math.gcd(inputs // scales.shape[1], _LARGEST_BLOCK), _SMALLEST_BLOCK)
    blocks = -(-inputs // size)
    padded = np.pad(np.int16(matrix.array()), [(0, 0), (0, blocks * size - inputs)])
    codes: Any = np.uint8(padded + 2 ** (bits - 1)).reshape(channels, blocks, size)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    scales = np.repeat(scales, blocks // scales.shape[1], 1)
    return _Packed(w.shared("codes", codes), w.shared("scales", scales), bits, size, blocks)


def dense(w: Writer, op: Operator) -> None:
    """Write a dynamic Dense, with its bias and its clamp."""
    x, kernel, *biases, _ = op.tensors
    stored, (channels, inputs) = _pack(w, kernel), kernel.shape
    options: dict[str, Any] = {"K": inputs, "N": channels}
    options |= {"bits": stored.bits, "block_size": stored.block_size}
    operands = [w.read(x), stored.codes, stored.scales]
    name = w.node("MatMulNBits", operands, domain=DOMAIN, accuracy_level=_IN_INT8, **options)
    w.known_shapes[name] = op.outputs[0]
    w.finish(op, w.node("Add", [name, w.read(biases[0])]) if biases else name)


def embedding(w: Writer, op: Operator) -> None:
    """Write a lookup that unpacks and dequantizes only the rows that it reads."""
    table, ids, y = op.tensors
    stored, width = _pack(w, table), table.shape[1]
    indices = w.reshaped(w.read_as(ids, working_type(ids)), [FREE])
    codes = w.cast(w.node("Gather", [stored.codes, indices]), "uint8", "float32")
    if stored.bits == 4:
        pairs, sixteen = w.unsqueezed(codes, [-1]), w.array("base", 16)
        high = w.node("Floor", [w.node("Div", [pairs, sixteen])])
        low = w.node("Sub", [pairs, w.node("Mul", [high, sixteen])])
        both = w.node("Concat", [low, high], axis=-1)
        codes = w.reshaped(both, [FREE, stored.blocks, stored.block_size])
    centred = w.node("Sub", [codes, w.array("zero_point", 2 ** (stored.bits - 1))])
    scales = w.unsqueezed(w.node("Gather", [stored.scales, indices]), [-1])
    rows = w.reshaped(w.node("Mul", [centred, scales]), [FREE, stored.blocks * stored.block_size])
    if width % stored.block_size:
        limits = [w.integers(role, [x]) for role, x in (("start", 0), ("end", width), ("axis", 1))]
        rows = w.node("Slice", [rows, *limits])
    w.finish(op, w.reshaped(rows, y.open_shape))
