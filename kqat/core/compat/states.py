"""The states that stateful recurrent layers keep between calls.

kqat runs the user's model to compare with it. Such a run must start from known states, and must
leave the states as it found them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from kqat.core.compat.kerases import Layer, Model, Variable, is_keras3, is_model, keras_of
from kqat.core.compat.reading import layer_tree, producer


def kept_states(model: Model) -> list[Variable]:
    """Return the state variables of all the stateful layers in a model."""
    layers = (x for x in layer_tree(model) if not is_model(x) and getattr(x, "stateful", False))
    states = (state for layer in layers for state in tf.nest.flatten(getattr(layer, "states", [])))
    return [state for state in states if hasattr(state, "assign")]


def first_states(layer: Any) -> list[tf.Tensor]:
    """Return, as a flat list, the states that a stateful recurrent layer was built with."""
    kept = tf.nest.flatten(layer.states)
    if hasattr(layer.cell, "filters"):  # a ConvLSTM's are zeros, of a shape that its input gives
        return [tf.zeros(state.shape) for state in kept]
    batch = kept[0].shape[0]
    argument = batch if is_keras3(keras_of(layer)) else tf.zeros((batch, batch))
    return tf.nest.flatten(layer.get_initial_state(argument))


def connected_layers(layer: Any) -> list[Layer]:
    """Return the layers of the functional graphs that `layer` was called in, itself included."""
    found, pending = {id(layer): layer}, [layer]
    while pending:
        current = pending.pop()
        if isinstance(current, keras_of(current).layers.InputLayer):
            continue  # other models may have been built on it
        for node in (*current._inbound_nodes, *current._outbound_nodes):
            tensors = tf.nest.flatten([node.input_tensors, node.outputs])
            for other in (producer(x) for x in tensors if hasattr(x, "_keras_history")):
                if id(other) not in found:
                    found[id(other)] = other
                    pending.append(other)
    return list(found.values())


def run_for_inference(model: Model, inputs: Any) -> Any:
    """Call the model on `inputs` with `training=False`, and return its outputs.

    Cached dropout masks are cleared before and after. tf_keras's ConvLSTM keeps those of an eager
    call, and they fit no other batch size.
    """
    cells = [x for x in layer_tree(model) if hasattr(x, "reset_recurrent_dropout_mask")]

    def reset_masks() -> None:
        for cell in cells:
            cell.reset_dropout_mask()
            cell.reset_recurrent_dropout_mask()

    reset_masks()
    try:
        return model(inputs, training=False)
    finally:
        reset_masks()


@contextmanager
def from_zero_states(model: Model) -> Iterator[None]:
    """Temporarily reset a model's states to zero, or to their cells' own initial values."""
    with ExitStack() as undo:
        for state in kept_states(model):
            undo.callback(state.assign, state.numpy())
            state.assign(tf.zeros(state.shape, state.dtype))
        for layer in layer_tree(model):
            if hasattr(layer, "cell") and getattr(layer, "stateful", False):
                own = [x for x in tf.nest.flatten(layer.states) if hasattr(x, "assign")]
                for state, first in zip(own, first_states(layer) if own else (), strict=True):
                    state.assign(tf.cast(first, state.dtype))
        yield
