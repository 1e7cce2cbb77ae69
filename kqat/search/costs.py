"""An estimate of the time and the bytes that each call takes in a `.tflite` file.

The rates are LiteRT's on one x86 thread, in nanoseconds. Only their ratios matter, and those are
set by which kernels are vectorized: most 16-bit ones are not. Nothing is timed, so the same data
always gives the same model.
"""

import math
from typing import NamedTuple

import numpy as np

from kqat.core.numerics.weights import has_short_sums
from kqat.layers.base import Signal
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import LayerCall


class Times(NamedTuple):
    """In float, in 8 bits and in 16."""

    exact: float
    narrow: float
    wide: float

    def times(self, count: float) -> "Times":
        return Times(*(count * rate for rate in self))


# For each multiplication.
_PRODUCT = Times(1 / 42, 1 / 46, 1 / 1.6)
_PRODUCT_WITH_SHORT_SUMS = _PRODUCT._replace(wide=1 / 18)
_DEPTHWISE = Times(0.3, 0.3, 10.5)
# For each weight.
_FETCHING = Times(0.24, 0.06, 0.06)
# For each value.
_LOOKED_UP = Times(1.5, 0.4, 4.8)
_BY_OPERATOR = {
    **dict.fromkeys(("Gelu", "Elu", "HardSwish"), _LOOKED_UP),
    **dict.fromkeys(("Table", "Rsqrt"), _LOOKED_UP._replace(narrow=4.8)),
    **dict.fromkeys(("AddV2", "Sub"), Times(0.2, 0.15, 2.2)),
    "Softmax": Times(1.5, 2.5, 8.0),
    "InverseDeviation": Times(0.4, 2.5, 2.5),
    "Mean": Times(0.2, 0.1, 7.0),
}
_BROADCAST_SUM = Times(0.2, 0.15, 8.5)
_MEAN_OF_ROWS = Times(0.2, 0.1, 0.5)
_ANY_OTHER = Times(0.2, 0.2, 4.3)
CONVERSION_TIME, EQUALIZER_TIME, SPLIT_TIME = 4.5, _ANY_OTHER.wide, 1.2

OPERATOR_BYTES = 250
BYTES_A_CHANNEL = 12  # of a kernel: its bias, and the scales of both
_TABLE_BYTES = 2 * 2**16
_TABLES = ("Gelu", "Elu", "HardSwish", "Table", "Rsqrt")


def call_times(call: LayerCall, signals: list[Signal], result: Signal) -> Times:
    """For the inputs and the result of one example."""
    op, size = call.site.op, math.prod(result.values.shape)
    operands = [x for x in call.layer.operands(signals, call.site_index) if x.dtype.is_floating]
    if isinstance(call.layer, QuantizedLinear):
        return _linear_times(call.layer, signals, operands[0].shape.num_elements(), size)
    if op == "BatchMatMulV2":
        return _PRODUCT.times(size * operands[0].shape[-2 if call.site.attrs["adj_x"] else -1])
    sizes = [x.shape.num_elements() for x in operands]
    rates = _BY_OPERATOR.get(op, _ANY_OTHER)
    if op in ("AddV2", "Sub") and sizes[0] != sizes[1]:
        rates = _BROADCAST_SUM
    if op == "Mean" and sizes[0] == size * operands[0].shape[-1]:
        rates = _MEAN_OF_ROWS
    return rates.times(size if op == "GatherV2" else max([size, *sizes]))


def _linear_times(layer: QuantizedLinear, signals: list[Signal], read: int, made: int) -> Times:
    matrix, kind = np.abs(layer.folded(signals)[0]), layer.linear.kind
    if kind in ("depthwise", "scale"):
        return _DEPTHWISE.times(made * len(matrix))
    if kind == "transposed":
        return _PRODUCT.times(read * matrix.size / layer.kernel_shape[-1])
    codes = matrix / np.maximum(matrix.max(0), 1e-30) * layer.rounder.format.highest
    # Optimized rounding will move the codes a little.
    is_fast = kind == "dense" and has_short_sums(1.05 * codes, np.zeros(1))
    products = (_PRODUCT_WITH_SHORT_SUMS if is_fast else _PRODUCT).times(made * len(matrix))
    return Times(*np.add(products, _FETCHING.times(matrix.size)))


def narrow_bytes(call: LayerCall) -> float:
    """What the call takes in 8 bits."""
    weights: float = _stored_values(call)
    if isinstance(call.layer, QuantizedLinear):
        weights = weights * (0.5 if call.layer.rounder.bits <= 4 else 1)
        weights += BYTES_A_CHANNEL * (call.site.shape[-1] or 0)
    return OPERATOR_BYTES + weights


def widening_bytes(call: LayerCall) -> float:
    """What 16 bits add to that."""
    if isinstance(call.layer, QuantizedLinear):
        return 4 * (call.site.shape[-1] or 0)
    return _TABLE_BYTES if call.site.op in _TABLES else _stored_values(call)


def _stored_values(call: LayerCall) -> int:
    entries = call.layer.own.entries if call.layer.own else []
    return sum(math.prod(spec.shape) for spec, _ in entries)
