"""Reading and changing the variables of a layer with a kernel, whatever their stored shape.

Rounding, fine-tuning and the search's equalization all see a kernel as a matrix of shape
[rows, output channels]. A row is one of the values that an output is computed from. The matrix
holds the stored weights, before any batch normalization (BN) is folded in.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from kqat.layers import QuantizedLinear


def as_matrix(layer: QuantizedLinear, stored: Any) -> tf.Tensor:
    """Reshape values in the shape of the layer's `stored_kernel` to [rows, output channels]."""
    return layer.linear.as_matrix(tf.reshape(tf.convert_to_tensor(stored), layer.kernel_shape))


def as_stored(layer: QuantizedLinear, matrix: Any) -> tf.Tensor:
    """Reshape a matrix of shape [rows, output channels] to that of the layer's `stored_kernel`."""
    assert layer.stored_kernel is not None
    return tf.reshape(layer.linear.as_kernel(matrix, layer.kernel_shape), layer.stored_kernel.shape)


def stored_matrix(layer: QuantizedLinear) -> np.ndarray:
    """A copy of the layer's stored kernel, in the shape [rows, output channels]."""
    return as_matrix(layer, layer.stored_kernel).numpy()


def store_matrix(layer: QuantizedLinear, matrix: np.ndarray) -> None:
    """Assign a matrix of shape [rows, output channels] to the layer's stored kernel."""
    assert layer.stored_kernel is not None
    layer.stored_kernel.assign(as_stored(layer, np.float32(matrix)))


def can_scale_inputs(layer: QuantizedLinear) -> bool:
    """Whether `scale_inputs` can change this layer's kernel with no other effect.

    The kernel must be a variable that only one call uses, with no custom quantizer, clustering or
    constraint.
    """
    if layer.stored_kernel is None or len(layer.sites) > 1 or layer.custom:
        return False
    is_clustered = layer.structure is not None and layer.structure.is_clustered
    return not is_clustered and not any(spec.constraint for spec, _ in layer.own.entries)


def scale_inputs(layer: QuantizedLinear, factors: np.ndarray) -> None:
    """Change a kernel so that it acts as if each input channel were multiplied by a factor first.

    Args:
        layer: A layer for which `can_scale_inputs` holds. It is changed in place.
        factors: Of shape [input channels].
    """
    by_entry = layer.linear.by_input_channel(factors, layer.kernel_shape)
    store_matrix(layer, stored_matrix(layer) * by_entry)


def can_scale_outputs(layer: QuantizedLinear) -> bool:
    """Whether `scale_outputs` can change this layer's weights with no other effect.

    Besides what `can_scale_inputs` asks, a BN must have an unconstrained gamma and beta. Without a
    BN, any bias must be a variable.
    """
    if (norm := layer.norm) is not None:
        is_free = not (norm.gamma_constraint or norm.beta_constraint)
        return can_scale_inputs(layer) and norm.scale and is_free
    has_bias = len(layer.sites[0].program.results) > 2
    return can_scale_inputs(layer) and (not has_bias or layer.stored_bias is not None)


def scale_outputs(layer: QuantizedLinear, factors: np.ndarray) -> None:
    """Change a layer's weights so that each output channel is multiplied by a factor.

    Args:
        layer: A layer for which `can_scale_outputs` holds. It is changed in place.
        factors: Of shape [output channels]. They apply before the layer's clamp.
    """
    if layer.norm is None:
        store_matrix(layer, stored_matrix(layer) * factors)
        vectors = [layer.stored_bias]
    else:
        vectors = [layer.norm.gamma, layer.norm.beta]
    for vector in vectors:
        if vector is not None:
            vector.assign(vector.numpy() * np.float32(factors).reshape(vector.shape))


def can_shift(layer: QuantizedLinear) -> bool:
    """Whether the layer has a variable that `shift_by` may change: a bias, or a trainable BN."""
    return layer.stored_bias is not None or (layer.norm is not None and layer.norm.trainable)


def shift_by(layer: QuantizedLinear, offsets: np.ndarray, gain: np.ndarray) -> None:
    """Add `offsets` to the layer's folded bias, if it has a variable to hold them.

    `gain` is the factor by which folding multiplies each channel. Both have the shape
    [output channels].
    """
    raw = np.divide(offsets, gain, out=np.zeros_like(gain), where=gain != 0)
    if (bias := layer.stored_bias) is not None:
        bias.assign_add(raw.reshape(bias.shape))
    elif can_shift(layer):
        layer.norm.moving_mean.assign_sub(raw)
