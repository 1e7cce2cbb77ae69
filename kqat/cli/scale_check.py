"""Refusing data that a model plainly was not trained on, before `kqat quantize` calibrates on it.

The usual mistake is pixels in 0..255 for a model that wants 0..1, or the reverse. The file would
then get useless ranges, and still agree with the float model on that same wrong data.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.training import pixel_scale, statistics

# Bounds on `Comparison.misfit`. A poor fit counts only if another usual scale fits closely.
_CLOSE_FIT, _POOR_FIT = 0.3, 1.2
_DARKEST_WHITE = 4.0  # pixels in 0..1, -1..1 or standardized stay below it, and bytes do not


def check_scale(model: compat.Model, sample: Any, takes_flags: bool) -> None:
    """Refuse a sample that contradicts the model's statistics, or how it scales its own input.

    Args:
        model: A float model.
        sample: A batch of its inputs, nested as it takes them.
        takes_flags: Whether `--white`, `--mean` and `--std` can scale this data.
    """
    comparisons = statistics.compare_with_training(model, sample)
    faults = [
        f"the values at layer '{each.layer}' {how}"
        for each in comparisons
        if (how := each.contradiction())
    ]
    x, *others = tf.nest.flatten(sample)
    inferred = None
    if not others and x.ndim == 4 and x.shape[3] in (1, 3) and x.dtype.kind == "f":
        is_small = np.abs(x).max() < _DARKEST_WHITE
        white = pixel_scale.white_from_rescaling(model, x.shape[1:])
        if white and is_small == (white == 255):
            faults.append(f"it rescales pixels in 0..{white:g}, and gets {x.min():g}..{x.max():g}")
        is_poor = any(each.misfit > _POOR_FIT for each in comparisons[:1])
        if (faults or is_poor) and x.min() >= 0 and x.max() < 256:
            # Take the data back to 0..255, to find the scale that the model does want.
            pixels = tf.constant(x * (255 if x.max() < 1.01 else 1))
            inferred = pixel_scale.scale_of_float_model(model, pixels)
            ranked = pixel_scale.rank_scales(model, pixels) if is_poor and not white else []
            if ranked and ranked[0].misfit < _CLOSE_FIT:
                layer = comparisons[0].layer
                faults.append(f"another scale fits the statistics of layer '{layer}'")
    if faults:
        raise KqatError(
            f"The data is not scaled as the model expects: {faults[0]}. "
            f"{_remedy(inferred, takes_flags)} If the data is right as it is, add --trust-data."
        )


def _remedy(inferred: pixel_scale.InferredScale | None, takes_flags: bool) -> str:
    """The sentence that tells the user how to scale the data, as exactly as is known."""
    if inferred is None:
        flags = "Give --white, --mean and --std as in training."
        return flags if takes_flags else "Save it as the model took it in training."
    if takes_flags:
        return f"Give {inferred.preprocessing.flags}."
    return f"Save it as {inferred.preprocessing}."
