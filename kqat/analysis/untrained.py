"""Tells whether a network is yet to be trained.

Such a network has no answers to keep. So `quantize_model` and `auto_quantize` do not refuse it when
quantization changes its outputs.
"""

import numpy as np

from kqat.core import compat
from kqat.layers import QuantizedLinear, Replay

# With no training, a network of a few kernels hardly varies with its input. A deep one may
# give next to nothing at all, until its normalization has statistics.
SHALLOW, DEEP = 3, 8
_OF_NORMS = ("beta", "gamma", "moving_mean", "moving_variance")


def untrained_depth(replay: Replay) -> int:
    """Count the kernels of a model that is yet to be trained.

    Kernels start at random, so they do not show whether a model is trained. But a bias, or a
    normalization's gain, offset or statistic, starts with one value for all channels. An LSTM's
    bias starts with two.

    If only the normalizations have moved, as under a new head, the model has no answers yet. But
    its values do not vanish, so the count then stays below `DEEP`.

    Args:
        replay: The quantized model.

    Returns:
        The number of Dense and convolution layers. It is 0 if the model seems trained, or has no
        bias or normalization to tell by.
    """
    weights = list(compat.describe_weights(replay.model))
    biases, norms = (
        [_is_as_it_started(np.ravel(x.variable.numpy())) for x in weights if x.name.endswith(names)]
        for names in ("bias", _OF_NORMS)
    )
    if not (biases or norms) or not all(biases or norms):
        return 0
    layers = {call.layer for call in replay.calls if isinstance(call.layer, QuantizedLinear)}
    depth = sum(layer.linear.kind != "scale" for layer in layers)
    return depth if all(norms) else min(depth, DEEP - 1)


def _is_as_it_started(vector: np.ndarray) -> bool:
    """Whether a vector holds only zeros and ones, or one value throughout."""
    return bool(np.isin(vector, (0, 1)).all() or (vector.size > 1 and np.ptp(vector) == 0))
