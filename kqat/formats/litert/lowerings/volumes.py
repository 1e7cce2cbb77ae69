"""A 3-D convolution's operand, as `numerics/volumes.py` arranges it for a 2-D one."""

import math

from kqat.core.numerics.volumes import Window
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.builder import Builder

_ALL_BUT_DEPTH = 0b1101


def stacked_planes(b: Builder, x: Tensor, window: Window, group_size: int) -> Tensor:
    _, depth, height, width, channels = x.shape
    grouped = b.reshaped(x, (FREE, depth, math.prod(x.shape[2:]) // group_size, group_size))
    if any(padding := window.padding(depth)):
        paddings = b.constant("paddings", [(0, 0), padding, (0, 0), (0, 0)])
        depth += sum(padding)
        grouped = b.add("PAD", [grouped, paddings], b.resized(grouped, "padded", {1: depth}))
    span = depth - window.reach + 1
    count = len(range(0, span, window.stride))

    def tap(first: int) -> Tensor:
        limits = {"start": (0, first), "stop": (0, first + span), "step": (1, window.stride)}
        operands = [
            b.constant(role, [rest, own, rest, rest]) for role, (rest, own) in limits.items()
        ]
        planes = b.resized(grouped, "planes", {1: count})
        return b.add(
            "STRIDED_SLICE", [grouped, *operands], planes, "StridedSlice", endMask=_ALL_BUT_DEPTH
        )

    stacked, *others = taps = list(map(tap, range(0, window.reach, window.dilation)))
    if others:
        stacked = b.resized(stacked, "stacked", {3: window.taps * group_size})
        b.add("CONCATENATION", taps, stacked, "Concatenation", axis=3)
    return b.reshaped(stacked, (FREE, height, width, window.taps * channels))
