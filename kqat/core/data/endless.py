"""Ending a stream that does not state its length, without cutting a finite one short.

A generator or a repeated data set may never end, and calibration has to. `feeding.py` passes such
streams through `bounded`. Its limits are high enough for most finite streams to end first.
"""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_ALWAYS_READ = 512  # so many batches are passed on even if they repeat earlier ones
MOST_BATCHES = 20_000
# Large batches stop sooner: once the stream has given both this many batches and this many values.
_FEWEST_BATCHES, _MOST_VALUES = 2048, 2**28
_MOST_REMEMBERED = 2**18  # hashes of examples, which bounds the memory


def bounded(batches: Iterable[tuple[Any, Any]], what: str, most: int) -> Iterator[tuple[Any, Any]]:
    """Yield the batches of a stream up to a limit, and skip those that only repeat earlier ones.

    After the first `_ALWAYS_READ` batches, one is skipped if all its examples have come before. So
    data that repeats costs little more than one pass over it. There is a warning only if the stream
    is cut while it still gives new examples.

    Args:
        batches: Pairs of (inputs, labels). The inputs are nested NumPy arrays.
        what: The data's name in the warning.
        most: The most batches to read. Fewer are read if they are large.
    """
    known: set[int] = set()
    values = last_new = 0
    for index, (x, y) in enumerate(batches):
        if index >= most or (index >= _FEWEST_BATCHES and values >= _MOST_VALUES):
            if last_new >= index / 2:  # it was still giving new examples
                warnings.warn(
                    f"{what} does not state its length, and has not ended after {index:,} "
                    "batches, so the rest is left out. To use it all, give arrays, a PyDataset, or "
                    "a data set with .apply(tf.data.experimental.assert_cardinality(N)). To use "
                    "less, .take(N).",
                    stacklevel=1,
                )
            return
        arrays: list[np.ndarray] = tf.nest.flatten(x)
        values += sum(array.size for array in arrays)
        hashes = set(fingerprints(arrays))
        if not hashes <= known:
            last_new = index
            known.update(hashes if len(known) < _MOST_REMEMBERED else ())
        if index < _ALWAYS_READ or last_new == index:
            yield x, y


def fingerprints(arrays: list[np.ndarray]) -> list[int]:
    """Hash the content of each example of a batch, which has an array for each input."""
    return [hash(tuple(row.tobytes() for row in rows)) for rows in zip(*arrays, strict=False)]
