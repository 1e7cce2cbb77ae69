"""Fresh BN statistics for a trained model."""

from collections import defaultdict
from typing import Any

import numpy as np

from kqat import compat
from kqat.errors import KqatError
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import QuantizedLinear
from kqat.model import feeding
from kqat.model.replay import LayerCall, Replay
from kqat.tuning.progress import with_progress


def reestimate_bn(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Replace batch normalization's statistics by those of `data` under the rounded weights.

    Moving averages lag behind weights that flip between two codes, which matters most below 8
    bits. Nothing else changes, and a layer that is not trainable keeps its statistics.

    Args:
        q: A quantized model, which is changed in place.
        data: Whatever `model.predict` takes: some dozens of batches like those of training.
        verbose: Show a progress bar. By default, only on a terminal.
    """
    replay = Replay(q)
    norms = {call: call.layer.norm for call in replay.calls if _follows_data(call)}
    before = {norm: _statistics(norm) for norm in norms.values()}
    sums: dict[Any, Any] = defaultdict(float)

    def use_batch_statistics(call: LayerCall, signals: list[Signal]) -> None:
        if call in norms:
            count, mean, variance = call.layer.batch_moments(signals, call.site_index)
            if not np.isfinite(variance).all():
                raise KqatError(f"Layer '{call.name}' gives NaN or infinite values on the data.")
            _set_statistics(norms[call], mean, variance)
            sums[norms[call]] += count * np.stack([np.ones_like(mean), mean, variance + mean**2])

    batches = feeding.batches(data, feeding.model_ports(q)[0], "The data")
    try:
        for batch in with_progress(batches, q, feeding.batch_count(data), verbose):
            for _ in replay.walk(batch, Mode.DEPLOYED, use_batch_statistics):
                pass
    finally:
        for norm, statistics in before.items():
            _set_statistics(norm, *statistics)
    for norm, (count, total, squares) in sums.items():
        _set_statistics(norm, total / count, np.maximum(squares / count - (total / count) ** 2, 0))


def _follows_data(call: LayerCall) -> bool:
    norm = call.layer.norm if isinstance(call.layer, QuantizedLinear) else None
    return norm is not None and norm.trainable and call.site.follows_training


def _statistics(norm: compat.Layer) -> tuple[np.ndarray, np.ndarray]:
    return norm.moving_mean.numpy(), norm.moving_variance.numpy()


def _set_statistics(norm: compat.Layer, mean: np.ndarray, variance: np.ndarray) -> None:
    norm.moving_mean.assign(np.float32(mean))
    norm.moving_variance.assign(np.float32(variance))
