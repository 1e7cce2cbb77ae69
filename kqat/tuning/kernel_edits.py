"""Changing the variables of a layer with a kernel, whatever shape they are stored in."""

from typing import Any

import numpy as np
import tensorflow as tf

from kqat.layers.linear import QuantizedLinear


def as_matrix(layer: QuantizedLinear, stored: Any) -> tf.Tensor:
    """Values in the shape of `stored_kernel`, with one column for each output channel."""
    return layer.linear.as_matrix(tf.reshape(tf.convert_to_tensor(stored), layer.kernel_shape))


def as_stored(layer: QuantizedLinear, matrix: Any) -> tf.Tensor:
    """The reverse."""
    assert layer.stored_kernel is not None
    return tf.reshape(layer.linear.as_kernel(matrix, layer.kernel_shape), layer.stored_kernel.shape)


def stored_matrix(layer: QuantizedLinear) -> np.ndarray:
    return as_matrix(layer, layer.stored_kernel).numpy()


def store_matrix(layer: QuantizedLinear, matrix: np.ndarray) -> None:
    assert layer.stored_kernel is not None
    layer.stored_kernel.assign(as_stored(layer, np.float32(matrix)))


def can_scale_inputs(layer: QuantizedLinear) -> bool:
    """Whether `scale_inputs` can change the kernel, with no other effect."""
    if layer.stored_kernel is None or len(layer.sites) > 1 or layer.custom:
        return False
    is_clustered = layer.structure is not None and layer.structure.is_clustered
    return not is_clustered and not any(spec.constraint for spec, _ in layer.own.entries)


def scale_inputs(layer: QuantizedLinear, factors: np.ndarray) -> None:
    """Act as if each input channel were multiplied by its factor first."""
    by_entry = layer.linear.by_input_channel(factors, layer.kernel_shape)
    store_matrix(layer, stored_matrix(layer) * by_entry)


def can_scale_outputs(layer: QuantizedLinear) -> bool:
    """Likewise for `scale_outputs`."""
    if (norm := layer.norm) is not None:
        is_free = not (norm.gamma_constraint or norm.beta_constraint)
        return can_scale_inputs(layer) and norm.scale and is_free
    has_bias = len(layer.sites[0].program.results) > 2
    return can_scale_inputs(layer) and (not has_bias or layer.stored_bias is not None)


def scale_outputs(layer: QuantizedLinear, factors: np.ndarray) -> None:
    """Multiply each output channel by its factor, before the clamp."""
    if layer.norm is None:
        store_matrix(layer, stored_matrix(layer) * factors)
        vectors = [layer.stored_bias]
    else:
        vectors = [layer.norm.gamma, layer.norm.beta]
    for vector in vectors:
        if vector is not None:
            vector.assign(vector.numpy() * np.float32(factors).reshape(vector.shape))


def can_shift(layer: QuantizedLinear) -> bool:
    """Whether there is a variable that `shift_by` may change."""
    return layer.stored_bias is not None or (layer.norm is not None and layer.norm.trainable)


def shift_by(layer: QuantizedLinear, offsets: np.ndarray, gain: np.ndarray) -> None:
    """Add to the folded bias, if there is a variable to hold it."""
    raw = np.divide(offsets, gain, out=np.zeros_like(gain), where=gain != 0)
    if (bias := layer.stored_bias) is not None:
        bias.assign_add(raw.reshape(bias.shape))
    elif can_shift(layer):
        layer.norm.moving_mean.assign_sub(raw)
