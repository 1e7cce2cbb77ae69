"""A uniform random sample of any amount of data, in bounded memory.

Calibration fills a `Sample` while it reads the data once. The search, optimized rounding and the
accuracy checks then run on that sample as often as they need.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

Batch = list[np.ndarray]  # an array for each input of a model

_MOST_VALUES = 2**26  # in a whole sample: 256 MiB of float32
_FEWEST = 8  # examples that a sample may hold, however large they are


class Sample:
    """A reservoir sample: at most `size` examples, with each one seen as likely to be kept.

    This is Algorithm R (Vitter, 1985, "Random Sampling with a Reservoir"), with a fixed seed. The
    examples are also kept in random order, so any slice of them is a fair sample too. Iterating
    gives single examples, each as an array for each input with no batch axis.

    Args:
        size: The most examples to keep. `add` lowers it if they are very large.
        examples: Examples to start with.

    Attributes:
        seen: How many examples it has been offered.
    """

    def __init__(self, size: int, examples: Iterable[Batch] = ()) -> None:
        self._size = size
        self._examples: list[Batch] = list(examples)
        self._random = np.random.default_rng(0)
        self.seen = len(self._examples)

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._examples)

    def add(self, batch: Batch) -> None:
        """Offer each example of a batch: an array of shape [batch, ...] for each input."""
        if not self.seen:
            values = sum(array[0].size for array in batch)
            self._size = min(self._size, max(_MOST_VALUES // values, _FEWEST))
        for row in range(len(batch[0])):
            # Each takes a random place, so that the first few are a fair sample too.
            place = int(self._random.integers(self.seen + 1))
            self.seen += 1
            if place >= self._size:
                continue
            example = [array[row].copy() for array in batch]
            if len(self) < self._size:
                self._examples.insert(place, example)
            else:
                self._examples[place] = example

    def watching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches unchanged, and offer each to the sample on the way."""
        for batch in batches:
            self.add(batch)
            yield batch

    def part(self, start: int, stop: int) -> "Sample":
        """Return a new sample of the examples from position `start` up to `stop`."""
        return Sample(stop - start, self._examples[start:stop])

    def shuffled(self, random: np.random.Generator) -> "Sample":
        """Return a new sample with all the examples, in an order drawn from `random`."""
        return Sample(len(self), [self._examples[i] for i in random.permutation(len(self))])

    def batches(self, size: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield the examples from position `start` up to `stop` in batches of at most `size`.

        A `stop` of None is the end. Examples are grouped by shape, with the most common shape
        first.
        """
        by_shape: dict[tuple, list[Batch]] = defaultdict(list)
        for example in self._examples[start:stop]:
            by_shape[tuple(array.shape for array in example)].append(example)
        for examples in sorted(by_shape.values(), key=len, reverse=True):
            for first in range(0, len(examples), size):
                yield [np.stack(rows) for rows in zip(*examples[first : first + size], strict=True)]
