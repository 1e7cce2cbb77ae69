"""The lowerings that change a tensor's type or its grid."""

import numpy as np

from kqat.formats.deployed.content import Tensor
from kqat.formats.litert.lowerings.builder import UNIT_GRID
from kqat.formats.litert.lowerings.layer_view import LayerView

_INT16 = np.iinfo(np.int16)


def cast(view: LayerView) -> Tensor:
    """Lower a cast. It takes no operator if the file holds both types alike."""
    x = view.tensor(0)
    return x if x.dtype == view.output.dtype else view.builder.add("CAST", [x], view.output)


def quantize(view: LayerView) -> Tensor:
    """Lower a layer that puts a constant, floats, plain integers or other codes on its grid."""
    b, x = view.builder, view.computed(0)
    if x is None:
        return view.rounded_constant()
    if x.scale is None and not x.is_float:
        x = _as_codes(view, x)
    return view.clamped(lambda y, _: b.requantized(x, y))


def _as_codes(view: LayerView, x: Tensor) -> Tensor:
    """Turn plain integers into codes on the unit grid, in a type that QUANTIZE reads."""
    b, output = view.builder, view.output
    if x.dtype == "bool":
        return b.add("CAST", [x], b.like(x, "integers", dtype=output.dtype, **UNIT_GRID))
    if x.dtype in ("uint8", "int8"):
        vars(x).update(UNIT_GRID)
        if (x.dtype, output.dtype) != ("uint8", "int16"):
            return x
        # From uint8, the way to int16 goes through int8.
        signed = b.like(x, "signed", dtype="int8", zero_point=np.array([-128], np.int64))
        return b.add("QUANTIZE", [x], signed)
    stored = np.iinfo(output.dtype)
    low, high = output.real(np.array([stored.min, stored.max]))
    if low < _INT16.min or high > _INT16.max:  # OpenVINO refuses a grid on int32
        return b.add("CAST", [x], b.like(x, "integers", dtype="int32", **UNIT_GRID))
    if x.dtype not in ("int32", "int64"):
        x = b.add("CAST", [x], b.like(x, "integers", dtype="int32"))
    # The grid ends within int16, so clamping to that changes no result, and the cast cannot wrap.
    for kind, limit in (("MAXIMUM", _INT16.min), ("MINIMUM", _INT16.max)):
        x = b.add(kind, [x, b.constant("limit", [limit], x.dtype)], b.like(x, "clamped"))
    return b.add("CAST", [x], b.like(x, "integers", dtype="int16", **UNIT_GRID))
