"""The lowering of a normalization's factor, one over a standard deviation, in 16-bit operators.

A variance can span far more than 16 bits, and many runtimes have no int16 RSQRT. So the factor is
built from matrix products, which add in wide accumulators, and from straight line segments.
"Energy" here is a row's sum of squares. `core/numerics/deviation.py` has the side of training.
"""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.deviation import LEAST_ENERGY
from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.lowerings.builder import Builder, centred_grid
from kqat.formats.litert.lowerings.layer_view import LayerView
from kqat.formats.litert.lowerings.reductions import with_axes_last

_HIGHEST = 2**15 - 1
_RELU = schema.ActivationFunctionType.RELU
# The ratio between the highest and the lowest energy of one window.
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
    """Lower `1 / sqrt(gain * energy + epsilon)`, where the energy is summed over the call's axes.

    Each row's product with itself is exact in the accumulator. It is read out through a few
    windows, each 16 times as high as the last. Each window gives the inverse root of its clamped
    energy, relative to that of its lower end. This share is 1 below the window and 1/4 above it. So
    the product of all the shares is the inverse root of the whole sum, up to a constant.
    """
    b, x, output, attrs = view.builder, view.tensor(0), view.output, view.attrs
    if x.dtype != "int16":
        raise b.refusal("a normalization's factor needs 16 bits. Remove that layer's quantizer.")
    count = math.prod(x.shape[axis] for axis in attrs["axes"])
    rows = b.reshaped(with_axes_last(b, x, attrs["axes"]), (FREE, 1, count))
    gain, step = attrs["gain"], float(x.scale[0])
    offset = attrs["epsilon"] / gain
    # The windows start where the output's grid stops clipping the factor. They end at the greatest
    # energy that a row can have, or where the factor would round to zero.
    greatest = rows.shape[-1] * (step * (_HIGHEST + 1)) ** 2 + offset
    unclipped = 1 / (gain * (float(output.scale[0]) * _HIGHEST) ** 2)
    first = max(unclipped, attrs["least"] / gain, LEAST_ENERGY * step**2)
    span = min(greatest, unclipped / _LAST_FACTOR**2) / first
    lows = [first * _WINDOW**k for k in range(max(math.ceil(math.log(span, _WINDOW)), 1))]

    unit = b.like(output, "factor", open_shape=(FREE, 1, 1), **centred_grid(1 / _HIGHEST))
    product = _window_share(b, rows, unit, lows[0], offset)
    for low in lows[1:]:
        share = _window_share(b, rows, unit, low, offset)
        product = b.add("MUL", [product, share], b.like(unit, "shares"))
    result = b.like(output, "factors", open_shape=(FREE, 1, 1))
    factor = (gain * first) ** -0.5
    constant = b.constant("constant", [2**14], "int16", **centred_grid(factor / 2**14))
    return b.reshape(b.add("MUL", [product, constant], result), output)


def _window_share(b: Builder, rows: Tensor, unit: Tensor, low: float, offset: float) -> Tensor:
    """Compute `sqrt(low / energy)` for each row, with the energy clamped to one window.

    The window starts at `low`, and `offset` is added to the energy first. `rows` has the shape
    (rows, 1, count). The result has the shape and the grid of `unit`.
    """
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
    b.add("BATCH_MATMUL", [rows, rows], energy, adjY=True)
    if (floor := round((low - offset) / scale)) > 0:
        operands = [energy, b.codes_like(energy, "floor", [floor])]
        energy = b.add("MAXIMUM", operands, b.like(energy, "energy"))
    return _inverse_root(b, energy, b.like(unit, "share"), low, offset)


def _inverse_root(b: Builder, energy: Tensor, share: Tensor, low: float, offset: float) -> Tensor:
    """Compute `sqrt(low / (energy + offset))` into `share`, as a weighted sum of ReLU ramps.

    A SUB with a fused ReLU makes a ramp at each corner between two tangents of the curve. A
    FULLY_CONNECTED adds them up, weighted by the change of slope at each corner.
    """
    scale, slope_unit = float(energy.scale[0]), 0.5 / low / _STEEPEST
    slopes = _SLOPES * slope_unit
    # Where each tangent touches the curve, its value at zero, and where it meets the next.
    touches = low * (_STEEPEST / _SLOPES) ** (2 / 3)
    heights = np.sqrt(low / touches) + slopes * touches
    corners = np.append(np.diff(heights) / np.diff(slopes), low * _WINDOW)
    bends = -np.diff(_SLOPES, append=0)

    ramps = b.resized(energy, "ramps", {2: len(corners)})
    operands = [b.codes_like(energy, "corners", energy.codes(corners - offset)), energy]
    b.add("SUB", operands, ramps, fusedActivationFunction=_RELU, potScaleInt16=False)
    sum_unit = scale * slope_unit
    operands = [
        ramps,
        b.constant("kernel", bends[None], "int8", **centred_grid(slope_unit)),
        b.constant("bias", [round(_WINDOW**-0.5 / sum_unit)], "int64", **centred_grid(sum_unit)),
    ]
    options = {"keepNumDims": True, "fusedActivationFunction": _RELU}
    return b.add("FULLY_CONNECTED", operands, share, **options)
