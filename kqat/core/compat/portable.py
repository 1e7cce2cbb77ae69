"""Writing a layer once, for both Keras and for tfmot's configs."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tf_keras.src.saving.legacy.saved_model.utils import keras_option_scope, should_save_traces

from kqat.core.compat.calling import note_scoring
from kqat.core.compat.kerases import (
    KERASES,
    TFMOT_QUANTIZERS,
    Keras,
    Layer,
    LegacyKerasTensor,
    TfmotQuantizeConfig,
    TfmotQuantizer,
    Variable,
    is_keras3,
    keras_of,
    tf_keras,
)
from kqat.core.compat.reading import depthwise_kernel


def register(cls: Any) -> Any:
    for module in KERASES:
        module.saving.register_keras_serializable("kqat")(cls)
    return cls


class _LayerBase:
    """The surface of a Keras layer, for type checkers. At run time it is an empty class."""


LayerBase: Any = _LayerBase


class PortableLayer(LayerBase):
    """A layer that is written once; `cls.of(keras)` is its registered class in that Keras."""

    keras: Keras
    _classes: dict[Keras, type]

    def __init_subclass__(cls) -> None:
        if "keras" in vars(cls):
            return
        cls._classes = {}
        for module in KERASES:
            body = {"keras": module, "__module__": cls.__module__, "__doc__": cls.__doc__}
            concrete = type(cls.__name__, (cls, module.layers.Layer), body)
            cls._classes[module] = module.saving.register_keras_serializable("kqat")(concrete)

    @classmethod
    def of(cls, module: Keras) -> Any:
        return cls._classes[module]


class DeclaredLayer(PortableLayer):
    """A layer that states its outputs, which spares Keras a trace of `call` to find them."""

    # tf_keras would pass a skipped layer's mask on, as a decorated `call` seems to take anything.
    _expects_mask_arg = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            # Keras 3 skips an assignment that changes nothing here, and a part may still differ.
            type(self).trainable.fset(self, value)
        else:
            super().__setattr__(name, value)

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        raise NotImplementedError

    def compute_output_spec(self, inputs: list[Any], site: int = 0, **_: Any) -> list[Any]:
        specs = self.output_specs(inputs, site)
        return [keras.KerasTensor(tuple(spec.shape), spec.dtype.name) for spec in specs]

    def _infer_output_signature(self, inputs: Any, args: Any, kwargs: Any, masks: Any) -> Any:
        specs = self.output_specs(inputs, kwargs.get("site", 0))
        return [LegacyKerasTensor(spec) for spec in specs]

    def get_config(self) -> dict[str, Any]:
        dtype = self.dtype_policy.name
        return {"name": self.name, "trainable": self.trainable, "dtype": dtype}

    def _get_own_losses(self) -> list[tf.Tensor]:
        note_scoring()
        return super()._get_own_losses()

    @property
    def _eager_losses(self) -> list[tf.Tensor]:
        """Where tf_keras looks for the losses that a call added."""
        note_scoring()
        return tf_keras.layers.Layer._eager_losses.fget(self) if self.keras is tf_keras else []

    @_eager_losses.setter
    def _eager_losses(self, losses: list[tf.Tensor]) -> None:
        tf_keras.layers.Layer._eager_losses.fset(self, losses)

    def get_build_config(self) -> None:
        """The constructor makes every variable."""


def add_variable(layer: Layer, name: str, value: Any, trainable: bool, **options: Any) -> Variable:
    """A variable that reads as float32 under any dtype policy."""
    value = np.asarray(value)
    autocast = "autocast" if is_keras3(keras_of(layer)) else "experimental_autocast"
    return layer.add_weight(
        name=name,
        shape=value.shape,
        dtype=value.dtype.name if value.dtype.kind in "iub" else "float32",
        initializer=lambda shape, dtype=None, **_: tf.constant(value, dtype),
        trainable=trainable,
        **{autocast: False},
        **options,
    )


def serialize(module: Keras, value: Any) -> Any:
    return None if value is None else module.saving.serialize_keras_object(value)


def deserialize(module: Keras, config: Any) -> Any:
    """Rebuild a serialized object. Anything else is returned as it is."""
    if not isinstance(config, dict):
        return config
    # A quantizer is no Keras object, so its owner may have registered it with either Keras.
    other = tf_keras if is_keras3(module) else keras
    name = config.get("registered_name") or config.get("class_name", "")
    known = TFMOT_QUANTIZERS.get(name) or other.saving.get_registered_object(name)
    is_portable = inspect.isclass(known) and issubclass(
        known, (TfmotQuantizer, TfmotQuantizeConfig)
    )
    extra = {name: known} if is_portable and not module.saving.get_registered_object(name) else {}
    is_old_form = "module" not in config  # as in a SavedModel, where it is found by its name alone
    for package in (module.layers, module.regularizers, module.constraints) if is_old_form else ():
        extra |= {name: getattr(package, name)} if hasattr(package, name) else {}
    # tf_keras writes an .h5 file's inner objects in its new form, and would read the old.
    with keras_option_scope(should_save_traces(), is_old_form):
        return module.saving.deserialize_keras_object(config, custom_objects=extra)


class TfmotView:
    """A layer as tfmot's configs and quantizers expect to find it, in either Keras."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        if name == "depthwise_kernel":
            return depthwise_kernel(self._layer)
        return getattr(self._layer, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._layer)

    def add_weight(self, name: str, shape: Any = None, **options: Any) -> Variable:
        initializer = options.pop("initializer", None) or "zeros"
        dtype = options.pop("dtype", None) or "float32"
        make = (
            tf_keras.initializers.get(initializer) if isinstance(initializer, str) else initializer
        )
        value = make(tuple(tf.TensorShape(shape or ())), dtype=tf.as_dtype(dtype).name)
        return add_variable(self._layer, name, value, options.pop("trainable", True), **options)


def as_tf_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable
