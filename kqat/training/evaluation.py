"""Top-1 and top-5 accuracy, counted in one way for Keras models and .tflite files."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.errors import KqatError

Predict = Callable[[tf.Tensor], Any]


def keras_predictor(model: Any) -> Predict:
    return tf.function(
        lambda images: tf.cast(model(images, training=False), tf.float32), reduce_retracing=True
    )


def tflite_predictor(file: Any) -> Predict:
    return lambda images: file.predict(images.numpy())


def accuracy(
    predict: Predict, batches: tf.data.Dataset, classes: int | None = None
) -> dict[str, float]:
    """`classes`, if given, is the number of scores that the model must return."""
    ranks = []
    for images, batch_labels in batches:
        scores, labels = np.asarray(predict(images)), batch_labels.numpy()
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
