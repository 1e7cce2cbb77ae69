"""A sample of any amount of data in bounded memory, and pieces of it that a model can hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

Batch = list[np.ndarray]  # an array for each input of a model

_MOST_VALUES = 2**26
_FEWEST = 8


class Sample:
    """At most `size` of the examples that it is given, each as likely as any other."""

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
        """The batches, each of which it takes its share of."""
        for batch in batches:
            self.add(batch)
            yield batch

    def part(self, start: int, stop: int) -> "Sample":
        """A sample of these of its examples."""
        return Sample(stop - start, self._examples[start:stop])

    def shuffled(self, random: np.random.Generator) -> "Sample":
        """The same examples in another order."""
        return Sample(len(self), [self._examples[i] for i in random.permutation(len(self))])

    def batches(self, size: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """These of its examples, at most `size` at a time. The most common shape comes first."""
        by_shape: dict[tuple, list[Batch]] = defaultdict(list)
        for example in self._examples[start:stop]:
            by_shape[tuple(array.shape for array in example)].append(example)
        for examples in sorted(by_shape.values(), key=len, reverse=True):
            for first in range(0, len(examples), size):
                yield [np.stack(rows) for rows in zip(*examples[first : first + size], strict=True)]
