"""The batches to train on: all of the data, again and again, but for the held-out examples."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core.data import feeding
from kqat.core.data.sampling import Batch, Sample
from kqat.core.errors import KqatError

_DATA = "The data"


def lessons(data: Any, ports: Sequence[feeding.Port], held_out: Sample) -> Iterator[Batch]:
    """Batches without end. Arrays are shuffled, and a data set keeps its own order and batches.

    An example is known by its content, as a data set may shuffle itself in each pass.
    """
    withheld = {mark for batch in held_out.batches(1) for mark in _marks(batch)}
    random = np.random.default_rng(0)
    while True:
        is_empty = True
        for batch in _one_pass(data, ports, random):
            keeps = np.array([mark not in withheld for mark in _marks(batch)])
            if keeps.any():
                is_empty = False
                # The others fill the gaps, as each new shape would be compiled anew.
                rows = np.resize(np.flatnonzero(keeps), len(keeps))
                yield [array[rows] for array in batch]
        if is_empty:
            raise KqatError(
                f"{_DATA} has no examples to train on besides the {len(held_out)} that check the "
                "training. Give more different ones, or leave out steps."
            )


def _one_pass(
    data: Any, ports: Sequence[feeding.Port], random: np.random.Generator
) -> Iterator[Batch]:
    if isinstance(data, Sample):
        yield from data.shuffled(random).batches(feeding.BATCH_SIZE)
    elif feeding.is_stream(data):
        yield from feeding.batches(data, ports, _DATA, most=None)
        getattr(data, "on_epoch_end", lambda: None)()
    else:
        arrays = feeding.as_arrays(data, _DATA)
        order = random.permutation(len(tf.nest.flatten(arrays)[0]))
        filled = np.resize(order, (-(-len(order) // feeding.BATCH_SIZE), feeding.BATCH_SIZE))
        for rows in filled:
            picked = [array[rows] for array in tf.nest.flatten(arrays)]
            yield feeding.conformed(tf.nest.pack_sequence_as(arrays, picked), ports, _DATA)


def _marks(batch: Batch) -> list[bytes]:
    examples = (b"".join(row.tobytes() for row in rows) for rows in zip(*batch, strict=True))
    return [hashlib.blake2b(example, digest_size=16).digest() for example in examples]
