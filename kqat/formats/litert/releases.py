"""Finds the oldest release of LiteRT that runs a file correctly.

An export records it in the file's metadata, and `kqat.inspect` reports it. Releases have
TensorFlow's numbers here, as they do in that metadata.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kqat.formats.deployed.content import PACKED_BITS, File, Operator

Number = tuple[int, int]
OLDEST_TESTED = (2, 14)
# For each release, the oldest packages whose interpreter is at least that recent.
_PACKAGES = {
    OLDEST_TESTED: "tflite-runtime 2.14",
    (2, 15): "TensorFlow 2.15",
    (2, 16): "TensorFlow 2.16",
    (2, 17): "TensorFlow 2.17",
    (2, 18): "TensorFlow 2.18 or LiteRT 1.4",
    (2, 19): "TensorFlow 2.19 or LiteRT 1.4",
    (2, 20): "TensorFlow 2.20 or LiteRT 2.1.3",
    (2, 21): "LiteRT 2.1.3",
    (2, 22): "LiteRT 2.4",
}
# From `runtime_version.cc` in LiteRT's source: the versions that each release added.
_ADDED = {
    (2, 15): "CAST 6, CONV_2D 8, FULLY_CONNECTED 11, GATHER 7, LOG 2, RSQRT 3, TRANSPOSE_CONV 5",
    (2, 16): "GATHER_ND 5",
    (2, 17): "CAST 7, DYNAMIC_UPDATE_SLICE 2, FULLY_CONNECTED 12",
    (2, 18): "DEQUANTIZE 6, EMBEDDING_LOOKUP 4, FULLY_CONNECTED 13",
    (2, 19): "DYNAMIC_UPDATE_SLICE 3",
    (2, 20): "DYNAMIC_UPDATE_SLICE 4, PAD 5, PADV2 5",
    (2, 21): "CAST 8, CONCATENATION 5, DEQUANTIZE 7, DYNAMIC_UPDATE_SLICE 5, EMBEDDING_LOOKUP 5, "
    "EQUAL 5, FULLY_CONNECTED 14, NOT_EQUAL 4, QUANTIZE 4, SLICE 7, SQRT 2",
    (2, 22): "DEQUANTIZE 8, DYNAMIC_UPDATE_SLICE 6, TRANSPOSE 8, UNPACK 5",
}
_AT_MOST_FOUR_AXES = ("MUL", "CONCATENATION", "SOFTMAX")
_FIRST_IN = [
    (kind, int(version), number)
    for number, added in _ADDED.items()
    for kind, version in map(str.split, added.split(", "))
]


class Release(NamedTuple):
    """A release as (major, minor), and what in the file needs it. The oldest has no reason."""

    number: Number
    reason: str = ""

    @property
    def version(self) -> str:
        """The number as the metadata has it, such as "2.14.0"."""
        return "{}.{}.0".format(*self.number)

    def __str__(self) -> str:
        return f"{_PACKAGES[self.number]} or later" + (self.reason and f", for {self.reason}")


def least_release(file: File) -> Release:
    """The oldest release that runs all of a file's operators correctly, from `OLDEST_TESTED` on."""
    needs = [need for operator in file.operators() for need in _needs(operator)]
    return max(needs, key=lambda need: need.number, default=Release(OLDEST_TESTED))


def _needs(op: Operator) -> Iterator[Release]:
    """The releases that an operator needs, each with its reason.

    Some kernels changed without a new version of their operator. Runs of each release showed the
    cases that come first here.
    """
    types = tuple(tensor.dtype for tensor in op.tensors[:2])
    if op.kind == "QUANTIZE" and types == ("int8", "int16"):
        yield Release((2, 21), "QUANTIZE from int8 to int16")
    if types == ("int16", "int4"):
        yield Release((2, 18), "4-bit weights with 16-bit activations")
    if op.kind == "FULLY_CONNECTED" and types[1] == "int4" and np.size(op.tensors[1].scale) > 1:
        yield Release((2, 18), "a per-channel Dense of 4 bits")
    if op.kind == "FULLY_CONNECTED" and types[1] == "int2":
        yield Release((2, 21), "2-bit weights")
    if op.kind == "FULLY_CONNECTED" and types[1] in PACKED_BITS and op.tensors[1].shape[0] == 1:
        yield Release((2, 22), "a Dense of one unit in fewer than 8 bits")
    if any(x.block_scales for x in op.tensors):
        yield Release((2, 21), "a scale for each block")
    if op.kind in _AT_MOST_FOUR_AXES and len(op.outputs[0].shape) > 4:
        yield Release((2, 22), f"{op.kind} on more than four axes")
    for kind, version, number in _FIRST_IN:
        if op.kind == kind and (op.version or 1) >= version:
            yield Release(number, f"version {op.version} of {kind}")
