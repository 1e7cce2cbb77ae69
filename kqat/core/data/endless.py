"""Bringing a stream that does not state its length to an end, without cutting a finite one."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_ALWAYS_READ = 512  # batches, which are passed on whatever they hold
_FEWEST_BATCHES, MOST_BATCHES, _MOST_VALUES = 2048, 20_000, 2**28
_MOST_REMEMBERED = 2**18


def bounded(batches: Iterable[tuple[Any, Any]], what: str, most: int) -> Iterator[tuple[Any, Any]]:
    """The (inputs, labels) of a stream, up to `most` batches, or fewer if they are large.

    Past its start, a batch is left out if all its examples have come before. So data that repeats
    itself costs little more than one round of it, and gives no warning.
    """
    known: set[int] = set()
    values = last_new = 0
    for index, (x, y) in enumerate(batches):
        if index >= most or (index >= _FEWEST_BATCHES and values >= _MOST_VALUES):
            if last_new >= index / 2:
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
        marks = {hash(tuple(r.tobytes() for r in rows)) for rows in zip(*arrays, strict=False)}
        if not marks <= known:
            last_new = index
            known.update(marks if len(known) < _MOST_REMEMBERED else ())
        if index < _ALWAYS_READ or last_new == index:
            yield x, y
