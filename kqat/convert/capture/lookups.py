"""Recorders for the layers that handle categories: `IntegerLookup` and `CategoryEncoding`.

Integer runtimes have no hash tables, and no operator that counts into bins. So a lookup becomes a
binary search, and an encoding becomes comparisons. `stock_layers.py` lists these recorders.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.capture.recording import Recording
from kqat.core import compat
from kqat.core.numerics.buckets import count_above, most_above


def record_integer_lookup(trace: Recording, layer: compat.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Record `IntegerLookup` as a binary search of its vocabulary, and then its output encoding.

    An unknown value gets one of the layer's indices for unknown values, or 0 if the layer has none.
    """
    options = layer.get_config()
    mode, unknown = options["output_mode"], options["num_oov_indices"]
    is_hashed = unknown > 1 and options.get("oov_method", "floormod") != "floormod"
    if is_hashed or mode == "tf_idf" or options["sparse"] or options["invert"]:
        like = type(layer).call(layer, inputs)
        reason = "hashes unknown values, or has tf_idf, sparse or invert"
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
    keys = sorted((key for key in indices if limits.min <= key <= limits.max), reverse=True)
    default = first_unknown if unknown else 0
    if unknown > 1:
        default += tf.cast(x % unknown, tf.int32)
    found = _look_up(x, keys, [indices[key] for key in keys], default)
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


def _look_up(x: tf.Tensor, keys: list[int], indices: list[int], default: Any) -> tf.Tensor:
    """Map each element of `x` to the index of the equal key, or to `default` if there is none.

    `keys` fall, and `indices` has an entry for each.
    """
    limits = np.array(keys, x.dtype.name)
    above = limits[:-1] if len(keys) > 1 else limits
    position, filling = count_above(x, above), (0, most_above(above) + 1 - len(keys))
    is_known = tf.cast(tf.equal(x, tf.gather(np.pad(limits, filling, "edge"), position)), tf.int32)
    found = tf.gather(np.pad(np.array(indices, np.int32), filling, "edge"), position)
    return (found - default) * is_known + default
