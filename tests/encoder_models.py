"""Small transformers, wide enough for blocks of 32, and tokens for them."""

import numpy as np
import tensorflow as tf
from support import disturbed

TOKENS, WORDS, WIDTH = 6, 40, 32


def encoder(K, row=None, blocks=1, tied=False):
    """With `row`, a classifier that reads that token. Otherwise it gives every token's result."""
    L, ops = K.layers, getattr(K, "ops", None)
    ids = K.Input((TOKENS,), dtype="int32", name="ids")
    words = L.Embedding(WORDS, WIDTH, embeddings_initializer="he_normal", name="words")
    x = words(ids)
    mask = (ids != 0 if ops is None else ops.not_equal(ids, 0))[:, None]
    for block in range(blocks):
        attended = L.MultiHeadAttention(2, WIDTH // 2)(x, x, attention_mask=mask)
        x = L.LayerNormalization()(x + attended)
        wide = L.Dense(2 * WIDTH, "gelu", name=f"up{block}")(x)
        x = L.LayerNormalization()(x + L.Dense(WIDTH, name=f"down{block}")(wide))
    if tied:
        return disturbed(K.Model(ids, tied_head(K, words)(x)))
    return disturbed(K.Model(ids, x if row is None else L.Dense(5, name="head")(x[:, row])))


def tied_head(K, embedding):
    class Head(K.layers.Layer):
        def call(self, x):
            return tf.matmul(x, embedding.embeddings, transpose_b=True)

    return Head(name="head")


def sentences(count=16, seed=0):
    """Each ends in up to two tokens of padding."""
    ids = np.int32(np.random.default_rng(seed).integers(1, WORDS, (count, TOKENS)))
    return ids * (np.arange(TOKENS) < TOKENS - np.arange(count)[:, None] % 3)
