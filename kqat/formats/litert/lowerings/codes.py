"""Integer arithmetic on a tensor's codes, in operators on which all runtimes agree.

Several lowerings need the codes as plain integers, such as for the index of a table. LiteRT's CAST
gives a tensor's codes, but OpenVINO's gives its real values. The two are the same on the unit grid,
whose scale is 1 and whose zero point is 0. So a file for many runtimes moves a tensor there first.
"""

from typing import Any

import numpy as np

from kqat.formats.deployed.content import FREE, Tensor
from kqat.formats.litert.lowerings.builder import Builder

# A factor is stored as this code, which keeps the kernels' own rescaling within their limits.
_FACTOR_CODE = 64


def centred_grid(scale: float) -> dict[str, Any]:
    """The `scale` and `zero_point` of a tensor whose zero point is 0, as keyword arguments."""
    return {"scale": np.array([scale], np.float32), "zero_point": np.array([0], np.int64)}


UNIT_GRID = centred_grid(1)
NO_GRID: dict[str, Any] = {"scale": None, "zero_point": None}


def plain_codes(b: Builder, x: Tensor) -> Tensor:
    """Add operators that give the codes of `x` as int32 values without a grid."""
    x = on_unit_grid(b, x) if b.device.has_many_runtimes else x
    return b.add("CAST", [x], b.like(x, "codes", dtype="int32", **NO_GRID))


def requantized(b: Builder, x: Tensor, output: Tensor) -> Tensor:
    """Add operators that put the values of `x` on the grid of `output`, and return `output`."""
    if (x.dtype, output.dtype) != ("int8", "int16") or not b.device.has_many_runtimes:
        return b.add("QUANTIZE", [x], output)
    # Before LiteRT 2.1.3, QUANTIZE cannot widen. A Dense of one weight scales and shifts instead.
    codes = on_unit_grid(b, x)
    if _has_unit_grid(output) and codes is x:
        return b.add("CAST", [x], output)
    column = b.reshaped(b.add("CAST", [codes], b.like(codes, "wide", dtype="int16")), (FREE, 1))
    grid = centred_grid(x.scale[0] / _FACTOR_CODE)
    weight = b.constant("factor", [[_FACTOR_CODE]], "int8", **grid)
    bias = b.constant("offset", -_FACTOR_CODE * x.zero_point, "int64", **grid)
    result = b.like(output, "scaled", open_shape=(FREE, 1))
    b.add("FULLY_CONNECTED", [column, weight, bias], result)
    return b.reshape(result, output)


def _has_unit_grid(x: Tensor) -> bool:
    return x.scale[0] == 1 and not x.zero_point[0]


def on_unit_grid(b: Builder, x: Tensor) -> Tensor:
    """Give a tensor with the codes of `x` on the unit grid, by arithmetic that is exact."""
    scale = float(x.scale[0])
    if x.zero_point[0]:
        offset = b.constant("offset", x.zero_point, x.dtype, **centred_grid(scale))
        x = b.add("ADD", [x, offset], b.like(x, "centred", **centred_grid(scale)))
    if scale == 1:
        return x
    return scaled(b, x, 1 / scale, b.like(x, "units", **UNIT_GRID))


def from_unit_grid(b: Builder, units: Tensor, output: Tensor) -> Tensor:
    """Give `output` the codes of `units`, which is on the unit grid. This undoes `on_unit_grid`."""
    scale = float(output.scale[0])
    if not output.zero_point[0]:
        return scaled(b, units, scale, output)
    centred = scaled(b, units, scale, b.like(output, "centred", **centred_grid(scale)))
    offset = b.constant("offset", output.zero_point, output.dtype, **centred_grid(scale))
    return b.add("SUB", [centred, offset], output)


def scaled(b: Builder, x: Tensor, factor: float, output: Tensor) -> Tensor:
    """Add a MUL that multiplies the real values of `x` by `factor`, and return `output`."""
    constant = b.constant("factor", [_FACTOR_CODE], x.dtype, **centred_grid(factor / _FACTOR_CODE))
    return b.add("MUL", [x, constant], output)
