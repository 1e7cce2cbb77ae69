"""The float model's attributes, as the quantized model's own steps must find them."""

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from kqat import compat
from kqat.errors import KqatError
from kqat.layers.kept import QuantizedPart


class Translator:
    """Turns a value that the float model holds into its counterpart.

    Args:
        q: The quantized model.
        variables: By the id of each float variable that was quantized, its copy in `q`.
    """

    def __init__(self, q: compat.Model, variables: Mapping[int, Any]) -> None:
        self._q, self._keras = q, compat.keras_of(q)
        self._known = dict(variables)  # by the id of a float value, its counterpart
        self._parts = [layer.layer for layer in q.layers if isinstance(layer, QuantizedPart)]

    def __call__(self, value: Any) -> Any:
        if id(value) in self._known:
            return self._known[id(value)]
        value = compat.untracked(value)
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if type(value) is dict:
            return {key: self(item) for key, item in value.items()}
        counterpart = self._counterpart(value)
        if counterpart is not value:
            self._known[id(value)] = counterpart
        return counterpart

    def _counterpart(self, value: Any) -> Any:
        if isinstance(value, self._keras.metrics.Metric):
            return _metric_copy(value)
        if compat.is_variable(value):
            return compat.variable_like(self._q, value)
        if not isinstance(value, self._keras.layers.Layer) or not value.weights:
            return value
        copies = {id(self._known[id(x)]) for x in value.weights if id(x) in self._known}
        for part in self._parts:
            if part.name == value.name and copies & set(map(id, part.weights)):
                return part
        return QuantizedView(value, self) if copies else _helper_copy(value)


def _metric_copy(metric: Any) -> Any:
    try:
        return type(metric).from_config(metric.get_config())
    except TypeError:
        return metric  # sharing it does no harm, as `fit` and `evaluate` reset it first


def _helper_copy(layer: compat.Layer) -> compat.Layer:
    """A layer that only the steps use, such as a teacher or a discriminator. It stays in float."""
    try:
        return compat.built_copy(layer)
    except Exception as error:  # the layer's constructor and configuration are the user's
        if layer.trainable_weights:
            warnings.warn(
                f"Layer '{layer.name}' cannot be copied ({compat.reason_of(error)}), so the float "
                "and the quantized model share it, and training one changes it in both. Give it a "
                "get_config method that returns its constructor's arguments.",
                stacklevel=1,
            )
        return layer


class QuantizedView:
    """Stands for a float layer that was quantized with the rest: its weights are the new ones."""

    def __init__(self, layer: compat.Layer, translate: Translator) -> None:
        vars(self).update(_layer=layer, _translate=translate)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._layer, name)
        if name == "get_layer":
            return lambda *args, **kwargs: self._translate(value(*args, **kwargs))
        if name == "losses" or getattr(value, "__self__", None) is self._layer:
            self._refuse(f"use its '{name}'")
        return self._translate(value)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse(f"set its '{name}'")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._refuse("call it")

    def _refuse(self, action: str) -> NoReturn:
        raise KqatError(
            f"Layer '{self._layer.name}' was quantized with the rest of the model, so nothing can "
            f"{action} alone. Quantize it apart with kqat.quantize_model, and build your model "
            "around the result. Or use the model's own layers, from q.get_layer(name)."
        )
