"""What a model of either Keras holds: its layers, weights, ends and calls."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kqat.core.compat.kerases import Layer, Model, Variable, is_keras3, is_layer, keras_of


def parts(layer: Layer) -> list[Layer]:
    """The layer and everything callable inside it, Keras 3's bare operations included."""
    if not is_layer(layer):
        return [layer]
    layers = list(layer._flatten_layers())
    graphs = [graph for graph in layers if isinstance(graph, keras.Function)]
    operations = [operation for graph in graphs for operation in graph.operations]
    return list({id(part): part for part in layers + operations}.values())


def children(layer: Layer) -> list[Layer]:
    """The layers that this very layer holds."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def added_losses(layer: Layer) -> list[tf.Tensor]:
    """The losses that calls of this very layer have added."""
    if not is_layer(layer):
        return []
    return list(layer._get_own_losses() if is_keras3(keras_of(layer)) else layer._eager_losses)


class WeightFacts(NamedTuple):
    """A variable, the layer that holds it, and how it is trained."""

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


def weight_facts(model: Model | None) -> Iterator[WeightFacts]:
    """Those of each variable in a model or layer. Anything else has none."""
    if model is None or not is_layer(model):
        return
    trained = {id(variable) for variable in model.trainable_weights}
    for layer in model._flatten_layers():
        if is_keras3(keras_of(layer)):
            learnable, fixed = layer._trainable_variables, layer._non_trainable_variables
            regularizers = {id(v): v.regularizer for v in learnable}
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
                constraint=variable.constraint,
            )


def path_of(variable: Variable) -> str:
    """The variable's name, behind those of the layers in which it was made."""
    return variable.path if isinstance(variable, keras.Variable) else variable.name.split(":")[0]


def held_metrics(layer: Layer) -> list[Any]:
    """The list of the metrics that this very layer reports. Appending to it adds one."""
    return layer._metrics if is_layer(layer) else []


def handles(variable: Variable) -> list[tf.Tensor]:
    """The resources by which a traced graph may read the variable, one a replica."""
    backing = variable._value if isinstance(variable, keras.Variable) else variable
    return [copy.handle for copy in replica_copies(backing)]


def replica_copies(variable: tf.Variable) -> list[tf.Variable]:
    """A distributed variable's copy on each replica. Any other is its own only copy."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return list(variable.values) if is_distributed else [variable]


def deferred_losses(layer: Layer) -> list[Callable[[], Any]]:
    """What tf_keras's `add_loss(lambda: ...)` registered on this very layer."""
    if is_keras3(keras_of(layer)):
        return []
    return [loss for loss in layer._callable_losses if not _legacy_regularizer(loss)]


def depthwise_kernel(layer: Layer) -> Variable:
    """A convolution's first kernel. Keras 3's depthwise layers call theirs just `kernel`."""
    return layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel


class Ends(NamedTuple):
    """A functional model's symbolic inputs and outputs, nested as its caller sees them."""

    inputs: Any
    outputs: Any


def ends(model: Model) -> Ends | None:
    """None for a model that has no graph: a subclassed one, or a Sequential with no input."""
    graph = _graph_of(model)
    if graph is None:
        return None
    if is_keras3(keras_of(model)):
        return Ends(untracked(graph._inputs_struct), untracked(graph._outputs_struct))
    return Ends(untracked(graph._nested_inputs), untracked(graph._nested_outputs))


def _graph_of(model: Model) -> Model | None:
    """The functional model that holds the graph: the model itself, or a Sequential's inner one."""
    if not is_keras3(keras_of(model)):
        return model if model._is_graph_network or model.inputs else None
    if isinstance(model, keras.Function):
        return model
    return model._functional if isinstance(model, keras.Sequential) else None


def untracked(structure: Any) -> Any:
    """The same nesting, without Keras's tracking containers."""
    if isinstance(structure, dict):
        return {key: untracked(value) for key, value in structure.items()}
    if isinstance(structure, list):
        return [untracked(value) for value in structure]
    if isinstance(structure, tuple):
        return tuple(untracked(value) for value in structure)
    return structure


def producer(tensor: Any) -> Layer:
    """The layer that gave a symbolic tensor."""
    return tensor._keras_history[0]


def output_names(model: Model) -> list[str]:
    names = None if is_keras3(keras_of(model)) else model.output_names
    return list(names or [producer(y).name for y in model.outputs])


def objectives(model: Model) -> tuple[Any, Any]:
    """The loss and the metrics that the model was compiled with."""
    holder = model._compile_metrics if is_keras3(keras_of(model)) else model.compiled_metrics
    return untracked(model.loss), None if holder is None else untracked(holder._user_metrics)


class KerasCall(NamedTuple):
    """One call of a layer in a functional model, with its symbolic tensors in the flat order."""

    layer: Layer
    inputs: list[Any]
    outputs: list[Any]
    kwargs: dict[str, Any]
    argument: Any  # the first, nested as it was given


def layer_calls(model: Model) -> Iterator[KerasCall]:
    """A functional model's calls in an order in which they can run."""
    new = is_keras3(keras_of(model))
    graph: Any = _graph_of(model)
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if not node.is_input:
                args = node.arguments.args if new else node.call_args
                kwargs = node.arguments.kwargs if new else node.call_kwargs
                yield KerasCall(
                    node.operation if new else node.layer,
                    list(node.input_tensors if new else node.keras_inputs),
                    tf.nest.flatten(node.outputs),
                    kwargs,
                    untracked(args[0] if args else kwargs.get("inputs")),
                )
