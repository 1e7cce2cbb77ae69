"""Giving a functional model the methods and attributes of the user's model class.

`convert/own_steps/` changes the class of a quantized model, so that it keeps a custom `train_step`.
These functions tell the user's members from Keras's, and make that change.
"""

import functools
import inspect
from typing import Any

from kqat.core.compat.kerases import Keras, Model, is_keras3, is_stock_class, keras_of
from kqat.core.compat.reading import graph_io
from kqat.core.compat.tracing import recursion_room

# The attributes that Keras gives a model only if it is subclassed, built or trained.
_SET_IN_USE = (
    *("history", "stop_training", "stop_evaluating", "stop_predicting", "_initial_epoch"),
    *("_eval_epoch_iterator", "_eval_data_handler", "_initial_step", "_build_input_shape"),
    "_auto_config",
)


def own_members(cls: type) -> dict[str, Any]:
    """Return, by name, what a model class and its bases define beyond Keras's own classes."""
    bases = [base for base in reversed(cls.__mro__) if not is_stock_class(base)]
    return {name: member for base in bases for name, member in vars(base).items()}


def graph_members(network: Model) -> dict[str, Any]:
    """Return, by name, the class members by which a functional model runs and saves its graph.

    In a class that also derives from the user's, these must override the user's `call` and the
    like.
    """
    functional, module = type(network), keras_of(network)
    bases = {*functional.__mro__, module.Sequential} - set(module.Model.__mro__)
    names = {"__call__", "build", "compute_mask", "compute_output_shape", "compute_output_spec"}
    names |= {"get_build_config", "build_from_config", "save_own_variables", "load_own_variables"}
    names |= {name for base in bases for name in vars(base) if not name.startswith("__")}
    names = {name for name in names if "_api_" not in name}  # or it would be saved as Keras's class
    return {n: inspect.getattr_static(functional, n) for n in names if hasattr(functional, n)}


def change_class(network: Model, cls: type) -> None:
    """Make a functional model an instance of `cls`, which derives from its present class."""
    object.__setattr__(network, "__class__", cls)
    if is_keras3(keras_of(network)):
        parameters = inspect.signature(network.compute_loss).parameters
        network._compute_loss_has_training_arg = "training" in parameters


def set_attribute(model: Model, name: str, value: Any) -> None:
    """Set an attribute so that Keras tracks it, bypassing any `__setattr__` of the user's class."""
    keras_of(model).Model.__setattr__(model, name, value)


def graph_config(model: Model) -> dict[str, Any]:
    """Return the config of a functional model's graph, even if its class overrides `get_config`."""
    module = keras_of(model)
    with recursion_room():
        config = module.Model(*graph_io(model) or (), name=model.name).get_config()
    return {**config, "trainable": model.trainable}


def own_attributes(model: Model) -> dict[str, Any]:
    """Return, by name, the instance attributes of a model that Keras itself did not set."""
    taken = framework_attributes(keras_of(model))
    return {name: value for name, value in vars(model).items() if name not in taken}


@functools.cache
def framework_attributes(module: Keras) -> frozenset[str]:
    """Return the names of the attributes that Keras itself keeps on a model.

    They are read from small compiled models, so that they fit whichever release is installed.
    """
    x = module.Input((1,), name="input")
    models = [
        module.Model(x, module.layers.Identity(name="output")(x), name="blank"),
        module.Sequential([x, module.layers.Identity(name="output")], name="blank"),
    ]
    for model in models:
        model.compile(module.optimizers.SGD(name="SGD"), "mse", metrics=["mae"])
    return frozenset(_SET_IN_USE).union(*map(vars, models))
