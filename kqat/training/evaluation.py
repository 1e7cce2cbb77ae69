"""Top-1 and top-5 accuracy, counted in the same way for Keras models and exported files."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError

Predict = Callable[[np.ndarray], Any]  # from a batch of inputs to scores of shape (batch, classes)


def keras_predictor(model: Any) -> Predict:
    """Wrap a Keras model for `accuracy`, which takes an exported file's `predict` as it is.

    Args:
        model: A float or quantized model of either Keras.

    Returns:
        A function that runs the model in inference mode, and returns float32 scores.
    """
    return tf.function(
        lambda images: tf.cast(model(images, training=False), tf.float32), reduce_retracing=True
    )


def accuracy(
    predict: Predict, batches: tf.data.Dataset, classes: int | None = None
) -> dict[str, float]:
    """Measure a classifier's accuracy.

    Args:
        predict: Takes a batch of inputs, and returns scores of shape (batch, classes).
        batches: Pairs of inputs and class numbers.
        classes: The number of scores that the model must return. None accepts any number that
            covers the labels.

    Returns:
        "top1" and "top5" as fractions, and the number of "examples".

    Raises:
        KqatError: The scores do not fit the classes, or are NaN.
    """
    ranks = []
    for images, labels in batches.as_numpy_iterator():
        scores = np.asarray(predict(images))
        if scores.ndim != 2 or labels.max() >= scores.shape[1]:
            raise KqatError(
                f"The model's outputs have shape {scores.shape[1:]}, but the data has the label "
                f"{labels.max()}. Give data with the classes that the model was trained on."
            )
        if classes not in (None, scores.shape[1]):
            raise KqatError(
                f"The model has {scores.shape[1]} classes and the data names {classes}, so it is "
                "not known which is which. Give data with every class, or the model's --run."
            )
        if np.isnan(scores).any():
            raise KqatError("The model's outputs are NaN, so it has no accuracy. Train it again.")
        # int8 scores often tie. The lower class wins, as with argmax on a device; Keras's top-k
        # metric would count every tie as right.
        order = np.argsort(-scores, axis=1, kind="stable")
        ranks.append(np.argmax(order == labels[:, None], axis=1))
    rank = np.concatenate(ranks)
    return {
        "top1": float(np.mean(rank < 1)),
        "top5": float(np.mean(rank < 5)),
        "examples": len(rank),
    }
