"""Finds the examples with the rarest values, in one pass over any amount of data.

A random sample misses an event that is one row in a thousand, though a model may exist only to find
it. Such a row makes some tensor of the model unusually large or small, which marks it here. The
search and the check in `quantize_model` add these examples to their random samples.

A "record" here is the greatest or the least value so far, and its "holder" the example that set it.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from kqat.analysis.judging.columns import FEW_COLUMNS
from kqat.core.data.feeding import BATCH_SIZE
from kqat.core.data.sampling import Batch, Sample
from kqat.layers import Replay, Visit

# Each column of a tensor is watched if it and an example have at most this many values.
_SMALL, _MOST_COLUMNS = 2**13, 256
_HOLDERS = 48  # an output keeps so many records for each column, each from another batch
# A record is rare if it lies beyond a usual batch's extreme by this share of all that was seen.
_RARE = 0.2


class _Records:
    """The least and the greatest values of one tensor, with the examples that hold them.

    Column 0 stands for the whole tensor. Each column keeps so many `holders`, from different
    batches.
    """

    def __init__(self, columns: int, holders: int) -> None:
        # The least values are negated, so that greater is always more extreme.
        self._best = np.full((holders, 2, columns), -np.inf)
        self._holders = np.empty(self._best.shape, object)
        self._total, self._batches = np.zeros((2, columns)), 0

    def add(self, extremes: np.ndarray, start: int, example: Callable[[int], Batch]) -> None:
        """Take in each example's negated least and its greatest values, as (examples, 2, columns).

        `example(start + i)` copies the inputs of the i-th of these examples.
        """
        highest = extremes.max(0)
        self._total, self._batches = self._total + highest, self._batches + 1
        for side, column in np.argwhere(highest > self._best.min(0)):
            place = self._best[:, side, column].argmin(), side, column
            self._best[place] = highest[side, column]
            self._holders[place] = example(start + int(extremes[:, side, column].argmax()))

    def rarest(self) -> list[tuple[float, Batch]]:
        """The rare records, each as its rarity and its example. The whole tensor's come first."""
        span = self._best.max(0).sum(0)
        with np.errstate(invalid="ignore", divide="ignore"):
            rarity = (self._best - self._total / self._batches) / span
        places = np.argwhere(rarity > _RARE).tolist()
        places.sort(key=lambda at: (at[2] > 0, -rarity[*at]))
        return [(rarity[*at], self._holders[*at]) for at in places]


class RareExampleFinder:
    """Watches walks through a quantized model, and keeps the examples that set its records."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._records: dict[tuple[Hashable, int], _Records] = {}

    def watching(self, batch: Batch, walk: Iterable[Visit]) -> Iterator[Visit]:
        """Pass on a walk through the model, and note the extremes of its outputs and grids.

        Args:
            batch: The walk's inputs, with an array for each.
            walk: The result of `Replay.walk` on that batch.

        Yields:
            Each item of the walk. The caller must take them all.
        """
        example = cache(lambda row: [array[row].copy() for array in batch])
        for call, signals, results in walk:
            for key, result in zip(call.outputs, results, strict=True):
                if key in self._replay.outputs or call.grid is not None:
                    self._add(key, np.asarray(result.values), batch, example)
            yield call, signals, results

    def _add(self, key: Any, values: np.ndarray, batch: Batch, example: Callable) -> None:
        """Update one tensor's records. Its columns are watched too, if that is cheap."""
        count, is_output = len(batch[0]), key in self._replay.outputs
        if not values.ndim or not values.size or len(values) % count:
            return  # it has no row for each example
        columns = values.shape[-1] if values.ndim > 1 else 1
        is_small = max(values.size, sum(array.size for array in batch)) <= _SMALL * count
        most = _MOST_COLUMNS if is_small else FEW_COLUMNS if is_output else 1
        rows = values.reshape(count, -1, columns if columns <= most else 1)
        extremes = np.stack([-np.float64(rows.min(1)), rows.max(1)], 1)
        extremes = np.concatenate([extremes.max(2, keepdims=True), extremes], 2)
        name = key, extremes.shape[2]
        if name not in self._records:
            self._records[name] = _Records(name[1], _HOLDERS if is_output and is_small else 1)
        for start in range(0, count, BATCH_SIZE):
            self._records[name].add(extremes[start : start + BATCH_SIZE], start, example)

    def rarest(self, count: int) -> Sample:
        """Give at most `count` rare examples, each once.

        The tensors take turns to add their rarest example, and the outputs go first.
        """
        queues = [
            (key in self._replay.outputs, rare)
            for (key, _), records in self._records.items()
            if (rare := records.rarest())
        ]
        queues.sort(key=lambda queue: (queue[0], queue[1][0][0]), reverse=True)
        turns = itertools.chain(*itertools.zip_longest(*(rare for _, rare in queues)))
        examples = {id(example): example for _, example in filter(None, turns)}
        return Sample(count, list(examples.values())[:count])
