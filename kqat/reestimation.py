"""Fresh BN statistics for a trained model."""

from collections import defaultdict
from typing import Any

import numpy as np

from kqat import compat, feeding
from kqat.calibration import with_progress
from kqat.errors import KqatError
from kqat.graph.replay import Replay, Step
from kqat.layers.base import Mode, Signal


def reestimate_bn(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Replace the BN statistics by those of `data` under the rounded weights as they are now.

    Moving averages lag behind weights that flip between two codes, which matters most below 8
    bits. Nothing else changes, and a BN that is not trainable keeps its statistics.
    """
    replay = Replay(q)
    norms = {step: step.layer.norm for step in replay.steps if _follows_data(step)}
    before = {norm: _statistics(norm) for norm in norms.values()}
    sums: dict[Any, Any] = defaultdict(float)

    def use_batch_statistics(step: Step, signals: list[Signal]) -> None:
        if step in norms:
            count, mean, variance = step.layer.batch_moments(signals, step.site_index)
            if not np.isfinite(variance).all():
                raise KqatError(f"Layer '{step.name}' gives NaN or infinite values on the data.")
            _set_statistics(norms[step], mean, variance)
            sums[norms[step]] += count * np.stack([np.ones_like(mean), mean, variance + mean**2])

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


def _follows_data(step: Step) -> bool:
    norm = getattr(step.layer, "norm", None)
    return norm is not None and norm.trainable and step.site.follows_training


def _statistics(norm: compat.Layer) -> tuple[np.ndarray, np.ndarray]:
    return norm.moving_mean.numpy(), norm.moving_variance.numpy()


def _set_statistics(norm: compat.Layer, mean: np.ndarray, variance: np.ndarray) -> None:
    norm.moving_mean.assign(np.float32(mean))
    norm.moving_variance.assign(np.float32(variance))
