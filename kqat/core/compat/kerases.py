"""Importing the two Keras and tfmot, and telling which Keras an object belongs to.

Throughout kqat, a value of type `Keras` is one of the modules `keras` and `tf_keras`. Code gets it
from `keras_of(layer)`, and then uses it as it would use `keras`.
"""

import os
import re
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf
from keras.src.models.functional import Functional

from kqat.core.errors import KqatError

# Importing tfmot sets TF_USE_LEGACY_KERAS, which `tf.keras` reads on its first use. That must not
# change what `tf.keras` means in the user's program. So use it first, and restore the variable.
_ = tf.keras.layers
_legacy_switch = os.environ.get("TF_USE_LEGACY_KERAS")
try:
    import tensorflow_model_optimization as tfmot
    import tf_keras
    from tensorflow_model_optimization.python.core.clustering.keras import cluster_wrapper
    from tensorflow_model_optimization.python.core.quantization.keras import quantize_annotate
    from tensorflow_model_optimization.python.core.sparsity.keras import pruning_wrapper
    from tf_keras.src.engine.functional import Functional as LegacyFunctional
finally:
    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    if _legacy_switch is not None:
        os.environ["TF_USE_LEGACY_KERAS"] = _legacy_switch

KERASES = (keras, tf_keras)
TfmotQuantizeConfig: Any = tfmot.quantization.keras.QuantizeConfig
TfmotQuantizer: Any = tfmot.quantization.keras.quantizers.Quantizer
TfmotAnnotation = quantize_annotate.QuantizeAnnotate
TfmotClustering = cluster_wrapper.ClusterWeights
TfmotPruning = pruning_wrapper.PruneLowMagnitude

# The two Keras share no base class, so these aliases only tell the reader what is meant.
Keras = ModuleType
Layer = Any
Model = Any
Variable = Any
Shape = tuple[int | None, ...]

# This base class serves both Keras. Keras 3 only calls a callback's hook methods, whereas tf_keras
# also reads private attributes of its own class.
Callback: Any = tf_keras.callbacks.Callback


def is_keras3(module: Keras) -> bool:
    """Tell whether `module` is Keras 3, and not `tf_keras`."""
    return module is keras


def check_backend(module: Keras) -> None:
    """Raise a `KqatError` if `module` is Keras 3, and runs on JAX or PyTorch."""
    if is_keras3(module) and (backend := keras.config.backend()) != "tensorflow":
        raise KqatError(
            f"Keras runs on '{backend}' here, and kqat needs it on TensorFlow. Save the model with "
            "model.save('NAME.keras'). Then run `kqat quantize` on that file, or open it in a "
            "Python that was started with KERAS_BACKEND=tensorflow."
        )


def functional_class(module: Keras) -> type:
    """Return the class of the models that `module.Model(inputs, outputs)` makes."""
    return Functional if is_keras3(module) else LegacyFunctional


def keras_of(layer: Layer) -> Keras:
    """Return the module, `keras` or `tf_keras`, that a layer or a model belongs to.

    Raises:
        KqatError: If the value is not a layer, a model or a Keras 3 operation.
    """
    if isinstance(layer, keras.Operation):
        return keras
    if isinstance(layer, tf_keras.layers.Layer):
        return tf_keras
    raise KqatError(f"Expected a Keras model or layer, but got {type(layer).__name__}.")


def is_layer(value: object) -> bool:
    """Tell whether a value is a layer or a model of either Keras.

    Keras 3's bare operations, such as `x + y`, are not layers. They have no weights or dtype
    policy.
    """
    return isinstance(value, (keras.layers.Layer, tf_keras.layers.Layer))


def is_model(value: object) -> bool:
    """Tell whether a value is a model of either Keras."""
    return isinstance(value, (keras.Model, tf_keras.Model))


def is_stock(layer: Layer) -> bool:
    """Tell whether the layer's class is one that Keras ships, and not the user's or a subclass."""
    return is_stock_class(type(layer))


def is_stock_class(definition: Any) -> bool:
    """Tell whether a class or a function is defined by Keras or TensorFlow, or is `object`."""
    package = (getattr(definition, "__module__", None) or "").split(".")[0]
    return package in ("keras", "tf_keras", "tensorflow") or definition is object


def is_variable(value: object) -> bool:
    """Tell whether a value is a Keras 3 variable or a TensorFlow variable."""
    return isinstance(value, (keras.Variable, tf.Variable))


def reason_of(error: Exception) -> str:
    """Return the one line of an error that says why, for quoting in a message of kqat's.

    Colour codes, TensorFlow's names for the kernel, AutoGraph's traceback and the call context that
    Keras adds are removed.
    """
    text = re.sub(r"\x1b\[\d+m|\{\{function_node .*?\}\} | \[Op:\w+\] name: ", "", str(error))
    # AutoGraph puts a traceback before the reason.
    text = re.sub(
        r"in user code:.*?\n\s*\w+(Error|Exception): ", "", text, count=1, flags=re.DOTALL
    )
    lines = (line.strip() for line in text.splitlines())
    reasons = (line for line in lines if line and not line.startswith("Exception encountered"))
    return next(reasons, repr(error))
