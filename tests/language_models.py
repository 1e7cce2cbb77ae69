"""Tiny random language models: keras-hub's families, and decoders in plain Keras."""

import keras
import numpy as np
import pytest
from support import disturbed

WORDS, WIDTH, POSITIONS = 96, 32, 100
L, ops = keras.layers, keras.ops


def from_hub(family, *sizes, **options):
    def build():
        models = pytest.importorskip("keras_hub", exc_type=ImportError).models
        backbone = getattr(models, f"{family}Backbone")(WORDS, 2, 4, *sizes, **options)
        for weight in backbone.weights:  # at their first sizes, attention would hardly matter
            if len(weight.shape) > 1:
                weight.assign(keras.random.normal(weight.shape, stddev=0.2))
            else:
                weight.assign(weight + keras.random.normal(weight.shape, stddev=0.2))
        return getattr(models, f"{family}CausalLM")(backbone, preprocessor=None)

    return build


WINDOW = {"use_sliding_window_attention": True, "sliding_window_size": 5}
CAPS = {"attention_logit_soft_cap": 5, "final_logit_soft_cap": 30, "use_post_ffw_norm": True}
FAMILIES = {
    "llama": from_hub("Llama", WIDTH, 64, 2, tie_word_embeddings=True),
    "gpt2": from_hub("GPT2", WIDTH, 64, max_sequence_length=POSITIONS),
    "gemma": from_hub("Gemma", 2, WIDTH, 64, 8, **WINDOW, **CAPS),
    "qwen": from_hub("Qwen", 2, WIDTH, 64, tie_word_embeddings=False, **WINDOW),
}


@keras.saving.register_keras_serializable("tests")
class Embedded(L.Layer):
    """Each token's row, plus a learned one for its position."""

    def __init__(self, mask_zero=False, **kwargs):
        super().__init__(**kwargs)
        self.words = L.Embedding(WORDS, WIDTH, "he_normal", mask_zero=mask_zero, name="words")
        self.places = L.Embedding(POSITIONS, WIDTH, "he_normal", name="places")

    def build(self, shape):
        self.words.build(shape)
        self.places.build(shape)

    def call(self, ids):
        return self.words(ids) + self.places(ops.arange(ops.shape(ids)[1]))

    def compute_mask(self, ids, mask=None):
        return self.words.compute_mask(ids)


class WrittenOut(L.Layer):
    """Attention with the keys first in its einsum, an additive mask, and a bias by distance."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.all_three = L.Dense(3 * WIDTH)

    def call(self, x):
        length = ops.shape(x)[1]
        parts = ops.split(self.all_three(x), 3, -1)
        query, key, value = (ops.reshape(part, (-1, length, 4, WIDTH // 4)) for part in parts)
        places = ops.arange(length, dtype="float32")
        distance = places[:, None] - places
        scores = ops.einsum("bshd,bthd->bhts", key, query) - 0.1 * distance
        weights = ops.softmax(scores + ops.where(distance < 0, -1e9, 0.0))
        return ops.reshape(ops.einsum("bhts,bshd->bthd", weights, value), (-1, length, WIDTH))


def causal(layer, **options):
    return lambda x: layer(x, x, use_causal_mask=True, **options)


def decoder(attend=None, length=None, dtype="int32", mask_zero=False, activation=None, blocks=2):
    ids = keras.Input((length,), dtype=dtype, name="ids")
    x = Embedded(mask_zero, name="embedded")(ids)
    for block in range(blocks):
        mixed = attend() if attend else causal(L.MultiHeadAttention(4, 8, name=f"attention{block}"))
        x = x + mixed(L.LayerNormalization()(x))
        x = x + L.Dense(WIDTH)(L.Dense(2 * WIDTH, "gelu")(L.LayerNormalization()(x)))
    return disturbed(keras.Model(ids, L.Dense(WORDS, activation, name="head")(x)))


PLAIN = {
    "attention": decoder,
    "grouped": lambda: decoder(lambda: causal(L.GroupQueryAttention(8, 4, 2)), dtype="int64"),
    "written out": lambda: decoder(WrittenOut, dtype="float32"),
    "padded, fixed and normalized": lambda: decoder(None, 80, mask_zero=True, activation="softmax"),
}

MODELS = {**PLAIN, **FAMILIES}
NAMES = [pytest.param(name, marks=pytest.mark.hub if name in FAMILIES else ()) for name in MODELS]


def texts(model, count=4, length=70, seed=0):
    length = model.inputs[0].shape[1] or length
    ids = np.int32(np.random.default_rng(seed).integers(1, WORDS, (count, length)))
    return ids if len(model.inputs) == 1 else {"token_ids": ids, "padding_mask": np.ones_like(ids)}
