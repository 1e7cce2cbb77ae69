"""Finding out from a trained model how its images were scaled."""

import numpy as np
import tensorflow as tf

import kqat
from kqat import compat
from kqat.layers.base import Mode
from kqat.layers.linear import QuantizedLinear
from kqat.model.replay import Replay
from kqat.training.pipeline import Preprocessing

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CLEARLY_BETTER = 0.5  # of the misfit in 0..1


def usual_preprocessing(model: compat.Model, pixels: tf.Tensor) -> tuple[Preprocessing, str]:
    """Of the usual ways to scale these images in 0..255, the likeliest, and the reason for it."""
    shape = tuple(pixels.shape[1:])
    unit, raw = Preprocessing(shape), Preprocessing(shape, white=255.0)
    keras = compat.keras_of(model)
    for layer in compat.parts(model):
        if isinstance(layer, keras.layers.Rescaling) and np.max(np.abs(layer.scale)) < 1 / 100:
            return raw, f"as layer '{layer.name}' rescales them"
        if compat.is_layer(layer) and not compat.is_model(layer) and layer.weights:
            break
    candidates = [unit, raw, Preprocessing(shape, mean=(0.5,), std=(0.5,))]
    candidates += [Preprocessing(shape, 1.0, **_IMAGENET)] if shape[2] == 3 else []
    replay = Replay(kqat.quantize_model(model, input_shape=None if compat.ends(model) else shape))
    misfits = [_misfit(replay, candidate(pixels)) for candidate in candidates]
    best = int(np.argmin(misfits))
    if not np.isfinite(misfits[best]):
        return unit, "a guess"
    best = best if misfits[best] < _CLEARLY_BETTER * misfits[0] else 0
    return candidates[best], "as that fits the model's batch normalization best"


def _misfit(replay: Replay, images: tf.Tensor) -> float:
    """How far the values at the first batch normalization are from those that it was trained on."""
    for call, signals, _ in replay.walk([images], Mode.FLOAT):
        if isinstance(call.layer, QuantizedLinear) and (norm := call.layer.norm) is not None:
            _, mean, variance = call.layer.batch_moments(signals, call.site_index)
            known_mean, known = norm.moving_mean.numpy(), norm.moving_variance.numpy()
            if not known_mean.any():  # it has never been trained
                break
            ratios = (variance + norm.epsilon) / (known + norm.epsilon)
            shifts = (mean - known_mean) ** 2 / (known + norm.epsilon)
            return float(np.mean(np.abs(np.log(ratios)) + np.log1p(shifts)))
    return np.inf
