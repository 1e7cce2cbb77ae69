"""A quantized model that is also an instance of the user's model class."""

import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.convert.own_steps.attributes import QuantizedView, Translator
from kqat.convert.own_steps.reading import OwnSteps
from kqat.layers.base import Untracked
from kqat.layers.kept import QuantizedPart

_PART, _OBJECT = "__part__", "__object__"


class ModelWithOwnSteps:
    """The first base of such a model's class. The user's class and the functional model follow."""

    keras: compat.Keras
    # The attributes that stand for quantized layers. Keras must not find and save them again.
    _layer_attributes: Untracked
    _saved_attributes: Untracked  # by name, those that training needs

    def __getattr__(self, name: str) -> Any:
        held = vars(self).get("_layer_attributes")
        if held is None or name not in held.value:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return held.value[name]

    def get_config(self) -> dict[str, Any]:
        user_class = type(self).__bases__[1]
        config = {
            "network": compat.graph_config(self),
            "class": self.keras.saving.get_registered_name(user_class),
        }
        try:
            return {**config, "attributes": _saved(self, self._saved_attributes.value)}
        except (TypeError, NotImplementedError):
            return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> compat.Model:
        q = cls.keras.Model.from_config(config["network"], custom_objects=custom_objects)
        user_class = cls.keras.saving.get_registered_object(config["class"], custom_objects)
        if user_class is not None and "attributes" in config:
            attributes = _restored(q, config["attributes"])
            _adopt(q, user_class, {}, attributes, set(attributes))
            return q
        cause = "is not registered" if user_class is None else "has attributes that cannot be saved"
        warnings.warn(
            f"Model '{q.name}' opens without its own training steps, as its class "
            f"'{config['class']}' {cause}. It predicts and exports as it did. To train on, "
            "quantize the float model again and call load_weights with this file.",
            stacklevel=1,
        )
        return q


def carry_over(model: compat.Model, q: compat.Model, variables: Mapping[int, Any]) -> None:
    """Give `q` the class and the attributes of `model`. See `Translator` for `variables`."""
    steps, translate = OwnSteps(model), Translator(q, variables)
    attributes = {name: translate(value) for name, value in steps.attributes().items()}
    bound = {name: steps.members[name] for name in steps.names if name in vars(model)}
    _adopt(q, type(model), bound, attributes, steps.needed_to_train())


def _adopt(
    q: compat.Model,
    user_class: type,
    methods: dict[str, Any],
    attributes: dict[str, Any],
    needed: set[str],
) -> None:
    module, functional = compat.keras_of(q), type(q)
    own = {name: vars(ModelWithOwnSteps)[name] for name in ("get_config", "from_config")}
    body = {**compat.graph_members(q), **own, **methods, "keras": module, "__module__": __name__}
    if issubclass(functional, user_class):  # a stock model, with methods that were bound to it
        user_class = functional
    bases = (user_class,) if issubclass(user_class, functional) else (user_class, functional)
    compat.change_class(q, _registered(module, (ModelWithOwnSteps, *bases), body))

    quantized = {id(layer.layer) for layer in q.layers if isinstance(layer, QuantizedPart)}
    quantized |= {id(variable) for variable in q.weights}

    def is_in_graph(value: Any) -> bool:
        return any(
            isinstance(x, QuantizedView) or id(x) in quantized for x in tf.nest.flatten(value)
        )

    in_graph = {name: value for name, value in attributes.items() if is_in_graph(value)}
    saved = {name: value for name, value in attributes.items() if name in needed}
    compat.set_attribute(q, "_layer_attributes", Untracked(in_graph))
    # A method that was bound to one model has no name by which a file could find it.
    compat.set_attribute(q, "_saved_attributes", Untracked({**saved, **methods}))
    for name, value in attributes.items():
        if name not in in_graph:
            compat.set_attribute(q, name, value)


def _registered(module: compat.Keras, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Each such class is saved under the one name, and any of them can open the file."""
    cls = type(ModelWithOwnSteps.__name__, bases, body)
    return module.saving.register_keras_serializable("kqat")(cls)


def _saved(q: compat.Model, value: Any) -> Any:
    """An attribute as JSON. It raises a TypeError for one that has no such form."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [_saved(q, item) for item in value]
    if isinstance(value, dict):
        return {key: _saved(q, item) for key, item in value.items()}
    for layer in q.layers:
        if isinstance(layer, QuantizedPart) and layer.layer is value:
            return {_PART: layer.name}
    if isinstance(value, QuantizedView) or not hasattr(value, "get_config"):
        raise TypeError(f"{type(value).__name__} cannot be saved")
    return {_OBJECT: compat.serialize(compat.keras_of(q), value)}


def _restored(q: compat.Model, value: Any) -> Any:
    if isinstance(value, list):
        return [_restored(q, item) for item in value]
    if not isinstance(value, dict):
        return value
    if _PART in value:
        return q.get_layer(value[_PART]).layer
    if _OBJECT in value:
        return compat.deserialize(compat.keras_of(q), value[_OBJECT])
    return {key: _restored(q, item) for key, item in value.items()}


for _module in compat.KERASES:
    _registered(_module, (ModelWithOwnSteps, _module.Model), {"keras": _module})
