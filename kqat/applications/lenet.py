"""Two small networks for digit-sized images, both with batch normalization added.

Source: LeCun, Bottou, Bengio and Haffner, 1998, "Gradient-Based Learning Applied to Document
Recognition".
"""

from typing import Any

import tensorflow as tf

from kqat.applications.arguments import ImageShape, check_arguments, load_keras_weights
from kqat.core import KqatError, PathLike


def LeNet5(
    input_shape: ImageShape = (32, 32, 1), classes: int = 10, weights: PathLike | None = None
) -> Any:
    """A float LeNet5 that returns logits.

    Args:
        input_shape: Height, width and channels.
        classes: The number of outputs.
        weights: A Keras weights file, or None for random ones.

    Returns:
        A functional model of `tf.keras`.
    """
    if weights == "imagenet":
        raise KqatError("LeNet5 has no ImageNet weights. Use ResNet50 or MobileNetV2 for those.")
    check_arguments("LeNet5", input_shape, classes, weights, smallest=16)
    if None in input_shape:
        raise KqatError(f"LeNet5 flattens its features: give a fixed size, not {input_shape}.")

    layers = tf.keras.layers
    images = tf.keras.Input(input_shape, name="images")
    x = layers.Conv2D(6, 5, use_bias=False, name="conv1")(images)
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="bn1")(x)
    x = layers.ReLU(name="relu1")(x)
    x = layers.MaxPooling2D(2, name="pool1")(x)
    x = layers.Conv2D(16, 5, activation="relu", name="conv2")(x)
    x = layers.MaxPooling2D(2, name="pool2")(x)
    x = layers.Flatten(name="flatten")(x)
    x = layers.Dense(120, activation="relu", name="dense1")(x)
    x = layers.Dense(84, activation="relu", name="dense2")(x)
    model = tf.keras.Model(images, layers.Dense(classes, name="logits")(x), name="lenet5")
    if weights is not None:
        load_keras_weights(model, weights)
    return model


def lenet_prelu(input_shape: tuple[int, int, int], classes: int, weights: str | None) -> Any:
    """The network of `kqat train --model lenet-prelu`, which returns probabilities.

    Each layer has a different activation, so that one short run exercises ReLU, PReLU, leaky
    ReLU, sigmoid and softmax.

    Args:
        input_shape: Height, width and channels.
        classes: The number of outputs.
        weights: Must be None. It is here so that every network is built by the same call.

    Returns:
        A functional model of `tf.keras`.
    """
    if weights:
        raise KqatError("lenet-prelu takes no --weights. Give a saved .keras file as --model.")
    layers = tf.keras.layers
    slope = tf.keras.initializers.Constant(0.25)
    x = images = tf.keras.Input(input_shape, name="images")
    for layer in (
        layers.Conv2D(6, 3, padding="same", use_bias=False, name="conv1"),
        layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="bn1"),
        layers.ReLU(name="relu"),
        layers.MaxPooling2D(2, name="pool1"),
        layers.Conv2D(16, 5, name="conv2"),
        layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="bn2"),
        layers.PReLU(alpha_initializer=slope, shared_axes=[1, 2, 3], name="prelu"),
        layers.MaxPooling2D(2, name="pool2"),
        layers.Flatten(name="flatten"),
        layers.Dense(120, name="dense1"),
        layers.LeakyReLU(0.01, name="leaky_relu"),
        layers.Dense(84, activation="sigmoid", name="dense2"),
        layers.Dense(classes, name="dense3"),
        layers.Softmax(name="softmax"),
    ):
        x = layer(x)
    return tf.keras.Model(images, x, name="lenet_prelu")
