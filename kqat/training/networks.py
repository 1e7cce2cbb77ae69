"""The model that a run starts from, and the preprocessing that goes with it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import kqat
from kqat import applications
from kqat.core import compat
from kqat.core.data.feeding import model_ports
from kqat.core.errors import KqatError
from kqat.core.numerics.grid import NARROW
from kqat.layers.base import Mode
from kqat.layers.replay import Replay, is_flat_quantized
from kqat.training.data import Split
from kqat.training.model_files import load_model
from kqat.training.pipeline import Preprocessing, plain_batches
from kqat.training.pixel_scale import Stated, scale_of_range, stated_scale
from kqat.training.recipes import IMAGENET_MEAN, IMAGENET_STD
from kqat.training.record import find_record
from kqat.training.settings import NETWORKS, Settings

_IMAGES_FOR_A_SCALE = 64


def lenet_prelu(input_shape: tuple[int, int, int], classes: int, weights: str | None) -> Any:
    """The mixed-precision recipe's LeNet, which has another activation at every layer."""
    if weights:
        raise KqatError("lenet-prelu takes no --weights. Give a saved .keras file as --model.")
    layers = tf.keras.layers
    one_slope = {
        "alpha_initializer": tf.keras.initializers.Constant(0.25),
        "shared_axes": [1, 2, 3],
    }
    x = images = tf.keras.Input(input_shape, name="images")
    for layer in (
        layers.Conv2D(6, 3, padding="same", use_bias=False, name="conv1"),
        layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="bn1"),
        layers.ReLU(name="relu"),
        layers.MaxPooling2D(2, name="pool1"),
        layers.Conv2D(16, 5, name="conv2"),
        layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="bn2"),
        layers.PReLU(**one_slope, name="prelu"),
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


@dataclass(frozen=True)
class _Network:
    """A network that `--model` can name, and the images that it expects."""

    build: Any
    sides: tuple[int, int]  # the data's own size is kept if it lies between these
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
    return settings.weights is not None or settings.model.lower() not in NETWORKS


def starting_model(settings: Settings, images: Split, classes: int) -> tuple[Any, Preprocessing]:
    if settings.model.lower() in NETWORKS:
        network = _NETWORKS[settings.model.lower()]
        preprocessing = with_flags(_usual_preprocessing(network, settings, images), settings)
        model = network.build(preprocessing.shape, classes, settings.weights)
    elif Path(settings.model).is_file():
        model = load_model(settings.model)
        record = find_record(Path(settings.model))
        known = record.preprocessing if record else None
        preprocessing = preprocessing_for(input_shape_of(model), known, settings, images)
        # Where the model states no scale, this run trains it on its own.
        if not known and not settings.scales_pixels:
            stated = scale_for(model, preprocessing.shape, images)
            preprocessing = stated.preprocessing if stated else preprocessing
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


def with_flags(preprocessing: Preprocessing, settings: Settings) -> Preprocessing:
    changes = {name: getattr(settings, name) for name in ("white", "mean", "std")}
    if size := settings.image_size:
        changes["shape"] = (size[0], size[-1], preprocessing.shape[2])
    return replace(preprocessing, **{name: v for name, v in changes.items() if v is not None})


def preprocessing_for(
    input_shape: tuple[int | None, ...],
    known: Preprocessing | None,
    settings: Settings,
    images: Split,
) -> Preprocessing:
    """For a saved model: the flags, else what its run recorded, else pixels in 0..1."""
    if len(input_shape) != 3 or input_shape[2] not in (None, 1, 3):
        raise KqatError(
            f"The model takes inputs of shape {input_shape}, not one grey or RGB image of shape "
            "(height, width, channels). Use it from Python."
        )
    fallback = known.shape if known else (*(images.size or (224, 224)), images.channels)
    height, width, channels = (a or b for a, b in zip(input_shape, fallback, strict=True))
    shape = (height, width, channels)
    preprocessing = with_flags(
        replace(known, shape=shape) if known else Preprocessing(shape), settings
    )
    if any(a and a != b for a, b in zip(input_shape, preprocessing.shape, strict=True)):
        raise KqatError(
            f"The model takes images of {height}x{width}, which --image-size cannot change. "
            "Leave it out, or set it to that size."
        )
    return preprocessing


def scale_for(model: Any, shape: tuple[int, int, int], images: Split) -> Stated | None:
    """How a float or a quantized model takes these images, if it shows that."""
    if is_flat_quantized(model):
        black = np.zeros((1, *shape), model_ports(model)[0][0].dtype)
        for call, _, results in Replay(model).walk([black], Mode.DEPLOYED):
            if call.grid is not None:
                _, low, high, _ = np.asarray(results[0].grid).tolist()
                is_read = call.grid.has_seen_data() and call.grid.format.bits <= NARROW
                return scale_of_range(shape, low, high) if is_read else None
    some = plain_batches(images, Preprocessing(shape, 255.0), _IMAGES_FOR_A_SCALE)
    return stated_scale(model, tf.concat([pixels for pixels, _ in some], 0))


def input_shape_of(model: Any) -> tuple[int | None, ...]:
    """Without the batch axis. A subclassed model does not say, and is taken to take any image."""
    inputs = getattr(model, "inputs", None)
    if inputs and len(inputs) > 1:
        raise KqatError(f"The model takes {len(inputs)} inputs, not one image. Use it from Python.")
    return tuple(inputs[0].shape[1:]) if inputs else (None, None, None)


def returns_probabilities(model: Any, images: tf.Tensor) -> bool:
    """Whether the model ends in a softmax. Asking its outputs works however that is spelled."""
    if kqat.is_quantized(model):
        model = kqat.to_float(model)
    outputs = np.asarray(tf.cast(model(images, training=False), tf.float32))
    # bfloat16 keeps only two to three digits.
    return bool(outputs.min() >= 0 and np.abs(outputs.sum(-1) - 1).max() < 0.02)


def policies_of(model: Any) -> set[str]:
    """The dtype policies of the layers that have weights."""
    layers = (layer for layer in compat.parts(model) if getattr(layer, "weights", None))
    return {layer.dtype_policy.name for layer in layers if not compat.is_model(layer)}


def _with_precision(model: Any, policy: str | None) -> Any:
    if policy is None or policies_of(model) - {"float32"} == {policy} - {"float32"}:
        return model
    if kqat.is_quantized(model) or compat.ends(model) is None:
        raise KqatError(
            f"--precision cannot change a quantized or subclassed model to {policy}. Leave it out, "
            "or build the float model under that policy."
        )
    keras = compat.keras_of(model)

    def clone(layer: Any) -> Any:
        if compat.is_model(layer) and compat.ends(layer):
            return keras.models.clone_model(layer, clone_function=clone)
        config = layer.get_config()
        # A softmax in 16 bits rounds small probabilities to zero, and the loss to infinity.
        if isinstance(layer, keras.layers.Layer) and not isinstance(layer, keras.layers.Softmax):
            config["dtype"] = policy
        return type(layer).from_config(config)

    copy = clone(model)
    copy.set_weights(model.get_weights())
    return copy
