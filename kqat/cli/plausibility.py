"""Refusing data that a model plainly was not trained on, as its file would then be useless."""

from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.training.pixel_scale import Stated, by_misfit, rescaled_white, stated_scale
from kqat.training.statistics import evidence_for

_CLOSE_FIT, _POOR_FIT = 0.3, 1.2  # as `Evidence.misfit` measures
_DARKEST_WHITE = 4.0  # pixels in 0..1, -1..1 or standardized stay below it, and bytes do not


def check_plausible(model: compat.Model, sample: Any, takes_flags: bool) -> None:
    """Refuse a sample that contradicts the model's statistics, or how it scales its own input.

    Args:
        model: A float model.
        sample: A batch of its inputs, nested as it takes them.
        takes_flags: Whether `--white`, `--mean` and `--std` can scale this data.
    """
    evidence = evidence_for(model, sample)
    faults = [
        f"the values at layer '{each.layer}' {how}"
        for each in evidence
        if (how := each.contradiction())
    ]
    x, *others = tf.nest.flatten(sample)
    stated = None
    if not others and x.ndim == 4 and x.shape[3] in (1, 3) and x.dtype.kind == "f":
        is_small = np.abs(x).max() < _DARKEST_WHITE
        white = rescaled_white(model, x.shape[1:])
        if white and is_small == (white == 255):
            faults.append(f"it rescales pixels in 0..{white:g}, and gets {x.min():g}..{x.max():g}")
        is_poor = any(each.misfit > _POOR_FIT for each in evidence[:1])
        if (faults or is_poor) and x.min() >= 0 and x.max() < 256:
            pixels = tf.constant(x * (255 if x.max() < 1.01 else 1))
            stated = stated_scale(model, pixels)
            if is_poor and not white and by_misfit(model, pixels)[0].misfit < _CLOSE_FIT:
                faults.append(f"another scale fits the statistics of layer '{evidence[0].layer}'")
    if faults:
        raise KqatError(
            f"The data is not scaled as the model expects: {faults[0]}. "
            f"{_remedy(stated, takes_flags)} If the data is right as it is, add --trust-data."
        )


def _remedy(stated: Stated | None, takes_flags: bool) -> str:
    if stated is None:
        flags = "Give --white, --mean and --std as in training."
        return flags if takes_flags else "Save it as the model took it in training."
    if takes_flags:
        return f"Give {stated.preprocessing.flags}."
    return f"Save it as {stated.preprocessing}."
