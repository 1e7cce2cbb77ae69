"""Copying layers and whatever they hold by their attributes, with no need of `get_config`."""

import copy
import functools
import random
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kqat.core.compat.kerases import (
    KERASES,
    AutoCastVariable,
    Layer,
    Model,
    Variable,
    is_layer,
    is_model,
    is_stock,
    is_variable,
    keras_of,
)
from kqat.core.compat.reading import ends, held_metrics, parts, path_of, untracked
from kqat.core.compat.subclassing import own_attributes, set_attribute
from kqat.core.compat.tracing import recursion_room
from kqat.core.compat.variables import set_path

_TRACKING = tf.__internal__.tracking
_PLAIN_STATE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray)
# A copy is in none of the graphs that its original is in.
_NODES = ("_inbound_nodes", "_outbound_nodes", "_inbound_nodes_value", "_outbound_nodes_value")
# Keras makes these again when it needs them.
_CACHES = ("train_function", "test_function", "predict_function", "train_tf_function", "history")
_OPTIMIZERS = tuple(module.optimizers.Optimizer for module in KERASES)
_REFERENCE_COUNTS = "_obj_reference_counts_dict"


class Copier:
    """Copies values so that nothing done to a copy changes its original.

    Each value is copied once, so what was shared among the originals is shared among the copies.
    Tensors, data sets, files and the like are not copied.

    Args:
        owner: The layer or model that the values belong to. A function is copied only if its
            closure leads to a piece of that, and keeps sharing the rest of its closure.
        given: By the id of a value, what to put in its place.
    """

    def __init__(self, owner: Layer, given: Mapping[int, Any] | None = None) -> None:
        self._copies = dict(given or {})
        self._originals: list[Any] = []  # kept alive, so that no id is used again
        layers = [part for part in parts(owner) if is_layer(part)]
        pieces = [*layers, *owner.weights, *(x for layer in layers for x in held_metrics(layer))]
        self._pieces = set(map(id, pieces))

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            with recursion_room():
                self._note(value, self._copy(value))
        return self._copies[id(value)]

    def method(self, member: Any) -> Any:
        """A member of a class, copied only if it is a function whose closure leads to a piece."""
        return self(member) if _closed_over(member) is not None else member

    def _note(self, value: Any, new: Any) -> Any:
        self._originals.append(value)
        self._copies[id(value)] = new
        return new

    def _copy(self, value: Any) -> Any:
        if is_variable(value):
            return _variable_copy(value)
        if isinstance(value, _PLAIN_STATE):
            return copy.deepcopy(value)
        if isinstance(value, (list, tuple, dict, set, deque)):
            return self._container(value)
        if isinstance(value, _TRACKING.TrackableReference):
            return type(value)(value.name, self(value.ref))
        if isinstance(value, threading.local):
            return threading.local()
        if _closed_over(value) is not None:
            return self._function(value) if self._leads_to_piece(value, set()) else value
        if isinstance(value, _OPTIMIZERS) and _has_state_for_weights(value):
            return type(value).from_config(value.get_config())
        if is_model(value) and ends(value) is not None:
            return self._graph(value)
        if not _is_made_of_attributes(value):
            return value
        new = self._note(value, _blank(type(value)))
        for name, item in list(vars(value).items()):
            if is_layer(value) and name in (*_NODES, *_CACHES, _REFERENCE_COUNTS):
                vars(new)[name] = [] if name in _NODES else None
            else:
                vars(new)[name] = self(item)
        if is_layer(value):
            vars(new).pop(_REFERENCE_COUNTS, None)
        return new

    def _container(self, value: Any) -> Any:
        cls = type(value)
        if _package(cls) == "tensorflow" and isinstance(value, _TRACKING.Trackable):
            return _TRACKING.wrap(self(untracked(value)))
        if isinstance(value, tuple):
            items = [self(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return cls(*items) if "_fields" in dir(cls) else cls(items)
        kinds = (OrderedDict, defaultdict, dict, list, set, deque)
        base: Any = next(kind for kind in kinds if isinstance(value, kind))
        # A subclass's own methods may need attributes that are not there yet.
        new = self._note(value, copy.copy(value) if cls is base else base.__new__(cls))
        base.clear(new)
        if isinstance(value, dict):
            base.update(new, {self(key): self(item) for key, item in value.items()})
        else:
            (base.update if base is set else base.extend)(new, [self(item) for item in value])
        if hasattr(value, "__dict__"):
            vars(new).update({name: self(item) for name, item in vars(value).items()})
        return new

    def _graph(self, model: Model) -> Model:
        """A graph finds its tensors by their ids, so it must be built again around the copies."""
        module = keras_of(model)
        new = self._note(model, module.models.clone_model(model, clone_function=self))
        vars(new)["_trainable"] = model.trainable  # the setter would change the layers too
        if not is_stock(model):
            object.__setattr__(new, "__class__", type(model))
        for name, value in own_attributes(model).items():
            set_attribute(new, name, self(untracked(value)))
        if getattr(model, "optimizer", None) is not None:
            new.optimizer = self(model.optimizer)
        return new

    def _leads_to_piece(self, value: Any, seen: set[int]) -> bool:
        if id(value) in self._pieces:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        if isinstance(value, dict):
            inside = list(value.values())
        else:
            inside = list(value) if isinstance(value, (list, tuple)) else _closed_over(value) or []
        is_copied = hasattr(value, "__dict__") and self._copies.get(id(value), value) is not value
        return is_copied or any(self._leads_to_piece(item, seen) for item in inside)

    def _function(self, function: Any) -> Any:
        def rebound(value: Any) -> Any:
            return self(value) if self._leads_to_piece(value, set()) else value

        if isinstance(function, MethodType):
            return MethodType(rebound(function.__func__), rebound(function.__self__))
        if isinstance(function, functools.partial):
            options = {name: rebound(value) for name, value in function.keywords.items()}
            arguments = map(rebound, function.args)
            return functools.partial(rebound(function.func), *arguments, **options)
        if isinstance(function, tf.types.experimental.PolymorphicFunction):
            return tf.function(self(function.python_function), function.input_signature)
        old = function.__closure__ or ()
        cells = tuple(CellType() if self._leads_to_piece(_held([x]), set()) else x for x in old)
        new = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self._note(function, new)
        for cell, source in zip(cells, old, strict=True):
            if cell is not source:
                cell.cell_contents = self(source.cell_contents)
        new.__defaults__ = tuple(map(rebound, function.__defaults__ or ()))
        new.__kwdefaults__ = {k: rebound(v) for k, v in (function.__kwdefaults__ or {}).items()}
        vars(new).update({name: rebound(value) for name, value in vars(function).items()})
        return new


def _closed_over(function: Any) -> list[Any] | None:
    """The values that a function carries with it. None for anything that is no function."""
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        return [function.python_function]
    if not isinstance(function, FunctionType):
        return None
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*_held(function.__closure__ or ()), *defaults]


def _held(cells: Any) -> list[Any]:
    return [cell.cell_contents for cell in cells if cell != CellType()]  # some may be empty


def _has_state_for_weights(optimizer: Any) -> bool:
    """Such state is kept by the weights' ids, so a copy could not use it."""
    return len(optimizer.variables) > 2 or bool(optimizer.iterations.numpy())


def _package(cls: type) -> str:
    return cls.__module__.split(".")[0]


def _is_made_of_attributes(value: Any) -> bool:
    """Whether an object with copies of these attributes is a whole copy of it."""
    cls = type(value)
    if is_layer(value) or isinstance(value, (SimpleNamespace, tf.Module, tf.random.Generator)):
        return True
    if _package(cls) in ("tensorflow", *sys.stdlib_module_names) or hasattr(cls, "__del__"):
        return False
    if hasattr(value, "_keras_history") or not hasattr(value, "__dict__"):
        return False
    try:
        _blank(cls)
    except TypeError:  # it has a part that is not written in Python
        return False
    # Slots and enumerations have state that is in no attribute.
    return not any(vars(base).get("__slots__") for base in cls.__mro__) and not hasattr(
        cls, "__members__"
    )


def _blank(cls: type) -> Any:
    return cls() if cls is SimpleNamespace else object.__new__(cls)


def _variable_copy(variable: Variable) -> Variable:
    if isinstance(variable, AutoCastVariable):
        return type(variable)(_variable_copy(variable._variable))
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
