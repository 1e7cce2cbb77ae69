"""Reading what the user asked for single layers, by annotations and rules.

A request is an annotation or a rule that applies to a call of a layer. Its config is kqat's
`QuantizeConfig` or one written for tfmot, and both are read into the same `Settings`. `choices.py`
turns those into each node's quantizers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.annotate import QuantizeConfig, activation_quantizer
from kqat.core import compat
from kqat.core.quantizers import ActivationQuantizer, CustomQuantizer
from kqat.ir import Call, Scope
from kqat.scheme import Scheme


@dataclass(frozen=True)
class Settings:
    """What one config asks of one layer.

    Attributes:
        scheme: The model's scheme, updated with the config's options.
        skip: Whether the layer stays in float.
        weights: The user's own quantizers for the layer's weights, by the variable's id.
        activation: The user's own quantizer for the layer's activation, or None.
        output: The quantizer for the layer's output, or None. A pinned range also becomes one.
        given: The names of the scheme's options that the config sets.
    """

    scheme: Scheme
    skip: bool = False
    weights: dict[int, Any] = field(default_factory=dict)
    activation: Any = None
    output: Any = None
    given: frozenset[str] = frozenset()

    @property
    def has_output_grid(self) -> bool:
        """Whether the user chose the range or the quantizer that rounds the layer's output."""
        return names_grid(self.output)


class Request(NamedTuple):
    """A rule or an annotation that applies to one call of a layer.

    Attributes:
        call: The call.
        layer: The layer that the config describes.
        settings: What the config asks of that layer.
        origin: Identifies the rule by its position, or the annotation by its id.
        title: What an error message calls the rule or the annotation.
    """

    call: Call
    layer: compat.Layer
    settings: Settings
    origin: Hashable
    title: str


def path_of(scope: Scope) -> tuple[str, ...]:
    """The names of a scope's layers, outermost first. Rules are matched against this path."""
    return tuple(call.layer.name for call in scope)


def names_grid(quantizer: Any) -> bool:
    """Whether there is a quantizer, and it rounds to an integer grid that a file can hold."""
    if quantizer is None:
        return False
    return isinstance(quantizer, ActivationQuantizer) or probe(quantizer).format is not None


def probe(quantizer: Any) -> CustomQuantizer:
    """Build a user's quantizer for a dummy tensor, to learn its grid and its variables."""
    with tf.init_scope():  # its variables cannot be made inside the model's trace
        return CustomQuantizer(quantizer, (1,))


def read_config(config: Any, layer: compat.Layer, scheme: Scheme) -> Settings:
    """Read a config, kqat's or tfmot's, for one layer. `scheme` is the whole model's."""
    view = compat.TfmotView(layer)
    weights = config.get_weights_and_quantizers(view)

    def overrides(method: str) -> bool:
        return getattr(type(config), method) is not getattr(QuantizeConfig, method)

    settings = Settings(scheme)
    if isinstance(config, QuantizeConfig):
        scheme = scheme.updated(config.options)
        pinned = config.range and activation_quantizer(scheme, config.range)
        settings = Settings(scheme, config.skip, output=pinned, given=frozenset(config.options))
    if overrides("get_weights_and_quantizers"):
        settings = replace(settings, weights={id(variable): q for variable, q in weights})
    activations = [quantizer for _, quantizer in config.get_activations_and_quantizers(view)]
    outputs = config.get_output_quantizers(view) if overrides("get_output_quantizers") else []
    if not isinstance(config, QuantizeConfig) and not (weights or activations or outputs):
        # tfmot's way to keep a kernel in float. On other layers it only gets past tfmot's checks.
        return replace(settings, skip=any(len(w.shape) > 1 for w in layer.weights))
    activation = activations[-1] if activations else None
    output = outputs[-1] if outputs else settings.output
    return replace(settings, activation=activation, output=output)
