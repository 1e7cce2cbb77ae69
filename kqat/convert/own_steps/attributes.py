"""The float model's layers and attributes, as the quantized model's own steps must find them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from kqat import compat
from kqat.errors import KqatError
from kqat.layers.base import Mode
from kqat.layers.kept import QuantizedPart
from kqat.layers.linear import QuantizedLinear
from kqat.model import feeding
from kqat.model.quantized_model import ModelCall, note
from kqat.model.replay import Replay


class Counterparts:
    """Copies of all that a float model holds, in which `q`'s variables replace their originals.

    A layer that was quantized apart becomes that quantized model. Any other layer with variables
    of `q` becomes a *tied* copy: it runs its own code on them, with its kernels rounded.

    Args:
        model: The float model.
        q: The quantized model.
        variables: By the id of each float variable or metric that `q` has a copy of, that copy.

    Attributes:
        copier: Gives the counterpart of any value.
        tied: The tied copies.
        extras: The layers, variables and metrics that have no place in `q`'s graph.
    """

    def __init__(self, model: compat.Model, q: compat.Model, variables: Mapping[int, Any]) -> None:
        self._variables = variables
        layers = [x for x in compat.parts(model)[1:] if compat.is_layer(x)]
        shared = [x for x in layers if any(id(weight) in variables for weight in x.weights)]
        apart = {x: part for x in shared if (part := self._part_for(x, q)) is not None}
        given = {**variables, id(model): q}
        self.copier = compat.Copier(model, given | {id(x): part for x, part in apart.items()})
        self.tied = [self.copier(layer) for layer in shared if layer not in apart]
        self.extras = list(map(self.copier, self._outside_graph(model, shared)))

        rounders = {
            id(layer.stored_kernel): layer
            for layer in compat.parts(q)
            if isinstance(layer, QuantizedLinear) and layer.stored_kernel is not None
        }
        is_same = _is_same_function(model, q, variables)
        copies = list(self.tied)
        for layer, part in apart.items():
            copies.append(compat.Copier(model, given)(layer))
            part.stand_for(copies[-1])
        ours = set(map(id, compat.parts(q)))
        inside = (x for copy in copies for x in compat.parts(copy) if compat.is_layer(x))
        for copy in dict.fromkeys(x for x in inside if id(x) not in ours):
            if {id(weight) for weight in copy.weights} & set(map(id, variables.values())):
                compat.set_dtype_policy(copy, "float32")  # `q`'s variables are never cast
                vars(copy)["call"] = _tied_call(copy, rounders, is_same)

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


def _tied_call(layer: compat.Layer, rounders: Mapping[int, Any], is_same: bool) -> Callable:
    call = layer.call
    # tf_keras converts a user's `call`, and would now find only the hook.
    is_converted = not compat.is_keras3(compat.keras_of(layer)) and not compat.is_stock(layer)

    def tied(*args: Any, **kwargs: Any) -> Any:
        if not is_same:
            raise KqatError(
                f"Layer '{layer.name}' cannot be called alone: kqat rescaled the model's weights "
                "to keep its answers. Quantize with kqat.quantize_model(model, bits=(8, 16)), "
                "which leaves the weights as they are."
            )
        note(ModelCall(layer, args[0] if args else None, moves_ranges=False))
        with _rounded(layer, rounders):
            return (compat.with_autograph(call) if is_converted else call)(*args, **kwargs)

    return compat.unconverted(tied, call)


@contextmanager
def _rounded(layer: compat.Layer, rounders: Mapping[int, Any]) -> Iterator[None]:
    """For a while, the attributes that hold kernels hold them as `q` rounds them."""
    holders: list[Any] = [vars(x) for x in compat.parts(layer) if compat.is_layer(x)]
    found = [(held, name, x) for held in holders for name, x in held.items() if id(x) in rounders]
    try:
        for held, name, kernel in found:
            held[name] = rounders[id(kernel)].rounded_kernel()
        yield
    finally:
        for held, name, kernel in found:
            held[name] = kernel


def _is_same_function(model: compat.Model, q: compat.Model, variables: Mapping[int, Any]) -> bool:
    """Whether the float model's code computes `q`'s function from `q`'s variables."""
    weights = [x for x in model.weights if id(x) in variables]
    if all(np.array_equal(x.numpy(), variables[id(x)].numpy()) for x in weights):
        return True
    ports = feeding.model_ports(q)[0]
    batch = next(feeding.trial_batches(ports, None, ports[0].shape[0] or 2))
    inputs = tf.nest.pack_sequence_as(compat.ends(q).inputs, batch)  # type: ignore[union-attr]
    # Only the weights are shared, so that no state or metric of `q` moves.
    twin = compat.Copier(model, {id(x): variables[id(x)] for x in weights})(model)
    try:
        with compat.in_float32(twin):
            found = tf.nest.flatten(
                twin(tf.nest.map_structure(tf.constant, inputs), training=False)
            )
        expected = Replay(q).run(batch, Mode.FLOAT)
    except (ValueError, tf.errors.OpError):  # the made-up size does not fit
        return False
    norm = np.linalg.norm
    pairs = zip(map(np.float32, expected), map(np.float32, found), strict=True)
    return all(norm(a - b) <= 5e-3 * norm(a) for a, b in pairs)
