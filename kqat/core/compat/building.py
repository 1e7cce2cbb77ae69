"""Making models and layers like those that the user gave."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras.src.models.functional import Functional

from kqat.core.compat.copying import Copier
from kqat.core.compat.kerases import (
    Keras,
    Layer,
    LegacyFunctional,
    Model,
    is_keras3,
    is_layer,
    is_stock,
    keras_of,
)
from kqat.core.compat.reading import ends, parts, producer, untracked
from kqat.core.compat.tracing import recursion_room
from kqat.core.errors import KqatError


def functional_class(module: Keras) -> type:
    """The class of the models that `Model(inputs, outputs)` makes."""
    return Functional if is_keras3(module) else LegacyFunctional


def functional_like(model: Model, inputs: Any, outputs: Any, cls: Any = None) -> Model:
    """A functional model with the name and dtype policy of `model`, and of `cls` if it is given."""
    with recursion_room():
        new = (cls or keras_of(model).Model)(inputs, untracked(outputs), name=model.name)
    # `compile` chooses loss scaling by the model's policy, which its constructor does not take.
    set_dtype_policy(new, model.dtype_policy.name)
    if not model.trainable:
        new.trainable = False
    return new


def set_dtype_policy(layer: Layer, name: str) -> None:
    """Change the policy of this layer, and not of those inside it."""
    if layer.dtype_policy.name == name:
        return
    if is_keras3(keras_of(layer)):
        layer.dtype_policy = name
    else:
        layer._set_dtype_policy(name)


def fresh_inputs(model: Model) -> Any:
    """New symbolic inputs with the names, shapes, types and nesting of a functional model's."""
    new = keras_of(model).Input
    return tf.nest.map_structure(
        lambda x: new(batch_shape=tuple(x.shape), dtype=x.dtype, name=producer(x).name),
        ends(model).inputs,  # type: ignore[union-attr]
    )


def unbuilt_copy(layer: Layer, name: str | None = None) -> Layer:
    """A fresh layer of the same configuration. One without variables needs no `get_config`."""
    if not (is_layer(layer) and layer.variables) and name in (None, layer.name):
        return Copier(layer)(layer) if is_layer(layer) else layer
    module = keras_of(layer)
    classes = {type(part).__name__: type(part) for part in parts(layer) if not is_stock(part)}
    with module.saving.custom_object_scope(classes):
        try:
            config = {**layer.get_config(), "name": name or layer.name}
            copy = _from_config(type(layer), config, layer)
        except (TypeError, NotImplementedError) as error:
            raise KqatError(
                f"Layer '{layer.name}' ({type(layer).__name__}) cannot be built again from its "
                "get_config(), so kqat cannot copy it. Let that return the arguments of __init__."
            ) from error
    # The constructor may take its inner layers or variables as they are.
    inside = [part for part in parts(copy) if is_layer(part)]
    held = {id(x) for part in inside for x in (part, *vars(part).values())}
    if held & {id(x) for x in (*parts(layer), *layer.variables)}:
        copy = Copier(layer)(layer)
        _rename(copy, config["name"])
    return copy


def _rename(layer: Layer, name: str) -> None:
    setattr(layer, "name" if is_keras3(keras_of(layer)) else "_name", name)


def _from_config(cls: Any, config: dict[str, Any], like: Layer) -> Layer:
    """A constructor without **kwargs takes none of the options that every layer's config has."""
    parameters = inspect.signature(cls.__init__).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return cls.from_config(config)
    common = {"name", "trainable", "dtype", "batch_input_shape"} - set(parameters)
    layer = cls.from_config({key: value for key, value in config.items() if key not in common})
    _rename(layer, config["name"])
    set_dtype_policy(layer, like.dtype_policy.name)
    return layer


def built_copy(layer: Layer) -> Layer:
    """A copy with weights of its own."""
    copy = unbuilt_copy(layer)
    if not copy.built:
        copy.build_from_config(layer.get_build_config() or {"input_shape": layer.input_shape})
    copy_state(layer, copy)
    return copy


def last_axis_copy(norm: Layer, name: str | None = None) -> Layer:
    """A fresh BN with the same options, for tensors whose channels come last."""
    stock = keras_of(norm).layers.BatchNormalization
    config = {**stock.get_config(norm), "axis": -1, "dtype": "float32", "name": name or norm.name}
    config.pop("activity_regularizer", None)  # it is one of the graph's losses by now
    return stock.from_config(config)


def copy_state(source: Layer, target: Layer) -> None:
    """Give a built copy the weights of its original, and freeze the same parts."""
    if source is target:
        return
    layers = [[part for part in parts(layer) if is_layer(part)] for layer in (source, target)]
    for original, copy in zip(*layers, strict=True):
        copy.trainable = original.trainable
    target.set_weights(source.get_weights())
    for copy in layers[1]:
        if hasattr(copy, "finalize_state"):  # Normalization derives its tensors from its weights
            copy.finalize_state()


@contextmanager
def in_float32(layer: Layer) -> Iterator[None]:
    """Suspend mixed precision in a layer and all inside it."""
    layers = [part for part in parts(layer) if is_layer(part)]
    before = [part.dtype_policy.name for part in layers]
    try:
        for part in layers:
            set_dtype_policy(part, "float32")
        yield
    finally:
        for part, name in zip(layers, before, strict=True):
            set_dtype_policy(part, name)
