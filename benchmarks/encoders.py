"""Three pretrained transformer encoders from Hugging Face, as Keras models."""

import json
from pathlib import Path

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers, ops
from safetensors.numpy import load_file

LENGTH = 32
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
# The other two checkpoints' names for a block's weights are rewritten to DistilBERT's.
RENAMED = {
    "attention.self.": "attention.",
    "attention.attention.": "attention.",
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "layernorm_before": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
    "layernorm_after": "output_layer_norm",
    "encoder.layer": "transformer.layer",
    "distilbert.": "",
    "vit.": "",
}


class Encoder:
    def __init__(self, repo):
        config = json.loads(Path(hf_hub_download(repo, "config.json")).read_text())
        self.heads = config.get("n_heads", config.get("num_attention_heads"))
        self.depth = config.get("n_layers", config.get("num_hidden_layers"))
        self.tensors = {}
        for name, tensor in load_file(hf_hub_download(repo, "model.safetensors")).items():
            for old, new in RENAMED.items():
                name = name.replace(old, new)
            self.tensors[name] = tensor

    def apply(self, make, name, x):
        """The layer `make(width)` on `x`, with the checkpoint's weight and bias of this name."""
        weight, bias = (self.tensors[f"{name}.{kind}"] for kind in ("weight", "bias"))
        layer = make(len(bias), name=name.replace(".", "_"))
        layer.build(x.shape)
        layer.set_weights([weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias])
        return layer(x)

    def dense(self, name, x):
        return self.apply(layers.Dense, name, x)

    def normalize(self, name, x):
        return self.apply(
            lambda _, name: layers.LayerNormalization(epsilon=1e-12, name=name), name, x
        )

    def attend(self, block, x, penalty):
        _, length, width = x.shape
        query, key, value = (
            ops.transpose(
                layers.Reshape((length, self.heads, -1))(
                    self.dense(f"{block}attention.{c}_lin", x)
                ),
                (0, 2, 1, 3),
            )
            for c in "qkv"
        )
        scores = (query * (width / self.heads) ** -0.5) @ ops.transpose(key, (0, 1, 3, 2))
        mixed = ops.softmax(scores if penalty is None else scores + penalty) @ value
        joined = layers.Reshape((length, width))(ops.transpose(mixed, (0, 2, 1, 3)))
        return self.dense(f"{block}attention.out_lin", joined)

    def expand(self, block, x, _):
        wide = ops.gelu(self.dense(f"{block}ffn.lin1", x), approximate=False)
        return self.dense(f"{block}ffn.lin2", wide)

    def stack(self, x, penalty=None, normalizes_first=False):
        for block in (f"transformer.layer.{index}." for index in range(self.depth)):
            for branch, norm in (
                (self.attend, "sa_layer_norm"),
                (self.expand, "output_layer_norm"),
            ):
                if normalizes_first:
                    x = x + branch(block, self.normalize(block + norm, x), penalty)
                else:
                    x = self.normalize(block + norm, x + branch(block, x, penalty))
        return x

    def on_tokens(self):
        """The input, where it is not padding, and the last block's result."""
        tokens = keras.Input((LENGTH,), dtype="int32", name="tokens")
        table = self.tensors["embeddings.word_embeddings.weight"]
        x = layers.Embedding(*table.shape, weights=[table], name="words")(tokens)
        offsets = self.tensors["embeddings.position_embeddings.weight"][:LENGTH]
        if (segments := self.tensors.get("embeddings.token_type_embeddings.weight")) is not None:
            offsets = offsets + segments[0]
        penalty = ops.where(ops.not_equal(tokens, 0), 0.0, -1e9)[:, None, None]
        return tokens, self.stack(self.normalize("embeddings.LayerNorm", x + offsets), penalty)


def minilm():
    return keras.Model(*Encoder(MINILM).on_tokens())


def distilbert():
    encoder = Encoder(DISTILBERT)
    tokens, x = encoder.on_tokens()
    hidden = ops.relu(encoder.dense("pre_classifier", x[:, 0]))
    return keras.Model(tokens, encoder.dense("classifier", hidden))


def vit():
    encoder, pixels = Encoder(VIT), keras.Input((224, 224, 3), name="pixels")
    x = encoder.apply(
        lambda width, name: layers.Conv2D(width, 16, 16, name=name),
        "embeddings.patch_embeddings.projection",
        pixels,
    )
    x = layers.ZeroPadding1D((1, 0))(layers.Reshape((196, -1))(x))
    first = np.pad(encoder.tensors["embeddings.cls_token"][0], [(0, 196), (0, 0)])
    x = x + (encoder.tensors["embeddings.position_embeddings"][0] + first)
    x = encoder.normalize("layernorm", encoder.stack(x, normalizes_first=True)[:, 0])
    return keras.Model(pixels, encoder.dense("classifier", x))
