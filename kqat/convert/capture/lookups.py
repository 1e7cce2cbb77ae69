"""Recorders for the layers that handle categories: `IntegerLookup` and `CategoryEncoding`.

Integer runtimes have no hash tables, and no operator that counts into bins. So a lookup becomes a
binary search, and an encoding becomes comparisons. `stock_layers.py` lists these recorders.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.capture.recording import Recording
from kqat.core import compat


def record_integer_lookup(trace: Recording, layer: compat.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Record `IntegerLookup` as a binary search of its vocabulary, and then its output encoding.

    An unknown value gets the layer's index for unknown values, or 0 if the layer has none.
    """
    options = layer.get_config()
    mode, unknown = options["output_mode"], options["num_oov_indices"]
    if unknown > 1 or mode == "tf_idf" or options["sparse"] or options["invert"]:
        like = type(layer).call(layer, inputs)
        reason = "has several indices for unknown values, tf_idf, sparse or invert"
        return trace.refuse(reason, [inputs], like.shape, like.dtype)
    with tf.init_scope():
        vocabulary = layer.get_vocabulary()
    # The mask has an index of its own only where the indices are the result.
    has_mask = options["mask_token"] is not None
    first_unknown = int(has_mask and mode == "int")
    first_key = first_unknown + unknown
    indices = {int(key): index for index, key in enumerate(vocabulary) if index >= first_key}
    if has_mask:
        indices[options["mask_token"]] = 0 if mode == "int" else -1
    x = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    limits = np.iinfo(x.dtype.name)
    keys = sorted(key for key in indices if limits.min <= key <= limits.max)
    found = _binary_search(x, keys, [indices[key] for key in keys], first_unknown if unknown else 0)
    if mode == "int":
        return tf.cast(found, tf.int64)
    with tf.init_scope():
        example = tf.fill([size or 1 for size in x.shape], tf.cast(keys[0], inputs.dtype))
        like = type(layer).call(layer, example)
    return _encode(found, like.shape, mode)


def record_category_encoding(
    trace: Recording, layer: compat.Layer, inputs: tf.Tensor, count_weights: Any = None
) -> tf.Tensor:
    """Record `CategoryEncoding` by comparisons. Sparse or weighted output is left to Keras."""
    if layer.sparse or count_weights is not None:
        return type(layer).call(layer, inputs, count_weights)
    with tf.init_scope():
        like = type(layer).call(layer, tf.zeros([size or 2 for size in inputs.shape], tf.int32))
    hot = _encode(tf.cast(inputs, tf.int32), like.shape, layer.output_mode)
    return tf.cast(hot, like.dtype)


def _encode(ids: tf.Tensor, shape: tf.TensorShape, mode: str) -> tf.Tensor:
    """Encode ids in Keras's "one_hot", "multi_hot" or "count" mode.

    `shape` is that of Keras's own result on an example. Only its rank and its last size are used.
    """
    hot = tf.one_hot(ids, shape[-1])
    if len(shape) == hot.shape.rank:
        return hot
    axis = min(ids.shape.rank - 1, 1)
    return tf.reduce_sum(hot, axis) if mode == "count" else tf.reduce_max(hot, axis)


def _binary_search(x: tf.Tensor, keys: list[int], indices: list[int], default: int) -> tf.Tensor:
    """Map each element of `x` to the index of the equal key, or to `default` if there is none.

    `keys` is sorted, and `indices` has an entry for each. The search is unrolled. Each step halves
    the keys that are left, and stores only those that it may compare with.
    """
    levels = max((len(keys) - 1).bit_length(), 1)
    filling = (0, 2**levels - len(keys))
    sorted_keys = np.pad(np.array(keys, x.dtype.name), filling, "edge")
    position = tf.cast(x >= sorted_keys[2 ** (levels - 1)], tf.int32)
    for half in (2**level for level in reversed(range(levels - 1))):
        is_above = x >= tf.gather(sorted_keys[half :: 2 * half], position)
        position = position + position + tf.cast(is_above, tf.int32)
    is_known = tf.cast(tf.equal(x, tf.gather(sorted_keys, position)), tf.int32)
    offsets = np.pad(np.array(indices, np.int32) - default, filling, "edge")
    return tf.gather(offsets, position) * is_known + default
