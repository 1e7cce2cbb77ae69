"""`CostModel`: how long each kind of operator takes on a target, at each precision.

Each record in `targets.py` carries one, and `kqat.search.costs` applies it to a model's layers. The
search uses it to decide whether 16 bits are worth their time, so only the ratios matter. Nothing is
timed during a search, so the same data always gives the same model.

Only `LITERT_COSTS` is measured. The other two are reasoned from it and from how their targets run.
They give the search a direction, and predict no latency.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Times(NamedTuple):
    """The time for one piece of work at 8 and at 16 bits, and the time to compare those with.

    `baseline` is the time in float, or in int8 for a target that is not meant to run floats.
    """

    baseline: float
    int8: float
    int16: float

    def scaled(self, count: float) -> "Times":
        """The times for `count` such pieces of work."""
        return Times(*(count * time for time in self))


@dataclass(frozen=True)
class CostModel:
    """A target's times, in any one unit.

    Attributes:
        rates: The times for each kind of work. `LITERT_COSTS` lists the kinds.
        conversion: The time to convert one value between 8 and 16 bits.
        split_activation: The time that an activation adds, for each value, when it is rewritten
            to run on equalized channels.
        int16_rounding: The time that a 16-bit operator adds for each value of its result.
    """

    rates: dict[str, Times]
    conversion: float
    split_activation: float = 1.2
    int16_rounding: float = 0.0


# Measured: LiteRT with XNNPACK on one x86 thread, in nanoseconds. The ratios are set by which
# kernels are vectorized. XNNPACK takes no 16-bit operator, so most of those are not.
LITERT_COSTS = CostModel(
    {
        # For each multiplication:
        "product": Times(1 / 42, 1 / 46, 1 / 1.6),
        "product with short sums": Times(1 / 42, 1 / 46, 1 / 18),
        "depthwise": Times(0.3, 0.3, 10.5),
        # For each weight:
        "fetch": Times(0.24, 0.06, 0.06),
        # For each value:
        "activation": Times(1.5, 0.4, 4.8),
        "table": Times(1.5, 4.8, 4.8),
        "sum": Times(0.2, 0.15, 2.2),
        "broadcast sum": Times(0.2, 0.15, 8.5),
        "softmax": Times(1.5, 2.5, 8.0),
        "inverse deviation": Times(0.4, 2.5, 2.5),
        "mean": Times(0.2, 0.1, 7.0),
        "mean of rows": Times(0.2, 0.1, 0.5),
        "other": Times(0.2, 0.2, 4.3),
    },
    conversion=4.5,
)
_ONE_PASS = LITERT_COSTS.rates["other"].int8  # the plainest operator's time for one value


def _derived_rates(rule: Callable[[Times], Times]) -> dict[str, Times]:
    return {kind: rule(times) for kind, times in LITERT_COSTS.rates.items()}


# Reasoned: TFLite Micro and the NPUs have no XNNPACK, so a 16-bit operator does not fall back from
# a fast delegate to a slow kernel. It handles twice the bytes, and is taken to need twice the time.
# Its weights stay 8-bit. The int8 times are borrowed from LiteRT, to weigh one layer with another.
INTEGER_COSTS = CostModel(
    _derived_rates(lambda x: Times(x.int8, x.int8, 2 * x.int8)) | {"fetch": Times(*[0.06] * 3)},
    conversion=2 * _ONE_PASS,
)

# Reasoned: ONNX Runtime and TensorRT compute a 16-bit operator in float, with a pass on each side
# to convert or clamp. The float and int8 times are borrowed from LiteRT. Where its int8 kernel is
# the slower one, that says nothing of these runtimes, so 16 bits are never taken to save time.
FLOAT_FALLBACK_COSTS = CostModel(
    _derived_rates(lambda x: x._replace(int16=max(x.baseline, x.int8))),
    conversion=_ONE_PASS,
    int16_rounding=2 * _ONE_PASS,
)


# Measured: XNNPACK's dynamic FULLY_CONNECTED on one x86 thread with VNNI, in nanoseconds. A
# multiplication takes this long by the stored width, and with blocks as `_IN_BLOCKS` says.
_BY_CHANNEL = {8: 0.004, 4: 0.0058, 2: 0.017}
_IN_BLOCKS, _FOR_EACH_BLOCK = 0.0117, 0.2
_FETCHING_A_BIT = 0.009


def dynamic_product_time(bits: int, block_size: int | None, rows: float) -> float:
    """The time that each weight of a dynamic Dense takes on a CPU, on an input of so many rows.

    On one row, fetching the weights takes longest, so narrow ones are faster. On many, blocks take
    three to four times as long as int8.
    """
    each = _IN_BLOCKS + _FOR_EACH_BLOCK / block_size if block_size else _BY_CHANNEL[bits]
    return _FETCHING_A_BIT * bits + each * rows
