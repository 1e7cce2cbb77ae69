"""Finds the stock Keras layer that computes a quantized layer's call in float.

`unquantize.py` builds the result of `kqat.to_float` from these. Each function returns None if Keras
has no such layer, and the caller then uses a `FloatOperator`.
"""

from typing import Any

import numpy as np

from kqat.core import compat
from kqat.core.numerics.grid import Clamp
from kqat.layers import QuantizedLinear, Site

_MERGES = {
    "AddV2": "Add",
    "Sub": "Subtract",
    "Mul": "Multiply",
    "Maximum": "Maximum",
    "Minimum": "Minimum",
}
_ACTIVATIONS = {"Sigmoid": "sigmoid", "Tanh": "tanh", "Softmax": "softmax", "Elu": "elu"}


def clamp_layer(keras: Any, clamp: Clamp, name: str) -> Any:
    """A ReLU layer for a clamp that starts at 0, or else None."""
    return keras.layers.ReLU(clamp[1], name=name) if clamp[0] == 0 else None


def operator_layer(keras: Any, site: Site, shapes: list[compat.Shape], name: str) -> Any:
    """The Keras layer for an operator that has no kernel, or None.

    Args:
        keras: The Keras module to take the layer from.
        site: The call to reproduce.
        shapes: The shapes of the operands that are other layers' results.
        name: The new layer's name.
    """
    layers, op, attrs = keras.layers, site.op, site.attrs
    operands = [site.program.instructions[index] for index in site.program.results]
    is_computed = any(x.op not in ("Input", "Const") for x in operands)
    if site.dtype != "float32" or not shapes or is_computed:
        return None
    constants = [x.attrs for x in operands if x.op == "Const"]
    values = [np.reshape(x["value"], x["shape"]).tolist() for x in constants]
    rank = len(shapes[0])
    if op in _MERGES and not values and len(shapes[1]) == rank:
        return getattr(layers, _MERGES[op])(name=name)
    if op in _ACTIVATIONS:
        return layers.Activation(_ACTIVATIONS[op], name=name)
    if op == "Clamp":
        return clamp_layer(keras, (attrs["low"], attrs["high"]), name)
    if op == "LeakyRelu" and attrs["alpha"] >= 0:
        return layers.LeakyReLU(attrs["alpha"], name=name)
    if op == "ConcatV2" and len(shapes) > 1:
        return layers.Concatenate(values[0], name=name)
    if op in ("MaxPool", "AvgPool"):
        pool = layers.MaxPooling2D if op == "MaxPool" else layers.AveragePooling2D
        return pool(attrs["ksize"][1:3], attrs["strides"][1:3], attrs["padding"].lower(), name=name)
    if op in ("Mean", "Max") and rank in (3, 4) and values == [list(range(1, rank - 1))]:
        kind = "Average" if op == "Mean" else "Max"
        pool = getattr(layers, f"Global{kind}Pooling{rank - 2}D")
        return pool(keepdims=attrs["keep_dims"], name=name)
    if op == "Pad" and rank == 4 and values and values[0][0] == values[0][-1] == [0, 0]:
        return layers.ZeroPadding2D(tuple(map(tuple, values[0][1:3])), name=name)
    before, after = list[Any](shapes[0][1:]), list[Any](site.shape[1:])
    keeps_batch = None not in before + after and np.prod(before) == np.prod(after)
    return layers.Reshape(site.shape[1:], name=name) if op == "Reshape" and keeps_batch else None


def linear_layer(
    layer: QuantizedLinear, input_shape: compat.Shape, name: str, activation: Any
) -> Any:
    """The Dense or convolution layer for a quantized one, built and with its trained weights.

    Args:
        layer: The quantized layer. Any batch normalization in it is left to the caller.
        input_shape: The shape of its input, with the batch axis.
        name: The new layer's name.
        activation: The new layer's activation, as Keras takes it.

    Returns:
        The layer. None unless the weights are the layer's own, and each call uses them as they are.
    """
    site, linear, shape = layer.sites[0], layer.linear, layer.kernel_shape.as_list()
    variables = [layer.kernel, layer.bias][: len(site.program.results) - 1]
    is_uniform = all(other.program == site.program for other in layer.sites)
    if linear.kind == "scale" or any(v is None for v in variables) or not is_uniform:
        return None
    has_bias = len(variables) == 2
    options: dict[str, Any] = {"use_bias": has_bias, "activation": activation, "name": name}
    roles = ("depthwise" if linear.kind == "depthwise" else "kernel", "bias")
    for role, variable in zip(roles, variables, strict=False):
        spec = next(spec for spec, other in layer.own.entries if other is variable)
        options |= {f"{role}_regularizer": spec.regularizer, f"{role}_constraint": spec.constraint}
    layers, rank = layer.keras.layers, len(linear.strides)
    if rank:
        options |= {"kernel_size": shape[:-2], "strides": linear.strides}
        options |= {"padding": linear.padding.lower(), "dilation_rate": linear.dilations}
    if linear.kind == "dense":
        stock = layers.Dense(shape[-1], **options)
    elif linear.kind == "depthwise":
        stock = getattr(layers, f"DepthwiseConv{rank}D")(depth_multiplier=shape[-1], **options)
    elif linear.kind == "conv":
        groups = input_shape[-1] // shape[-2]
        stock = getattr(layers, f"Conv{rank}D")(shape[-1], groups=groups, **options)
    else:
        stock = getattr(layers, f"Conv{rank}DTranspose")(shape[-2], **options)
        usual = [
            max(window - stride, 0) if linear.padding == "VALID" else 0
            for window, stride in zip(shape, linear.strides, strict=False)
        ]
        if list(linear.overhang) != usual:  # it has an output padding
            return None
    stock.build(input_shape)
    stock.set_weights([variable.numpy() for variable in variables if variable is not None])
    stock.trainable = layer.own.trainable
    return stock
