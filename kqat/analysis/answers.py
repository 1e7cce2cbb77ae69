"""How much of a model's answers another one keeps.

An output that is nearly the same for every example can look accurate and still say nothing. So
the error is set against what varies between the examples, not against the values themselves.
A sum over a whole output can hide a loss too, so its details are judged as well: single columns,
rare events, and its difference from an input that it follows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kqat.analysis.class_scores import MANY_CLASSES, Leaders, signal_of_probabilities
from kqat.analysis.columns import (
    FEW_COLUMNS,
    ROUND_OFF,
    Sums,
    Tally,
    joined,
    live_columns,
    small_groups,
)
from kqat.analysis.figures import LEAST_DECIBELS, LEAST_EQUAL, Aspect, Figures, in_decibels
from kqat.analysis.output_parts import Layout, Values
from kqat.core.errors import KqatError

_MASKED = 1e8  # a logit of this size stands for "never", and a file holds its lowest code there
# The decibels that pass. One of several like columns may err by a quarter of its variation.
_LEAST = {
    Aspect.SMALL_COLUMNS: LEAST_DECIBELS,
    Aspect.COLUMN: 12,
    Aspect.DIFFERENCE: 12,
    Aspect.EVENTS: LEAST_DECIBELS,
}
_FEWEST_EVENTS = 8.0  # so a column fails for a single lost event, unless it has more than forty
# Each of an integer output's few values may be lost in this share of its examples and three more.
_MOST_LOST, _SPARE_EXAMPLES = 0.3, 3
_LARGE = 1 / 3**2  # of the columns' mean energy
_COPY = 1e-9  # an output within this share of its variation of a multiple of its input is a copy


class _Judged(NamedTuple):
    """Figures, with the energy of the signal and the columns that they are about."""

    figures: Figures
    signal: float = 0.0
    columns: Any = ...


class _Part:
    """What is known so far of one output, or of one part of a concatenated output.

    Args:
        output: The output's name.
        name: The layer that made this part, or None for a whole output.
        values: What its values are.
    """

    def __init__(self, output: str, name: str | None, values: Values) -> None:
        self.output, self.name, self.values = output, name, values
        self.leaders = Leaders()
        self._is_real, self._is_vector = True, True
        self._choices = self._agreed = 0
        self._seen, self._kept = Counter[int](), Counter[int]()  # of an output of few integers
        self._tallies: dict[tuple[int, ...], Tally] = {}
        # By input: the products of its difference from the output with itself and with the input,
        # and the input's own energy.
        self._differences: dict[int, Any] = defaultdict(float)

    def add(
        self, expected: np.ndarray, actual: np.ndarray, has_classes: bool, inputs: Sequence[Any]
    ) -> None:
        """All have the examples on their first axis."""
        self._is_real = expected.dtype.kind not in "iub"
        if has_classes or not self._is_real:
            a, b = (x.argmax(-1) if self._is_real else x for x in (expected, actual))
            self._choices += a.size
            self._agreed += int(np.sum(a == b))
        if not self._is_real and len(self._seen) <= FEW_COLUMNS:
            self._seen.update(_counts(expected))
            self._kept.update(_counts(expected[expected == actual]))
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        if np.any(expected <= -_MASKED):
            counts = np.abs(expected) < _MASKED
            expected, actual = np.where(counts, expected, 0), np.where(counts, actual, 0)
        elif has_classes and self._is_real and expected.shape[-1] >= MANY_CLASSES:
            self.leaders.add(expected, actual)
        for index, x in enumerate(inputs):
            is_alike = np.size(x) == expected.size and len(x) == len(expected)
            self._differences[index] += _products(expected, x) if is_alike else np.full(3, np.nan)
        expected, actual = _by_column(expected), _by_column(actual)
        self._is_vector &= expected.shape[1] == 1
        self._tallies.setdefault(expected.shape[1:], Tally(expected[0])).add(expected, actual)

    @property
    def sums(self) -> Sums:
        return joined([tally.sums for tally in self._tallies.values()])

    def judged(self) -> Iterator[_Judged]:
        """The figures of the whole, and then those of each detail."""
        sums, agreement = self.sums, self._agreed / self._choices if self._choices else None
        if not self._is_real:
            yield _Judged(Figures(self.output, self.name, None, agreement, least=LEAST_EQUAL))
            yield from self._by_value()
            return
        signal = self._signal(sums)
        decibels = in_decibels(signal, sums.error.sum())
        if self.leaders.apply:
            decibels = max(decibels, in_decibels(self.leaders.signal, self.leaders.error))
        yield _Judged(Figures(self.output, self.name, decibels, agreement), signal)
        yield from () if self.leaders.apply else self._details(sums)

    def _signal(self, sums: Sums) -> float:
        """The energy of what varies. With one example, or a constant output, all of its energy."""
        variation, energy = float(sums.variation.sum()), float(sums.energy.sum())
        own = variation if variation > ROUND_OFF * energy else energy
        return max(own, signal_of_probabilities(sums, self.values, self._is_vector))

    def _by_value(self) -> Iterator[_Judged]:
        for value, count in self._seen.items() if len(self._seen) <= FEW_COLUMNS else ():
            least = 1 - _MOST_LOST * (count + _SPARE_EXAMPLES) / count
            share, name = self._kept[value] / count, f"the value {value}"
            yield _Judged(Figures(self.output, self.name, None, share, Aspect.EVENTS, name, least))

    def _details(self, sums: Sums) -> Iterator[_Judged]:
        def detail(aspect: Aspect, name: str, columns: Any, signal: float) -> _Judged:
            errors = sums.gross_error if aspect is Aspect.EVENTS else sums.error
            decibels = in_decibels(signal, errors[columns].sum())
            figures = Figures(self.output, self.name, decibels, None, aspect, name, _LEAST[aspect])
            return _Judged(figures, signal, columns)

        variation = sums.variation
        for difference, shared, energy in self._differences.values():
            beyond_a_factor = difference - shared**2 / energy if energy else 0.0
            if beyond_a_factor > _COPY * variation.sum() > _COPY * difference:
                yield detail(Aspect.DIFFERENCE, "the difference from the input", ..., difference)
        if self.values is Values.ANY:
            for group in small_groups(sums):
                name = (
                    f"a group of {len(group)} columns" if len(group) > 1 else f"column {group[0]}"
                )
                # The score of a class that never wins is large and steady, and needs no more.
                is_steady = sums.energy[group].mean() > _LARGE * sums.energy.mean()
                aspect = Aspect.COLUMN if is_steady else Aspect.SMALL_COLUMNS
                yield detail(aspect, name, group, variation[group].sum())
        elif self.values is Values.SIGMOID or sums.columns <= FEW_COLUMNS:
            signals = np.maximum(variation, _FEWEST_EVENTS)
            worst = int(np.argmax(sums.gross_error / signals))
            yield detail(Aspect.EVENTS, f"column {worst}", worst, signals[worst])
        if self.values is not Values.SOFTMAX and sums.has_few_columns and sums.columns > 1:
            for column in live_columns(sums):
                signal = self._signal(sums.of_column(column))
                yield detail(Aspect.COLUMN, f"column {column}", column, signal)

    def weights(self) -> np.ndarray:
        """For each column, the share of the strictest figure's allowance that a unit error uses."""
        found = [each for each in self.judged() if each.figures.aspect is not Aspect.EVENTS]
        weights = np.zeros(self.sums.columns)
        for figures, signal, columns in found:
            # The figures of one aspect share the error between them.
            rivals = sum(other.aspect is figures.aspect for other, *_ in found)
            strictness = 10 ** ((figures.least - LEAST_DECIBELS) / 10)
            weight = strictness / (signal * rivals) if signal > 0 else 0.0
            weights[columns] = np.maximum(weights[columns], weight)
        return weights


def _products(output: np.ndarray, given: Any) -> np.ndarray:
    x = np.asarray(given, np.float64).ravel()
    difference = output.ravel() - x
    return np.array([difference @ difference, difference @ x, x @ x])


def _counts(integers: np.ndarray) -> dict[int, int]:
    values, counts = np.unique(integers, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _column_axis(shape: Sequence[int]) -> int:
    """That of the channels, in a batch of this shape. Square maps show when they come first."""
    return 1 if len(shape) == 4 and shape[1] < shape[2] == shape[3] else -1


def _by_column(values: np.ndarray) -> np.ndarray:
    """A batch as (examples, positions, columns)."""
    values = np.moveaxis(values, _column_axis(values.shape), -1)
    return values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)


def _picked(values: np.ndarray, where: np.ndarray | None) -> np.ndarray:
    """The values of each example that a mask marks, still in their columns if they fill them."""
    if where is None:
        return values
    columns = int(where.reshape(-1, where.shape[-1]).any(0).sum())
    is_block = columns * where.any(-1).sum() == where.sum()
    return values[:, where].reshape(len(values), -1, columns if is_block else 1)


class Answers:
    """The figures of all of a model's outputs, gathered a batch at a time.

    Attributes:
        examples: How many it has seen.
        has_rare: Whether the data's rare examples were added to a random sample.
    """

    def __init__(self) -> None:
        self.examples, self.has_rare = 0, False
        self._parts: dict[tuple[int, str | None], _Part] = {}

    def add(
        self,
        layouts: Sequence[Layout],
        inputs: Sequence[Any],
        expected: Sequence[Any],
        actual: Sequence[Any],
    ) -> None:
        """Take a batch: an array for each input, and one for each output from both models."""
        count = len(inputs[0])
        self.examples += count
        for index, (layout, *pair) in enumerate(zip(layouts, expected, actual, strict=True)):
            a, b = map(np.asarray, pair)
            if a.shape != b.shape:
                raise KqatError(
                    f"Output '{layout.name}' has the shape {a.shape} in the float model, and "
                    f"{b.shape} in the other. Pass the float model that it was made from."
                )
            if a.dtype.kind == "f" and np.isnan(a).any():
                raise KqatError(
                    f"The float model gives NaN in output '{layout.name}'. Check that the data is "
                    "scaled as in training."
                )
            if a.shape[:1] != (count,):  # it is one value for the whole batch
                a, b = a[None], b[None]
            for name, where in self._places(layout, a).items():
                blank = _Part(layout.name, name, layout.values_of(name))
                part = self._parts.setdefault((index, name), blank)
                part.add(_picked(a, where), _picked(b, where), layout.has_classes, inputs)

    @staticmethod
    def _places(layout: Layout, values: Any) -> dict[str | None, np.ndarray | None]:
        fits = layout.parts and all(x.shape == values.shape[1:] for x in layout.parts.values())
        return dict(layout.parts.items()) if fits else {None: None}

    def emphasis(self, index: int, layout: Layout, values: Any) -> np.ndarray:
        """For each value of an example's output, the factor that makes its signal count as 1."""
        shape = tuple(values.shape[1:])
        places, factors = np.arange(math.prod(shape)).reshape(1, *shape), np.zeros(math.prod(shape))
        for name, where in self._places(layout, values).items():
            if part := self._parts.get((index, name)):
                own, weights = _by_column(_picked(places, where)), part.weights() * self.examples
                factors[own] = np.sqrt(weights if own.shape[-1] == len(weights) else weights.mean())
        return factors.reshape(shape).astype(np.float32)

    def emphasis_on_leaders(self, index: int, values: Any) -> np.ndarray | None:
        """Such factors for each example, if the output is judged by its leading scores."""
        part = self._parts.get((index, None))
        return None if part is None else part.leaders.emphasis(np.asarray(values))

    @property
    def all_figures(self) -> list[Figures]:
        """Those of each output or part, and of every detail."""
        return [figures for part in self._parts.values() for figures, *_ in part.judged()]

    @property
    def figures(self) -> list[Figures]:
        """Those to report: each output's or part's, and its worst detail if only that is lost."""
        listed = []
        for part in self._parts.values():
            whole, *details = (figures for figures, *_ in part.judged())
            worst = min(details, key=lambda figures: figures.margin, default=whole)
            listed += [whole, worst] if whole.ok and not worst.ok else [whole]
        return listed

    @property
    def keeps_magnitudes(self) -> bool:
        """Whether the error is small beside the values, if not beside their variation."""
        sums = (part.sums for part in self._parts.values() if part.values is Values.ANY)
        return all(in_decibels(x.energy.sum(), x.error.sum()) >= LEAST_DECIBELS for x in sums)

    @property
    def worst(self) -> Figures:
        return min(self.all_figures, key=lambda figures: figures.margin)

    @property
    def ok(self) -> bool:
        return self.worst.ok
