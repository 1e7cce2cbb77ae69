"""ResNet50 v1.5, laid out as in timm and torchvision so that their weights fit.

In v1.5 a block's stride is on its 3x3 convolution. Padding is symmetric, as in PyTorch.

Source: He, Zhang, Ren and Sun, 2015, "Deep Residual Learning for Image Recognition",
arXiv:1512.03385.
"""

from typing import Any

import tensorflow as tf

from kqat.applications.arguments import ImageShape, check_arguments, load_keras_weights
from kqat.applications.timm_weights import download_resnet50, load_timm_weights
from kqat.core import PathLike, expanded

# For each stage, the channels of its 3x3 convolutions and its number of blocks.
_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


def ResNet50(
    input_shape: ImageShape = (224, 224, 3), classes: int = 1000, weights: PathLike | None = None
) -> Any:
    """A float ResNet50 v1.5 that returns logits. Its layers are named as timm's, with "_" for ".".

    Args:
        input_shape: Height, width and channels.
        classes: The number of outputs.
        weights: None for random ones, a Keras weights file, a timm `.safetensors` file, or
            "imagenet" for timm/resnet50.a1_in1k. The ImageNet weights expect RGB in 0..1,
            normalized with ImageNet's mean and standard deviation. With timm's weights, the head is
            new unless `classes` is the file's number of classes.

    Returns:
        A functional model of `tf.keras`.
    """
    check_arguments("ResNet50", input_shape, classes, weights, smallest=1)
    if weights == "imagenet":
        weights = download_resnet50()

    layers = tf.keras.layers
    images = tf.keras.Input(input_shape, name="images")
    x = _conv_bn(images, 64, 7, 2, "conv1", "bn1")
    x = layers.ReLU(name="relu1")(x)
    # After a ReLU, padding with zeros is as good as with minus infinity.
    x = layers.ZeroPadding2D(1, name="maxpool_pad")(x)
    x = layers.MaxPooling2D(3, 2, name="maxpool")(x)
    for stage, (width, blocks) in enumerate(_STAGES, start=1):
        for block in range(blocks):
            stride = 2 if block == 0 and stage > 1 else 1
            x = _bottleneck(x, width, stride, f"layer{stage}_{block}")
    x = layers.GlobalAveragePooling2D(name="avgpool")(x)
    head_start = tf.keras.initializers.RandomNormal(stddev=0.01)
    logits = layers.Dense(classes, kernel_initializer=head_start, name="fc")(x)
    model = tf.keras.Model(images, logits, name="resnet50")

    if weights is not None and str(weights).endswith(".safetensors"):
        load_timm_weights(model, str(expanded(weights)))
    elif weights is not None:
        load_keras_weights(model, weights)
    return model


def _bottleneck(x: Any, width: int, stride: int, name: str) -> Any:
    """One residual block: 1x1, 3x3 and 1x1 convolutions, which end in `4 * width` channels."""
    layers = tf.keras.layers
    shortcut = x
    if x.shape[-1] != 4 * width:
        shortcut = _conv_bn(x, 4 * width, 1, stride, f"{name}_downsample_0", f"{name}_downsample_1")
    x = _conv_bn(x, width, 1, 1, f"{name}_conv1", f"{name}_bn1")
    x = layers.ReLU(name=f"{name}_relu1")(x)
    x = _conv_bn(x, width, 3, stride, f"{name}_conv2", f"{name}_bn2")
    x = layers.ReLU(name=f"{name}_relu2")(x)
    # A block that starts as the identity lets the network train from scratch without warm-up.
    # The zero gamma is from Goyal et al., 2017, arXiv:1706.02677.
    x = _conv_bn(x, 4 * width, 1, 1, f"{name}_conv3", f"{name}_bn3", gamma="zeros")
    x = layers.Add(name=f"{name}_add")([shortcut, x])
    return layers.ReLU(name=f"{name}_relu3")(x)


def _conv_bn(
    x: Any, filters: int, size: int, stride: int, conv: str, bn: str, gamma: str = "ones"
) -> Any:
    """A convolution named `conv`, and a batch normalization named `bn` that starts at `gamma`."""
    layers = tf.keras.layers
    if stride > 1 and size > 1:
        # With a stride, "same" pads more on the right than on the left.
        x = layers.ZeroPadding2D(size // 2, name=f"{conv}_pad")(x)
    x = layers.Conv2D(
        filters,
        size,
        stride,
        padding="same" if stride == 1 else "valid",
        use_bias=False,
        kernel_initializer=tf.keras.initializers.VarianceScaling(2.0, "fan_out"),
        name=conv,
    )(x)
    norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, gamma_initializer=gamma, name=bn)
    return norm(x)
