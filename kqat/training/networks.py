"""The model that a run starts from, its dtype policy, and the preprocessing that goes with it.

`--model` names either one of `kqat.applications` or a saved `.keras` file.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import kqat
from kqat import applications
from kqat.applications.lenet import lenet_prelu
from kqat.core import KqatError, compat
from kqat.training import model_files, pixel_scale
from kqat.training.data import Split
from kqat.training.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, input_shape_of
from kqat.training.record import find_record
from kqat.training.settings import NETWORKS, Settings


@dataclass(frozen=True)
class _Network:
    """A network that `--model` can name, and the images that it expects.

    Attributes:
        build: Takes the input shape, the number of classes and `--weights`, and returns the model.
        sides: The least and the greatest side, in pixels, at which the data keeps its own size.
        usual_side: The side that any other data is resized to.
        channels: The number of channels. None takes the data's.
        imagenet_mean: The mean that its ImageNet weights expect, for pixels in 0..1.
        imagenet_std: The standard deviation that those weights expect.
    """

    build: Any
    sides: tuple[int, int]
    usual_side: int
    channels: int | None = None
    imagenet_mean: tuple[float, ...] = (0.0,)
    imagenet_std: tuple[float, ...] = (1.0,)


_NETWORKS = {
    "lenet5": _Network(applications.LeNet5, (16, 64), 32),
    "lenet-prelu": _Network(lenet_prelu, (16, 64), 28),
    "resnet50": _Network(applications.ResNet50, (1, 224), 224, 3, IMAGENET_MEAN, IMAGENET_STD),
    "mobilenetv2": _Network(applications.MobileNetV2, (1, 224), 224, 3, (0.5,), (0.5,)),
}


def starts_trained(settings: Settings) -> bool:
    """Whether the run starts from trained weights, and not from random ones."""
    return settings.weights is not None or settings.model.lower() not in NETWORKS


def starting_model(settings: Settings, images: Split, classes: int) -> tuple[Any, Preprocessing]:
    """Build or load the model that `--model` names, and choose its preprocessing.

    `images` is the training split. The model must return one score for each of `classes` classes.
    """
    if settings.model.lower() in NETWORKS:
        network = _NETWORKS[settings.model.lower()]
        preprocessing = _usual_preprocessing(network, settings, images).with_flags(settings)
        model = network.build(preprocessing.shape, classes, settings.weights)
    elif Path(settings.model).is_file():
        model = model_files.load_model(settings.model)
        record = find_record(Path(settings.model))
        known = record.preprocessing if record else None
        preprocessing = Preprocessing.for_model(input_shape_of(model), known, settings, images)
        # If the model does not show its scale either, the run trains it on pixels in 0..1.
        if not known and not settings.scales_pixels:
            inferred = pixel_scale.infer_scale(model, preprocessing.shape, images)
            preprocessing = inferred.preprocessing if inferred else preprocessing
    else:
        raise KqatError(
            f"--model '{settings.model}' is not a file. Give a .keras file, or one of "
            f"{', '.join(NETWORKS)}."
        )
    outputs = model(tf.zeros((1, *preprocessing.shape)), training=False)
    if not tf.is_tensor(outputs) or tuple(outputs.shape) != (1, classes):
        shapes = tf.nest.map_structure(lambda output: tuple(output.shape[1:]), outputs)
        raise KqatError(
            f"'{settings.model}' has outputs of shape {shapes}, but the data has {classes} "
            "classes. Give a model with one score a class, or set --classes."
        )
    return _with_precision(model, settings.precision), preprocessing


def _usual_preprocessing(network: _Network, settings: Settings, images: Split) -> Preprocessing:
    """A named network's preprocessing before any flag: that of its weights, or else the data's."""
    channels = network.channels or images.channels
    usual = (network.usual_side, network.usual_side, channels)
    if settings.weights == "imagenet" or str(settings.weights).endswith(".safetensors"):
        return Preprocessing(usual, mean=network.imagenet_mean, std=network.imagenet_std)
    if settings.weights and (record := find_record(Path(settings.weights))):
        return record.preprocessing
    least, most = network.sides
    if images.size is None or not all(least <= side <= most for side in images.size):
        return Preprocessing(usual)
    # The two large networks halve an image five times.
    height, width = (max(side, 32) if network.channels else side for side in images.size)
    return Preprocessing((height, width, channels))


def policies_of(model: Any) -> set[str]:
    """The names of the dtype policies, such as "mixed_float16", of the layers with weights."""
    layers = (layer for layer in compat.layer_tree(model) if getattr(layer, "weights", None))
    return {layer.dtype_policy.name for layer in layers if not compat.is_model(layer)}


def _with_precision(model: Any, policy: str | None) -> Any:
    """The model under a dtype policy: a copy with the same weights, unless it has that policy.

    A `policy` of None leaves the model as it is. Quantized and subclassed models cannot be rebuilt
    under another policy, and raise a KqatError.
    """
    if policy is None or policies_of(model) - {"float32"} == {policy} - {"float32"}:
        return model
    if kqat.is_quantized(model) or compat.graph_io(model) is None:
        raise KqatError(
            f"--precision cannot change a quantized or subclassed model to {policy}. Leave it out, "
            "or build the float model under that policy."
        )
    keras = compat.keras_of(model)

    def clone(layer: Any) -> Any:
        if compat.is_model(layer) and compat.graph_io(layer):
            return keras.models.clone_model(layer, clone_function=clone)
        config = layer.get_config()
        # A softmax in 16 bits rounds small probabilities to zero, and the loss to infinity.
        if isinstance(layer, keras.layers.Layer) and not isinstance(layer, keras.layers.Softmax):
            config["dtype"] = policy
        return type(layer).from_config(config)

    copy = clone(model)
    copy.set_weights(model.get_weights())
    return copy


def returns_probabilities(model: Any, images: tf.Tensor) -> bool:
    """Whether the model ends in a softmax, judged by its outputs for a batch of `images`.

    Looking at the outputs works however the softmax is written: as a layer, an activation or a
    function.
    """
    if kqat.is_quantized(model):
        model = kqat.to_float(model)
    outputs = np.asarray(tf.cast(model(images, training=False), tf.float32))
    # bfloat16 keeps only two to three digits.
    return bool(outputs.min() >= 0 and np.abs(outputs.sum(-1) - 1).max() < 0.02)
