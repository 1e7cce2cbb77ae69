"""Taking many examples through a model together, a chunk at a time, to visit each kernel's input.

Optimized rounding needs all the examples at one layer before any goes on to the next. As one batch,
each operator's temporary results would be as large as its input. Here every chunk has a walk of its
own, which waits just before the kernel. So only the tensors that are still to be read are held in
full.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kqat.core.data.sampling import Batch
from kqat.layers import Key, LayerCall, Mode, Replay, Signal


class ChunkedArray:
    """Arrays that stand for one, joined along the first axis. Only the slices taken are copied."""

    def __init__(self, chunks: Sequence[Any]) -> None:
        self._chunks = [np.asarray(chunk) for chunk in chunks]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: slice) -> np.ndarray:
        picks = np.arange(*rows.indices(len(self)))
        by_chunk = np.split(picks, np.searchsorted(picks, self._starts[1:-1]))
        parts = zip(self._chunks, by_chunk, self._starts, strict=False)
        return np.concatenate([chunk[own - start] for chunk, own, start in parts])


class ChunkedWalk:
    """A walk of each chunk through a model, all of which stop at the same calls.

    Args:
        replay: The model.
        chunks: Batches of one size.
        mode: What is rounded.
        stops: The calls to stop before, in the model's order.
    """

    def __init__(
        self, replay: Replay, chunks: Sequence[Batch], mode: Mode, stops: Sequence[LayerCall]
    ) -> None:
        self._replay, self._stops = replay, iter(stops)
        self._walks = [replay.walk_with_stops(stops, chunk, mode) for chunk in chunks]
        self._tensors: list[Mapping[Key, Signal]] = []

    def advance(self) -> tuple[list[Signal], ChunkedArray]:
        """Go on to the next stop, with the weights as they now are.

        Returns:
            The signals that the call there reads for the first chunk, and its first input for all.
        """
        with self._replay.caching_weights({}):
            self._tensors = [next(walk) for walk in self._walks]
        keys = next(self._stops).inputs
        return [self._tensors[0][key] for key in keys], self.values_of(keys[0])

    def values_of(self, key: Key) -> ChunkedArray:
        """All the chunks of a tensor that is computed before this stop, and read at or after it."""
        return ChunkedArray([tensors[key].values for tensors in self._tensors])
