"""The states that recurrent layers keep between calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from kqat.core.compat.kerases import Layer, Model, Variable, is_keras3, is_model, keras_of
from kqat.core.compat.reading import parts, producer


def kept_states(model: Model) -> list[Variable]:
    layers = (x for x in parts(model) if not is_model(x) and getattr(x, "stateful", False))
    states = (state for layer in layers for state in tf.nest.flatten(getattr(layer, "states", [])))
    return [state for state in states if hasattr(state, "assign")]


def first_states(layer: Any) -> list[tf.Tensor]:
    """The states with which a stateful layer of Keras's was built."""
    kept = tf.nest.flatten(layer.states)
    if hasattr(layer.cell, "filters"):  # a ConvLSTM's are zeros, of a shape that its input gives
        return [tf.zeros(state.shape) for state in kept]
    batch = kept[0].shape[0]
    argument = batch if is_keras3(keras_of(layer)) else tf.zeros((batch, batch))
    return tf.nest.flatten(layer.get_initial_state(argument))


def connected_layers(layer: Any) -> list[Layer]:
    """The layers of the functional graph that this one was called in, itself included."""
    found, pending = {id(layer): layer}, [layer]
    while pending:
        current = pending.pop()
        if isinstance(current, keras_of(current).layers.InputLayer):
            continue  # other models may have been built on it
        for node in (*current._inbound_nodes, *current._outbound_nodes):
            ends = tf.nest.flatten([node.input_tensors, node.outputs])
            for other in (producer(x) for x in ends if hasattr(x, "_keras_history")):
                if id(other) not in found:
                    found[id(other)] = other
                    pending.append(other)
    return list(found.values())


def run_for_inference(model: Model, inputs: Any) -> Any:
    """tf_keras's ConvLSTM keeps an eager call's dropout masks, which fit no other batch size."""
    cells = [x for x in parts(model) if hasattr(x, "reset_recurrent_dropout_mask")]

    def forget() -> None:
        for cell in cells:
            cell.reset_dropout_mask()
            cell.reset_recurrent_dropout_mask()

    forget()
    try:
        return model(inputs, training=False)
    finally:
        forget()


@contextmanager
def from_zero_states(model: Model) -> Iterator[None]:
    """Start the states at zero, or at a cell's own initial state, and put them back afterwards."""
    states = kept_states(model)
    before = [state.numpy() for state in states]
    try:
        for state in states:
            state.assign(tf.zeros(state.shape, state.dtype))
        for layer in parts(model):
            if hasattr(layer, "cell") and getattr(layer, "stateful", False):
                own = [x for x in tf.nest.flatten(layer.states) if hasattr(x, "assign")]
                for state, first in zip(own, first_states(layer) if own else (), strict=True):
                    state.assign(tf.cast(first, state.dtype))
        yield
    finally:
        for state, values in zip(states, before, strict=True):
            state.assign(values)
