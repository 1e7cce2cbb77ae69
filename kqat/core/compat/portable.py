"""Writing a layer once, for both Keras and for tfmot's configs.

A Keras layer must derive from the `Layer` class of one Keras. kqat's layers derive from
`PortableLayer`, which makes a concrete subclass for each. `layers/base.py` builds on these classes.
"""

from typing import Any

import keras
import tensorflow as tf
from tf_keras.src.engine.keras_tensor import KerasTensor as LegacyKerasTensor

from kqat.core.compat.calling import note_loss_computed
from kqat.core.compat.kerases import KERASES, Keras, Layer, Variable, tf_keras
from kqat.core.compat.reading import depthwise_kernel
from kqat.core.compat.variables import add_variable

# A base of type Any lets type checkers accept the members that Keras's layer class adds later.
LayerBase: Any = object


class PortableLayer(LayerBase):
    """The base of a layer that is written once for both Keras.

    Defining a subclass also defines and registers two concrete classes of the same name, one in
    each Keras. Make a layer with `MyLayer.of(keras_module)(...)`. It is an instance of `MyLayer`.

    Attributes:
        keras: The Keras module that the concrete class belongs to.
    """

    keras: Keras
    _classes: dict[Keras, type]

    def __init_subclass__(cls) -> None:
        if "keras" in vars(cls):  # one of the concrete classes that the loop below makes
            return
        cls._classes = {}
        for module in KERASES:
            body = {"keras": module, "__module__": cls.__module__, "__doc__": cls.__doc__}
            concrete = type(cls.__name__, (cls, module.layers.Layer), body)
            cls._classes[module] = module.saving.register_keras_serializable("kqat")(concrete)

    @classmethod
    def of(cls, module: Keras) -> Any:
        """Return this layer's concrete class in the Keras `module`."""
        return cls._classes[module]


class DeclaredLayer(PortableLayer):
    """A portable layer that declares its output shapes, so that Keras need not trace `call`.

    A subclass implements `output_specs`, and makes all its variables in its constructor. The other
    methods answer the hooks, some of them private, by which each Keras asks for shapes and losses.
    """

    # A decorated `call` seems to take any argument, so tf_keras would otherwise pass it the mask of
    # a layer that is kept in float.
    _expects_mask_arg = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            # Keras 3 skips an assignment that changes nothing here, but inner layers may differ.
            type(self).trainable.fset(self, value)
        else:
            super().__setattr__(name, value)

    def output_specs(self, inputs: list[Any], site: int) -> list[tf.TensorSpec]:
        """Return the shape and type of each output.

        Args:
            inputs: The symbolic inputs of the call.
            site: Which of the layer's call sites in the model this is.
        """
        raise NotImplementedError

    def compute_output_spec(self, inputs: list[Any], site: int = 0, **_: Any) -> list[Any]:
        """Give Keras 3 the symbolic outputs of a call."""
        specs = self.output_specs(inputs, site)
        return [keras.KerasTensor(tuple(spec.shape), spec.dtype.name) for spec in specs]

    def _infer_output_signature(self, inputs: Any, args: Any, kwargs: Any, masks: Any) -> Any:
        """Give tf_keras the symbolic outputs of a call."""
        specs = self.output_specs(inputs, kwargs.get("site", 0))
        return [LegacyKerasTensor(spec) for spec in specs]

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}

    def _get_own_losses(self) -> list[tf.Tensor]:
        """Give Keras 3 the losses that a call added, and note that a loss is being computed."""
        note_loss_computed()
        return super()._get_own_losses()

    @property
    def _eager_losses(self) -> list[tf.Tensor]:
        """Give tf_keras the losses that a call added, and note that a loss is being computed."""
        note_loss_computed()
        return tf_keras.layers.Layer._eager_losses.fget(self) if self.keras is tf_keras else []

    @_eager_losses.setter
    def _eager_losses(self, losses: list[tf.Tensor]) -> None:
        tf_keras.layers.Layer._eager_losses.fset(self, losses)

    def get_build_config(self) -> None:
        """Save nothing about building, as the constructor makes every variable."""


class TfmotView:
    """A proxy that makes a layer of either Keras look as tfmot's configs and quantizers expect.

    tfmot was written for `tf_keras`. The proxy supplies that Keras's `depthwise_kernel` and the
    argument order of its `add_weight`, and passes `isinstance` checks for the layer's class.
    """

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
        if isinstance(initializer, str):
            initializer = tf_keras.initializers.get(initializer)
        value = initializer(tuple(tf.TensorShape(shape or ())), dtype=tf.as_dtype(dtype).name)
        return add_variable(self._layer, name, value, options.pop("trainable", True), **options)
