"""`QuantizeConfig`: the options for one layer, in the form that tfmot gives them."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from kqat import compat
from kqat.errors import KqatError
from kqat.quantizers import ActivationQuantizer, WeightQuantizer
from kqat.scheme import Scheme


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
