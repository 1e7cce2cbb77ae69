"""`QuantizeConfig`, and the table that says how each operator is quantized by default."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from kqat import compat
from kqat.errors import KqatError
from kqat.quantizers import ActivationQuantizer, WeightQuantizer
from kqat.scheme import Scheme


class Placement(Enum):
    """Where the grid of an operator's result comes from."""

    FREE = "free"  # a range of its own
    FIXED = "fixed"  # the integer kernel dictates it
    SHARED = "shared"  # the grid of its operands
    DERIVED = "derived"  # that of the table it looks up
    NONE = "none"  # integers, or a float layer's result


@dataclass(frozen=True)
class Default:
    placement: Placement
    data: slice = field(default_factory=lambda: slice(0, 1))  # the operands with real values
    takes_clamp: bool = False
    rounds: bool = False  # a shared grid's operator that can leave the grid
    limits: tuple[float, float] | None = None
    has_16_bits: bool = True
    # How the operands' scales combine in the kernel's multiplier, which must stay below 256.
    multiplier: str | None = None


_BOTH = slice(0, 2)
_SUM = Default(Placement.FREE, _BOTH, takes_clamp=True, multiplier="max")
_RESCALES = Default(Placement.FREE, multiplier="max")
_LOOKS_UP = Default(Placement.FREE)
_MOVES = Default(Placement.SHARED)
_AVERAGES = Default(Placement.SHARED, rounds=True)
_PROBABILITY = Default(Placement.FIXED, limits=(0, 255 / 256))

DEFAULTS: dict[str, Default] = {
    "Linear": Default(Placement.FREE, takes_clamp=True),
    "AddV2": _SUM,
    "Sub": _SUM,
    "Mul": Default(Placement.FREE, _BOTH, takes_clamp=True, multiplier="product"),
    "BatchMatMulV2": Default(Placement.FREE, _BOTH, multiplier="product"),
    "Prelu": Default(Placement.FREE, _BOTH, has_16_bits=False, multiplier="first"),
    "Quantize": _LOOKS_UP,
    "Clamp": _RESCALES,
    "LeakyRelu": _RESCALES,
    "HardSwish": _RESCALES,
    "Mean": _RESCALES,
    "Sum": _RESCALES,
    "Elu": _LOOKS_UP,
    "Gelu": _LOOKS_UP,
    "Rsqrt": _LOOKS_UP,
    "Table": _LOOKS_UP,
    "Sigmoid": _PROBABILITY,
    "Softmax": _PROBABILITY,
    "Tanh": Default(Placement.FIXED, limits=(-1, 127 / 128)),
    "L2Normalize": Default(Placement.FIXED, limits=(-1, 127 / 128), has_16_bits=False),
    "LogSoftmax": Default(Placement.FIXED, limits=(-255 / 16, 0), has_16_bits=False),
    "ConcatV2": Default(Placement.SHARED, slice(0, -1)),
    "Maximum": Default(Placement.SHARED, _BOTH),
    "Minimum": Default(Placement.SHARED, _BOTH),
    "PadV2": Default(Placement.SHARED, slice(0, 3, 2)),
    "SelectV2": Default(Placement.SHARED, slice(1, 3)),
    "AvgPool": _AVERAGES,
    "ResizeBilinear": _AVERAGES,
    "Mask": _AVERAGES,
    "TrainingOnly": Default(Placement.SHARED),
    "CustomGradient": _MOVES,
    "DepthToSpace": Default(Placement.SHARED, has_16_bits=False),
    "SpaceToDepth": Default(Placement.SHARED, has_16_bits=False),
    **dict.fromkeys(("MaxPool", "Max", "Min", "Pad", "MirrorPad", "Reshape", "Transpose"), _MOVES),
    **dict.fromkeys(("Slice", "StridedSlice", "GatherV2", "Tile", "ReverseV2"), _MOVES),
    **dict.fromkeys(("ResizeNearestNeighbor", "BroadcastTo", "StopGradient"), _MOVES),
    **dict.fromkeys(("Squeeze", "ExpandDims"), _MOVES),
}

# Operators that may also work on integer or boolean tensors, such as token ids and masks.
INTEGER_OPERATORS = frozenset(
    {"Cast", "ArgMax", "ArgMin", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "SelectV2"}
    | {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "All", "Any"}
    | {"LogicalAnd", "LogicalOr", "LogicalNot", "Reshape", "Transpose", "ConcatV2", "Tile"}
    | {"Slice", "StridedSlice", "GatherV2", "BroadcastTo", "Squeeze", "ExpandDims"}
)


@compat.register
class QuantizeConfig(compat.TfmotQuantizeConfig):
    """How to quantize one layer: `QuantizeConfig(weights=["kernel"], bits=(4, 8))`.

    Args:
        weights: The attributes that hold the layer's kernels. kqat finds kernels by how they are
            used, so this is a check: a name that the layer lacks is an error.
        skip: Keep the layer in float.
        range: Pin the range of the layer's output, as (least, greatest).
        **scheme: Options that differ from those given to `quantize_model`.
    """

    def __init__(
        self,
        weights: Sequence[str] = (),
        *,
        skip: bool = False,
        range: Sequence[float] | None = None,
        **scheme: Any,
    ) -> None:
        self.weights = (weights,) if isinstance(weights, str) else tuple(weights)
        self.skip = skip
        self.range = None if range is None else _checked_range(range)
        self.options = scheme
        Scheme().updated(scheme)
        if skip and (scheme or range is not None):
            raise KqatError(
                "skip=True keeps a layer in float, so it takes no other option. Remove one or "
                "the other."
            )

    def get_weights_and_quantizers(self, layer: Any) -> list[tuple[Any, Any]]:
        for name in self.weights:
            if getattr(layer, name, None) is None:
                raise KqatError(
                    f"Layer '{layer.name}' has no weight in the attribute '{name}'. Correct "
                    "the names in QuantizeConfig(weights=...)."
                )
        quantizer = WeightQuantizer.of(Scheme().updated(self.options))
        return [(getattr(layer, name), quantizer) for name in self.weights]

    def get_activations_and_quantizers(self, layer: Any) -> list[tuple[Any, Any]]:
        return []

    def set_quantize_weights(self, layer: Any, quantize_weights: Sequence[Any]) -> None:
        for name, weight in zip(self.weights, quantize_weights, strict=True):
            setattr(layer, name, weight)

    def set_quantize_activations(self, layer: Any, quantize_activations: Sequence[Any]) -> None:
        """The output quantizer already follows the activation."""

    def get_output_quantizers(self, layer: Any) -> list[Any]:
        return [ActivationQuantizer.of(Scheme().updated(self.options), self.range)]

    def get_config(self) -> dict[str, Any]:
        return {"weights": self.weights, "skip": self.skip, "range": self.range, **self.options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantizeConfig":
        return cls(**config)


def _checked_range(limits: Any) -> tuple[float, float]:
    is_pair = isinstance(limits, (tuple, list)) and len(limits) == 2
    if is_pair and all(isinstance(limit, Real) for limit in limits):
        low, high = map(float, limits)
        if np.isfinite([low, high]).all() and low < high:
            return low, high
    raise KqatError(f"range={limits!r} is not valid. Give (least, greatest), such as (0, 1).")
