"""Write the current format's sample models, with every kind of layer. Run it once a format.

Use the oldest Keras that kqat supports, as an older Keras cannot read a newer one's layers.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

import kqat
from kqat.core import compat
from kqat.layers.versioned import FORMAT_VERSION


@tf.custom_gradient
def halved_gradient(x):
    return tf.identity(x), lambda g: g / 2


def build(K):
    L = K.layers
    pixels, tokens = K.Input((6, 6, 2), name="pixels"), K.Input((3,), dtype="int32", name="tokens")
    frames = L.Masking()(L.Reshape((6, 12))(pixels))
    x = L.ReLU(6.0)(L.BatchNormalization()(L.Conv2D(3, 3, name="conv")(pixels)))
    x = L.Flatten()(L.Dropout(0.1)(L.MaxPool2D()(x)))
    words = L.Dense(2, name="kept")(L.Embedding(5, 2, name="words")(tokens))
    words = L.Flatten()(L.LSTM(2, return_sequences=True, dropout=0.1)(words))
    words = L.LayerNormalization()(words)
    head = L.Dense(4, "softplus", kernel_regularizer="l2", name="head")
    wide = L.Embedding(5, 32, name="rows")(tokens)
    wide = L.GRU(2, name="dynamic_gru")(L.Dense(4, "gelu", name="blocks")(wide))
    words = L.Concatenate()([words, wide])
    x = L.Lambda(halved_gradient, lambda shape: shape)(
        head(L.Concatenate()([x, words, L.GRU(2)(frames)]))
    )
    head.kernel.assign(head.kernel * (np.arange(head.kernel.shape[0]) % 2)[:, None].astype("f"))
    part = kqat.quantize_model(K.Sequential([K.Input((4,)), L.Dense(4, name="inner")], name="part"))
    return K.Model([pixels, tokens], L.Softmax()(part(x)))


for K in compat.KERASES:
    path = Path(__file__).with_name(f"format{FORMAT_VERSION}-{K.__name__}.keras")
    if path.exists():
        continue
    random = np.random.default_rng(0)
    x = [np.float32(random.normal(size=(8, 6, 6, 2))), np.int32(random.integers(0, 5, (8, 3)))]
    rules = [
        kqat.Rule("words", bits=(4, 8)),
        kqat.Rule("rows", dynamic=True),
        kqat.Rule("blocks", bits=(4, 8), block_size=32),
        kqat.Rule("dynamic_gru", dynamic=True),
        kqat.Rule("kept", skip=True),
        kqat.Rule("head", bits=(4, 8), learned_ranges=True),
    ]
    q = kqat.quantize_model(build(K), calibration_data=x, rules=rules, freeze_bn=5, bits=(8, 8))
    q.compile("adam", "mse")
    q.fit(x, np.ones((8, 4)), epochs=2, verbose=0)
    q.save(path)
    kqat.export(q, path.with_suffix(".tflite"), io_dtype="int8")
    step = kqat.inspect(path.with_suffix(".tflite")).outputs[0]["scale"]
    path.with_suffix(".tflite").unlink()
    kernels = {name: weights.kernel for name, weights in kqat.integer_weights(q).items()}
    np.savez(path.with_suffix(".npz"), pixels=x[0], tokens=x[1], outputs=q(x), step=step, **kernels)
