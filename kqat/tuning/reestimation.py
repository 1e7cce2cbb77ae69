"""Re-estimating batch normalization (BN) statistics after quantization-aware training.

Source: Nagel et al. 2022, "Overcoming Oscillations in Quantization-Aware Training"
(arXiv:2203.11086).
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kqat.convert.tasks import tokenized
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.layers import LayerCall, Mode, QuantizedLinear, Replay, Signal
from kqat.tuning.progress import Progress

_FEWEST_VALUES = 8  # for each channel, to estimate a variance from


def reestimate_bn(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Replace batch normalization's statistics by those of `data` under the rounded weights.

    Moving averages lag behind weights that flip between two codes, which matters most below 8
    bits. Nothing else changes, and a layer that is not trainable keeps its statistics.

    Args:
        q: A quantized model, which is changed in place.
        data: Whatever `model.predict` takes: some hundreds of examples, in batches of any size.
        verbose: Show a progress bar. By default, only on a terminal.

    Raises:
        KqatError: If there are too few examples, or a layer gives NaN or infinite values.
    """
    replay = Replay(q)
    norms = {call: call.layer.norm for call in replay.calls if _follows_data(call)}
    # For each BN and channel: the count, the sum and the sum of squares of its inputs.
    sums: dict[Any, Any] = defaultdict(float)

    def use_statistics_so_far(call: LayerCall, signals: list[Signal]) -> None:
        if call in norms:
            count, mean, variance = call.layer.batch_moments(signals, call.site_index)
            if not np.isfinite(variance).all():
                raise KqatError(f"Layer '{call.name}' gives NaN or infinite values on the data.")
            sums[norms[call]] += count * np.stack([np.ones_like(mean), mean, variance + mean**2])
            # Normalize by all the batches so far: one alone may be far from the final statistics.
            _set_statistics(norms[call], sums[norms[call]])

    data = tokenized(q, data)
    batches = feeding.batches(data, replay.input_ports, "The data")
    undo = compat.keep_weights(q)
    try:
        for batch in _enlarged(Progress(q, verbose).bar(batches, feeding.batch_count(data))):
            replay.run(batch, Mode.DEPLOYED, use_statistics_so_far)
    finally:  # so that an error, here or below, leaves the model as it was
        undo()
    for call, norm in norms.items():
        if (count := int(sums[norm][0].min())) < _FEWEST_VALUES:
            raise KqatError(
                f"The data gives layer '{call.name}' only {count} value(s) for each channel, too "
                "few for a variance. Give some hundreds of examples."
            )
    for norm, found in sums.items():
        _set_statistics(norm, found)


def _set_statistics(norm: compat.Layer, sums: np.ndarray) -> None:
    """Set a BN's mean and variance from the rows of `sums`: count, sum and sum of squares."""
    count, total, squares = sums
    norm.moving_mean.assign(np.float32(total / count))
    norm.moving_variance.assign(np.float32(np.maximum(squares / count - (total / count) ** 2, 0)))


def _enlarged(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join small batches of one shape. A single example would normalize to its own mean."""
    for _, alike in itertools.groupby(batches, lambda batch: [x.shape[1:] for x in batch]):
        held: list[Batch] = []
        for batch in alike:
            if sum(len(part[0]) for part in held) >= feeding.BATCH_SIZE:
                yield list(map(np.concatenate, zip(*held, strict=True)))
                held = []
            held.append(batch)
        yield list(map(np.concatenate, zip(*held, strict=True)))


def _follows_data(call: LayerCall) -> bool:
    """Whether the call has a BN whose statistics training may update."""
    norm = call.layer.norm if isinstance(call.layer, QuantizedLinear) else None
    return norm is not None and norm.trainable and call.site.follows_training
