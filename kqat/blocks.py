"""Float building blocks: a linear layer, optional batch normalization, optional activation."""

from typing import Any

import tensorflow as tf

from kqat.errors import KqatError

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
    """What the two blocks share. `options` are the arguments of the linear layer."""

    def __init__(
        self,
        linear_type: type,
        linear_name: str,
        options: dict[str, Any],
        batch_norm: bool,
        momentum: float,
        epsilon: float,
        activation: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if options["use_bias"] is None:
            # Batch normalization subtracts the mean, and a bias with it.
            options = {**options, "use_bias": not batch_norm}
        self._option_names = tuple(options)
        self._bn_options = {"batch_norm": batch_norm, "momentum": momentum, "epsilon": epsilon}
        self.linear = linear_type(**options, name=linear_name, dtype=self.dtype_policy)
        self.bn = None
        if batch_norm:
            self.bn = keras.layers.BatchNormalization(
                momentum=momentum, epsilon=epsilon, name="bn", dtype=self.dtype_policy
            )
        self.activation = _activation_layer(activation, self.dtype_policy)

    def _steps(self) -> list[Any]:
        return [step for step in (self.linear, self.bn, self.activation) if step is not None]

    def build(self, input_shape: Any) -> None:
        for step in self._steps():
            if not step.built:
                with tf.name_scope(step.name):
                    step.build(input_shape)
            input_shape = step.compute_output_shape(input_shape)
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
    """Conv2D, then batch normalization if `batch_norm`, then `activation` (a name or a layer).

    `use_bias=None` gives the convolution a bias only where there is no batch normalization.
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
        super().__init__(
            keras.layers.Conv2D,
            "conv",
            options,
            batch_norm,
            momentum,
            epsilon,
            activation,
            **kwargs,
        )


@keras.utils.register_keras_serializable("kqat")
class DenseBnAct(_LinearBnAct):
    """Dense, then batch normalization if `batch_norm`, then `activation` (a name or a layer).

    `use_bias=None` gives the Dense layer a bias only where there is no batch normalization.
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
        super().__init__(
            keras.layers.Dense,
            "dense",
            options,
            batch_norm,
            momentum,
            epsilon,
            activation,
            **kwargs,
        )
