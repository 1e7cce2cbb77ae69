"""Comparing what a quantized model would learn from a batch with what its float model would."""

import numpy as np
import tensorflow as tf

import kqat
from kqat.core import compat


def wavy(outputs):
    """A loss in which every output value has a weight of its own."""
    flat = tf.concat([tf.reshape(tf.cast(y, "float32"), [-1]) for y in tf.nest.flatten(outputs)], 0)
    return tf.reduce_mean(flat * (1 + tf.sin(tf.range(tf.size(flat), dtype="float32") * 1.7)))


def loss_and_gradients(model, x, loss=wavy, training=True, xla=False):
    """The gradients are by each weight's first values, which `quantize_model` copies."""
    x = tf.nest.map_structure(tf.constant, x)
    inputs = [tensor for tensor in tf.nest.flatten(x) if tensor.dtype.is_floating]
    weights = [w for w in model.trainable_weights if "log_stretch" not in w.name]

    def step(x):
        watched = [tensor for tensor in tf.nest.flatten(x) if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            value = tf.reduce_mean(loss(model(x, training=training))) + sum(model.losses)
        sources = [*watched, *map(compat.as_tf_variable, weights)]
        gradients = tape.gradient(value, sources, unconnected_gradients="zero")
        return value, [tf.convert_to_tensor(gradient) for gradient in gradients]

    value, gradients = (tf.function(step, jit_compile=True, autograph=False) if xla else step)(x)
    keys = [f"input {i}" for i in range(len(inputs))] + [w.numpy().tobytes() for w in weights]
    assert len(set(keys)) == len(keys), "two weights are equal: disturb the model"
    return float(value), {key: np.ravel(g) for key, g in zip(keys, gradients, strict=True)}


def assert_learns_alike(model, q, x, loss=wavy, share=0.1, training=True, xla=False):
    """The loss and every gradient are within `share` of float's. `training` is for float."""
    expected_loss, expected = loss_and_gradients(model, x, loss, training)
    actual_loss, actual = loss_and_gradients(q, x, loss, training or not is_random(model), xla)
    assert actual.keys() == expected.keys()
    assert abs(actual_loss - expected_loss) <= share / 3 * (abs(expected_loss) + 0.3)
    # Some gradients are all but zero, such as that of a bias before a live BN.
    largest = max(np.linalg.norm(gradient) for gradient in expected.values())
    for key, gradient in expected.items():
        error = np.linalg.norm(actual[key] - gradient)
        assert error <= share * (np.linalg.norm(gradient) + 0.01 * largest), (
            error,
            np.linalg.norm(gradient),
        )


def is_random(model):
    names = (type(layer).__name__ for layer in compat.layer_tree(model))
    return any(word in name for name in names for word in ("Dropout", "Random", "Noise"))


def ranged_by(x, model, **scheme):
    """The quantized model, with ranges that hold all that a training step on `x` gives."""
    q = kqat.quantize_model(model, **scheme)
    if is_random(model):
        kqat.calibrate(q, x, "minmax")
    else:
        q(x, training=True)
    return with_headroom(q)


def with_headroom(q):
    """Widen every range. A value that rounding pushes past an end would lose its gradient."""
    for grid in compat.layer_tree(q):
        if isinstance(grid, kqat.layers.ActivationGrid) and not grid.is_pinned:
            state = next(w for w in grid.weights if "range_state" in w.name)
            state.assign(state * np.float32([1.1, 1.1, *[1] * (state.shape[0] - 2)]))
    return q
