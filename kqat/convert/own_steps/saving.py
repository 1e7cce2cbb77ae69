"""Writing the attributes of a model with its own steps as JSON, and reading them back.

`ModelWithOwnSteps` keeps the result in its config. Plain values are stored as they are. A quantized
part, a variable or a Keras object becomes a dict with a marker key.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.layers import QuantizedPart

# These keys are in saved files.
_PART, _OBJECT, _VARIABLE = "__part__", "__object__", "__variable__"
_KEY, _VALUES = "key", "values"


def encode(q: compat.Model, attributes: Mapping[str, Any], tied: list[Any]) -> dict[str, Any]:
    """Return the attributes of `q` in a form for JSON, leaving out those that have none.

    The `tied` copies of layers cannot be saved, and neither can an attribute that holds one.
    """
    parts = {id(x.layer): x.name for x in q.layers if isinstance(x, QuantizedPart)}
    unsaved, weights = set(map(id, tied)), set(map(id, q.weights))
    keys: dict[int, int] = {}

    def form(value: Any) -> Any:
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, (list, tuple)):
            return [form(item) for item in value]
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: form(item) for key, item in value.items()}
        if id(value) in parts:
            return {_PART: parts[id(value)]}
        key = keys.setdefault(id(value), len(keys))  # so that two names stay one object
        if compat.is_variable(value):
            array = np.asarray(value.numpy())
            spec = [compat.path_of(value), list(array.shape), array.dtype.name, value.trainable]
            # Keras 3 leaves TensorFlow's own variables out of the weights that it saves.
            values = None if id(value) in weights else array.tolist()
            return {_VARIABLE: spec, _VALUES: values, _KEY: key}
        if id(value) in unsaved or value is q or not hasattr(value, "get_config"):
            raise TypeError(f"{type(value).__name__} cannot be saved")
        config = compat.serialize(compat.keras_of(q), value)
        json.dumps(config)  # raises if the config is not JSON
        return {_OBJECT: config, _KEY: key}

    forms = {}
    for name, value in attributes.items():
        with suppress(TypeError, ValueError, NotImplementedError):
            forms[name] = form(value)
    return forms


def decode(q: compat.Model, forms: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild the attributes that `encode` gave, leaving out those whose classes are unknown."""
    objects: dict[Any, Any] = {}
    in_graph = {compat.path_of(variable): variable for variable in q.weights}

    def value(form: Any) -> Any:
        if isinstance(form, list):
            return [value(item) for item in form]
        if not isinstance(form, dict):
            return form
        if _PART in form:
            return q.get_layer(form[_PART]).layer
        if _OBJECT not in form and _VARIABLE not in form:
            return {key: value(item) for key, item in form.items()}
        key = form.get(_KEY, id(form))
        if key not in objects:
            objects[key] = variable(form) if _VARIABLE in form else keras_object(form)
        return objects[key]

    def keras_object(form: dict[str, Any]) -> Any:
        return compat.deserialize(compat.keras_of(q), form[_OBJECT])

    def variable(form: dict[str, Any]) -> compat.Variable:
        path, shape, dtype, trainable = form[_VARIABLE]
        if form[_VALUES] is not None:
            return tf.Variable(np.array(form[_VALUES], dtype), trainable=trainable)
        if path in in_graph:
            return in_graph[path]
        return compat.new_variable(q, path, np.zeros(shape, dtype), trainable)

    attributes = {}
    for name, form in forms.items():
        with suppress(TypeError, ValueError):
            attributes[name] = value(form)
    return attributes
