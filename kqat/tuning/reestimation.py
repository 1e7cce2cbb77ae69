"""Fresh BN statistics for a trained model."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.core.errors import KqatError
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import LayerCall, Replay
from kqat.tuning.progress import with_progress

_FEWEST_VALUES = 8


def reestimate_bn(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Replace batch normalization's statistics by those of `data` under the rounded weights.

    Moving averages lag behind weights that flip between two codes, which matters most below 8
    bits. Nothing else changes, and a layer that is not trainable keeps its statistics.

    Args:
        q: A quantized model, which is changed in place.
        data: Whatever `model.predict` takes: some hundreds of examples, in batches of any size.
        verbose: Show a progress bar. By default, only on a terminal.
    """
    replay = Replay(q)
    norms = {call: call.layer.norm for call in replay.calls if _follows_data(call)}
    before = {norm: _statistics(norm) for norm in norms.values()}
    sums: dict[Any, Any] = defaultdict(float)

    def use_statistics_so_far(call: LayerCall, signals: list[Signal]) -> None:
        if call in norms:
            count, mean, variance = call.layer.batch_moments(signals, call.site_index)
            if not np.isfinite(variance).all():
                raise KqatError(f"Layer '{call.name}' gives NaN or infinite values on the data.")
            sums[norms[call]] += count * np.stack([np.ones_like(mean), mean, variance + mean**2])
            # Those so far, as one batch's alone may be far from what the later layers will see.
            _set_statistics(norms[call], *_pooled(sums[norms[call]]))

    batches = feeding.batches(data, feeding.model_ports(q)[0], "The data")
    try:
        for batch in _enlarged(with_progress(batches, q, feeding.batch_count(data), verbose)):
            for _ in replay.walk(batch, Mode.DEPLOYED, use_statistics_so_far):
                pass
    finally:
        for norm, statistics in before.items():
            _set_statistics(norm, *statistics)
    for call, norm in norms.items():
        if (count := int(sums[norm][0].min())) < _FEWEST_VALUES:
            raise KqatError(
                f"The data gives layer '{call.name}' only {count} value(s) for each channel, too "
                "few for a variance. Give some hundreds of examples."
            )
    for norm, found in sums.items():
        _set_statistics(norm, *_pooled(found))


def _pooled(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, total, squares = sums
    return total / count, np.maximum(squares / count - (total / count) ** 2, 0)


def _enlarged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Small batches of one shape, joined. A single example would normalize to its own mean."""
    for _, alike in itertools.groupby(batches, lambda batch: [x.shape[1:] for x in batch]):
        held: list[Batch] = []
        for batch in alike:
            if sum(len(part[0]) for part in held) >= feeding.BATCH_SIZE:
                yield list(map(np.concatenate, zip(*held, strict=True)))
                held = []
            held.append(batch)
        yield list(map(np.concatenate, zip(*held, strict=True)))


def _follows_data(call: LayerCall) -> bool:
    norm = call.layer.norm if isinstance(call.layer, QuantizedLinear) else None
    return norm is not None and norm.trainable and call.site.follows_training


def _statistics(norm: compat.Layer) -> tuple[np.ndarray, np.ndarray]:
    return norm.moving_mean.numpy(), norm.moving_variance.numpy()


def _set_statistics(norm: compat.Layer, mean: np.ndarray, variance: np.ndarray) -> None:
    norm.moving_mean.assign(np.float32(mean))
    norm.moving_variance.assign(np.float32(variance))
