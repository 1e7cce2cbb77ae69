"""The running sums from which an output is judged, and the choice of columns to judge apart.

A column is one index of an output's last axis, such as a target of a regression or a channel of a
map. A position is one index of the axes between the examples and the columns. `answers.py` feeds
each batch to a `Tally`, and makes its figures from the `Sums`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# Up to this many columns, each is taken for a quantity of its own. More are features or pixels.
FEW_COLUMNS = 32
_FEWEST_ROWS = 16  # fewer say too little of a single column's variation
# A column is small if it varies by this share of what the larger ones do, in energy.
_SMALL_AMONG_FEW, _SMALL_AMONG_MANY = 1 / 3**2, 1 / 16**2
ROUND_OFF = 1e-12  # a variation with this share of the energy is float32's round-off
# A column is dead if it varies by less than this share of what the liveliest does. Weight decay
# leaves such columns in an embedding.
_DEAD = 1e-14
_SATURATED = 0.97  # from here to 1, a sigmoid or a tanh is taken to be at its end
_SLIGHT = 0.1  # a probability that moves by less than this loses no event


@dataclass
class Sums:
    """Sums over examples and positions. Each array has an entry for each column.

    Attributes:
        rows: How many values each column has had.
        variation: The squared distances from each position's mean over the examples.
        energy: The squared values.
        total: The values.
        error: The squared errors.
        gross_error: The squares of what each error exceeds 0.1 by, for probabilities.
        resting: How many values were 0 or nearly 1 in size, as after a ReLU or a tanh.
    """

    rows: int
    variation: np.ndarray
    energy: np.ndarray
    total: np.ndarray
    error: np.ndarray
    gross_error: np.ndarray
    resting: np.ndarray

    def __add__(self, other: "Sums") -> "Sums":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Sums(*(ours + theirs for ours, theirs in pairs))

    def of_column(self, index: int) -> "Sums":
        """The sums of one column alone."""
        rows, *vectors = dataclasses.astuple(self)
        return Sums(rows, *(vector[[index]] for vector in vectors))

    def as_one_column(self) -> "Sums":
        """The sums as if all the values were in one column."""
        rows, *vectors = dataclasses.astuple(self)
        return Sums(rows * self.columns, *(vector.sum(keepdims=True) for vector in vectors))

    @property
    def columns(self) -> int:
        return len(self.energy)

    @property
    def has_few_columns(self) -> bool:
        """Whether each column is a quantity of its own, with enough values to judge it by."""
        return self.columns <= FEW_COLUMNS and self.rows >= _FEWEST_ROWS

    def live_columns(self) -> np.ndarray:
        """The indices of the columns that really vary, and so can be judged apart."""
        least = np.maximum(ROUND_OFF * self.energy, _DEAD * self.variation.max())
        return np.flatnonzero((self.variation > least) & (self.resting <= self.rows / 2))

    def small_groups(self) -> Iterator[np.ndarray]:
        """Give the columns that larger ones would hide, as groups of indices to judge together.

        Among few columns, each small one is a group. Among many, those of a like size form one.
        """
        left = self.live_columns()
        share = _SMALL_AMONG_FEW if self.has_few_columns else _SMALL_AMONG_MANY
        left = left[self.variation[left] < share * self.variation.mean()]
        if self.has_few_columns:
            yield from left[:, None]
            return
        while left.size:
            is_smaller = self.variation[left] < share * self.variation[left].mean()
            yield left[~is_smaller]
            left = left[is_smaller]


class Tally:
    """Gathers the sums for examples of one shape, (positions, columns).

    Args:
        first: Any one of the examples. The variation is summed about it, and then corrected.
    """

    def __init__(self, first: np.ndarray) -> None:
        self._origin = first  # sums about an example keep their precision far from zero
        self._examples = 0
        self._offsets = np.zeros_like(first)
        self._sums = Sums(0, *np.zeros((6, first.shape[-1])))

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """Take a batch of shape (examples, positions, columns) from each model."""

        def squares(values: np.ndarray) -> np.ndarray:
            return np.einsum("ijk,ijk->k", values, values)

        offsets, errors, sizes = expected - self._origin, actual - expected, np.abs(expected)
        self._examples += len(expected)
        self._offsets += offsets.sum(0)
        self._sums += Sums(
            rows=expected[..., 0].size,
            variation=squares(offsets),
            energy=squares(expected),
            total=expected.sum((0, 1)),
            error=squares(errors),
            gross_error=squares(np.maximum(np.abs(errors) - _SLIGHT, 0)),
            resting=((sizes == 0) | ((sizes > _SATURATED) & (sizes <= 1))).sum((0, 1)),
        )

    @property
    def sums(self) -> Sums:
        """The sums so far, with the variation about the mean and with Bessel's correction."""
        count = self._examples
        about_mean = self._sums.variation - np.square(self._offsets).sum(0) / count
        return dataclasses.replace(self._sums, variation=about_mean * count / max(count - 1, 1))


def joined(sums: Sequence[Sums]) -> Sums:
    """Add up the sums of examples that differ in shape.

    If the last axis varies in size, it holds no fixed columns, and all values count as one column.
    """
    if len({each.columns for each in sums}) > 1:
        sums = [each.as_one_column() for each in sums]
    return sum(sums[1:], sums[0])
