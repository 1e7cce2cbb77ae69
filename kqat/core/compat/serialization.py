"""Registering, serializing and rebuilding objects in either Keras.

kqat's layers use this for the objects in their configs: inner layers, quantizers, regularizers and
constraints. A quantizer belongs to neither Keras, and must load in both.
"""

import inspect
from typing import Any

import keras
from tf_keras.src.saving.legacy.saved_model.utils import keras_option_scope, should_save_traces

from kqat.core.compat import kerases
from kqat.core.compat.kerases import KERASES, Keras, is_keras3, tf_keras, tfmot

_TFMOT_CLASSES = (kerases.TfmotQuantizer, kerases.TfmotQuantizeConfig)


def register(cls: Any) -> Any:
    """Register a class in both Keras as "kqat>ClassName". Use it as a decorator."""
    for module in KERASES:
        module.saving.register_keras_serializable("kqat")(cls)
    return cls


def serialize(module: Keras, value: Any) -> Any:
    """Return the config by which the Keras `module` saves `value`. None stays None."""
    return None if value is None else module.saving.serialize_keras_object(value)


def deserialize(module: Keras, config: Any) -> Any:
    """Rebuild an object from its config, in the Keras `module`.

    A `config` that is not a dict is returned as it is. So a constructor can call this on an
    argument that is either a live object or a saved one.
    """
    if not isinstance(config, dict):
        return config
    # A quantizer is no Keras object, so its owner may have registered it with either Keras.
    other = tf_keras if is_keras3(module) else keras
    name = config.get("registered_name") or config.get("class_name", "")
    known = getattr(tfmot.quantization.keras.quantizers, name, None)
    if not inspect.isclass(known):
        known = other.saving.get_registered_object(name)
    is_tfmot = inspect.isclass(known) and issubclass(known, _TFMOT_CLASSES)
    extra = {name: known} if is_tfmot and not module.saving.get_registered_object(name) else {}
    is_old_form = "module" not in config  # as in a SavedModel, which gives only the class's name
    for package in (module.layers, module.regularizers, module.constraints):
        if is_old_form and hasattr(package, name):
            extra[name] = getattr(package, name)
    # tf_keras writes an .h5 file's inner objects in its new form, but would read them in the old.
    with keras_option_scope(should_save_traces(), is_old_form):
        return module.saving.deserialize_keras_object(config, custom_objects=extra)
