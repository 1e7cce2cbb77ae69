"""The two Keras and tfmot, imported without changing what `tf.keras` means."""

import inspect
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from kqat.core.errors import KqatError
from kqat.core.files import PathLike, expanded


@contextmanager
def _legacy_switch_contained() -> Iterator[None]:
    """Importing tfmot sets TF_USE_LEGACY_KERAS, which decides what `tf.keras` is on first use."""
    _ = tf.keras.layers
    before = os.environ.get("TF_USE_LEGACY_KERAS")
    try:
        yield
    finally:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        if before is not None:
            os.environ["TF_USE_LEGACY_KERAS"] = before


with _legacy_switch_contained():
    import tensorflow_model_optimization as tfmot
    import tf_keras
    from tensorflow_model_optimization.python.core.clustering.keras.cluster_wrapper import (
        ClusterWeights as TfmotClustering,
    )
    from tensorflow_model_optimization.python.core.quantization.keras.quantize_annotate import (
        QuantizeAnnotate as TfmotAnnotation,
    )
    from tensorflow_model_optimization.python.core.sparsity.keras.pruning_wrapper import (
        PruneLowMagnitude as TfmotPruning,
    )
    from tf_keras.src.engine.functional import Functional as LegacyFunctional
    from tf_keras.src.engine.keras_tensor import KerasTensor as LegacyKerasTensor
    from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable

__all__ = [
    "AutoCastVariable",
    "LegacyFunctional",
    "LegacyKerasTensor",
    "TfmotAnnotation",
    "TfmotClustering",
    "TfmotPruning",
]

KERASES = (keras, tf_keras)
TfmotQuantizeConfig: Any = tfmot.quantization.keras.QuantizeConfig
TfmotQuantizer: Any = tfmot.quantization.keras.quantizers.Quantizer
TFMOT_QUANTIZERS = {
    name: value
    for name, value in vars(tfmot.quantization.keras.quantizers).items()
    if inspect.isclass(value)
}

Keras = ModuleType
Layer = Any
Model = Any
Variable = Any
Shape = tuple[int | None, ...]

# Keras 3 asks only for the hook methods; tf_keras also reads private attributes of its own class.
Callback: Any = tf_keras.callbacks.Callback


def is_keras3(module: Keras) -> bool:
    return module is keras


def keras_of(layer: Layer) -> Keras:
    """The Keras that a layer or model belongs to."""
    if isinstance(layer, keras.Operation):
        return keras
    if isinstance(layer, tf_keras.layers.Layer):
        return tf_keras
    raise KqatError(f"Expected a Keras model or layer, but got {type(layer).__name__}.")


def is_layer(value: object) -> bool:
    """False for Keras 3's bare operations, such as `x + y`, which have no weights or policy."""
    return isinstance(value, (keras.layers.Layer, tf_keras.layers.Layer))


def is_model(value: object) -> bool:
    return isinstance(value, (keras.Model, tf_keras.Model))


def is_stock(layer: Layer) -> bool:
    """Whether the layer is Keras's own, and not of a class of the user's."""
    return is_stock_class(type(layer))


def is_stock_class(definition: Any) -> bool:
    """Whether a class or a function is Keras's or TensorFlow's own."""
    package = (getattr(definition, "__module__", None) or "").split(".")[0]
    return package in ("keras", "tf_keras", "tensorflow") or definition is object


def is_variable(value: object) -> bool:
    return isinstance(value, (keras.Variable, tf.Variable))


def load_model(path: PathLike) -> Model:
    """Open a `.keras` file with the Keras that wrote it, in safe mode and without compiling."""
    try:
        with zipfile.ZipFile(expanded(path)) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
    except OSError as error:
        raise KqatError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise KqatError(
            f"'{path}' is not a whole .keras file. Write one with model.save('NAME.keras')."
        ) from error
    module = tf_keras if version.startswith("2.") else keras
    return module.models.load_model(os.fspath(expanded(path)), compile=False, safe_mode=True)


def reason_of(error: Exception) -> str:
    """The line of an error that says why, without the call context that Keras adds."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    # AutoGraph puts a traceback before the reason.
    text = re.sub(
        r"in user code:.*?\n\s*\w+(Error|Exception): ", "", text, count=1, flags=re.DOTALL
    )
    lines = (line.strip() for line in text.splitlines())
    reasons = (line for line in lines if line and not line.startswith("Exception encountered"))
    return next(reasons, repr(error))
