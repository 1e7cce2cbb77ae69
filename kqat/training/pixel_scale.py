"""Inferring from a model how its input pixels are scaled: to 0..1, 0..255, -1..1 and so on.

The commands ask when neither a flag nor a `run.json` gives the scale. A float model shows it by its
input type, by rescaling its own input, or by its normalization statistics. A quantized model shows
it by the range of its input. Where the evidence is unclear, the answer is None and never a guess.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.data.feeding import model_ports
from kqat.core.numerics.grid import NARROW
from kqat.formats.deployed.running import FileModel
from kqat.layers import Mode, Replay, is_flat_quantized
from kqat.training import pipeline, statistics
from kqat.training.data import Split
from kqat.training.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

ImageShape = tuple[int, int, int]

# The end of an error message, whose subject is the model.
SCALE_UNKNOWN = (
    "does not show how its pixels are scaled. Give --white 1 for pixels in 0..1 or --white 255 "
    "for 0..255, with --mean and --std if training used them."
)

_SIGNED = (1.0, (0.5,), (0.5,))  # the white, mean and deviation that give -1..1
_BYTES_MEAN = (115.0,)  # about ImageNet's mean in 0..255, which Keras's "caffe" mode subtracts
_SAMPLE_SIZE = 64  # images that are compared with a model's statistics
# Statistics settle a scale only if its misfit is small, and well below that of every other.
_MOST_MISFIT, _CLEAR_FACTOR, _CLEAR_GAP = 1.2, 2.0, 0.3
# The least and the greatest distance from black to white in pixels that count as normalized.
_UNIT_SPANS = (0.5, 8.0)


class InferredScale(NamedTuple):
    """A preprocessing that a model shows it was trained with.

    Attributes:
        preprocessing: Turns pixels in 0..255 into the model's input.
        reason: How the model shows it, as a clause such as "as the model takes bytes".
        misfit: How badly the images fit the model's statistics, as in `Comparison.misfit`. 0 if the
            scale was found in another way.
    """

    preprocessing: Preprocessing
    reason: str
    misfit: float = 0.0


def infer_scale(model: Any, shape: ImageShape, images: Split) -> InferredScale | None:
    """Infer the pixel scale of any kind of model.

    Args:
        model: A float or quantized Keras model, or a `FileModel` that runs an exported file.
        shape: The height, width and channels that the model takes.
        images: The data, of which a float model is run on a sample.

    Returns:
        The scale, or None if the model does not show it.
    """
    if isinstance(model, FileModel):
        return _scale_of_file(model, shape)
    if is_flat_quantized(model):
        # The first range on the way through the model is that of its input.
        black = np.zeros((1, *shape), model_ports(model)[0][0].dtype)
        for call, _, results in Replay(model).walk([black], Mode.DEPLOYED):
            if call.grid is not None:
                _, low, high, _ = np.asarray(results[0].grid).tolist()
                is_usable = call.grid.has_seen_data() and call.grid.format.bits <= NARROW
                return _scale_of_range(shape, low, high) if is_usable else None
    sample = pipeline.plain_batches(images, Preprocessing(shape, 255.0), _SAMPLE_SIZE)
    return scale_of_float_model(model, tf.concat([pixels for pixels, _ in sample], 0))


def scale_of_float_model(model: compat.Model, pixels: tf.Tensor) -> InferredScale | None:
    """Infer a float model's pixel scale from its first layers.

    Args:
        model: A float model with one image input.
        pixels: Sample images in 0..255, of shape (batch, height, width, channels), at the model's
            size.

    Returns:
        The scale, or None if those layers leave any doubt.
    """
    shape = tuple(pixels.shape[1:])
    ends = compat.graph_io(model)
    if ends and tf.as_dtype(tf.nest.flatten(ends.inputs)[0].dtype) == tf.uint8:
        return InferredScale(Preprocessing(shape, 255.0), "as the model takes bytes")
    if white := white_from_rescaling(model, shape):
        return InferredScale(Preprocessing(shape, white), "as the model rescales them itself")
    if not (ranked := rank_scales(model, pixels)):
        return None
    best, second, *_ = ranked
    is_clear = second.misfit > _CLEAR_FACTOR * best.misfit + _CLEAR_GAP
    # Bytes less their mean may be in any order of channels, so they only keep others from winning.
    is_whole = best.preprocessing.mean != _BYTES_MEAN
    return best if is_clear and is_whole and best.misfit < _MOST_MISFIT else None


def white_from_rescaling(model: compat.Model, shape: ImageShape) -> float | None:
    """Find which pixels a model expects, from how it rescales them before its first weights.

    The model is run on an image of zeros and an image of ones. That gives the gain and the offset
    of whatever precedes its first layer with weights, so `x / 255` counts just as a `Rescaling`
    layer does.

    Args:
        model: A float model with one image input.
        shape: The height, width and channels that it takes.

    Returns:
        255 or 1, if the model brings pixels in 0..255 or in 0..1 to about unit size. Otherwise
        None.
    """
    normalization = compat.keras_of(model).layers.Normalization
    layers = [
        x
        for x in compat.layer_tree(model)
        if compat.is_layer(x) and not compat.is_model(x)
        if isinstance(x, normalization) or any(len(w.shape) for w in x.weights if _is_float(w))
    ]
    flat = np.array([np.zeros(shape), np.ones(shape)], "float32")
    seen = next(iter(statistics.record_inputs(model, flat, layers, bool).values()), None)
    if seen is None or len(seen) < 2:
        return None
    black, gain = np.median(seen[0]), np.median(seen[1] - seen[0])
    least, most = _UNIT_SPANS
    # Keras's "caffe" mode takes the mean from bytes, and leaves their size.
    if least <= 255 * gain <= most or (np.isclose(gain, 1, 0.01) and -192 < black < -64):
        return 255.0
    return 1.0 if 1.5 < gain <= most and -gain < black < 0 else None


def _is_float(weight: compat.Variable) -> bool:
    return tf.as_dtype(weight.dtype).is_floating


def rank_scales(model: compat.Model, pixels: tf.Tensor) -> list[InferredScale]:
    """Rank the usual pixel scales by how well they fit the model's first normalization statistics.

    Args:
        model: A float model with one image input.
        pixels: Sample images in 0..255, of shape (batch, height, width, channels).

    Returns:
        The scales, best first. The list is empty if the model holds no statistics.
    """
    shape = tuple(pixels.shape[1:])
    usual: list[Any] = [(1.0,), (255.0,), _SIGNED, (255.0, _BYTES_MEAN)]
    usual += [(1.0, IMAGENET_MEAN, IMAGENET_STD)] if shape[2] == 3 else []
    ranked = []
    for candidate in (Preprocessing(shape, *scaling) for scaling in usual):
        if not (comparisons := statistics.compare_with_training(model, candidate(pixels))):
            return []
        reason = f"as the statistics of layer '{comparisons[0].layer}' show"
        ranked.append(InferredScale(candidate, reason, comparisons[0].misfit))
    return sorted(ranked, key=lambda scale: scale.misfit)


def _scale_of_file(model: FileModel, shape: ImageShape) -> InferredScale | None:
    """Infer the scale from a file's 8-bit input, or from where it quantizes a float input."""
    graph = model.file.main
    port = graph.inputs[0]
    quantized = (op.outputs[0] for op in graph.operators if port in op.inputs and port.is_float)
    for x in (port, *quantized):
        if x.scale is not None and x.dtype in ("int8", "uint8"):
            codes = np.iinfo(x.dtype)
            return _scale_of_range(shape, *x.real(np.array([codes.min, codes.max])))
    return None


def _scale_of_range(shape: ImageShape, low: float, high: float) -> InferredScale | None:
    """The usual scale, if any, that spans about `low` to `high`: a quantized input's range."""
    usual = {
        (0, 1): Preprocessing(shape),
        (0, 255): Preprocessing(shape, 255.0),
        (-1, 1): Preprocessing(shape, *_SIGNED),
    }
    for (black, white), preprocessing in usual.items():
        # Almost any set of images has pixels near black and near white, so a calibrated range
        # falls short of the scale's by little.
        slack = (white - black) / 5
        if -slack / 10 < low - black < slack and -slack / 10 < white - high < slack:
            return InferredScale(preprocessing, f"as the input's range is {low:.3g}..{high:.3g}")
    return None
