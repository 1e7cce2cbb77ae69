"""kqat's arithmetic, written the plain way. It shares no code with the package."""

import numpy as np
import tensorflow as tf


def activation_grid(low, high, bits=8):
    """The scale and the two ends of an asymmetric grid that holds zero."""
    low, high, steps = min(low, 0.0), max(high, 0.0), 2**bits - 1
    scale = (high - low) / steps
    first = np.floor(low / scale + 0.5)
    return scale, first * scale, (first + steps) * scale


def rounded(x, scale, low, high):
    return np.floor(np.clip(x, low, high) / scale + 0.5) * scale


def folded_matrix(kernel, bias, gamma, beta, mean, variance, epsilon):
    gain = gamma / np.sqrt(variance + epsilon)
    return kernel * gain, beta + gain * (bias - mean)


def weight_scale(kernel, bits=8, per_channel=True):
    axes = tuple(range(kernel.ndim - 1)) if per_channel else None
    return np.abs(kernel).max(axes) / (2 ** (bits - 1) - 1)


def straight_round(x):
    return x + tf.stop_gradient(tf.floor(x + 0.5) - x)


def fake_quant_weights(kernel, per_channel):
    scale = weight_scale(kernel.numpy(), per_channel=per_channel)
    return straight_round(kernel / scale) * scale, scale


def fake_quant_activation(x, scale, low, high):
    passes = (x > low - scale / 2) & (x < high + scale / 2)
    return tf.where(passes, x - tf.stop_gradient(x), 0) + rounded(x.numpy(), scale, low, high)


def conv_block(x, input_scale, weights, epsilon, live, per_channel):
    """A training step's convolution, BN and ReLU, before the result is rounded."""
    kernel, bias, gamma, beta, mean, variance = weights
    gain = gamma / tf.sqrt(variance + epsilon)
    if not live:
        kernel, scale = fake_quant_weights(kernel * gain, per_channel)
        shift = straight_round((beta + gain * (bias - mean)) / (scale * input_scale))
        return tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "VALID") + shift * scale * input_scale)
    gain = tf.stop_gradient(gain)
    z = tf.nn.conv2d(x, fake_quant_weights(kernel * gain, per_channel)[0] / gain, 1, "VALID") + bias
    moments = tf.nn.moments(z, [0, 1, 2])
    return tf.nn.relu(tf.nn.batch_normalization(z, *moments, beta, gamma, epsilon))


def with_gradients(function, *operands):
    """A function's result, and each operand's gradient under an upstream one that varies."""
    operands = list(map(tf.convert_to_tensor, operands))
    with tf.GradientTape() as tape:
        tape.watch(operands)
        y = function(*operands)
        loss = y * tf.sin(tf.reshape(tf.range(tf.size(y), dtype=y.dtype), tf.shape(y)))
    return [y, *tape.gradient(loss, operands)]
