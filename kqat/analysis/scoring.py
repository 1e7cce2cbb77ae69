"""Computes Keras's losses and metrics for predictions that were made outside Keras.

A file's `evaluate` and kqat's callback for `fit` use this, so that their figures compare with those
of `model.evaluate`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat

_BATCH_SIZE = 1024


def score(
    keras: Any,
    predictions: Mapping[str, np.ndarray],
    labels: Sequence[np.ndarray],
    loss: Any,
    metrics: Any,
) -> dict[str, float]:
    """Score predictions exactly as `model.evaluate` would.

    Args:
        keras: The Keras module that `loss` and `metrics` belong to.
        predictions: For each output's name, its values with the examples on the first axis.
        labels: An array for each output, in the same order.
        loss: As for `model.compile`. With None, no loss is reported.
        metrics: As for `model.compile`.

    Returns:
        The loss and the metrics, by the names that Keras gives them.
    """
    names = [name.replace("/", "_") for name in predictions]
    inputs = [keras.Input(y.shape[1:], dtype=y.dtype.name) for y in predictions.values()]
    copiers = [keras.layers.Identity(name=name, dtype="float32") for name in names]
    outputs = [layer(x) for layer, x in zip(copiers, inputs, strict=True)]

    def bare(items: Sequence[Any]) -> Any:
        return items[0] if len(items) == 1 else list(items)

    # A model that only passes the predictions on lets Keras pick the kind of "accuracy".
    model = keras.Model(bare(inputs), bare(outputs))
    metrics = list(metrics) if isinstance(metrics, tuple) else metrics
    if not compat.is_keras3(compat.keras_of(model)) and metrics == ["accuracy"] * len(names):
        metrics = ["accuracy"]  # tf_keras gives a flat list to every output
    model.compile("sgd", _no_loss if loss is None else loss, metrics=metrics, run_eagerly=True)
    arrays = bare(list(predictions.values())), bare(labels)
    results = model.evaluate(*arrays, batch_size=_BATCH_SIZE, verbose=0, return_dict=True)
    return {k: float(v) for k, v in results.items() if loss is not None or not k.endswith("loss")}


def _no_loss(labels: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    return tf.zeros(tf.shape(predictions)[:1])
