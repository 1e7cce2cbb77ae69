"""How a user says that single layers are quantized differently from the rest.

A `QuantizeConfig` holds the options for a layer. There are two ways to attach one. A `Rule` picks
layers by name, and leaves the model as it is. `annotate_layer` wraps a layer while the model is
built, as in the TensorFlow Model Optimization Toolkit (tfmot).

`convert/passes/choices.py` reads both. An annotation comes before a rule, and a rule before the
options for the whole model.
"""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from kqat.core import KqatError, compat
from kqat.core.quantizers import ActivationQuantizer, WeightQuantizer
from kqat.scheme import Scheme


def weight_quantizer(scheme: Scheme) -> WeightQuantizer:
    """Make the quantizer for a kernel, from the first value of each of the scheme's pairs."""
    return WeightQuantizer(
        bits=scheme.bits[0],
        symmetric=scheme.symmetric[0],
        narrow_range=scheme.narrow_range[0],
        delay=scheme.quant_delay[0],
        learned=scheme.learned_ranges,
        per_channel=scheme.per_channel[0],
    )


def activation_quantizer(
    scheme: Scheme, pinned: tuple[float, float] | None = None
) -> ActivationQuantizer:
    """Make the quantizer for an activation, from the second value of each of the scheme's pairs.

    Args:
        scheme: The options.
        pinned: A fixed range as (least, greatest). With None, the range comes from the data.
    """
    return ActivationQuantizer(
        bits=scheme.bits[1],
        # TFLite's 16-bit kernels have no zero point.
        symmetric=scheme.symmetric[1] or scheme.bits[1] == 16,
        narrow_range=scheme.narrow_range[1],
        delay=scheme.quant_delay[1],
        learned=scheme.learned_ranges and pinned is None,
        range=pinned,
        freeze_at=scheme.freeze_ranges,
    )


@compat.register
class QuantizeConfig(compat.TfmotQuantizeConfig):
    """How to quantize one layer: `QuantizeConfig(weights=["kernel"], bits=(4, 8))`.

    It implements tfmot's `QuantizeConfig`, whose six methods are all derived from these arguments.

    Args:
        weights: The names of the attributes that hold the layer's kernels. kqat finds kernels by
            how they are used, so this is only a check: a name that the layer lacks is an error.
        skip: Keep the layer in float. No other option can be given with it.
        range: Fix the range of the layer's output, as (least, greatest).
        **scheme: Options of `kqat.scheme.Scheme` that differ from those given to `quantize_model`.

    Raises:
        KqatError: If an option is unknown or not valid.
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
        self.range = None if range is None else _check_range(range)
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
        quantizer = weight_quantizer(Scheme().updated(self.options))
        return [(getattr(layer, name), quantizer) for name in self.weights]

    def get_activations_and_quantizers(self, layer: Any) -> list[tuple[Any, Any]]:
        return []

    def set_quantize_weights(self, layer: Any, quantize_weights: Sequence[Any]) -> None:
        for name, weight in zip(self.weights, quantize_weights, strict=True):
            setattr(layer, name, weight)

    def set_quantize_activations(self, layer: Any, quantize_activations: Sequence[Any]) -> None:
        """Do nothing: the output quantizer already comes after the activation function."""

    def get_output_quantizers(self, layer: Any) -> list[Any]:
        return [activation_quantizer(Scheme().updated(self.options), self.range)]

    def get_config(self) -> dict[str, Any]:
        return {"weights": self.weights, "skip": self.skip, "range": self.range, **self.options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantizeConfig":
        return cls(**config)


def _check_range(limits: Any) -> tuple[float, float]:
    is_pair = isinstance(limits, (tuple, list)) and len(limits) == 2
    if is_pair and all(isinstance(limit, Real) for limit in limits):
        low, high = map(float, limits)
        if np.isfinite([low, high]).all() and low < high:
            return low, high
    raise KqatError(f"range={limits!r} is not valid. Give (least, greatest), such as (0, 1).")


@dataclass(frozen=True, init=False)
class Rule:
    """Options for the layers that `pattern` names, and for everything inside them.

    The first rule that matches a layer decides for it. One that matches nothing, or cannot take
    effect, is an error.

    Args:
        pattern: A layer's or an input's name, or a path such as "backbone/conv1". It may hold the
            wildcards `*`, `?` and `[...]`, or be a compiled regular expression.
        skip: Keep the layers in float.
        config: A whole `QuantizeConfig`, kqat's or tfmot's, in place of `skip` and the options.
        **scheme: Options of `kqat.scheme.Scheme` that differ from those given to `quantize_model`,
            and `range=(least, greatest)`, which pins the range of each layer's output.
    """

    pattern: str | re.Pattern[str]
    config: Any

    def __init__(
        self,
        pattern: str | re.Pattern[str],
        skip: bool = False,
        *,
        config: Any = None,
        **scheme: Any,
    ) -> None:
        if not isinstance(pattern, (str, re.Pattern)):
            raise KqatError(f"A Rule's pattern is a layer's name, not {type(pattern).__name__}.")
        if config is not None and (skip or scheme):
            raise KqatError(
                f"Rule('{pattern}') has both a config and options. Give one of the two."
            )
        config = QuantizeConfig(skip=skip, **scheme) if config is None else _check_config(config)
        object.__setattr__(self, "pattern", pattern)
        object.__setattr__(self, "config", config)

    @property
    def title(self) -> str:
        """The rule as messages name it, such as `Rule('conv*')`."""
        return f"Rule({getattr(self.pattern, 'pattern', self.pattern)!r})"

    def matches(self, path: Sequence[str]) -> bool:
        """Tell whether the pattern names the last layer of `path`.

        Args:
            path: The names of nested layers, outermost first. The pattern must match the whole of
                some ending of it, joined by "/".
        """
        endings = ["/".join(path[start:]) for start in range(len(path))]
        if isinstance(self.pattern, re.Pattern):
            return any(self.pattern.fullmatch(ending) for ending in endings)
        pattern = self.pattern
        return any(text == pattern or fnmatch.fnmatchcase(text, pattern) for text in endings)


class Annotated(compat.PortableLayer):
    """The wrapper that `annotate_layer` makes: a float layer together with its `QuantizeConfig`.

    It computes exactly what the layer does. Its constructor also takes both in serialized form.
    """

    def __init__(self, layer: Any, quantize_config: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layer = compat.deserialize(self.keras, layer)
        self.quantize_config = compat.deserialize(self.keras, quantize_config)
        self.supports_masking = self.layer.supports_masking

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self.layer(inputs, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("layer", "quantize_config")}
        saved = {name: compat.serialize(self.keras, value) for name, value in own.items()}
        return {**super().get_config(), **saved}


def annotate_layer(layer: compat.Layer, config: Any) -> compat.Layer:
    """Wrap a float layer, so that `quantize_model` treats it as `config` says.

    Args:
        layer: A layer of either Keras.
        config: A `QuantizeConfig`, kqat's or tfmot's. It takes precedence over any `Rule`.

    Returns:
        A layer of the same name, which computes what `layer` does. Build the model with it.

    Raises:
        KqatError: If `layer` is not a Keras layer, or `config` is not a `QuantizeConfig`.
    """
    wrapper = Annotated.of(compat.keras_of(layer))
    return wrapper(layer, _check_config(config), name=layer.name, dtype=layer.dtype_policy)


def _check_config(config: Any) -> Any:
    if not isinstance(config, compat.TfmotQuantizeConfig):
        raise KqatError(
            f"Expected an instance of kqat's or tfmot's QuantizeConfig, but got {config!r}."
        )
    return config
