"""The sums from which an output is judged, and which of its columns must be judged apart.

A column is one index of an output's last axis: a target of a regression, or a channel of a map.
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
_DEAD = 1e-14  # weight decay leaves such columns in an embedding
_SATURATED = 0.97
_SLIGHT = 0.1  # a probability that moves by less than this loses no event


@dataclass
class Sums:
    """Sums over examples and positions, with an entry for each column.

    Attributes:
        rows: How many values each column has had.
        variation: The squared distances from each position's mean over the examples.
        energy: The squared values.
        total: The values.
        error: The squared errors.
        gross_error: The squares of what the errors exceed a slight change of probability by.
        resting: How many values were 0 or all but 1 in size, as after a ReLU or a tanh.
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
        rows, *vectors = dataclasses.astuple(self)
        return Sums(rows, *(vector[[index]] for vector in vectors))

    def as_one_column(self) -> "Sums":
        rows, *vectors = dataclasses.astuple(self)
        return Sums(rows * self.columns, *(vector.sum(keepdims=True) for vector in vectors))

    @property
    def columns(self) -> int:
        return len(self.energy)

    @property
    def has_few_columns(self) -> bool:
        return self.columns <= FEW_COLUMNS and self.rows >= _FEWEST_ROWS


class Tally:
    """Gathers the sums of examples that have one shape: (positions, columns)."""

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
        count = self._examples
        about_mean = self._sums.variation - np.square(self._offsets).sum(0) / count
        return dataclasses.replace(self._sums, variation=about_mean * count / max(count - 1, 1))


def joined(sums: Sequence[Sums]) -> Sums:
    """The sums over all shapes. A last axis whose size varies is no set of columns."""
    if len({each.columns for each in sums}) > 1:
        sums = [each.as_one_column() for each in sums]
    return sum(sums[1:], sums[0])


def live_columns(sums: Sums) -> np.ndarray:
    """The indices of the columns that vary in earnest, and so can be judged apart."""
    varies = sums.variation > np.maximum(ROUND_OFF * sums.energy, _DEAD * sums.variation.max())
    return np.flatnonzero(varies & (sums.resting <= sums.rows / 2))


def small_groups(sums: Sums) -> Iterator[np.ndarray]:
    """The columns that larger ones would hide, as groups of indices that are judged together.

    Among few columns, each is a group. Among many, those of a like size are one.
    """
    is_few, left = sums.has_few_columns, live_columns(sums)
    share = _SMALL_AMONG_FEW if is_few else _SMALL_AMONG_MANY
    left = left[sums.variation[left] < share * sums.variation.mean()]
    if is_few:
        yield from left[:, None]
        return
    while left.size:
        is_smaller = sums.variation[left] < share * sums.variation[left].mean()
        yield left[~is_smaller]
        left = left[is_smaller]
