"""Making and changing variables, apart from any layer."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kqat.core.compat.kerases import AutoCastVariable, Layer, Variable, is_keras3, keras_of
from kqat.core.compat.reading import replica_copies


def new_variable(like: Layer, path: str, value: Any, trainable: bool) -> Variable:
    """A variable for the Keras of this layer, which nothing holds yet."""
    if is_keras3(keras_of(like)):
        name = path.rpartition("/")[2]
        variable = keras.Variable(value, dtype=value.dtype.name, trainable=trainable, name=name)
    else:
        variable = tf.Variable(value, trainable=trainable)
    set_path(variable, path)
    return variable


def set_path(variable: Variable, path: str) -> None:
    """Set the name by which optimizers' rules, state trees and `.h5` files know the variable."""
    if isinstance(variable, keras.Variable):
        variable._path = path
        return
    inner = _without_casts(variable)
    for copy in replica_copies(inner):
        copy._handle_name = f"{path}:0"
    if isinstance(inner, tf.distribute.DistributedValues):
        inner._common_name = path  # an optimizer names its own variables after this


class _AsConstraint(keras.constraints.Constraint):
    """Keras 3.12 takes no plain function as a variable's constraint."""

    def __init__(self, function: Callable[[Any], tf.Tensor]) -> None:
        self._function = function

    def __call__(self, weights: Any) -> tf.Tensor:
        return self._function(weights)


def add_constraint(variable: Variable, constraint: Callable[[Any], tf.Tensor]) -> None:
    """Have optimizers apply `constraint` after the one that the variable may already have."""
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
