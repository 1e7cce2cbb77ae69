"""The quantized model's counterparts of the float model's layers and attributes.

A step such as `train_step` was written for the float model, and refers to `self.encoder` or
`self.loss_tracker`. On the quantized model, those names must lead to the quantized model's
variables, and never to the float model's. `model.py` sets the attributes that this module makes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.conversion import Conversion
from kqat.core import compat
from kqat.layers import QuantizedLinear, QuantizedPart
from kqat.layers.quantized_model import ModelCall, note


class Counterparts:
    """Copies of all that a float model holds, which use the variables of its quantized model `q`.

    A layer that was quantized apart is replaced by that quantized model. Any other layer whose
    variables went into `q` is replaced by a *tied* copy. A tied copy runs the float layer's code on
    the variables of `q`. It rounds its kernels, but not its activations. Everything else is copied.

    Attributes:
        copier: Call it on any value of the float model's to get the counterpart.
        tied: The tied copies.
        extras: Copies of the layers, variables and metrics that have no place in the graph of `q`.
    """

    def __init__(self, conversion: Conversion) -> None:
        model, q, variables = conversion.original.model, conversion.q, conversion.variables
        self._variables = variables
        layers = compat.layers_in(model)[1:]
        shared = [x for x in layers if any(id(weight) in variables for weight in x.weights)]
        apart = {x: part for x in shared if (part := self._part_for(x, q)) is not None}
        given = {**variables, id(model): q}
        self.copier = compat.Copier(model, given | {id(x): part for x, part in apart.items()})
        self.tied = [self.copier(layer) for layer in shared if layer not in apart]
        self.extras = list(map(self.copier, self._outside_graph(model, shared)))

        read, copies = _WeightReader(q, conversion.weight_factors()), list(self.tied)
        for layer, part in apart.items():
            copies.append(compat.Copier(model, given)(layer))
            part.stand_for(copies[-1])
        ours = set(map(id, compat.layer_tree(q)))
        inside = (x for copy in copies for x in compat.layers_in(copy))
        for copy in dict.fromkeys(x for x in inside if id(x) not in ours):
            if {id(weight) for weight in copy.weights} & set(map(id, variables.values())):
                compat.set_dtype_policy(copy, "float32")  # `q`'s variables are never cast
                vars(copy)["call"] = _tied_call(copy, read)

    def _part_for(self, layer: compat.Layer, q: compat.Model) -> compat.Model | None:
        """Return the model in `q` that `layer` was quantized apart into, or None."""
        copies = {id(self._variables[id(x)]) for x in layer.weights if id(x) in self._variables}
        for part in (x.layer for x in q.layers if isinstance(x, QuantizedPart)):
            if part.name == layer.name and copies & set(map(id, part.weights)):
                return part
        return None

    def _outside_graph(self, model: compat.Model, shared: list[compat.Layer]) -> Iterator[Any]:
        """Yield the variables, metrics and layers that the conversion did not copy into `q`."""
        holders = [model, *shared]
        for info in compat.describe_weights(model):
            if id(info.variable) not in self._variables and info.owner in holders:
                yield info.variable
        for layer in shared:
            yield from (x for x in compat.held_metrics(layer) if id(x) not in self._variables)
        inner = dict.fromkeys(x for holder in holders for x in compat.children(holder))
        yield from (x for x in inner if x not in shared and (x.weights or not x.built))


class _WeightReader:
    """Reads the quantized model's variables as the float model's code expects them.

    Kernels are rounded. Weights that equalization multiplied by `factors` are divided by them
    again.
    """

    def __init__(self, q: compat.Model, factors: Mapping[int, np.ndarray]) -> None:
        self._factors = factors
        self._rounders = {
            id(layer.stored_kernel): layer
            for layer in compat.layer_tree(q)
            if isinstance(layer, QuantizedLinear) and layer.stored_kernel is not None
        }

    @contextmanager
    def in_place_of_variables(self, layer: compat.Layer) -> Iterator[None]:
        """Temporarily replace such variables, in the attributes of `layer`, by the tensors read."""
        holders: list[Any] = [vars(x) for x in compat.layers_in(layer)]
        keys = {*self._rounders, *self._factors}
        found = [(held, name, x) for held in holders for name, x in held.items() if id(x) in keys]
        with ExitStack() as undo:
            for held, name, variable in found:
                undo.callback(held.update, {name: variable})
                held[name] = self._read(variable)
            yield

    def _read(self, variable: compat.Variable) -> tf.Tensor:
        rounder, factors = self._rounders.get(id(variable)), self._factors.get(id(variable))
        values = rounder.rounded_kernel() if rounder else tf.convert_to_tensor(variable)
        return values if factors is None else tf.math.divide_no_nan(values, factors)


def _tied_call(layer: compat.Layer, read: _WeightReader) -> Callable:
    """Make the `call` of a tied copy, which also notes that no activation range saw this call."""
    call = layer.call
    # tf_keras converts a user's `call`, and would now find only the hook.
    is_converted = not compat.is_keras3(compat.keras_of(layer)) and not compat.is_stock(layer)

    def tied(*args: Any, **kwargs: Any) -> Any:
        note(ModelCall(layer, args[0] if args else None, moves_ranges=False))
        with read.in_place_of_variables(layer):
            return (compat.with_autograph(call) if is_converted else call)(*args, **kwargs)

    return compat.without_autograph(tied, call)
