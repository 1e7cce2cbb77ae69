"""Making, copying and changing the variables of either Keras.

Keras 3 wraps a `tf.Variable` in a class of its own. `tf_keras` uses the `tf.Variable` directly, or
wraps it in an `AutoCastVariable` under mixed precision. A variable's *path* is its name behind
those of its layers, such as "dense/kernel".
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable

from kqat.core.compat.kerases import Layer, Variable, is_keras3, keras_of
from kqat.core.compat.reading import path_of, replica_copies


def as_tf_variable(variable: Variable) -> tf.Variable:
    """Return the `tf.Variable` behind a Keras 3 variable. Any other is returned as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def snapshot(variable: Variable) -> tf.Tensor:
    """Read a variable in its own type. TensorFlow copies the values only if it changes later."""
    return tf.convert_to_tensor(_without_casts(as_tf_variable(variable)))


def keep_weights(layer: Layer) -> Callable[[], None]:
    """Take a `snapshot` of a layer's or a model's weights, and return a call that restores them."""
    pairs = [(variable, snapshot(variable)) for variable in layer.weights]

    def restore() -> None:
        for variable, values in pairs:
            variable.assign(values)

    return restore


def add_variable(layer: Layer, name: str, value: Any, trainable: bool, **options: Any) -> Variable:
    """Add a weight to a layer, which mixed precision never casts.

    Args:
        layer: The layer that will hold it.
        name: Its name.
        value: Its initial value, which also gives its shape. Integers and booleans keep their type,
            and anything else becomes float32. A tensor's memory is shared until the weight changes.
        trainable: Whether optimizers train it.
        **options: Further arguments of `add_weight`.

    Returns:
        The new variable.
    """
    value = tf.convert_to_tensor(value if tf.is_tensor(value) else np.asarray(value))
    kind = "float32" if value.dtype.is_floating else value.dtype.name
    autocast = "autocast" if is_keras3(keras_of(layer)) else "experimental_autocast"
    return layer.add_weight(
        name=name,
        shape=tuple(value.shape),
        dtype=kind,
        initializer=lambda *_, **__: tf.cast(value, kind),
        trainable=trainable,
        **{autocast: False},
        **options,
    )


def copy_variable(variable: Variable) -> Variable:
    """Make an independent variable with the value, the path and the options of `variable`."""
    if isinstance(variable, AutoCastVariable):
        return type(variable)(copy_variable(variable._variable))
    options = {"trainable": variable.trainable, "aggregation": variable.aggregation}
    options["synchronization"] = variable.synchronization
    if isinstance(variable, keras.Variable):
        options |= {"dtype": variable.dtype, "autocast": variable._autocast, "name": variable.name}
        new = keras.Variable(variable.numpy(), **options)
        new.regularizer, new.constraint = variable.regularizer, variable.constraint
    else:
        new = tf.Variable(variable.numpy(), constraint=variable.constraint, **options)
    set_path(new, path_of(variable))
    return new


def new_variable(like: Layer, path: str, value: Any, trainable: bool) -> Variable:
    """Make a variable that no layer holds yet, from a NumPy `value`, for the Keras of `like`."""
    if is_keras3(keras_of(like)):
        name = path.rpartition("/")[2]
        variable = keras.Variable(value, dtype=value.dtype.name, trainable=trainable, name=name)
    else:
        variable = tf.Variable(value, trainable=trainable)
    set_path(variable, path)
    return variable


def set_path(variable: Variable, path: str) -> None:
    """Set the path by which optimizers' rules, state trees and `.h5` files know the variable."""
    if isinstance(variable, keras.Variable):
        variable._path = path
        return
    inner = _without_casts(variable)
    for copy in replica_copies(inner):
        copy._handle_name = f"{path}:0"
    if isinstance(inner, tf.distribute.DistributedValues):
        inner._common_name = path  # an optimizer names its own variables after this


class _AsConstraint(keras.constraints.Constraint):
    """Wraps a function, because Keras 3.12 takes no plain function as a variable's constraint."""

    def __init__(self, function: Callable[[Any], tf.Tensor]) -> None:
        self._function = function

    def __call__(self, weights: Any) -> tf.Tensor:
        return self._function(weights)


def add_constraint(variable: Variable, constraint: Callable[[Any], tf.Tensor]) -> None:
    """Have optimizers apply `constraint` after each update, following any that is there already.

    Args:
        variable: The variable to constrain.
        constraint: A function from the variable's values to the values that it should have.
    """
    first = variable.constraint or (lambda weights: weights)

    def both(weights: Any) -> tf.Tensor:
        return constraint(first(weights))

    if isinstance(variable, keras.Variable):
        variable.constraint = _AsConstraint(both)
        return
    for copy in replica_copies(_without_casts(variable)):
        copy._constraint = both  # tf.Variable has no setter


def _without_casts(variable: tf.Variable) -> tf.Variable:
    return variable._variable if isinstance(variable, AutoCastVariable) else variable
