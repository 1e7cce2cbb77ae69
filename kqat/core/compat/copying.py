"""Deep-copying layers, and whatever they hold, by their attributes.

Keras copies a layer through `get_config`, which many users' layers lack or get wrong. It also knows
nothing of the optimizers, metrics and closures that a custom model holds. `Copier` handles all of
those, for the layers that stay in float and for models with their own training steps.
"""

import copy
import functools
import random
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.compat import kerases
from kqat.core.compat.kerases import Layer, Model, is_layer
from kqat.core.compat.reading import graph_io, held_metrics, layers_in, untracked
from kqat.core.compat.subclassing import own_attributes, set_attribute
from kqat.core.compat.tracing import recursion_room
from kqat.core.compat.variables import copy_variable

_TRACKING = tf.__internal__.tracking
_PLAIN_STATE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray)
# These record the Keras graphs that a layer was called in. A copy is in none of them.
_NODES = ("_inbound_nodes", "_outbound_nodes", "_inbound_nodes_value", "_outbound_nodes_value")
# Keras makes these again when it needs them.
_CACHES = ("train_function", "test_function", "predict_function", "train_tf_function", "history")
_OPTIMIZERS = tuple(module.optimizers.Optimizer for module in kerases.KERASES)
# tf_keras counts references by the ids of the original objects, and starts anew if this is missing.
_REFERENCE_COUNTS = "_obj_reference_counts_dict"


class Copier:
    """Copies values so that nothing done to a copy changes its original. Call it on a value.

    Each value is copied once, so what the originals share, their copies share too. Tensors, data
    sets, files and the like are not copied. An optimizer that has state is replaced by a fresh one.

    Args:
        owner: The layer or model that the values belong to. A function is copied only if its
            closure leads to one of the owner's layers, weights or metrics, or to an object that was
            already copied. The rest of its closure stays shared.
        given: Replacements to use in place of copies, by the id of the original value.
    """

    def __init__(self, owner: Layer, given: Mapping[int, Any] | None = None) -> None:
        self._copies = dict(given or {})
        self._originals: list[Any] = []  # kept alive, so that no id is used again
        layers = layers_in(owner)
        owned = [*layers, *owner.weights, *(x for layer in layers for x in held_metrics(layer))]
        self._owned = set(map(id, owned))

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            with recursion_room():
                self._remember(value, self._copy(value))
        return self._copies[id(value)]

    def method(self, member: Any) -> Any:
        """Copy a class member if it is a function that refers to the owner, or else keep it."""
        return self(member) if _closed_over(member) is not None else member

    def _remember(self, value: Any, new: Any) -> Any:
        """Store a copy. Doing so before its contents are copied lets cycles end."""
        self._originals.append(value)
        self._copies[id(value)] = new
        return new

    def _copy(self, value: Any) -> Any:
        if kerases.is_variable(value):
            return copy_variable(value)
        if isinstance(value, _PLAIN_STATE):
            return copy.deepcopy(value)
        if isinstance(value, (list, tuple, dict, set, deque)):
            return self._container(value)
        if isinstance(value, _TRACKING.TrackableReference):
            return type(value)(value.name, self(value.ref))
        if isinstance(value, threading.local):
            return threading.local()
        if _closed_over(value) is not None:
            return self._function(value) if self._reaches_owner(value, set()) else value
        if isinstance(value, _OPTIMIZERS) and _has_state_for_weights(value):
            return type(value).from_config(value.get_config())
        if kerases.is_model(value) and graph_io(value) is not None:
            return self._graph(value)
        if not _is_made_of_attributes(value):
            return value
        new = self._remember(value, _blank(type(value)))
        for name, item in list(vars(value).items()):
            if not is_layer(value) or name not in (*_NODES, *_CACHES, _REFERENCE_COUNTS):
                vars(new)[name] = self(item)
            elif name != _REFERENCE_COUNTS:
                vars(new)[name] = [] if name in _NODES else None
        return new

    def _container(self, value: Any) -> Any:
        """Copy a list, tuple, dict, set or deque, or a subclass of one, and its items."""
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
        new = self._remember(value, copy.copy(value) if cls is base else base.__new__(cls))
        base.clear(new)
        if isinstance(value, dict):
            base.update(new, {self(key): self(item) for key, item in value.items()})
        else:
            (base.update if base is set else base.extend)(new, [self(item) for item in value])
        if hasattr(value, "__dict__"):
            vars(new).update({name: self(item) for name, item in vars(value).items()})
        return new

    def _graph(self, model: Model) -> Model:
        """Copy a functional model by building it anew, since it finds its tensors by their ids."""
        module = kerases.keras_of(model)
        new = self._remember(model, module.models.clone_model(model, clone_function=self))
        vars(new)["_trainable"] = model.trainable  # the setter would change the layers too
        if not kerases.is_stock(model):
            object.__setattr__(new, "__class__", type(model))
        for name, value in own_attributes(model).items():
            set_attribute(new, name, self(untracked(value)))
        if getattr(model, "optimizer", None) is not None:
            new.optimizer = self(model.optimizer)
        return new

    def _reaches_owner(self, value: Any, seen: set[int]) -> bool:
        """Tell whether a value's items or closure lead to anything that is copied."""
        if id(value) in self._owned:
            return True
        if id(value) in seen:
            return False
        seen.add(id(value))
        if isinstance(value, dict):
            inside = list(value.values())
        else:
            inside = list(value) if isinstance(value, (list, tuple)) else _closed_over(value) or []
        is_copied = hasattr(value, "__dict__") and self._copies.get(id(value), value) is not value
        return is_copied or any(self._reaches_owner(item, seen) for item in inside)

    def _function(self, function: Any) -> Any:
        """Copy a function, with copies in place of the values in it that lead to the owner."""

        def rebound(value: Any) -> Any:
            return self(value) if self._reaches_owner(value, set()) else value

        if isinstance(function, MethodType):
            return MethodType(rebound(function.__func__), rebound(function.__self__))
        if isinstance(function, functools.partial):
            options = {name: rebound(value) for name, value in function.keywords.items()}
            arguments = map(rebound, function.args)
            return functools.partial(rebound(function.func), *arguments, **options)
        if isinstance(function, tf.types.experimental.PolymorphicFunction):
            return tf.function(self(function.python_function), function.input_signature)
        old = function.__closure__ or ()
        cells = tuple(CellType() if self._reaches_owner(_contents([x]), set()) else x for x in old)
        new = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
        self._remember(function, new)
        for cell, source in zip(cells, old, strict=True):
            if cell is not source:
                cell.cell_contents = self(source.cell_contents)
        new.__defaults__ = tuple(map(rebound, function.__defaults__ or ()))
        new.__kwdefaults__ = {k: rebound(v) for k, v in (function.__kwdefaults__ or {}).items()}
        vars(new).update({name: rebound(value) for name, value in vars(function).items()})
        return new


def _closed_over(function: Any) -> list[Any] | None:
    """Return the values that a function carries with it, or None if it is not a function."""
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, tf.types.experimental.PolymorphicFunction):
        return [function.python_function]
    if not isinstance(function, FunctionType):
        return None
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*_contents(function.__closure__ or ()), *defaults]


def _contents(cells: Any) -> list[Any]:
    return [cell.cell_contents for cell in cells if cell != CellType()]  # some may be empty


def _has_state_for_weights(optimizer: Any) -> bool:
    """Tell whether an optimizer has state, which is keyed by weights' ids and useless to a copy.

    An unbuilt optimizer has at most two variables: its step count and its learning rate.
    """
    return len(optimizer.variables) > 2 or bool(optimizer.iterations.numpy())


def _package(cls: type) -> str:
    return cls.__module__.split(".")[0]


def _is_made_of_attributes(value: Any) -> bool:
    """Tell whether a blank object with copies of the value's attributes is a whole copy of it."""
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
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return not has_slots and not hasattr(cls, "__members__")


def _blank(cls: type) -> Any:
    """Make an instance without running its constructor."""
    return cls() if cls is SimpleNamespace else object.__new__(cls)
