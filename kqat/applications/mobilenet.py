"""MobileNetV2 from `keras.applications`, with a head that returns logits.

Source: Sandler et al., 2018, "MobileNetV2: Inverted Residuals and Linear Bottlenecks",
arXiv:1801.04381.
"""

from typing import Any

import tensorflow as tf

from kqat.applications.arguments import ImageShape, check_arguments, load_keras_weights
from kqat.core import KqatError, PathLike


def MobileNetV2(
    input_shape: ImageShape = (224, 224, 3), classes: int = 1000, weights: PathLike | None = None
) -> Any:
    """A float MobileNetV2 that returns logits.

    Args:
        input_shape: Height, width and channels.
        classes: The number of outputs.
        weights: None for random ones, a Keras weights file, or "imagenet". The ImageNet weights
            expect pixels in -1..1, and get a new head unless `classes` is 1000.

    Returns:
        A functional model of `tf.keras`.
    """
    check_arguments("MobileNetV2", input_shape, classes, weights, smallest=32)
    pretrained = weights == "imagenet"
    keep_head = pretrained and classes == 1000  # the pretrained head has ImageNet's classes
    try:
        stock = tf.keras.applications.MobileNetV2(
            input_shape=tuple(input_shape),
            include_top=keep_head,
            weights="imagenet" if pretrained else None,
            pooling="avg",
            classifier_activation=None,
        )
    except Exception as error:  # Keras reports a failed download as a bare Exception
        if not pretrained:
            raise
        raise KqatError(
            f"Keras could not fetch MobileNetV2's ImageNet weights ({error}). Connect to the "
            "network, or give weights= the path of a Keras weights file."
        ) from error

    logits = stock.output
    if not keep_head:
        logits = tf.keras.layers.Dense(classes, name="logits")(logits)
    model = tf.keras.Model(stock.input, logits, name="mobilenetv2")
    for layer in model.layers:
        if isinstance(layer, tf.keras.layers.BatchNormalization):
            # With the stock 0.999, the statistics that get folded lag by thousands of steps.
            layer.momentum = 0.9
    if weights is not None and not pretrained:
        load_keras_weights(model, weights)
    return model
