"""Reading a model of either Keras: its layers, weights, inputs, outputs and calls.

Keras keeps most of this under private names, which differ between the two. Nothing here changes the
model.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kqat.core.compat.kerases import Layer, Model, Variable, is_keras3, is_layer, keras_of


def layer_tree(layer: Layer) -> list[Layer]:
    """Return the layer itself, and then every layer inside it at any depth, each once.

    Keras 3's bare operations, such as `x + y` in a functional model, are included. Use `layers_in`
    where weights or a dtype policy are needed.
    """
    if not is_layer(layer):
        return [layer]
    layers = list(layer._flatten_layers())
    graphs = [graph for graph in layers if isinstance(graph, keras.Function)]
    operations = [operation for graph in graphs for operation in graph.operations]
    return list({id(inner): inner for inner in layers + operations}.values())


def layers_in(layer: Layer) -> list[Layer]:
    """Return the layer and every layer inside it, as `layer_tree` does, but no bare operation."""
    return [inner for inner in layer_tree(layer) if is_layer(inner)]


def children(layer: Layer) -> list[Layer]:
    """Return the layers that `layer` holds directly."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def added_losses(layer: Layer) -> list[tf.Tensor]:
    """Return the losses that calls of this layer have added, without those of its inner layers."""
    return list(layer._get_own_losses() if is_keras3(keras_of(layer)) else layer._eager_losses)


class WeightInfo(NamedTuple):
    """A variable, the layer that holds it, and how it is trained.

    Attributes:
        variable: The variable.
        owner: The layer that holds it directly.
        name: Its short name, such as "kernel".
        learnable: Whether it is trained whenever its layer is not frozen.
        frozen: Whether it is missing from the model's trainable weights at present.
        regularizer: Its regularizer, or None.
        constraint: Its constraint, or None.
    """

    variable: Variable
    owner: Layer
    name: str
    learnable: bool
    frozen: bool
    regularizer: Any
    constraint: Any


def _legacy_regularizer(loss: Callable[[], Any]) -> tuple[Variable, Any] | None:
    """Return the (variable, regularizer) behind a tf_keras loss function, or None for other losses.

    tf_keras keeps a weight's regularizer only inside the closure that computes its loss.
    """
    inner = loss.args[0] if isinstance(loss, functools.partial) and loss.args else None
    if isinstance(inner, functools.partial) and inner.func.__name__ == "_loss_for_variable":
        return inner.args[0], inspect.getclosurevars(inner.func).nonlocals["regularizer"]
    return None


def describe_weights(model: Model | None) -> Iterator[WeightInfo]:
    """Describe each variable in a model or layer, at any depth. Any other value yields nothing."""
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
        # tf_keras lists a lookup's table among the weights, as an object with no values.
        for variable in (x for x in (*learnable, *fixed) if hasattr(x, "constraint")):
            learns = any(variable is other for other in learnable)
            yield WeightInfo(
                variable,
                layer,
                name=variable.name.split("/")[-1].split(":")[0],
                learnable=id(variable) in trained or (learns and not layer.trainable),
                frozen=id(variable) not in trained,
                regularizer=regularizers.get(id(variable)),
                constraint=variable.constraint,
            )


def path_of(variable: Variable) -> str:
    """Return the variable's name behind those of its layers, such as "dense/kernel"."""
    return variable.path if isinstance(variable, keras.Variable) else variable.name.split(":")[0]


def held_metrics(layer: Layer) -> list[Any]:
    """Return the layer's own list of the metrics that it holds directly. Appending adds one."""
    return layer._metrics if is_layer(layer) else []


def handles(variable: Variable) -> list[tf.Tensor]:
    """Return the resource handles by which a graph may read the variable, one for each replica."""
    backing = variable._value if isinstance(variable, keras.Variable) else variable
    return [copy.handle for copy in replica_copies(backing)]


def replica_copies(variable: tf.Variable) -> list[tf.Variable]:
    """Return a distributed variable's copy on each replica, or else just the variable itself."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return list(variable.values) if is_distributed else [variable]


def deferred_losses(layer: Layer) -> list[Callable[[], Any]]:
    """Return the functions given to this layer's `add_loss`, which only tf_keras allows.

    Weight regularizers, which tf_keras keeps in the same list, are left out.
    """
    if is_keras3(keras_of(layer)):
        return []
    return [loss for loss in layer._callable_losses if not _legacy_regularizer(loss)]


def depthwise_kernel(layer: Layer) -> Variable:
    """Return a convolution's `depthwise_kernel` if it has one, and otherwise its `kernel`.

    Keras 3's depthwise layers call theirs just `kernel`.
    """
    return layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel


class GraphIO(NamedTuple):
    """A functional model's symbolic inputs and outputs, nested as its caller sees them."""

    inputs: Any
    outputs: Any


def graph_io(model: Model) -> GraphIO | None:
    """Return a model's symbolic inputs and outputs, nested as its caller sees them.

    Returns None for a model that has no graph: a subclassed one, or a Sequential with no input.
    """
    graph = _graph_of(model)
    if graph is None:
        return None
    if is_keras3(keras_of(model)):
        return GraphIO(untracked(graph._inputs_struct), untracked(graph._outputs_struct))
    return GraphIO(untracked(graph._nested_inputs), untracked(graph._nested_outputs))


def _graph_of(model: Model) -> Model | None:
    """Return the functional model that holds the graph: the model, or a Sequential's inner one."""
    if not is_keras3(keras_of(model)):
        return model if model._is_graph_network or model.inputs else None
    if isinstance(model, keras.Function):
        return model
    return model._functional if isinstance(model, keras.Sequential) else None


def untracked(structure: Any) -> Any:
    """Rebuild a nested value with plain lists, tuples and dicts, not Keras's tracked ones."""
    if isinstance(structure, dict):
        return {key: untracked(value) for key, value in structure.items()}
    if isinstance(structure, list):
        return [untracked(value) for value in structure]
    if isinstance(structure, tuple):
        return tuple(untracked(value) for value in structure)
    return structure


def producer(tensor: Any) -> Layer:
    """Return the layer or operation that gave a symbolic Keras tensor."""
    return tensor._keras_history[0]


def output_names(model: Model) -> list[str]:
    """Return the name of each output of a functional model, in flat order."""
    names = None if is_keras3(keras_of(model)) else model.output_names
    return list(names or [producer(y).name for y in model.outputs])


def objectives(model: Model) -> tuple[Any, Any]:
    """Return the `loss` and `metrics` arguments that the model was compiled with."""
    holder = model._compile_metrics if is_keras3(keras_of(model)) else model.compiled_metrics
    return untracked(model.loss), None if holder is None else untracked(holder._user_metrics)


class KerasCall(NamedTuple):
    """One call of a layer in a functional model. `inputs` and `outputs` are flat and symbolic."""

    layer: Layer
    inputs: list[Any]
    outputs: list[Any]
    kwargs: dict[str, Any]
    argument: Any  # the call's first argument, nested as it was given


def layer_calls(model: Model) -> Iterator[KerasCall]:
    """Yield a functional model's layer calls, each after those that it reads from.

    Input layers are left out, and a nested model counts as one call.
    """
    keras3 = is_keras3(keras_of(model))
    graph: Any = _graph_of(model)
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if not node.is_input:
                args = node.arguments.args if keras3 else node.call_args
                kwargs = node.arguments.kwargs if keras3 else node.call_kwargs
                yield KerasCall(
                    node.operation if keras3 else node.layer,
                    list(node.input_tensors if keras3 else node.keras_inputs),
                    tf.nest.flatten(node.outputs),
                    kwargs,
                    untracked(args[0] if args else kwargs.get("inputs")),
                )
