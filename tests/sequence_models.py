"""Small models of sequences and volumes: one for each kind of layer, and each of their options."""

import keras
import numpy as np
import tensorflow as tf
from support import assert_verified, chain, data_for, decibels, disturbed, graph, shapes_of

import kqat

CLIP = (7, 3)
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def custom_cell(K):
    class Gated(K.layers.Layer):
        """It joins its input and its state, normalizes, and gives more than a state."""

        def __init__(self, **options):
            super().__init__(**options)
            self.state_size, self.output_size = [4, 3], 2
            self.mix, self.head = K.layers.Dense(8), K.layers.Dense(2)
            self.norm = K.layers.LayerNormalization()

        def build(self, shape):
            self.mix.build((None, 7))
            self.norm.build((None, 8))
            self.head.build((None, 7))
            self.built = True

        def call(self, x, states):
            h, delayed = states
            gate, news = tf.split(self.norm(self.mix(tf.concat([x, h], -1))), 2, -1)
            h = tf.sigmoid(gate) * h * 0.9 + tf.nn.softsign(news)
            return self.head(tf.concat([h, delayed], -1)), [h, x]

    return Gated()


def layer(name, *arguments, shape=CLIP, **options):
    return lambda K: chain(K, getattr(K.layers, name)(*arguments, **options), shape=shape)


def on_tokens(make):
    def model(K):
        spread = K.initializers.RandomNormal(stddev=0.7)
        table = K.layers.Embedding(11, 3, spread, mask_zero=True)
        return chain(K, table, make(K), shape=(7,), dtype="int32")

    return model


def encoder_and_decoder(K):
    def body(source, target):
        _, *states = K.layers.LSTM(4, return_state=True)(source)
        return K.layers.LSTM(4, return_sequences=True, return_state=True)(
            target, initial_state=states
        )

    return graph(K, body, CLIP, (5, 2))


def called_twice(K):
    shared = K.layers.GRU(4)
    return graph(K, lambda a, b: K.layers.Subtract()([shared(a), shared(b)]), CLIP, (5, 3))


def stacked(K):
    cells = [K.layers.LSTMCell(4), K.layers.GRUCell(3)]
    return chain(K, K.layers.RNN(cells, return_sequences=True), shape=CLIP)


def both_ways(name, mode="concat", **options):
    return lambda K: K.layers.Bidirectional(getattr(K.layers, name)(4, **options), mode)


MODELS = {
    "lstm": layer("LSTM", 4),
    "lstm sequences": layer("LSTM", 4, return_sequences=True, use_bias=False),
    "lstm relu": layer("LSTM", 4, activation="relu"),
    "lstm dropout": layer("LSTM", 4, dropout=0.2, recurrent_dropout=0.3),
    "lstm open length": layer("LSTM", 4, shape=(None, 3)),
    "gru": layer("GRU", 4, return_sequences=True),
    "gru reset before": layer("GRU", 4, reset_after=False, go_backwards=True),
    "gru unrolled": layer("GRU", 4, unroll=True, recurrent_activation="hard_sigmoid"),
    "simple": layer("SimpleRNN", 4, return_sequences=True),
    "bidirectional": lambda K: chain(K, both_ways("LSTM", return_sequences=True)(K), shape=CLIP),
    "masked lstm": on_tokens(lambda K: K.layers.LSTM(4, return_sequences=True)),
    "masked gru": on_tokens(lambda K: K.layers.GRU(4)),
    "masked bidirectional": on_tokens(both_ways("GRU", "sum", return_sequences=True)),
    "masked custom": on_tokens(lambda K: K.layers.RNN(custom_cell(K))),
    "custom": lambda K: chain(K, K.layers.RNN(custom_cell(K), return_sequences=True), shape=CLIP),
    "stacked": stacked,
    "encoder and decoder": encoder_and_decoder,
    "called twice": called_twice,
    "convolutional": layer("ConvLSTM2D", 2, 3, padding="same", dropout=0.1, shape=(4, 5, 5, 2)),
}


def data_of(model, count=16):
    """Tokens end in padding, and the first example starts with it."""
    x = data_for(model, count)
    if isinstance(x, np.ndarray) and x.dtype == "int32":
        x *= np.arange(x.shape[1]) < np.arange(count)[:, None] % x.shape[1] + 2
        x[0, 0] = 0
    return x


def quantized(name, K=keras, **options):
    """One of `MODELS` in float and quantized, and its data."""
    model = disturbed(MODELS[name](K))
    x = data_of(model)
    return model, kqat.quantize_model(model, calibration_data=x, **options), x


def assert_exports_as_trained(q, x, path, **options):
    assert_verified(q, path, x, input_shape=shapes_of(q, x), **options)
    assert kqat.inspect(path).integer_only
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 35


def stack(*rows, shape=(12, 3)):
    """Each row is a layer's name, its arguments, and perhaps a dict of options."""

    def made(K, name, *arguments):
        options = arguments[-1] if arguments and isinstance(arguments[-1], dict) else None
        return getattr(K.layers, name)(*arguments[: -1 if options else None], **options or {})

    return lambda K: chain(K, *(made(K, *row) for row in rows), shape=shape)


CAUSAL = {"padding": "causal"}
SEQUENCES = {"return_sequences": True}


def temporal_block(K):
    L = K.layers

    def body(x):
        y = L.Conv1D(3, 3, dilation_rate=2, **CAUSAL)(x)
        y = L.SpatialDropout1D(0.1)(L.ReLU()(L.BatchNormalization()(y)))
        return [L.LayerNormalization()(x + y), L.GlobalMaxPooling1D()(y)]

    return graph(K, body, (12, 3))


def steered(K):
    """A vector for the whole clip starts the state, and scales each frame."""

    def body(x, speaker):
        y = K.layers.GRU(4, **SEQUENCES)(x, initial_state=K.layers.Dense(4, "tanh")(speaker))
        return y * K.layers.Reshape((1, 4))(K.layers.Dense(4)(speaker))

    return graph(K, body, (12, 3), (2,))


# Each with the frames that its file takes a call.
STREAMS = {
    "causal then recurrent": (
        stack(
            ("Conv1D", 4, 3, CAUSAL), ("GRU", 4, SEQUENCES), ("LSTM", 4, SEQUENCES), ("Dense", 2)
        ),
        1,
    ),
    "temporal block": (temporal_block, 1),
    "strided": (stack(("Conv1D", 4, 3, 2, CAUSAL), ("MaxPooling1D", 3), ("GRU", 4)), 6),
    "ragged end": (stack(("SimpleRNN", 4, SEQUENCES), ("Conv1D", 4, 4, 5, CAUSAL)), 5),
    "causal pool": (stack(("ZeroPadding1D", (2, 0)), ("AveragePooling1D", 3, 1), ("Softmax",)), 1),
    "delay": (stack(("Dense", 2), ("ZeroPadding1D", (2, 0)), ("Cropping1D", (0, 2))), 1),
    "down and up": (
        stack(("Conv1D", 4, 2, 2), ("UpSampling1D", 2), ("Conv1DTranspose", 2, 2, 2)),
        2,
    ),
    "stacked frames": (stack(("Reshape", (4, 9)), ("Conv1D", 4, 2, CAUSAL)), 3),
    "valid then pooled": (
        stack(
            ("Conv1D", 4, 3, 2), ("DepthwiseConv1D", 2), ("GlobalAveragePooling1D",), ("Dense", 2)
        ),
        2,
    ),
    "spectrogram": (
        stack(
            ("ZeroPadding2D", ((2, 0), (1, 1))),
            ("Conv2D", 4, 3, (1, 2)),
            ("Conv2D", 2, (1, 3), {"padding": "same"}),
            ("Flatten",),
            ("Dense", 3),
            shape=(9, 6, 1),
        ),
        1,
    ),
    "any length": (stack(("Conv1D", 4, 3, 2, CAUSAL), ("LSTM", 4), shape=(None, 3)), 2),
    "video": (
        stack(("ZeroPadding3D", ((1, 0), (0, 0), (0, 0))), ("Conv3D", 2, 2), shape=(4, 3, 3, 2)),
        1,
    ),
    "steered": (steered, 1),
    "tokens": (MODELS["masked lstm"], 1),
    "stacked cells": (stacked, 1),
}

FIRST = {"data_format": "channels_first"}


def channels_first(K):
    L = K.layers

    def body(x):
        x = L.Conv2D(4, 3, **FIRST)(L.ZeroPadding2D(1, **FIRST)(x))
        x = L.ReLU()(L.BatchNormalization(axis=1)(x))
        y = L.SeparableConv2D(4, 3, padding="same", activation="swish", **FIRST)(x)
        x = L.MaxPooling2D(**FIRST)(L.Concatenate(1)([L.Add()([x, y]), y]))
        x = L.UpSampling2D(**FIRST)(x)
        return L.Dense(3)(L.GlobalAveragePooling2D(**FIRST)(x))

    return graph(K, body, (3, 6, 4))


VOLUME = (5, 4, 6, 4)
SAME = {"padding": "same"}
LAYOUTS = {
    "volume": stack(
        ("Conv3D", 4, 3, SAME),
        ("BatchNormalization",),
        ("ReLU",),
        ("MaxPooling3D",),
        ("Conv3D", 2, 1),
        ("GlobalAveragePooling3D",),
        shape=VOLUME,
    ),
    "strided groups": stack(
        ("Conv3D", 4, (3, 2, 3), (2, 1, 2), "same", {"groups": 2}),
        ("AveragePooling3D", (3, 1, 1), 2, "same"),
        shape=VOLUME,
    ),
    "dilated": stack(("Conv3D", 3, 2, {"dilation_rate": 2}), shape=VOLUME),
    "open volume": stack(("Conv3D", 3, 3, 2, SAME), ("MaxPooling3D",), shape=(None, None, None, 2)),
    "channels first": channels_first,
    "channels first in 3-D": stack(("Conv3D", 4, 2, FIRST), ("MaxPool3D", 2, FIRST), shape=VOLUME),
    "channels first in a cell": stack(("ConvLSTM2D", 2, 3, FIRST), shape=(3, 2, 5, 5)),
}
