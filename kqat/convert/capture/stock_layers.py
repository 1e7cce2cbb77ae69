"""Recorders for Keras's own ("stock") layers.

A recorder runs in place of a layer's `call` during the trace. It receives the `Recording`, the
layer, and the arguments of `call`, and returns what `call` would. `trace.py` finds it through
`recorder_for`. For options that it does not cover, a recorder either records a refusal or falls
back on `type(layer).call`, which is Keras's code without the hook.

A layer has a recorder if it has a kernel or statistics, or if its operators differ between the two
Keras in a way that makes a poor integer graph. Every other layer is simply traced. To add a
recorder, write the function and give it a row in `_RECORDERS`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from kqat.convert.capture import lookups, recurrent_layers
from kqat.convert.capture.recording import Recording
from kqat.core import compat
from kqat.core.compat import Layer
from kqat.core.numerics.linear import Linear
from kqat.ir import MASKED_LOGIT
from kqat.ir.axes import channels_last_shape, with_channels_last
from kqat.layers import FloatRecurrence

Recorder = Callable[..., tf.Tensor]


def _with_bias(layer: Layer, y: tf.Tensor) -> tf.Tensor:
    return y if layer.bias is None else tf.add(y, tf.cast(layer.bias, y.dtype))


def _refuse(trace: Recording, layer: Layer, x: tf.Tensor, reason: str) -> tf.Tensor:
    """Record that the layer has no integer form, with a result of the layer's output shape."""
    return trace.refuse(reason, [x], layer.compute_output_shape(x.shape))


def _dense(trace: Recording, layer: Layer, inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    shape = (*inputs.shape[:-1], layer.units)
    y = _with_bias(layer, trace.linear(Linear("dense"), [inputs, layer.kernel], shape))
    return y if layer.activation is None else layer.activation(y)


def _convolution(kind: str, trace: Recording, layer: Layer, x: tf.Tensor, **_: Any) -> tf.Tensor:
    """Record a "conv", "depthwise" or "transposed" convolution of any rank."""
    if kind == "transposed" and max(layer.dilation_rate) > 1:
        return _refuse(trace, layer, x, "is both transposed and dilated")
    y = _in_layout(layer, partial(_convolve, trace, layer, kind), x)
    return y if layer.activation is None else layer.activation(y)


def _in_layout(layer: Layer, function: Callable, x: tf.Tensor) -> tf.Tensor:
    """Apply a channels-last function to `x`, between transposes if the layer has channels first."""
    return function(x) if layer.data_format == "channels_last" else with_channels_last(function, x)


def _output_shape(layer: Layer, shape: Sequence[int | None]) -> tuple[int | None, ...]:
    """Return the layer's output shape for an input shape. Both have channels last."""
    if layer.data_format == "channels_last":
        return tuple(layer.compute_output_shape(tuple(shape)))
    return channels_last_shape(layer.compute_output_shape((shape[0], shape[-1], *shape[1:-1])))


def _convolve(trace: Recording, layer: Layer, kind: Any, x: tf.Tensor) -> tf.Tensor:
    """Record a channels-last convolution and its bias. A separable one is two "Linear" leaves."""
    shape, padding = _output_shape(layer, x.shape), layer.padding.upper()
    if padding == "CAUSAL":
        context = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        x, padding = tf.pad(x, [[0, 0], [context, 0], [0, 0]]), "VALID"
    rank = len(layer.kernel_size)
    linear = Linear(kind, layer.strides[:rank], layer.dilation_rate, padding)
    if kind == "transposed":
        linear = dataclasses.replace(linear, overhang=_overhang(layer, x.shape[-1]))
    if not hasattr(layer, "pointwise_kernel"):
        return _with_bias(layer, trace.linear(linear, [x, compat.depthwise_kernel(layer)], shape))
    middle = (*shape[:-1], layer.pointwise_kernel.shape[-2])
    y = trace.linear(linear, [x, layer.depthwise_kernel], middle)
    pointwise = Linear("conv", (1,) * rank, (1,) * rank)
    return _with_bias(layer, trace.linear(pointwise, [y, layer.pointwise_kernel], shape))


def _overhang(layer: Layer, channels: int) -> tuple[int, ...]:
    """Return, for each spatial axis, how far a transposed output exceeds input size x stride."""
    size = 64  # the result does not depend on it
    shape: Any = _output_shape(layer, (1, *[size] * len(layer.strides), channels))
    return tuple(out - size * step for out, step in zip(shape[1:-1], layer.strides, strict=True))


def _axes(layer: Layer, rank: int) -> list[int]:
    """Return the layer's `axis` option as a sorted list of non-negative axes."""
    return sorted(axis % rank for axis in tf.nest.flatten(layer.axis))


def _batch_norm(
    trace: Recording, layer: Layer, inputs: tf.Tensor, training: Any = None, mask: Any = None
) -> tf.Tensor:
    """Record batch normalization as one leaf over the last axis, which `passes/fuse.py` folds."""
    rank = inputs.shape.rank
    axis, *others = _axes(layer, rank)
    unusual = ("renorm", "virtual_batch_size", "adjustment")
    if others or mask is not None or any(getattr(layer, name, None) for name in unusual):
        return _refuse(trace, layer, inputs, "has several axes, a mask, renorm or virtual batches")
    order = [*(i for i in range(rank) if i != axis), axis]
    x = inputs if axis == rank - 1 else tf.transpose(inputs, order)
    y = trace.record("BatchNorm", [x], x.shape, payload=layer, follows_training=bool(training))
    return y if x is inputs else tf.transpose(y, [order.index(i) for i in range(rank)])


def _normalize(x: tf.Tensor, axes: list[int], layer: Layer) -> tf.Tensor:
    """Normalize `x` to zero mean and unit variance over `axes`, with the layer's epsilon.

    With Keras's `rms_scaling` option, the mean is subtracted only to find the variance.
    """
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
    numerator = x if getattr(layer, "rms_scaling", False) else centred
    return numerator * tf.math.rsqrt(variance + layer.epsilon)


def _layer_norm(trace: Recording, layer: Layer, inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    """Record layer normalization in one form, whichever operators each Keras would use."""
    axes = _axes(layer, inputs.shape.rank)
    y = _normalize(tf.cast(inputs, tf.float32), axes, layer)
    shape = [size if axis in axes else 1 for axis, size in enumerate(inputs.shape)]
    for weight, combine in ((layer.gamma, tf.multiply), (layer.beta, tf.add)):
        if weight is not None:
            y = combine(y, tf.reshape(tf.cast(weight, y.dtype), shape[axes[0] :]))
    return tf.cast(y, inputs.dtype)


def _group_norm(trace: Recording, layer: Layer, inputs: tf.Tensor, **options: Any) -> tf.Tensor:
    """Record group normalization with the mean subtracted first.

    Keras multiplies out `(x - mean) * factor`. Its two terms would then cancel on a coarse grid.
    """
    is_last = _axes(layer, inputs.shape.rank) == [inputs.shape.rank - 1]
    if not is_last or options.get("mask") is not None or None in inputs.shape[1:]:
        return type(layer).call(layer, inputs, **options)
    channels, positions = inputs.shape[-1], inputs.shape[1:-1].num_elements()
    groups = channels if layer.groups == -1 else layer.groups
    x = tf.reshape(tf.cast(inputs, tf.float32), [-1, positions, groups, channels // groups])
    y = tf.reshape(_normalize(x, [1, 3], layer), [-1, *inputs.shape[1:]])
    for weight, combine in ((layer.gamma, tf.multiply), (layer.beta, tf.add)):
        if weight is not None:
            y = combine(y, tf.cast(weight, y.dtype))
    return tf.cast(y, inputs.dtype)


def _prelu(trace: Recording, layer: Layer, inputs: tf.Tensor) -> tf.Tensor:
    return trace.record("Prelu", [inputs, layer.alpha], inputs.shape)


def _embedding(trace: Recording, layer: Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Record an embedding as a plain gather from its table."""
    ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    return tf.cast(tf.gather(tf.convert_to_tensor(layer.embeddings), ids), layer.compute_dtype)


def _softmax(trace: Recording, layer: Layer, inputs: tf.Tensor, mask: Any = None) -> tf.Tensor:
    """Record a softmax, with a mask as a selection and not as a huge offset to the logits."""
    axes = _axes(layer, inputs.shape.rank)
    x = tf.cast(inputs, tf.float32)
    if mask is not None:
        mask = tf.cast(mask, tf.bool)
        x = tf.where(mask, x, MASKED_LOGIT)
    if len(axes) == 1:
        y = tf.nn.softmax(x, axes[0])
    elif axes == list(range(axes[0], x.shape.rank)) and x.shape[axes[0] :].is_fully_defined():
        flat = tf.reshape(x, [-1, x.shape[axes[0] :].num_elements()])
        y = tf.reshape(tf.nn.softmax(flat), tf.shape(x))
    else:
        return _refuse(trace, layer, inputs, "normalizes over several inner axes")
    if mask is not None and compat.is_keras3(compat.keras_of(layer)):
        y = tf.where(mask, y, 0.0)  # in Keras 3, a row that is all masked gives zeros
    return tf.cast(y, inputs.dtype)


def _upsampling(trace: Recording, layer: Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Record upsampling as an image resize. A sequence is treated as an image of height 1."""
    if inputs.shape.rank == 3:
        return _resize(inputs[:, None], (1, layer.size), "nearest")[:, 0]
    return _in_layout(layer, lambda x: _resize(x, layer.size, layer.interpolation), inputs)


def _resize(x: tf.Tensor, factors: tuple[int, int], method: str) -> tf.Tensor:
    size = x.shape[1:3].as_list() if x.shape[1:3].is_fully_defined() else tf.shape(x)[1:3]
    return tf.cast(tf.image.resize(x, tf.multiply(size, factors), method), x.dtype)


def _central_crop(trace: Recording, layer: Layer, inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    """Record a centre crop as a slice, if the image is known to be large enough."""
    height, width = inputs.shape[1:3]
    if None in (height, width) or height < layer.height or width < layer.width:
        return type(layer).call(layer, inputs)
    top, left = (height - layer.height) // 2, (width - layer.width) // 2
    return inputs[:, top : top + layer.height, left : left + layer.width]


def _each_time_step(trace: Recording, layer: Layer, inputs: tf.Tensor, **options: Any) -> Any:
    """Record `TimeDistributed` as one call, with time merged into the batch axis.

    Keras 3 would call the inner layer anew for each step.
    """
    inner, norm = layer.layer, compat.keras_of(layer).layers.BatchNormalization
    has_norm = any(isinstance(part, norm) for part in compat.layer_tree(inner))
    if has_norm or options.get("mask") is not None or None in inputs.shape[1:]:
        return type(layer).call(layer, inputs, **options)
    if recorder_for(inner) is _dense:
        return inner(inputs)
    y = inner(tf.reshape(inputs, [-1, *inputs.shape[2:]]), training=options.get("training"))
    return tf.nest.map_structure(lambda t: tf.reshape(t, [-1, inputs.shape[1], *t.shape[1:]]), y)


_RECORDERS: dict[str, Recorder] = {
    "Dense": _dense,
    **dict.fromkeys(("Conv1D", "Conv2D", "Conv3D"), partial(_convolution, "conv")),
    **dict.fromkeys(("DepthwiseConv1D", "DepthwiseConv2D"), partial(_convolution, "depthwise")),
    **dict.fromkeys(("SeparableConv1D", "SeparableConv2D"), partial(_convolution, "depthwise")),
    **dict.fromkeys(("Conv1DTranspose", "Conv2DTranspose"), partial(_convolution, "transposed")),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "PReLU": _prelu,
    "Embedding": _embedding,
    "IntegerLookup": lookups.record_integer_lookup,
    "CategoryEncoding": lookups.record_category_encoding,
    "Softmax": _softmax,
    "UpSampling1D": _upsampling,
    "UpSampling2D": _upsampling,
    "CenterCrop": _central_crop,
    "TimeDistributed": _each_time_step,
    **dict.fromkeys(("RNN", "LSTM", "GRU", "SimpleRNN"), recurrent_layers.record_rnn),
    **dict.fromkeys(("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"), recurrent_layers.record_rnn),
    "Bidirectional": recurrent_layers.record_bidirectional,
}
_BY_CLASS = {
    getattr(module.layers, name): recorder
    for module in compat.KERASES
    for name, recorder in _RECORDERS.items()
}


def cast_inputs(layer: Layer, inputs: Any) -> Any:
    """Cast integer inputs of a layer with weights to float, as the layer's own `call` would."""
    takes_ids = recorder_for(layer) in (_embedding, lookups.record_integer_lookup, _each_time_step)
    if takes_ids or not layer.weights or not tf.is_tensor(inputs) or inputs.dtype.is_floating:
        return inputs
    return tf.cast(inputs, layer.compute_dtype)


def recorder_for(layer: Layer) -> Recorder | None:
    """Return the layer's recorder, or None if the layer should be traced.

    A subclass of a stock layer shares its recorder, unless it overrides the computation.
    """
    if isinstance(layer, FloatRecurrence):
        return recurrent_layers.record_float_recurrence
    for base in type(layer).__mro__:
        if base in _BY_CLASS:
            methods = ("call", "convolution_op")
            same = all(getattr(type(layer), m, None) is getattr(base, m, None) for m in methods)
            return _BY_CLASS[base] if same else None
    return None
