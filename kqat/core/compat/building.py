"""Making new models and layers like those that the user gave.

The conversion and `to_float` build their results with these functions. A result shares no variable
with its source, so that training one leaves the other as it was.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from kqat.core.compat.copying import Copier
from kqat.core.compat.kerases import (
    Layer,
    Model,
    is_keras3,
    is_layer,
    is_stock,
    keras_of,
    reason_of,
)
from kqat.core.compat.reading import layer_tree, layers_in, producer, untracked
from kqat.core.compat.tracing import recursion_room
from kqat.core.errors import KqatError


def functional_like(model: Model, inputs: Any, outputs: Any, cls: Any = None) -> Model:
    """Build a functional model with the name, dtype policy and frozen state of another.

    Args:
        model: The model to take those from.
        inputs: The new model's symbolic inputs, in any nesting.
        outputs: Its symbolic outputs, in any nesting.
        cls: Its class. None means the plain `Model` of the same Keras.
    """
    with recursion_room():
        new = (cls or keras_of(model).Model)(inputs, untracked(outputs), name=model.name)
    # `compile` chooses loss scaling by the model's policy, which its constructor does not take.
    set_dtype_policy(new, model.dtype_policy.name)
    if not model.trainable:
        new.trainable = False
    return new


def set_dtype_policy(layer: Layer, name: str) -> None:
    """Give a layer the dtype policy of this name, such as "float32". Inner layers keep theirs."""
    if layer.dtype_policy.name == name:
        return
    if is_keras3(keras_of(layer)):
        layer.dtype_policy = name
    else:
        layer._set_dtype_policy(name)


def fresh_inputs(inputs: Any) -> Any:
    """Make new symbolic inputs like these, in name, shape, type and nesting."""

    def like(x: Any) -> Any:
        layer = producer(x)
        return keras_of(layer).Input(batch_shape=tuple(x.shape), dtype=x.dtype, name=layer.name)

    return tf.nest.map_structure(like, inputs)


def unbuilt_copy(layer: Layer, name: str | None = None) -> Layer:
    """Make a new layer of the same configuration. Build it, and then call `copy_state`.

    The copy comes from `get_config`, or from `Copier` if the layer has no variables and keeps its
    name. `Copier` is also used if the config would share inner layers or variables with the
    original.

    Args:
        layer: The layer to copy. A bare Keras 3 operation is returned as it is, unless it is
            renamed.
        name: The copy's name. None keeps the layer's.

    Raises:
        KqatError: If the layer cannot be built from its `get_config`.
    """
    if not (is_layer(layer) and layer.variables) and name in (None, layer.name):
        return Copier(layer)(layer) if is_layer(layer) else layer
    module = keras_of(layer)
    classes = {type(x).__name__: type(x) for x in layer_tree(layer) if not is_stock(x)}
    with module.saving.custom_object_scope(classes):
        try:
            config = {**layer.get_config(), "name": name or layer.name}
            copy = _from_config(type(layer), config, layer)
        except Exception as error:  # the code is the user's, and may raise anything
            raise uncopyable(layer, error) from error
    # The constructor may take its inner layers or variables as they are.
    held = {id(x) for inner in layers_in(copy) for x in (inner, *vars(inner).values())}
    if held & {id(x) for x in (*layer_tree(layer), *layer.variables)}:
        copy = Copier(layer)(layer)
        _rename(copy, config["name"])
    return copy


def uncopyable(layer: Layer, error: Exception) -> KqatError:
    """Make the error for a layer whose `get_config` does not lead to a layer like it."""
    return KqatError(
        f"Layer '{layer.name}' ({type(layer).__name__}) cannot be built again from its "
        f"get_config(), so kqat cannot copy it: {type(error).__name__}: {reason_of(error)} Let "
        "that method return the arguments of __init__."
    )


def _rename(layer: Layer, name: str) -> None:
    setattr(layer, "name" if is_keras3(keras_of(layer)) else "_name", name)


def _from_config(cls: Any, config: dict[str, Any], like: Layer) -> Layer:
    """Call `from_config`, even if the constructor lacks the options common to all layers."""
    parameters = inspect.signature(cls.__init__).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return cls.from_config(config)
    common = {"name", "trainable", "dtype", "batch_input_shape"} - set(parameters)
    layer = cls.from_config({key: value for key, value in config.items() if key not in common})
    _rename(layer, config["name"])
    set_dtype_policy(layer, like.dtype_policy.name)
    return layer


def last_axis_copy(norm: Layer, name: str | None = None) -> Layer:
    """Make an unbuilt, float32 `BatchNormalization` over the last axis, with the options of `norm`.

    Args:
        norm: The batch normalization layer to copy.
        name: The copy's name. None keeps that of `norm`.
    """
    stock = keras_of(norm).layers.BatchNormalization
    config = {**stock.get_config(norm), "axis": -1, "dtype": "float32", "name": name or norm.name}
    config.pop("activity_regularizer", None)  # it is one of the graph's losses by now
    return stock.from_config(config)


def copy_state(source: Layer, target: Layer) -> None:
    """Give the built copy `target` the weights of `source`, and freeze the same inner layers."""
    if source is target:
        return
    for original, copy in zip(layers_in(source), layers_in(target), strict=True):
        copy.trainable = original.trainable
    target.set_weights(source.get_weights())
    for copy in layers_in(target):
        if hasattr(copy, "finalize_state"):  # Normalization derives its tensors from its weights
            copy.finalize_state()


@contextmanager
def in_float32(layer: Layer) -> Iterator[None]:
    """Temporarily turn mixed precision off in a layer and in all the layers inside it."""
    with ExitStack() as undo:
        for inner in layers_in(layer):
            undo.callback(set_dtype_policy, inner, inner.dtype_policy.name)
            set_dtype_policy(inner, "float32")
        yield
