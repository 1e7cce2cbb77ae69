"""Small models that between them hold every operator, in each form that a kernel treats apart."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from support import as_layer, chain, disturbed, images

X = images(8, (4, 4, 4))
IDS = np.int32(np.random.default_rng(0).integers(0, 4, (8, 4, 4)))
PADDING = [[0, 0], [1, 0], [1, 2], [0, 0]]
RAMP = np.float32(np.linspace(-1, 1, 64).reshape(4, 4, 4))
L = keras.layers
keras.utils.set_random_seed(0)  # the layers below draw their seeds as they are made


def other(x):
    return tf.transpose(x, [0, 2, 1, 3])


@tf.custom_gradient
def steeper(x):
    return tf.identity(x), lambda g: 2 * g


# For each operator, a function of images or a layer that needs it.
ON_REALS = {
    "Linear": L.Conv2D(3, 2),
    "AddV2": lambda x: x + other(x),
    "Sub": lambda x: x - other(x),
    "Mul": lambda x: x * other(x),
    "BatchMatMulV2": lambda x: x @ other(x),
    "Prelu": L.PReLU("random_normal"),
    "Quantize": lambda x: tf.concat([tf.sigmoid(x), x], 1),
    "Clamp": lambda x: tf.nn.relu(x),
    "LeakyRelu": tf.nn.leaky_relu,
    "HardSwish": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "Mean": lambda x: tf.reduce_mean(x, [1, 2]),
    "Sum": lambda x: tf.reduce_sum(x, 1),
    "Elu": tf.nn.elu,
    "Gelu": tf.nn.gelu,
    "Rsqrt": lambda x: tf.math.rsqrt(x + 2),
    "InverseDeviation": L.LayerNormalization(),
    "Table": tf.sin,
    "Sigmoid": tf.sigmoid,
    "Softmax": tf.nn.softmax,
    "LogSoftmax": tf.nn.log_softmax,
    "Tanh": tf.tanh,
    "L2Normalize": lambda x: tf.math.l2_normalize(x, -1),
    "ConcatV2": lambda x: tf.concat([x, other(x)], 2),
    "Maximum": lambda x: tf.maximum(x, other(x)),
    "Minimum": lambda x: tf.minimum(x, other(x)),
    "PadV2": lambda x: tf.pad(x, PADDING, constant_values=0.5),
    "SelectV2": lambda x: tf.where(RAMP > 0, x, other(x)),
    "Mask": lambda x: tf.nn.softmax(tf.where(np.tri(4, dtype=bool), x, -1e9)),
    "GatherV2": lambda x: tf.gather(x, [3, 0, 0], axis=2),
    "MaxPool": L.MaxPool2D(3, 1, "same"),
    "AvgPool": L.AveragePooling2D(2),
    "ResizeNearestNeighbor": L.UpSampling2D(),
    "ResizeBilinear": L.UpSampling2D(interpolation="bilinear"),
    "DepthToSpace": lambda x: tf.nn.depth_to_space(x, 2),
    "SpaceToDepth": lambda x: tf.nn.space_to_depth(x, 2),
    "Max": lambda x: tf.reduce_max(x, 2),
    "Min": lambda x: tf.reduce_min(x, 2),
    "Pad": lambda x: tf.pad(x, PADDING),
    "MirrorPad": lambda x: tf.pad(x, PADDING, "REFLECT"),
    "ReverseV2": lambda x: tf.reverse(x, [1, 3]),
    "Transpose": other,
    "Slice": lambda x: tf.slice(x, [0, 1, 0, 1], [-1, 2, 3, -1]),
    "StridedSlice": lambda x: x[:, ::-2, 1:],
    "Tile": lambda x: tf.tile(x, [1, 2, 1, 1]),
    "BroadcastTo": lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)),
    "Reshape": L.Flatten(),
    "Squeeze": lambda x: tf.squeeze(x[:, :1], 1),
    "ExpandDims": lambda x: tf.expand_dims(x[:, 0], 2),
    "StopGradient": tf.stop_gradient,
    "CustomGradient": steeper,
    "TrainingOnly": L.Dropout(0.5),
    "Passthrough": L.Identity(),
    "EveryStep": L.ConvLSTM1D(2, 2, return_sequences=True),
    "LastStep": [L.Reshape((4, 16)), L.SimpleRNN(3)],
    "Feedback": [L.Reshape((4, 16)), L.GRU(3, reset_after=False)],
    "OnGridOf": [L.Reshape((4, 16)), L.LSTM(3, "relu")],
    "Dropped": [L.Reshape((4, 16)), L.SimpleRNN(3, dropout=0.5, recurrent_dropout=0.5)],
    "ArgMax": lambda x: tf.argmax(x + RAMP * 200, -1),
    "TopK": lambda x: tf.math.top_k(x + RAMP * 200, 2).indices,
    "ArgMin": lambda x: tf.argmin(x + RAMP * 200, -1),
}
ON_INTEGERS = {
    "Cast": lambda i: tf.cast(i, tf.int64),
    "FloorDiv": lambda i: (i - 2) // 2,
    "FloorMod": lambda i: (i - 2) % 3,
    "Equal": lambda i: tf.equal(i, 1),
    "NotEqual": lambda i: tf.not_equal(i, 1),
    "Less": lambda i: i < 2,
    "LessEqual": lambda i: i <= 2,
    "Greater": lambda i: i > 2,
    "GreaterEqual": lambda i: i >= 2,
    "LogicalAnd": lambda i: (i > 0) & (i < 3),
    "LogicalOr": lambda i: (i < 1) | (i > 2),
    "LogicalNot": lambda i: ~(i > 1),
    "All": lambda i: tf.reduce_all(i > 0, 1),
    "Any": lambda i: tf.reduce_any(i > 2, 1),
}


class Sample(NamedTuple):
    """A function or a layer, or a list of them in a row, and inputs for it."""

    steps: Any
    x: np.ndarray = X
    has_kernel: bool = False
    per_channel: bool = True


def kernel(steps, *shape):
    return Sample(steps, images(8, shape or (6, 6, 4)), has_kernel=True)


def shaped(steps, *shape):
    return Sample(steps, images(8, shape))


def five_axes(function):
    return shaped(function, 2, 3, 4, 5)


def codes(low, high, dtype):
    return np.random.default_rng(0).integers(low, high, (8, 4, 4)).astype(dtype)


def signed(x):
    """On a grid with room below zero, which therefore implies no ReLU."""
    return tf.concat([x, -x], -1)


class Around(L.Layer):
    """A function of a layer and the input."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def call(self, x):
        return self.function(self.inner, x)


FORMS = {
    "dense": kernel(L.Dense(5), 12),
    "dense_relu": kernel(L.Dense(5, "relu"), 7),
    "dense_one_unit": kernel(L.Dense(1), 12),
    "dense_on_sequence": kernel(L.Dense(5), 3, 12),
    "dense_on_five_axes": kernel(L.Dense(3), 2, 3, 2, 4),
    "dense_per_tensor": kernel(L.Dense(6), 12)._replace(per_channel=False),
    "conv_per_tensor": kernel(L.Conv2D(4, 3, groups=2))._replace(per_channel=False),
    "dense_large": kernel(L.Dense(256), 256),
    "conv_relu6": kernel([L.Rescaling(20.0), L.Conv2D(3, 3, 2, "same", activation="relu6")]),
    "conv_pointwise": kernel(L.Conv2D(5, 1)),
    "conv_dilated": kernel(L.Conv2D(3, 3, padding="same", dilation_rate=(2, 1))),
    "conv_stride_4": kernel(L.Conv2D(3, 5, 4, "same"), 9, 9, 3),
    "conv_1d": kernel(L.Conv1D(4, 3, 2, "same"), 9, 4),
    "conv_1d_causal": kernel(L.Conv1D(4, 3, padding="causal", dilation_rate=2), 9, 4),
    "conv_grouped": kernel(L.Conv2D(6, 3, groups=2)),
    "conv_grouped_pointwise": kernel(L.Conv2D(6, 1, groups=2)),
    "conv_grouped_1d": kernel(L.Conv1D(4, 3, padding="same", groups=2), 8, 4),
    "conv_one_group_a_channel": kernel(L.Conv2D(8, 3, groups=4)),
    "depthwise": kernel(L.DepthwiseConv2D(3, padding="same")),
    "depthwise_multiplied": kernel(L.DepthwiseConv2D(2, 2, depth_multiplier=2)),
    "depthwise_of_one_channel": kernel(L.DepthwiseConv2D(3, depth_multiplier=4), 6, 6, 1),
    "depthwise_dilated": kernel(L.DepthwiseConv2D(3, padding="same", dilation_rate=2)),
    "depthwise_stride_4": kernel(L.DepthwiseConv2D(4, 4), 8, 8, 4),
    "transposed": kernel(L.Conv2DTranspose(3, 3, 2, "same")),
    "transposed_valid": kernel(L.Conv2DTranspose(3, 2, 2)),
    "transposed_4_by_4": kernel(L.Conv2DTranspose(3, 4, 2, "same")),
    "transposed_stride_3": kernel(L.Conv2DTranspose(2, 2, 3), 3, 3, 20),
    "transposed_unevenly": kernel(L.Conv2DTranspose(2, (1, 2), (1, 3), "same")),
    "transposed_many_channels": kernel(L.Conv2DTranspose(2, 4, 2, "same"), 3, 3, 20),
    "transposed_1d": kernel(L.Conv1DTranspose(3, 3, 2, "same"), 6, 4),
    "transposed_relu": kernel([L.Conv2DTranspose(3, 3, activation="relu"), signed]),
    "transposed_relu_shared": kernel(
        Around(L.Conv2DTranspose(4, 1, activation="relu"), lambda up, x: tf.concat([up(x), x], -1))
    ),
    "conv_3d": kernel(L.Conv3D(3, 2, padding="same"), 3, 4, 4, 2),
    "lstm": kernel(L.LSTM(4, return_sequences=True), 5, 3),
    "gru": kernel(L.GRU(4, return_sequences=True), 5, 3),
    "scale": kernel(L.BatchNormalization()),
    "embedding": Sample(L.Embedding(4, 6), IDS[:, 0], has_kernel=True),
    "embedding_by_int64": Sample(L.Embedding(4, 6), np.int64(IDS[:, 0]), has_kernel=True),
    "relu6_alone": Sample([L.MaxPool2D(), L.ReLU(6.0)], X * 10),
    "clip": Sample(lambda x: tf.clip_by_value(x, -0.3, 0.5)),
    "add_broadcast": Sample(lambda x: x + x[:, :1, :, :1]),
    "add_constant": Sample(lambda x: x + RAMP),
    "mul_broadcast": Sample(lambda x: x * x[:, :1, :1]),
    "maximum_broadcast": Sample(lambda x: tf.maximum(x, x[:, :1, :, :1])),
    "matmul_adjoint": shaped(lambda x: tf.matmul(x, x, transpose_b=True), 3, 5),
    "matmul_adjoint_left": shaped(lambda x: tf.matmul(x, x, transpose_a=True), 3, 5),
    "concat_of_12": Sample(lambda x: tf.concat([x, other(x)] * 6, -1)),
    "concat_constant": Sample(lambda x: tf.concat([x, tf.ones_like(x[:, :1])], 1)),
    "mean_of_channels": Sample(lambda x: tf.reduce_mean(x, -1)),
    "mean_of_rows": shaped(lambda x: tf.reduce_mean(x, 1), 5, 3),
    "mean_kept": Sample(lambda x: tf.reduce_mean(x, [1, 2], keepdims=True)),
    "mean_of_many": Sample(
        L.GlobalAvgPool2D(),
        np.float32(np.linspace(-1, 1, 8)[:, None, None, None]) * np.ones((300, 300, 1), "f"),
    ),
    "sum_of_channels": Sample(lambda x: tf.reduce_sum(x, -1)),
    "max_of_image": Sample(L.GlobalMaxPool2D()),
    "average_pool_same": shaped(L.AveragePooling2D(3, 2, "same"), 7, 7, 2),
    "average_pool_wide": shaped(L.AveragePooling2D(9, 1, "same"), 9, 9, 2),
    "max_pool_stride_4": shaped(L.MaxPool2D(5, 4, "same"), 9, 9, 2),
    "softmax_of_vector": shaped(tf.nn.softmax, 10),
    "slice_forward": Sample(lambda x: x[:, 1:3, :, 1:]),
    "slice_every_other": Sample(lambda x: x[:, ::2, ::2]),
    "slice_of_channels": Sample(lambda x: x[..., ::2]),
    "resize_by_3": Sample(L.UpSampling2D(3)),
    "resize_unevenly": Sample(L.Resizing(6, 8)),
    "prelu_shared": Sample(L.PReLU("random_normal", shared_axes=[1, 2])),
    "prelu_of_vector": shaped(L.PReLU("random_normal"), 6),
    "softplus": Sample(tf.nn.softplus),
    "swish": Sample(tf.nn.silu),
    "layer_norm": shaped(L.LayerNormalization(), 3, 16),
    "layer_norm_wide": shaped(L.LayerNormalization(), 3, 128),
    "rms_norm_twice": shaped([L.RMSNormalization(), tf.tanh, L.RMSNormalization()], 3, 16),
    "group_norm": shaped(L.GroupNormalization(2), 4, 4, 8),
    "attention": shaped(Around(L.MultiHeadAttention(2, 4), lambda mix, x: mix(x, x)), 3, 8),
    "from_uint8": Sample(lambda x: tf.cast(x, tf.float32) / 255, codes(0, 256, "uint8")),
    "from_int32": Sample(lambda x: tf.cast(x, tf.float32) / 9, codes(-9, 9, "int32")),
    "from_bool": Sample(lambda x: tf.cast(x > 0.3, tf.float32)),
    "threshold": Sample(lambda x: x > 0.3),
    "thresholds": Sample(lambda x: tf.less(np.float32([-0.5, 0, 0.2, 0.7]), x)),
    "compare_uint8": Sample(lambda x: x > 99, codes(0, 256, "uint8")),
    "argmax_int32": Sample(lambda x: keras.ops.argmax(x, -1)),
    "argmax_of_rows": Sample(lambda x: keras.ops.argmax(x, 1)),
    "top_values": Sample(lambda x: tf.math.top_k(x, 2).values),
    "one_hot": Sample(lambda i: keras.ops.one_hot(i, 4), IDS[:, 0]),
    "to_uint8": Sample(lambda x: tf.cast(tf.round(x * 100 + 120), tf.uint8)),
    "tile_by_13": Sample(lambda x: tf.tile(x, [1, 13, 1, 2])),
    "sum_of_image": Sample(lambda x: tf.reduce_sum(x, [1, 2])),
    "transpose_five_axes": five_axes(lambda x: tf.transpose(x, [0, 4, 2, 1, 3])),
    "transpose_six_axes": shaped(lambda x: tf.transpose(x, [0, 1, 3, 2, 5, 4]), 2, 3, 2, 3, 2),
    "add_five_axes": five_axes(lambda x: x + x[:, :1, :, :1]),
    "sub_five_axes": five_axes(lambda x: x - x[:, :1, :, :1]),
    "mul_five_axes": five_axes(lambda x: x * x[:, :1, :, :1]),
    "maximum_five_axes": five_axes(lambda x: tf.maximum(x, x[:, :1, :, :1])),
    "pad_five_axes": five_axes(lambda x: tf.pad(x, [*PADDING, [1, 0]])),
    "slice_five_axes": five_axes(lambda x: x[:, 1:, :2, 1:, :3]),
    "concat_five_axes": five_axes(lambda x: tf.concat([x, -x], 2)),
    "mean_five_axes": five_axes(lambda x: tf.reduce_mean(x, [2, 3])),
    "max_five_axes": five_axes(lambda x: tf.reduce_max(x, [1, 3])),
    "softmax_five_axes": five_axes(tf.nn.softmax),
    "tanh_five_axes": five_axes(tf.tanh),
    "matmul_five_axes": five_axes(lambda x: tf.matmul(x, x, transpose_b=True)),
}
SAMPLES = {
    **{name: Sample(steps, has_kernel=name == "Linear") for name, steps in ON_REALS.items()},
    **{name: Sample(steps, IDS) for name, steps in ON_INTEGERS.items()},
    **FORMS,
}


def model_of(steps, x):
    steps = steps if isinstance(steps, list) else [steps]
    layers = [step if isinstance(step, L.Layer) else as_layer(step) for step in steps]
    return disturbed(chain(keras, *layers, shape=x.shape[1:], dtype=x.dtype.name))
