"""Reading from a model how the pixels of its images are scaled. None of this is a guess."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.training.pipeline import Preprocessing
from kqat.training.recipes import IMAGENET_MEAN, IMAGENET_STD
from kqat.training.statistics import evidence_for, first_inputs

Shape = tuple[int, int, int]

ASK_FOR_WHITE = (
    "Give --white 1 for pixels in 0..1 or --white 255 for 0..255, with --mean and --std if "
    "training used them."
)

_SIGNED = (1.0, (0.5,), (0.5,))  # the white, mean and deviation that give -1..1
_BYTES_MEAN = (115.0,)
# Statistics settle a scale whose misfit is small, and well below that of every other.
_MOST_MISFIT, _CLEAR_FACTOR, _CLEAR_GAP = 1.2, 2.0, 0.3
_UNIT_SPANS = (0.5, 8.0)  # from black to white, in pixels that a model has scaled for itself


class Stated(NamedTuple):
    """A preprocessing that the model speaks for.

    Attributes:
        preprocessing: What the model's input has gone through.
        reason: How the model shows that, as a clause.
        misfit: Of the images to the model's statistics. 0 if the model rescales them itself.
    """

    preprocessing: Preprocessing
    reason: str
    misfit: float = 0.0


def stated_scale(model: compat.Model, pixels: tf.Tensor) -> Stated | None:
    """How a float model takes these images in 0..255, if its first layers leave no doubt."""
    shape = tuple(pixels.shape[1:])
    ends = compat.ends(model)
    if ends and tf.as_dtype(tf.nest.flatten(ends.inputs)[0].dtype) == tf.uint8:
        return Stated(Preprocessing(shape, 255.0), "as the model takes bytes")
    if white := rescaled_white(model, shape):
        return Stated(Preprocessing(shape, white), "as the model rescales them itself")
    if not (ranked := by_misfit(model, pixels)):
        return None
    best, second, *_ = ranked
    is_clear = second.misfit > _CLEAR_FACTOR * best.misfit + _CLEAR_GAP
    # Bytes less their mean may be in any order of channels, so they only keep others from winning.
    is_whole = best.preprocessing.mean != _BYTES_MEAN
    return best if is_clear and is_whole and best.misfit < _MOST_MISFIT else None


def rescaled_white(model: compat.Model, shape: Shape) -> float | None:
    """255 or 1, if the model brings such pixels to about unit size before any layer with weights.

    It goes by the values, so `x / 255` counts as a `Rescaling` layer does.
    """
    normalization = compat.keras_of(model).layers.Normalization
    layers = [
        x
        for x in compat.parts(model)
        if compat.is_layer(x) and not compat.is_model(x)
        if isinstance(x, normalization) or any(len(w.shape) for w in x.weights if _is_real(w))
    ]
    flat = np.array([np.zeros(shape), np.ones(shape)], "float32")
    seen = next(iter(first_inputs(model, flat, layers, bool).values()), None)
    if seen is None or len(seen) < 2:
        return None
    black, gain = np.median(seen[0]), np.median(seen[1] - seen[0])
    least, most = _UNIT_SPANS
    # Keras's "caffe" mode takes the mean from bytes, and leaves their size.
    if least <= 255 * gain <= most or (np.isclose(gain, 1, 0.01) and -192 < black < -64):
        return 255.0
    return 1.0 if 1.5 < gain <= most and -gain < black < 0 else None


def _is_real(weight: compat.Variable) -> bool:
    return tf.as_dtype(weight.dtype).is_floating


def by_misfit(model: compat.Model, pixels: tf.Tensor) -> list[Stated]:
    """The usual scales of these images, by their fit to the model's first statistics, if any."""
    shape = tuple(pixels.shape[1:])
    usual: list[Any] = [(1.0,), (255.0,), _SIGNED, (255.0, _BYTES_MEAN)]
    usual += [(1.0, IMAGENET_MEAN, IMAGENET_STD)] if shape[2] == 3 else []
    ranked = []
    for candidate in (Preprocessing(shape, *scaling) for scaling in usual):
        if not (evidence := evidence_for(model, candidate(pixels))):
            return []
        reason = f"as the statistics of layer '{evidence[0].layer}' show"
        ranked.append(Stated(candidate, reason, evidence[0].misfit))
    return sorted(ranked, key=lambda stated: stated.misfit)


def scale_of_range(shape: Shape, low: float, high: float) -> Stated | None:
    """How a quantized model takes images, if the range of its input is that of a usual scale."""
    usual = {
        (0, 1): Preprocessing(shape),
        (0, 255): Preprocessing(shape, 255.0),
        (-1, 1): Preprocessing(shape, *_SIGNED),
    }
    for (black, white), preprocessing in usual.items():
        # Few sets of images have none that is nearly black, and none that is nearly white.
        slack = (white - black) / 5
        if -slack / 10 < low - black < slack and -slack / 10 < white - high < slack:
            return Stated(preprocessing, f"as the input's range is {low:.3g}..{high:.3g}")
    return None
