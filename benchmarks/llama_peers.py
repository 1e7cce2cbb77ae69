"""A Llama-style checkpoint as other tools take it, for `language_models.py` to compare with.

LiteRT's converter needs the network written out with its cache, and llama.cpp needs a GGUF file.
"""

import json
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401, as it gives NumPy the checkpoint's bfloat16
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice


def read_checkpoint(repo):
    """The configuration, and the weights by name. A kernel has a row for each output."""
    config = json.loads(Path(hf_hub_download(repo, "config.json")).read_text("utf-8"))
    stored = load_file(hf_hub_download(repo, "model.safetensors"))
    weights = {name.removeprefix("model.").removesuffix(".weight"): x for name, x in stored.items()}
    return config, {name: x.astype(np.float32) for name, x in weights.items()}


class CachedLlama(tf.Module):
    """The network with tied embeddings, whose calls have the ports of kqat's files."""

    def __init__(self, repo, context):
        config, weights = read_checkpoint(repo)
        self.weights = {name: tf.Variable(x) for name, x in weights.items()}
        self.layers, self.epsilon = config["num_hidden_layers"], config["rms_norm_eps"]
        channels = config["hidden_size"] // config["num_attention_heads"]
        self.cache_shape = (config["num_key_value_heads"], context, channels)
        speeds = config["rope_theta"] ** -np.linspace(0, 1, channels // 2, endpoint=False)
        self.turns = np.exp(1j * np.arange(context)[:, None, None] * speeds)

    def project(self, x, name):
        return tf.linalg.matmul(x, self.weights[name], transpose_b=True)

    def normalize(self, x, name):
        energy = tf.reduce_mean(tf.square(x), -1, keepdims=True)
        return self.weights[name] * (x * tf.math.rsqrt(energy + self.epsilon))

    def attend(self, x, index, positions, caches, cos, sin, penalty):
        (groups, _, channels), count = self.cache_shape, x.shape[0]

        def heads(letter):
            y = self.project(x, f"layers.{index}.self_attn.{letter}_proj")
            y = tf.reshape(y, (count, -1, channels))
            if letter != "v":
                real, imaginary = tf.split(y, 2, -1)
                y = tf.concat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)
            return tf.transpose(y, (1, 0, 2))

        def remembered(letter):
            name, corner = f"kv_cache_{letter}_{index}", positions[:1] * [0, 1, 0]
            caches[name] = dynamic_update_slice(caches[name], heads(letter), corner)
            return caches[name]

        queries = tf.reshape(heads("q") / channels**0.5, (groups, -1, channels))
        scores = tf.linalg.matmul(queries, remembered("k"), transpose_b=True)
        shares = tf.nn.softmax(tf.reshape(scores, (-1, *penalty.shape)) + penalty)
        mixed = tf.reshape(shares, scores.shape) @ remembered("v")
        mixed = tf.transpose(tf.reshape(mixed, (-1, count, channels)), (1, 0, 2))
        return self.project(tf.reshape(mixed, x.shape), f"layers.{index}.self_attn.o_proj")

    def __call__(self, tokens, input_pos, **caches):
        x = tf.gather(self.weights["embed_tokens"], tokens[0])
        tables = (self.turns.real, self.turns.imag)
        cos, sin = (tf.gather(np.float32(table), input_pos) for table in tables)
        is_later = tf.range(self.cache_shape[1]) > input_pos[:, None]
        penalty = -1e9 * tf.cast(is_later, tf.float32)
        for index in range(self.layers):
            block = f"layers.{index}"
            y = self.normalize(x, f"{block}.input_layernorm")
            x += self.attend(y, index, input_pos, caches, cos, sin, penalty)
            y = self.normalize(x, f"{block}.post_attention_layernorm")
            gate, up = (self.project(y, f"{block}.mlp.{name}_proj") for name in ("gate", "up"))
            x += self.project(gate * tf.sigmoid(gate) * up, f"{block}.mlp.down_proj")
        if x.shape[0] == 1:
            caches["logits"] = self.project(self.normalize(x, "norm"), "embed_tokens")[None]
        return caches

    def signature(self, count):
        names = (f"kv_cache_{letter}_{i}" for i in range(self.layers) for letter in "kv")
        return tf.function(self.__call__, autograph=False).get_concrete_function(
            tokens=tf.TensorSpec((1, count), tf.int32, "tokens"),
            input_pos=tf.TensorSpec((count,), tf.int32, "input_pos"),
            **{name: tf.TensorSpec(self.cache_shape, name=name) for name in names},
        )


def write_tflite(repo, context, path, optimizes):
    """Write the converter's file, in float or with its dynamic range."""
    network = CachedLlama(repo, context)
    signatures = {"decode": network.signature(1), "prefill_64": network.signature(64)}
    with tempfile.TemporaryDirectory() as saved:
        tf.saved_model.save(network, saved, signatures)
        converter = tf.lite.TFLiteConverter.from_saved_model(saved, list(signatures))
        converter.optimizations = [tf.lite.Optimize.DEFAULT] * optimizes
        path.write_bytes(converter.convert())


def write_gguf(repo, path):
    """Write llama.cpp's float file, with SmolLM's way of splitting a text."""
    import gguf

    config, weights = read_checkpoint(repo)
    tokenizer = json.loads(Path(hf_hub_download(repo, "tokenizer.json")).read_text("utf-8"))
    vocabulary, layers = tokenizer["model"]["vocab"], config["num_hidden_layers"]
    channels = config["hidden_size"] // config["num_attention_heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(layers)
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(vocabulary, key=vocabulary.get))
    file.add_token_merges(tokenizer["model"]["merges"])
    file.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, x in weights.items():
        if name.endswith(("q_proj", "k_proj")):  # llama.cpp rotates neighbours, and not halves
            x = x.reshape(-1, 2, channels // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        file.add_tensor(f"{names.get_name(f'model.{name}')}.weight", x)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
