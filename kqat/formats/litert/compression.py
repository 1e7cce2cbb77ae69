"""Stores kernels in 2 to 7 bits for the target "micro-compressed".

TFLite Micro's custom operator TFLM_DECODE unpacks such a kernel before each use. In a `File`, the
kernel is an int8 constant that has `decoded_bits`. The decoders are added as the file is written,
and removed as it is read, so that no other module needs to know them.

The format is that of `decode_state_lut.cc` in TFLite Micro's source. The operator's first input
holds an index for each weight, with the highest bit first. Its second input is a header, followed
by the table that the indices point into.
"""

from dataclasses import replace

import numpy as np

from kqat.formats.deployed.content import File, Operator, Subgraph, Tensor

DECODER = "TFLM_DECODE"
_HEADER_BYTES = 16
_TABLE_TYPE, _VERSION = 0, 1
# Where the header holds the bits of an index, and the stride between the channels' tables.
_WIDTH_AT, _STRIDE_AT = 5, 6


def with_decoders(file: File) -> File:
    """A copy of the file as it is stored: a decoder makes each kernel with `decoded_bits`."""
    return replace(file, subgraphs=list(map(_with_decoders, file.subgraphs)))


def _with_decoders(graph: Subgraph) -> Subgraph:
    operators = []
    for operator in graph.operators:
        inputs = list(operator.inputs)
        for position, tensor in enumerate(inputs):
            if tensor is not None and tensor.decoded_bits:
                operators.append(_decoder(tensor, tensor.decoded_bits, operator.layer))
                inputs[position] = operators[-1].outputs[0]
        operators.append(replace(operator, inputs=inputs))
    return replace(graph, operators=operators)


def _decoder(kernel: Tensor, bits: int, layer: str) -> Operator:
    """The operator that gives `kernel` from its codes, which are packed in `bits` bits each."""
    table = np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=np.int8)
    indices = (kernel.array().ravel() - table[0]).astype(np.uint8)
    stream = np.packbits(np.unpackbits(indices[:, None], axis=1)[:, 8 - bits :]).tobytes()
    # The stride between the channels' tables stays 0, so that they all share one.
    header = bytes([_TABLE_TYPE, _VERSION, 0, 0, _VERSION, bits]).ljust(_HEADER_BYTES, b"\0")
    inputs: list[Tensor | None] = [
        Tensor(f"{kernel.name}/{role}", (len(data),), "uint8", data=data)
        for role, data in (("bits", stream), ("table", header + table.tobytes()))
    ]
    output = replace(kernel, data=None, decoded_bits=None)
    return Operator("CUSTOM", inputs, [output], version=1, layer=layer, custom=DECODER)


def without_decoders(file: File) -> File:
    """A copy of the file with its kernels unpacked, so that LiteRT can run it.

    Decoders of other kinds than kqat writes stay. If nothing is unpacked, it returns `file` itself.
    """
    decoded = replace(file, subgraphs=list(map(_without_decoders, file.subgraphs)))
    return decoded if any(tensor.decoded_bits for tensor in decoded.tensors()) else file


def _without_decoders(graph: Subgraph) -> Subgraph:
    kernels: dict[Tensor | None, Tensor] = {}
    operators = []
    for operator in graph.operators:
        kernel = _decoded(operator) if operator.custom == DECODER else None
        if kernel is None:
            operators.append(replace(operator, inputs=[kernels.get(x, x) for x in operator.inputs]))
        else:
            kernels[operator.outputs[0]] = kernel
    return replace(graph, operators=operators)


def _decoded(operator: Operator) -> Tensor | None:
    """The kernel that a decoder gives, or None unless it looks up int8 values in one table."""
    if len(operator.tensors) != 3 or operator.outputs[0].dtype != "int8":
        return None
    (stream, header), kernel = (x.data or b"" for x in operator.tensors[:2]), operator.outputs[0]
    if header[0] != _TABLE_TYPE or header[_STRIDE_AT]:
        return None
    bits, count = header[_WIDTH_AT] & 7, int(np.prod(kernel.shape))
    digits = np.unpackbits(np.frombuffer(stream, np.uint8))[: count * bits].reshape(count, bits)
    indices = np.packbits(digits, axis=1)[:, 0] >> (8 - bits)
    codes = np.frombuffer(header[_HEADER_BYTES:], np.int8)[indices]
    return replace(kernel, data=codes.tobytes(), decoded_bits=bits)
