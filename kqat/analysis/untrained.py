"""Telling a network that is yet to be trained, whose outputs are no answers to keep."""

import numpy as np

from kqat.core import compat
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import Replay

# With no training, a network of a few kernels hardly varies with its input. A deep one may
# give next to nothing at all, until its normalization has statistics.
SHALLOW, DEEP = 3, 8
_OF_NORMS = ("beta", "gamma", "moving_mean", "moving_variance")


def untrained_depth(replay: Replay) -> int:
    """How many kernels a model has, if it is yet to be trained. Otherwise 0.

    Kernels start at random, so they tell nothing. But a bias, or a normalization's gain, offset or
    statistic, starts with one value for all channels. An LSTM's bias starts with two.

    If only normalizations have moved, as under a new head, the model has no answers yet, but its
    values do not vanish. It then never counts as deep.
    """
    facts = list(compat.weight_facts(replay.model))
    biases, norms = (
        [_is_as_it_started(np.ravel(x.variable.numpy())) for x in facts if x.name.endswith(names)]
        for names in ("bias", _OF_NORMS)
    )
    if not (biases or norms) or not all(biases or norms):
        return 0
    layers = {call.layer for call in replay.calls if isinstance(call.layer, QuantizedLinear)}
    depth = sum(layer.linear.kind != "scale" for layer in layers)
    return depth if all(norms) else min(depth, DEEP - 1)


def _is_as_it_started(vector: np.ndarray) -> bool:
    return bool(np.isin(vector, (0, 1)).all() or (vector.size > 1 and np.ptp(vector) == 0))
