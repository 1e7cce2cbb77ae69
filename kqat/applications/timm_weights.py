"""Reading the ResNet weights of timm (PyTorch Image Models) into a Keras model, for `ResNet50`.

The file is in the safetensors format, so neither PyTorch nor pickle is needed.
"""

from importlib import import_module
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError

RESNET50_REPOSITORY = "timm/resnet50.a1_in1k"


def download_resnet50() -> str:
    """The path of the ImageNet weights in Hugging Face's cache, downloaded if need be."""
    hub = _optional("huggingface_hub")
    try:
        return hub.hf_hub_download(RESNET50_REPOSITORY, "model.safetensors")
    except Exception as error:  # the client passes on the errors of its HTTP library
        raise KqatError(
            f"Cannot download {RESNET50_REPOSITORY} from huggingface.co ({type(error).__name__}). "
            "Fetch its model.safetensors on another machine, and give that path as the weights."
        ) from error


def load_timm_weights(model: Any, path: str) -> None:
    """Set every weight of `model` from a safetensors file, matching layers by name.

    The last layer keeps its own weights if the file's head has another number of classes. A
    mismatch in any other layer is a KqatError.
    """
    safetensors = _optional("safetensors")
    try:
        stored = _optional("safetensors.numpy").load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise KqatError(f"'{path}' is not a whole safetensors file ({error}).") from error
    tensors = {name.replace(".", "_"): value for name, value in stored.items()}

    for layer in model.layers:
        if not layer.weights:
            continue
        values = _values_for(layer, tensors)
        shapes = [tuple(weight.shape) for weight in layer.weights]
        if values is not None and [value.shape for value in values] == shapes:
            layer.set_weights(values)
        elif layer is not model.layers[-1]:
            raise KqatError(
                f"'{path}' has no weights of shape {shapes[0]} for layer '{layer.name}'. Give the "
                f"weights of a timm ResNet50, such as {RESNET50_REPOSITORY}, and RGB images."
            )


def _values_for(layer: Any, tensors: dict[str, np.ndarray]) -> list[np.ndarray] | None:
    """A layer's weights in Keras's order and layout, or None if the file lacks any.

    PyTorch stores a convolution's kernel as (out, in, height, width), and a dense one as (out, in).
    """
    parts = ("weight", "bias", "running_mean", "running_var")[: len(layer.weights)]
    if any(f"{layer.name}_{part}" not in tensors for part in parts):
        return None
    first, *others = (tensors[f"{layer.name}_{part}"] for part in parts)
    is_convolution = isinstance(layer, tf.keras.layers.Conv2D) and first.ndim == 4
    return [first.transpose(2, 3, 1, 0) if is_convolution else first.T, *others]


def _optional(module: str) -> Any:
    """Import a module of the `pretrained` extra, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise KqatError(
            f"Pretrained ResNet50 weights need {error.name}: pip install 'kqat[pretrained]'."
        ) from error
