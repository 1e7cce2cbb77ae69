"""The float model's layers and attributes, as the quantized model's own steps must find them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.conversion import Conversion
from kqat.core import compat
from kqat.layers.kept import QuantizedPart
from kqat.layers.linear import QuantizedLinear
from kqat.layers.quantized_model import ModelCall, note


class Counterparts:
    """Copies of all that a float model holds, with the variables of its quantized model `q`.

    A layer that was quantized apart becomes that quantized model. Any other layer with variables
    of `q` becomes a *tied* copy: it runs its own code on them, with its kernels rounded.

    Attributes:
        copier: Gives the counterpart of any value.
        tied: The tied copies.
        extras: The layers, variables and metrics that have no place in `q`'s graph.
    """

    def __init__(self, conversion: Conversion) -> None:
        model, q, variables = conversion.original.model, conversion.q, conversion.variables
        self._variables = variables
        layers = [x for x in compat.parts(model)[1:] if compat.is_layer(x)]
        shared = [x for x in layers if any(id(weight) in variables for weight in x.weights)]
        apart = {x: part for x in shared if (part := self._part_for(x, q)) is not None}
        given = {**variables, id(model): q}
        self.copier = compat.Copier(model, given | {id(x): part for x, part in apart.items()})
        self.tied = [self.copier(layer) for layer in shared if layer not in apart]
        self.extras = list(map(self.copier, self._outside_graph(model, shared)))

        read, copies = _Reader(q, conversion.factors()), list(self.tied)
        for layer, part in apart.items():
            copies.append(compat.Copier(model, given)(layer))
            part.stand_for(copies[-1])
        ours = set(map(id, compat.parts(q)))
        inside = (x for copy in copies for x in compat.parts(copy) if compat.is_layer(x))
        for copy in dict.fromkeys(x for x in inside if id(x) not in ours):
            if {id(weight) for weight in copy.weights} & set(map(id, variables.values())):
                compat.set_dtype_policy(copy, "float32")  # `q`'s variables are never cast
                vars(copy)["call"] = _tied_call(copy, read)

    def _part_for(self, layer: compat.Layer, q: compat.Model) -> compat.Model | None:
        copies = {id(self._variables[id(x)]) for x in layer.weights if id(x) in self._variables}
        for part in (x.layer for x in q.layers if isinstance(x, QuantizedPart)):
            if part.name == layer.name and copies & set(map(id, part.weights)):
                return part
        return None

    def _outside_graph(self, model: compat.Model, shared: list[compat.Layer]) -> Iterator[Any]:
        holders = [model, *shared]
        for facts in compat.weight_facts(model):
            if id(facts.variable) not in self._variables and facts.owner in holders:
                yield facts.variable
        for layer in shared:
            yield from (x for x in compat.held_metrics(layer) if id(x) not in self._variables)
        inner = dict.fromkeys(x for holder in holders for x in compat.children(holder))
        yield from (x for x in inner if x not in shared and (x.weights or not x.built))


class _Reader:
    """Reads `q`'s variables for the float model's code: rounded, and in the scale that it knows."""

    def __init__(self, q: compat.Model, factors: Mapping[int, np.ndarray]) -> None:
        self._factors = factors
        self._rounders = {
            id(layer.stored_kernel): layer
            for layer in compat.parts(q)
            if isinstance(layer, QuantizedLinear) and layer.stored_kernel is not None
        }

    @contextmanager
    def in_place_of_variables(self, layer: compat.Layer) -> Iterator[None]:
        """For a while, the attributes of `layer` that hold such variables hold what is read."""
        holders: list[Any] = [vars(x) for x in compat.parts(layer) if compat.is_layer(x)]
        keys = {*self._rounders, *self._factors}
        found = [(held, name, x) for held in holders for name, x in held.items() if id(x) in keys]
        try:
            for held, name, variable in found:
                held[name] = self._read(variable)
            yield
        finally:
            for held, name, variable in found:
                held[name] = variable

    def _read(self, variable: compat.Variable) -> tf.Tensor:
        rounder, factors = self._rounders.get(id(variable)), self._factors.get(id(variable))
        values = rounder.rounded_kernel() if rounder else tf.convert_to_tensor(variable)
        return values if factors is None else tf.math.divide_no_nan(values, factors)


def _tied_call(layer: compat.Layer, read: _Reader) -> Callable:
    call = layer.call
    # tf_keras converts a user's `call`, and would now find only the hook.
    is_converted = not compat.is_keras3(compat.keras_of(layer)) and not compat.is_stock(layer)

    def tied(*args: Any, **kwargs: Any) -> Any:
        note(ModelCall(layer, args[0] if args else None, moves_ranges=False))
        with read.in_place_of_variables(layer):
            return (compat.with_autograph(call) if is_converted else call)(*args, **kwargs)

    return compat.unconverted(tied, call)
