"""Estimates of the time and the bytes that each call takes, by which `planning.py` prices 16 bits.

The times come from the target's `CostModel`. The bytes are those of a `.tflite` file, for every
target. They only guide the choice, as `limits.py` measures the real file.
"""

import math
from collections.abc import Sequence

import numpy as np

from kqat.core.cost_model import CostModel, Times
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.weights import has_short_sums
from kqat.layers import LayerCall, Mode, QuantizedLinear, Replay, Signal

# The kind of work in a `CostModel` that each operator counts as. All the rest are "other".
_KINDS = {
    **dict.fromkeys(("Gelu", "Elu", "HardSwish"), "activation"),
    **dict.fromkeys(("Table", "Rsqrt"), "table"),
    **dict.fromkeys(("AddV2", "Sub"), "sum"),
    "Softmax": "softmax",
    "InverseDeviation": "inverse deviation",
    "Mean": "mean",
}
OPERATOR_BYTES = 250  # an operator's entry in the file, with its result's
BYTES_A_CHANNEL = 12  # of a kernel: its bias, and the scales of both
_TABLE_BYTES = 2 * 2**16  # a 16-bit result for each 16-bit code


def call_times(costs: CostModel, call: LayerCall, signals: list[Signal], result: Signal) -> Times:
    """Estimate a call's times on a target, from its inputs and its result for one example."""
    op, size = call.site.op, math.prod(result.values.shape)
    operands = [x for x in call.layer.operands(signals, call.site_index) if x.dtype.is_floating]
    sizes = [x.shape.num_elements() for x in operands]
    kind, count = _KINDS.get(op, "other"), size if op == "GatherV2" else max([size, *sizes])
    if op == "BatchMatMulV2":
        kind, count = "product", size * operands[0].shape[-2 if call.site.attrs["adj_x"] else -1]
    elif kind == "sum" and sizes[0] != sizes[1]:
        kind = "broadcast sum"
    elif kind == "mean" and sizes[0] == size * operands[0].shape[-1]:
        kind = "mean of rows"
    times = costs.rates[kind].scaled(count)
    if isinstance(call.layer, QuantizedLinear):
        times = _linear_times(costs, call.layer, signals, sizes[0], size)
    return times._replace(int16=times.int16 + costs.int16_rounding * size)


def time_over_float(costs: CostModel, replay: Replay, example: Sequence[np.ndarray]) -> float:
    """Estimate a static model's time as a multiple of the float model's, on one `example`."""
    deployed, own, baseline = set(replay.deployed_calls()), 0.0, 1.0
    for call, signals, results in replay.walk(example, Mode.FLOAT):
        if call in deployed and call.grid is not None and not call.site.only_observes:
            times = call_times(costs, call, signals, results[0])
            own += times.int16 if call.grid.format.bits > NARROW else times.int8
            baseline += 0 if call.site.op == "Quantize" else times.baseline
    return own / baseline


def _linear_times(
    costs: CostModel, layer: QuantizedLinear, signals: list[Signal], inputs: int, outputs: int
) -> Times:
    """The times of a layer with a kernel, which reads `inputs` values and gives `outputs`."""
    matrix, kind, rates = np.abs(layer.folded_matrix(signals)[0]), layer.linear.kind, costs.rates
    if kind in ("depthwise", "scale"):
        return rates["depthwise"].scaled(outputs * len(matrix))
    if kind == "transposed":
        return rates["product"].scaled(inputs * matrix.size / layer.kernel_shape[-1])
    codes = matrix / np.maximum(matrix.max(0), 1e-30) * layer.kernel_format.highest
    # Optimized rounding will move the codes a little.
    is_fast = kind == "dense" and has_short_sums(1.05 * codes, np.zeros(1))
    rate = rates["product with short sums" if is_fast else "product"]
    return Times(*np.add(rate.scaled(outputs * len(matrix)), rates["fetch"].scaled(matrix.size)))


def int8_bytes(call: LayerCall) -> float:
    """Estimate the bytes that a call takes in the file with 8-bit activations."""
    weights: float = _stored_values(call)
    if isinstance(call.layer, QuantizedLinear):
        weights = weights * (0.5 if call.layer.kernel_format.bits <= 4 else 1)
        weights += BYTES_A_CHANNEL * (call.site.shape[-1] or 0)
    return OPERATOR_BYTES + weights


def widening_bytes(call: LayerCall) -> float:
    """Estimate the bytes that 16-bit activations add to `int8_bytes`."""
    if isinstance(call.layer, QuantizedLinear):
        return 4 * (call.site.shape[-1] or 0)
    is_table = _KINDS.get(call.site.op) in ("activation", "table")
    return _TABLE_BYTES if is_table else _stored_values(call)


def _stored_values(call: LayerCall) -> int:
    """How many values the layer's own variables hold."""
    entries = call.layer.own.entries if call.layer.own else []
    return sum(math.prod(spec.shape) for spec, _ in entries)
