"""Saying how single layers are quantized: by a `Rule` on their names, or by an annotation."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kqat import compat
from kqat.configs import QuantizeConfig
from kqat.errors import KqatError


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
        config = QuantizeConfig(skip=skip, **scheme) if config is None else _checked(config)
        object.__setattr__(self, "pattern", pattern)
        object.__setattr__(self, "config", config)

    @property
    def title(self) -> str:
        """How a message names it."""
        return f"Rule({getattr(self.pattern, 'pattern', self.pattern)!r})"

    def matches(self, path: Sequence[str]) -> bool:
        """Whether the pattern names the last layer of `path`."""
        endings = ["/".join(path[start:]) for start in range(len(path))]
        if isinstance(self.pattern, re.Pattern):
            return any(self.pattern.fullmatch(ending) for ending in endings)
        pattern = self.pattern
        return any(text == pattern or fnmatch.fnmatchcase(text, pattern) for text in endings)


class Annotated(compat.PortableLayer):
    """A float layer with its QuantizeConfig. It computes exactly what the layer does."""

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
        config: A `QuantizeConfig`, kqat's or tfmot's. It comes before any `Rule`.

    Returns:
        A layer of the same name, which computes what `layer` does. Build the model with it.
    """
    wrapper = Annotated.of(compat.keras_of(layer))
    return wrapper(layer, _checked(config), name=layer.name, dtype=layer.dtype_policy)


def _checked(config: Any) -> Any:
    if not isinstance(config, compat.TfmotQuantizeConfig):
        raise KqatError(
            f"Expected an instance of kqat's or tfmot's QuantizeConfig, but got {config!r}."
        )
    return config
