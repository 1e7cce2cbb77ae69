"""Small models, each with the operators that its file must hold."""

import numpy as np
import tensorflow as tf
from support import VOCABULARY, chain, graph

MODELS = {}
CONV, DEPTHWISE, DENSE = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
SEQUENCE = (6, 8)


def holds(*operators, apart_from=""):
    def register(build):
        MODELS[build.__name__] = (build, " ".join(operators).split(), apart_from.split())
        return build

    return register


def ops(K):
    return getattr(K, "ops", tf)


def conv(K, x, filters=4):
    return K.layers.Conv2D(filters, 3, padding="same")(x)


# Kernels and BN


@holds(CONV, DEPTHWISE, CONV, CONV, "ADD")
def convolutions(K):
    L = K.layers

    def body(x):
        x = L.ReLU(6.0)(L.BatchNormalization(epsilon=0.1)(conv(K, x)))
        y = L.DepthwiseConv2D(3, depth_multiplier=2, dilation_rate=2, padding="same")(x)
        y = L.Conv2D(4, 3, groups=2, padding="same")(L.BatchNormalization(scale=False)(y))
        y = L.Conv2D(4, 3, dilation_rate=2, padding="same")(L.BatchNormalization(center=False)(y))
        return L.ReLU()(L.Add()([x, y]))

    return graph(K, body)


@holds(DEPTHWISE, CONV, "TRANSPOSE_CONV TRANSPOSE_CONV")
def separable_and_transposed(K):
    L = K.layers
    down = [L.SeparableConv2D(4, 3, 2), L.BatchNormalization(), L.Activation("relu")]
    up = [L.Conv2DTranspose(5, 3, 2), L.BatchNormalization(), L.ReLU()]
    return chain(K, *down, *up, L.Conv2DTranspose(2, 3, 2, padding="same"))


@holds("PAD", "RESHAPE RESHAPE", CONV, DEPTHWISE, CONV, "TRANSPOSE_CONV")
def one_dimension(K):
    L = K.layers
    causal = [L.Conv1D(4, 3, padding="causal", dilation_rate=2), L.BatchNormalization(), L.ReLU()]
    rest = [L.SeparableConv1D(4, 2), L.Conv1DTranspose(3, 2, 2)]
    return chain(K, *causal, *rest, shape=SEQUENCE)


@holds(DEPTHWISE, "PAD", CONV)
def spelled_out_padding(K):
    L = K.layers
    as_same = [L.ZeroPadding2D(((0, 1), (0, 1))), L.DepthwiseConv2D(3, 2)]
    return chain(K, *as_same, L.ZeroPadding2D(1), L.Conv2D(4, 3, 2))


@holds(DENSE, DENSE, "MEAN")
def dense_on_sequences(K):
    L = K.layers
    first = [L.Dense(6), L.BatchNormalization(), L.ReLU()]
    return chain(K, *first, L.TimeDistributed(L.Dense(4)), L.GlobalAvgPool1D(), shape=SEQUENCE)


@holds(CONV, DEPTHWISE, "MAX_POOL_2D", DEPTHWISE, CONV, DEPTHWISE, "ADD")
def unfoldable_bn(K):
    L = K.layers

    def body(x):
        x = L.BatchNormalization()(L.Conv2D(4, 3, activation="relu")(x))
        x = conv(K, L.ReLU()(L.BatchNormalization()(L.MaxPool2D()(x))))
        return x + L.BatchNormalization()(x)

    return graph(K, body)


@holds("TRANSPOSE RESHAPE", DEPTHWISE, "RESHAPE TRANSPOSE")
def bn_on_an_inner_axis(K):
    return chain(K, K.layers.BatchNormalization(axis=1), shape=SEQUENCE)


# Activations


@holds(CONV, "PRELU LEAKY_RELU TANH", CONV, "LOGISTIC MUL GELU ELU SOFTMAX")
def activations(K):
    L = K.layers
    first = [L.Conv2D(4, 1), L.PReLU(shared_axes=[1, 2]), L.LeakyReLU(0.1), L.Activation("tanh")]
    second = [L.Conv2D(4, 1, activation="swish"), L.Activation("gelu"), L.ELU(), L.Softmax()]
    return chain(K, *first, *second)


@holds(CONV, "HARD_SWISH", CONV, "HARD_SWISH")
def hard_swishes(K):
    def body(x):
        x = conv(K, x)
        x = conv(K, x * (K.layers.ReLU(6.0)(x + 3.0) * (1 / 6)))
        return K.layers.Lambda(lambda t: t * tf.clip_by_value(t / 6 + 0.5, 0, 1))(x)

    return graph(K, body)


@holds(CONV, "ADD MUL CAST ADD GATHER")
def tabulated_function(K):
    return chain(
        K, K.layers.Conv2D(4, 1), K.layers.Lambda(lambda x: x * tf.tanh(tf.nn.softplus(x)))
    )


@holds(DENSE, "L2_NORMALIZATION", DENSE, "LOG_SOFTMAX")
def unit_vectors(K):
    L = K.layers
    return chain(K, L.Dense(8), L.UnitNormalization(), L.Dense(4, "log_softmax"), shape=(6,))


# Arithmetic and movement


@holds(CONV, CONV, "SUB MUL MAXIMUM MINIMUM ADD MUL MEAN")
def merges(K):
    L = K.layers

    def body(x):
        a, b = conv(K, x), conv(K, x)
        gated = L.Multiply()([L.Subtract()([a, b]), L.GlobalAvgPool2D(keepdims=True)(b)])
        return L.Average()([L.Maximum()([a, gated]), L.Minimum()([a, b])])

    return graph(K, body)


@holds("MUL ADD SUB MUL ADD")
def constants(K):
    pattern = np.float32(np.linspace(-1, 1, 48).reshape(SEQUENCE))
    body = K.layers.Lambda(lambda x: (2.0 - (x * pattern + pattern)) / 3 - 1)
    return chain(K, body, shape=SEQUENCE)


@holds(CONV, "PAD STRIDED_SLICE AVERAGE_POOL_2D RESIZE_NEAREST_NEIGHBOR RESIZE_BILINEAR REDUCE_MAX")
def geometry(K):
    L = K.layers
    frame = [L.ZeroPadding2D(((0, 1), (2, 0))), L.Cropping2D(1), L.AveragePooling2D(3, 2, "same")]
    grow = [L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear")]
    return chain(K, L.Conv2D(4, 1), *frame, *grow, L.GlobalMaxPool2D())


@holds(CONV, "STRIDED_SLICE STRIDED_SLICE LOGISTIC QUANTIZE CONCATENATION RESHAPE TRANSPOSE")
def split_and_join(K):
    def body(x):
        left, right = ops(K).split(conv(K, x), 2, axis=-1)
        joined = K.layers.Concatenate()([ops(K).sigmoid(left), right])
        return K.layers.Permute((2, 1))(K.layers.Reshape((64, 4))(joined))

    return graph(K, body)


@holds("MIRROR_PAD SPACE_TO_DEPTH REVERSE_V2 DEPTH_TO_SPACE TILE SUM")
def tensorflow_calls(K):
    def body(x):
        x = tf.nn.space_to_depth(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT"), 2)
        x = tf.tile(tf.nn.depth_to_space(tf.reverse(x, [1]), 2), [1, 1, 2, 1])
        return tf.reduce_sum(x, 1)

    return chain(K, K.layers.Lambda(body))


@holds("MUL ADD", DEPTHWISE, CONV)
def preprocessing(K):
    L = K.layers
    noise = [L.RandomFlip(), L.RandomContrast(0.1), L.GaussianNoise(0.1)]
    scaling = [L.Rescaling(2.0, 0.5), L.Normalization(mean=[0.1, 0.2, 0.3], variance=[1, 2, 3])]
    return chain(K, *noise, *scaling, L.Conv2D(4, 3), L.SpatialDropout2D(0.2), L.Dropout(0.2))


@holds("QUANTIZE MUL", CONV)
def byte_pixels(K):
    return chain(K, K.layers.Rescaling(1 / 255), K.layers.Conv2D(4, 3), dtype="uint8")


# Sequences

_ATTENTION = f"{DENSE} " * 4 + "BATCH_MATMUL MUL SELECT_V2 SOFTMAX BATCH_MATMUL"
_LAYER_NORM = f"CAST {DEPTHWISE} QUANTIZE"
# A normalization's factor takes these once for each window that its range needs.
_WINDOWS = f"BATCH_MATMUL ADD SUB MAXIMUM MINIMUM {DENSE} MUL"
_MASKED_MEAN = "CAST QUANTIZE SUM SUM ADD CAST ADD GATHER"
# The two Keras arrange heads and masks differently.
_PLUMBING = "RESHAPE TRANSPOSE STRIDED_SLICE LOGICAL_AND"


@holds(_ATTENTION, "ADD", _LAYER_NORM, DENSE, apart_from=f"{_PLUMBING} {_WINDOWS}")
def attention(K):
    L = K.layers

    def body(x):
        y = L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
        return L.Dense(4)(L.LayerNormalization()(x + y))

    return graph(K, body, SEQUENCE)


@holds("GATHER MEAN", DENSE)
def embedding(K):
    L = K.layers
    layers = [L.Embedding(VOCABULARY, 8), L.GlobalAvgPool1D(), L.Dense(4)]
    return chain(K, *layers, shape=(6,), dtype="int32")


@holds("GATHER NOT_EQUAL", _ATTENTION, _MASKED_MEAN, apart_from=f"{_PLUMBING} MUL SELECT_V2")
def masked_tokens(K):
    L = K.layers
    ids = K.Input((6,), dtype="int32")
    x = L.Embedding(VOCABULARY, 8, mask_zero=True, embeddings_initializer="normal")(ids)
    return K.Model(ids, L.GlobalAvgPool1D()(L.MultiHeadAttention(2, 4)(x, x)))


# Structure


@holds(CONV, CONV, "SUB")
def shared_tower(K):
    L = K.layers
    tower = chain(K, K.Sequential([L.Conv2D(4, 3)]), L.BatchNormalization(), L.ReLU())
    return graph(K, lambda a, b: tower(a) - tower(b), (8, 8, 3), (8, 8, 3))


@holds(DENSE, DENSE)
def tied_autoencoder(K):
    class Tied(K.layers.Layer):
        def __init__(self):
            super().__init__()
            self.encoder = K.layers.Dense(4, "relu")

        def call(self, x):
            return tf.matmul(self.encoder(x), self.encoder.kernel, transpose_b=True)

    return chain(K, Tied(), shape=(6,))


@holds(CONV, DENSE)
def custom_kernels(K):
    class Mixer(K.layers.Layer):
        def build(self, shape):
            self.filters = self.add_weight(name="filters", shape=(3, 3, shape[-1], 4))
            self.matrix = self.add_weight(name="matrix", shape=(4, 5))
            self.bias = self.add_weight(name="bias", shape=(5,))

        def call(self, x):
            x = tf.nn.relu(tf.nn.conv2d(x, self.filters, 1, "SAME"))
            return tf.einsum("bhwc,cd->bhwd", x, self.matrix) + self.bias

    return chain(K, Mixer())


@holds("GATHER RESHAPE QUANTIZE CONCATENATION", DENSE, DENSE)
def dictionaries(K):
    L = K.layers
    inputs = {"z": K.Input((3,), name="z"), "a": K.Input((2,), dtype="int64", name="a")}
    x = L.Concatenate()([inputs["z"], L.Flatten()(L.Embedding(VOCABULARY, 2)(inputs["a"]))])
    return K.Model(inputs, {"y": L.Dense(3, name="y")(x), "b": L.Dense(2, name="b")(x)})


@holds(CONV, "MEAN", DENSE)
def open_image_size(K):
    L = K.layers
    return chain(K, L.Conv2D(4, 3), L.GlobalAvgPool2D(), L.Dense(3), shape=(None, None, 3))
