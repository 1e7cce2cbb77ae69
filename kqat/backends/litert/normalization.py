"""How the statistics of a normalization are spelled in LiteRT's 16-bit operators."""

import math
from collections.abc import Sequence

import numpy as np

from kqat.backends.litert import spellings
from kqat.backends.litert.builder import Builder
from kqat.backends.litert.content import FREE, Tensor
from kqat.backends.litert.layer_view import LayerView
from kqat.numerics.deviation import LEAST_ENERGY

_HIGHEST = 2**15 - 1
# RSQRT interpolates in a table, which is accurate on the upper fifteen sixteenths of its range.
_WINDOW = 16
# BATCH_MATMUL holds a rescaled sum in 32 bits before it saturates that to 16.
_MOST_OVERSHOOT = 2**16
# A factor this far below its range rounds to zero.
_LAST_FACTOR = 2.0**-16


def mean(view: LayerView) -> Tensor:
    """In 16 bits, a product with ones is twenty times as fast as MEAN, and cannot overflow."""
    b, x = view.builder, view.tensor(0)
    axes = {int(axis) % len(x.shape) for axis in np.ravel(view.value(1))}
    if x.dtype != "int16" or axes != {len(x.shape) - 1} or x.open_shape[-1] == FREE:
        return spellings.reduction(view)
    weight = _grid(1 / x.shape[-1])
    ones = b.constant("ones", np.ones((1, x.shape[-1])), "int8", **weight)
    bias = b.constant("bias", [0], "int64", **_grid(x.scale[0] * weight["scale"][0]))
    keeps = view.attrs["keep_dims"]
    y = view.output if keeps else b.like(view.output, "means", open_shape=(FREE, 1))
    b.add("FULLY_CONNECTED", [x, ones, bias], y, "FullyConnected", keepNumDims=keeps)
    return y if keeps else b.reshape(y, view.output)


def inverse_deviation(view: LayerView) -> Tensor:
    """One over the root of a sum of squares, which may span far more than 16 bits.

    Each row's product with itself is exact in the accumulator. It is read out through a few
    windows, each 16 times as high as the last. The inverse root of each, over that of its lower
    end, is 1 below the window and 1/4 above it. Their product is the inverse root of the sum.
    """
    b, x, output, attrs = view.builder, view.tensor(0), view.output, view.attrs
    if x.dtype != "int16":
        raise b.refusal("a normalization's factor needs 16 bits. Remove that layer's quantizer.")
    rows = _as_rows(b, x, attrs["axes"])
    gain, step = attrs["gain"], float(x.scale[0])
    offset = attrs["epsilon"] / gain
    greatest = rows.shape[-1] * (step * (_HIGHEST + 1)) ** 2 + offset
    unclipped = 1 / (gain * (float(output.scale[0]) * _HIGHEST) ** 2)
    first = max(unclipped, attrs["least"] / gain, LEAST_ENERGY * step**2)
    span = min(greatest, unclipped / _LAST_FACTOR**2) / first
    lows = [first * _WINDOW**k for k in range(max(math.ceil(math.log(span, _WINDOW)), 1))]

    unit = b.like(output, "factor", open_shape=(FREE, 1, 1), **_grid(1 / _HIGHEST))
    product = None
    for low in lows:
        share = _window_share(b, rows, unit, low, offset)
        product = share if product is None else _times(b, product, share, b.like(unit, "shares"))
    assert product is not None
    result = b.like(output, "factors", open_shape=(FREE, 1, 1))
    return b.reshape(_times(b, product, _scalar(b, (gain * first) ** -0.5), result), output)


def _window_share(b: Builder, rows: Tensor, unit: Tensor, low: float, offset: float) -> Tensor:
    """sqrt(low / energy), where each row's energy is clamped to the window that starts at `low`."""
    scale, step = low * _WINDOW / (_HIGHEST + 1), float(rows.scale[0])
    if step**2 / scale < 2.0**-31:
        raise b.refusal("it normalizes over too many values. Use more groups, or skip the layer.")
    if rows.shape[-1] * (step * (_HIGHEST + 1)) ** 2 >= _MOST_OVERSHOOT * scale * _HIGHEST:
        # A value beyond this fills the window alone, so clamping it changes no result.
        limit = min(math.ceil(math.sqrt(low * _WINDOW) / step), _HIGHEST)
        for kind, code in (("MINIMUM", limit), ("MAXIMUM", -limit)):
            rows = b.add(kind, [rows, b.codes_like(rows, "limit", [code])], b.like(rows, "clamped"))

    def energy() -> Tensor:
        return b.like(unit, "energy", **_grid(scale))

    y = b.add("BATCH_MATMUL", [rows, rows], energy(), "BatchMatMul", adjY=True)
    if code := min(round(offset / scale), _HIGHEST):
        operands = [y, b.codes_like(y, "epsilon", [code])]
        y = b.add("ADD", operands, energy(), "Add", potScaleInt16=False)
    y = b.add("MAXIMUM", [y, b.codes_like(y, "floor", [round(low / scale)])], energy())
    root = b.add("RSQRT", [y], b.like(unit, "root", **_grid(low**-0.5 / _HIGHEST)))
    return _times(b, root, _scalar(b, low**0.5), b.like(unit, "share"))


def _as_rows(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with the shape [rows, 1, all the values on these axes]."""
    order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
    count = math.prod(x.shape[axis] for axis in axes)
    if order != sorted(order):
        signature = x.signature and tuple(x.signature[axis] for axis in order)
        moved = b.like(x, "moved", shape=tuple(x.shape[i] for i in order), signature=signature)
        x = b.add("TRANSPOSE", [x, b.constant("order", order)], moved)
    return b.reshaped(x, (FREE, 1, count))


def _grid(scale: float) -> dict[str, np.ndarray]:
    return {"scale": np.array([scale], np.float32), "zero_point": np.array([0], np.int64)}


def _scalar(b: Builder, value: float) -> Tensor:
    return b.constant("constant", [2**14], "int16", **_grid(value / 2**14))


def _times(b: Builder, x: Tensor, y: Tensor, product: Tensor) -> Tensor:
    return b.add("MUL", [x, y], product, "Mul")
