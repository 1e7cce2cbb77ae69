"""How the statistics of a normalization are spelled in LiteRT's 16-bit operators."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.deviation import LEAST_ENERGY
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.builder import Builder
from kqat.formats.litert.layer_view import LayerView
from kqat.formats.litert.lowerings.codes import centred_grid
from kqat.formats.litert.lowerings.reductions import with_axes_last

_HIGHEST = 2**15 - 1
_RELU = schema.ActivationFunctionType.RELU
_WINDOW = 16
# Within a window, the inverse root is the greatest of its tangents with these slopes, in whole
# units. It is then at most 0.07% low, and each slope is within an int8 weight of the next.
_STEEPEST = 1024
_SLOPES = np.rint(np.geomspace(_STEEPEST, _STEEPEST / _WINDOW**1.5, 33))
# BATCH_MATMUL holds a rescaled sum in 32 bits before it saturates that to 16.
_MOST_OVERSHOOT = 2**16
_LEAST_RESCALE = 2.0**-31
# A factor this far below its range rounds to zero.
_LAST_FACTOR = 2.0**-16


def inverse_deviation(view: LayerView) -> Tensor:
    """One over the root of a sum of squares, which may span far more than 16 bits.

    Each row's product with itself is exact in the accumulator. It is read out through a few
    windows, each 16 times as high as the last. The inverse root of each, over that of its lower
    end, is 1 below the window and 1/4 above it. Their product is the inverse root of the sum.
    """
    b, x, output, attrs = view.builder, view.tensor(0), view.output, view.attrs
    if x.dtype != "int16":
        raise b.refusal("a normalization's factor needs 16 bits. Remove that layer's quantizer.")
    count = math.prod(x.shape[axis] for axis in attrs["axes"])
    rows = b.reshaped(with_axes_last(b, x, attrs["axes"]), (FREE, 1, count))
    gain, step = attrs["gain"], float(x.scale[0])
    offset = attrs["epsilon"] / gain
    greatest = rows.shape[-1] * (step * (_HIGHEST + 1)) ** 2 + offset
    unclipped = 1 / (gain * (float(output.scale[0]) * _HIGHEST) ** 2)
    first = max(unclipped, attrs["least"] / gain, LEAST_ENERGY * step**2)
    span = min(greatest, unclipped / _LAST_FACTOR**2) / first
    lows = [first * _WINDOW**k for k in range(max(math.ceil(math.log(span, _WINDOW)), 1))]

    unit = b.like(output, "factor", open_shape=(FREE, 1, 1), **centred_grid(1 / _HIGHEST))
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
    if step**2 / scale < _LEAST_RESCALE:
        # The window is so high that coarser values are exact enough for it.
        step = math.sqrt(2 * _LEAST_RESCALE * scale)
        rows = b.add("QUANTIZE", [rows], b.like(rows, "coarser", **centred_grid(step)))
    if rows.shape[-1] * (step * (_HIGHEST + 1)) ** 2 >= _MOST_OVERSHOOT * scale * _HIGHEST:
        # A value beyond this fills the window alone, so clamping it changes no result.
        limit = min(math.ceil(math.sqrt(low * _WINDOW) / step), _HIGHEST)
        for kind, code in (("MINIMUM", limit), ("MAXIMUM", -limit)):
            rows = b.add(kind, [rows, b.codes_like(rows, "limit", [code])], b.like(rows, "clamped"))

    energy = b.like(unit, "energy", **centred_grid(scale))
    b.add("BATCH_MATMUL", [rows, rows], energy, "BatchMatMul", adjY=True)
    if (floor := round((low - offset) / scale)) > 0:
        operands = [energy, b.codes_like(energy, "floor", [floor])]
        energy = b.add("MAXIMUM", operands, b.like(energy, "energy"))
    return _inverse_root(b, energy, b.like(unit, "share"), low, offset)


def _inverse_root(b: Builder, energy: Tensor, share: Tensor, low: float, offset: float) -> Tensor:
    """sqrt(low / (energy + offset)) as a sum of ramps, since many runtimes lack an int16 RSQRT."""
    scale, slope_unit = float(energy.scale[0]), 0.5 / low / _STEEPEST
    slopes = _SLOPES * slope_unit
    touches = low * (_STEEPEST / _SLOPES) ** (2 / 3)
    heights = np.sqrt(low / touches) + slopes * touches
    corners = np.append(np.diff(heights) / np.diff(slopes), low * _WINDOW)
    bends = -np.diff(_SLOPES, append=0)

    ramps = b.resized(energy, "ramps", {2: len(corners)})
    operands = [b.codes_like(energy, "corners", energy.codes(corners - offset)), energy]
    b.add("SUB", operands, ramps, "Sub", fusedActivationFunction=_RELU, potScaleInt16=False)
    sum_unit = scale * slope_unit
    operands = [
        ramps,
        b.constant("kernel", bends[None], "int8", **centred_grid(slope_unit)),
        b.constant("bias", [round(_WINDOW**-0.5 / sum_unit)], "int64", **centred_grid(sum_unit)),
    ]
    options = {"keepNumDims": True, "fusedActivationFunction": _RELU}
    return b.add("FULLY_CONNECTED", operands, share, "FullyConnected", **options)


def _scalar(b: Builder, value: float) -> Tensor:
    return b.constant("constant", [2**14], "int16", **centred_grid(value / 2**14))


def _times(b: Builder, x: Tensor, y: Tensor, product: Tensor) -> Tensor:
    return b.add("MUL", [x, y], product, "Mul")
