"""The decoding of a detector's outputs: from offsets to boxes, and non-maximum suppression.

A detector of keras-hub's does that in `predict`, after the network. So it is no part of the
quantized model's graph, whose outputs the loss needs as they are. A file for LiteRT goes on to
decode them, in float, by the task's own `decode_predictions`. Only its suppression is replaced, as
that has loops where LiteRT has one operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.convert.tasks import network_inputs, preprocessor_of
from kqat.core import KqatError, compat

# From the network's flat outputs to the decoded ones, by name.
Decoder = Callable[..., dict[str, tf.Tensor]]
_SUPPRESSION_OPTIONS = ("iou_threshold", "confidence_threshold", "max_detections", "from_logits")


def is_detector(model: compat.Model) -> bool:
    """Whether a task, or the quantized model of one, decodes boxes in its `predict`."""
    return hasattr(model, "decode_predictions") and hasattr(model, "anchor_generator")


def blank_images(model: compat.Model, shape: Sequence[int]) -> tf.Tensor:
    """Zeros in the shape that a detector's network sees, for a batch of images of this `shape`."""
    images = tf.zeros(shape)
    return tf.zeros_like(network_inputs(model, images)) if preprocessor_of(model) else images


def anchors(model: compat.Model, shape: Sequence[int]) -> np.ndarray:
    """The box that each row of a detector's outputs refers to, for one image of this shape."""
    return np.concatenate(list(model.anchor_generator(blank_images(model, [1, *shape])).values()))


def own_decoder(q: compat.Model, shape: Sequence[int]) -> Decoder:
    """Make the function by which `q.predict` decodes, for a batch of images of this `shape`."""
    nesting = compat.graph_io(q).outputs  # type: ignore[union-attr]
    seen = blank_images(q, shape).shape

    def decode(*heads: Any) -> dict[str, tf.Tensor]:
        return q.decode_predictions(tf.nest.pack_sequence_as(nesting, heads), tf.zeros(seen))

    return decode


def deployed_decoder(q: compat.Model, shape: Sequence[int]) -> Decoder:
    """Make a function with the results of `own_decoder`, in operators that LiteRT has.

    Raises:
        KqatError: If the detector has a decoder of the user's own.
    """
    layer, decode = q.prediction_decoder, own_decoder(q, shape)
    if not type(layer).call.__module__.startswith("keras_hub"):
        raise KqatError(
            f"Layer '{layer.name}' ({type(layer).__name__}) decodes the boxes in a way that kqat "
            "cannot write. Set q.prediction_decoder to a keras_hub.layers.NonMaxSuppression."
        )

    def suppress(boxes: tf.Tensor, scores: tf.Tensor, images: Any = None) -> dict[str, tf.Tensor]:
        convert = compat.keras_of(q).utils.bounding_boxes.convert_format
        height, width = images.shape[1:3]
        corners = convert(boxes, layer.bounding_box_format, "yxyx", height=height, width=width)
        options = [getattr(layer, name) for name in _SUPPRESSION_OPTIONS]
        found = [_suppress(boxes[i], corners[i], scores[i], *options) for i in range(shape[0])]
        return tf.nest.map_structure(lambda *parts: tf.stack(parts), *found)

    def with_one_operator(*heads: Any) -> dict[str, tf.Tensor]:
        with compat.PROCESS_LOCK, compat.patch_attributes([(layer, "call", suppress)]):
            return decode(*heads)

    return with_one_operator


def _suppress(
    boxes: tf.Tensor,
    corners: tf.Tensor,
    scores: tf.Tensor,
    most_overlap: float,
    least_confidence: float,
    most: int,
    are_logits: bool,
) -> dict[str, tf.Tensor]:
    """Keep the best of one image's boxes that do not overlap, and fill up the results with -1.

    `boxes` are [anchors, 4] in the user's format, and `corners` the same as top, left, bottom and
    right. `scores` are [anchors, classes].
    """
    best, count = tf.reduce_max(scores, -1), scores.shape[0]
    confidence = tf.sigmoid(best) if are_logits else best
    # Rounded scores often tie, and keras-hub then prefers the later anchor. Ranks never tie.
    falling, backward = tf.math.top_k(tf.reverse(confidence, [0]), count)
    order = count - 1 - backward
    ranks = tf.where(falling > least_confidence, np.arange(count, 0, -1, dtype=np.float32), -1.0)
    picks, valid = tf.raw_ops.NonMaxSuppressionV4(
        boxes=tf.gather(corners, order),
        scores=ranks,
        max_output_size=most,
        iou_threshold=most_overlap,
        score_threshold=0.0,
        pad_to_max_output_size=True,
    )
    chosen, is_valid = tf.gather(order, picks), tf.range(most) < valid
    labels = tf.argmax(tf.gather(scores, chosen), -1, tf.int32)
    return {
        "boxes": tf.where(is_valid[:, None], tf.gather(boxes, chosen), -1.0),
        "confidence": tf.where(is_valid, tf.gather(confidence, chosen), -1.0),
        "labels": tf.where(is_valid, labels, -1),
        "num_detections": valid,
    }
