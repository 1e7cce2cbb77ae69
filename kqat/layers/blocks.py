"""Float building blocks: a linear layer, optional batch normalization, optional activation.

They are ordinary layers of `tf.keras`, for building float models. They quantize just as the same
three layers would on their own.
"""

from typing import Any

import tensorflow as tf

from kqat.core import KqatError

keras = tf.keras


def _activation_layer(activation: Any, dtype: Any) -> Any:
    if activation is None or isinstance(activation, keras.layers.Layer):
        return activation
    if activation == "relu6":  # tf_keras has no activation of this name
        return keras.layers.ReLU(6.0, name="activation", dtype=dtype)
    try:
        return keras.layers.Activation(activation, name="activation", dtype=dtype)
    except (TypeError, ValueError) as error:
        raise KqatError(
            f"Unknown activation {activation!r}. Give the name of a Keras activation, such as "
            "'relu' or 'relu6', a layer, or None."
        ) from error


class _LinearBnAct(keras.layers.Layer):  # type: ignore[name-defined]
    """The base class of the two blocks."""

    def _create_layers(
        self, linear_type: type, name: str, options: dict[str, Any], norm: dict, activation: Any
    ) -> None:
        """Make the inner layers. `name` and `options` are those of the linear layer.

        `norm` has the block's arguments `batch_norm`, `momentum` and `epsilon`.
        """
        if options["use_bias"] is None:
            # Batch normalization subtracts the mean, and a bias with it.
            options = {**options, "use_bias": not norm["batch_norm"]}
        self._option_names = tuple(options)
        self._bn_options = norm
        self.linear = linear_type(**options, name=name, dtype=self.dtype_policy)
        self.bn = None
        if norm["batch_norm"]:
            given = {"momentum": norm["momentum"], "epsilon": norm["epsilon"]}
            self.bn = keras.layers.BatchNormalization(**given, name="bn", dtype=self.dtype_policy)
        self.activation = _activation_layer(activation, self.dtype_policy)

    def _sublayers(self) -> list[Any]:
        return [layer for layer in (self.linear, self.bn, self.activation) if layer is not None]

    def build(self, input_shape: Any) -> None:
        for layer in self._sublayers():
            if not layer.built:
                with tf.name_scope(layer.name):
                    layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = self.linear(inputs)
        if self.bn is not None:
            outputs = self.bn(outputs, training=training)
        return outputs if self.activation is None else self.activation(outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.linear.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        linear = self.linear.get_config()
        return {
            **super().get_config(),
            **{name: linear[name] for name in self._option_names},
            **self._bn_options,
            "activation": keras.utils.serialize_keras_object(self.activation),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_LinearBnAct":
        activation = keras.utils.deserialize_keras_object(config["activation"])
        return cls(**{**config, "activation": activation})


@keras.utils.register_keras_serializable("kqat")
class ConvBnAct(_LinearBnAct):
    """Conv2D, then batch normalization, then an activation. The last two are optional.

    Args:
        filters: The number of output channels.
        kernel_size: The window's side, or its height and width.
        strides: How far the window moves: one number, or one for each axis.
        padding: "same" or "valid".
        dilation_rate: The spacing of the window's taps.
        groups: Into how many groups the channels are split.
        use_bias: Whether it has a bias. None gives it one only without batch normalization.
        kernel_initializer: As for Keras's layer.
        kernel_regularizer: As for Keras's layer.
        batch_norm: Whether batch normalization follows.
        momentum: Of its moving statistics.
        epsilon: What it adds to the variance.
        activation: A name such as "relu" or "relu6", a layer, or None.
        **kwargs: As for any Keras layer, such as `name`.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int],
        strides: int | tuple[int, int] = 1,
        padding: str = "same",
        *,
        dilation_rate: int | tuple[int, int] = 1,
        groups: int = 1,
        use_bias: bool | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        batch_norm: bool = True,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        options = {
            "filters": filters,
            "kernel_size": kernel_size,
            "strides": strides,
            "padding": padding,
            "dilation_rate": dilation_rate,
            "groups": groups,
            "use_bias": use_bias,
            "kernel_initializer": kernel_initializer,
            "kernel_regularizer": kernel_regularizer,
        }
        super().__init__(**kwargs)
        norm = {"batch_norm": batch_norm, "momentum": momentum, "epsilon": epsilon}
        self._create_layers(keras.layers.Conv2D, "conv", options, norm, activation)


@keras.utils.register_keras_serializable("kqat")
class DenseBnAct(_LinearBnAct):
    """Dense, then batch normalization, then an activation. The last two are optional.

    Args:
        units: The number of outputs.
        use_bias: Whether it has a bias. None gives it one only without batch normalization.
        kernel_initializer: As for Keras's layer.
        kernel_regularizer: As for Keras's layer.
        batch_norm: Whether batch normalization follows.
        momentum: Of its moving statistics.
        epsilon: What it adds to the variance.
        activation: A name such as "relu" or "relu6", a layer, or None.
        **kwargs: As for any Keras layer, such as `name`.
    """

    def __init__(
        self,
        units: int,
        *,
        use_bias: bool | None = None,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        batch_norm: bool = True,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        options = {
            "units": units,
            "use_bias": use_bias,
            "kernel_initializer": kernel_initializer,
            "kernel_regularizer": kernel_regularizer,
        }
        super().__init__(**kwargs)
        norm = {"batch_norm": batch_norm, "momentum": momentum, "epsilon": epsilon}
        self._create_layers(keras.layers.Dense, "dense", options, norm, activation)
