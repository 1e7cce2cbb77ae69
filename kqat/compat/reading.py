"""What a model of either Keras holds: its layers, weights, ends and calls."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kqat.compat.kerases import (
    Layer,
    Model,
    Variable,
    is_keras3,
    keras_of,
)


def parts(layer: Layer) -> list[Layer]:
    """The layer and everything callable inside it, Keras 3's bare operations included."""
    if not hasattr(layer, "_flatten_layers"):
        return [layer]
    layers = list(layer._flatten_layers())
    operations = [op for owner in layers for op in getattr(owner, "_operations", ())]
    return list({id(part): part for part in layers + operations}.values())


class WeightFacts(NamedTuple):
    variable: Variable
    owner: Layer
    name: str
    learnable: bool  # trained whenever its layer is not frozen
    frozen: bool
    regularizer: Any
    constraint: Any


def _legacy_regularizer(loss: Callable[[], Any]) -> tuple[Variable, Any] | None:
    """tf_keras keeps a weight's regularizer only inside the closure that computes its loss."""
    inner = loss.args[0] if isinstance(loss, functools.partial) and loss.args else None
    if isinstance(inner, functools.partial) and inner.func.__name__ == "_loss_for_variable":
        return inner.args[0], inspect.getclosurevars(inner.func).nonlocals["regularizer"]
    return None


def weight_facts(model: Model) -> Iterator[WeightFacts]:
    if not hasattr(model, "_flatten_layers"):  # None, or one of Keras 3's bare operations
        return
    trained = {id(variable) for variable in model.trainable_weights}
    for layer in model._flatten_layers():
        if is_keras3(keras_of(layer)):
            learnable, fixed = layer._trainable_variables, layer._non_trainable_variables
            regularizers = {id(v): getattr(v, "regularizer", None) for v in learnable}
        else:
            learnable, fixed = layer._trainable_weights, layer._non_trainable_weights
            found = filter(None, map(_legacy_regularizer, layer._callable_losses))
            regularizers = {id(variable): regularizer for variable, regularizer in found}
        for variable in (*learnable, *fixed):
            learns = any(variable is other for other in learnable)
            yield WeightFacts(
                variable,
                layer,
                name=variable.name.split("/")[-1].split(":")[0],
                learnable=id(variable) in trained or (learns and not layer.trainable),
                frozen=id(variable) not in trained,
                regularizer=regularizers.get(id(variable)),
                constraint=getattr(variable, "constraint", None),
            )


def handles(variable: Variable) -> list[tf.Tensor]:
    """The resources by which a traced graph may read the variable, one a replica."""
    backing = variable._value if isinstance(variable, keras.Variable) else variable
    return [copy.handle for copy in getattr(backing, "values", [backing])]


def deferred_losses(layer: Layer) -> list[Callable[[], Any]]:
    """What tf_keras's `add_loss(lambda: ...)` registered on this very layer."""
    losses = getattr(layer, "_callable_losses", ())
    return [loss for loss in losses if not _legacy_regularizer(loss)]


def depthwise_kernel(layer: Layer) -> Variable:
    return layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel


class Ends(NamedTuple):
    """A functional model's symbolic inputs and outputs, nested as its caller sees them."""

    inputs: Any
    outputs: Any


def ends(model: Model) -> Ends | None:
    """None for a model that has no graph: a subclassed one, or a Sequential with no input."""
    if is_keras3(keras_of(model)):
        graph = getattr(model, "_functional", None) or model
        if not hasattr(graph, "_inputs_struct"):
            return None
        return Ends(plain(graph._inputs_struct), plain(graph._outputs_struct))
    if not getattr(model, "_is_graph_network", False) and not model.inputs:
        return None
    return Ends(plain(model._nested_inputs), plain(model._nested_outputs))


def plain(structure: Any) -> Any:
    """The same nesting, without Keras's tracking containers."""
    if isinstance(structure, dict):
        return {key: plain(value) for key, value in structure.items()}
    if isinstance(structure, list):
        return [plain(value) for value in structure]
    if isinstance(structure, tuple):
        return tuple(plain(value) for value in structure)
    return structure


def producer(tensor: Any) -> Layer:
    return tensor._keras_history[0]


def output_names(model: Model) -> list[str]:
    names = None if is_keras3(keras_of(model)) else model.output_names
    return list(names or [producer(y).name for y in model.outputs])


def objectives(model: Model) -> tuple[Any, Any]:
    """The loss and the metrics that the model was compiled with."""
    holder = model._compile_metrics if is_keras3(keras_of(model)) else model.compiled_metrics
    return plain(model.loss), plain(getattr(holder, "_user_metrics", None))


class LayerCall(NamedTuple):
    layer: Layer
    inputs: list[Any]
    outputs: list[Any]
    kwargs: dict[str, Any]
    argument: Any  # the first, nested as it was given


def layer_calls(model: Model) -> Iterator[LayerCall]:
    """A functional model's calls in an order in which they can run."""
    new = is_keras3(keras_of(model))
    graph = getattr(model, "_functional", None) or model
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if not node.is_input:
                args = node.arguments.args if new else node.call_args
                kwargs = node.arguments.kwargs if new else node.call_kwargs
                yield LayerCall(
                    node.operation if new else node.layer,
                    list(node.input_tensors if new else node.keras_inputs),
                    tf.nest.flatten(node.outputs),
                    kwargs,
                    plain(args[0] if args else kwargs.get("inputs")),
                )
