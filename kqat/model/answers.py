"""How much of a model's answers another one keeps.

An output that is nearly the same for every example can look accurate and still say nothing. So
the error is set against what varies between the examples, not against the values themselves.
A sum over a whole output can hide a loss too, so its details are judged as well: single columns,
rare events, and its difference from an input that it follows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kqat.errors import KqatError
from kqat.model.columns import (
    FEW_COLUMNS,
    ROUND_OFF,
    Sums,
    Tally,
    joined,
    live_columns,
    small_groups,
)
from kqat.model.figures import LEAST_DECIBELS, LEAST_DETAIL_DECIBELS, Aspect, Figures, in_decibels
from kqat.model.output_parts import Layout, Values

_MASKED = 1e8  # a logit of this size stands for "never", and a file holds its lowest code there
# Of many classes' scores, most are far from ever being chosen, and their errors change no answer.
_MANY_CLASSES, _LEADERS, _MANY_WINNERS = 50, 5, 20
_CLEAR_LEAD = 5.0  # in deviations. The greatest of a thousand normal values has about 3.2
# Probabilities are decisive if they are this far from even odds, as a share of the farthest.
_DECISIVE = {Values.SOFTMAX: 0.5, Values.SIGMOID: 0.75}
# Decisive ones hardly vary among the examples of one class. They count as varying this many times
# as much, plus what lets them be one step of their grid off, plus one doubtful example's worth.
_ONE_CLASS, _ONE_STEP, _ONE_DOUBT = 5.0, 10 ** (LEAST_DECIBELS / 10) / 256**2, 0.5
# With these, a column fails for a single lost event, unless it has more than twenty.
_LEAST_EVENT_DECIBELS, _FEWEST_EVENTS = 14.0, 4.0
_COPY = 1e-9  # an output that differs from its input by this share of its variation only copies it


@dataclass
class _Leaders:
    """The few greatest of a classifier's many scores, each taken from its example's mean."""

    signal: float = 0.0
    error: float = 0.0
    leads: float = 0.0
    rows: int = 0
    winners: set[int] = field(default_factory=set)

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        a, b = (x.reshape(-1, x.shape[-1]) for x in (expected, actual))
        a, b = (x - x.mean(1, keepdims=True) for x in (a, b))
        self.leads += float(np.sum(a.max(1) / (a.std(1) + 1e-30)))
        self.rows += len(a)
        self.winners.update(a.argmax(1).tolist())
        places = np.hstack([np.argpartition(-x, _LEADERS, 1)[:, :_LEADERS] for x in (a, b)])
        a, b = (np.take_along_axis(x, places, 1) for x in (a, b))
        self.signal += float(np.square(a).sum())
        self.error += float(np.square(a - b).sum())

    @property
    def apply(self) -> bool:
        """Whether one class stands out in each example, and not always the same one."""
        varies = len(self.winners) >= max(min(self.rows, _MANY_WINNERS) / 2, 2)
        return varies and self.leads > _CLEAR_LEAD * self.rows

    def emphasis(self, scores: np.ndarray) -> np.ndarray | None:
        if not self.apply:
            return None
        least = np.partition(scores, -_LEADERS, -1)[..., -_LEADERS, None]
        # `signal` counts each leader twice: once for each model that names it.
        factor = (2 * self.rows / self.signal / np.prod(scores.shape[1:-1])) ** 0.5
        return np.where(scores >= least, factor, 0).astype(np.float32)


class _Part:
    """What is known so far of one output, or of one part of a concatenated output.

    Args:
        output: The output's name.
        name: The layer that made this part, or None for a whole output.
        values: What its values are.
    """

    def __init__(self, output: str, name: str | None, values: Values) -> None:
        self.output, self.name, self.values = output, name, values
        self.leaders = _Leaders()
        self._is_real, self._is_vector = True, True
        self._choices = self._agreed = 0
        self._tallies: dict[tuple[int, ...], Tally] = {}
        self._differences: dict[int, float] = defaultdict(float)  # their energy, by input

    def add(
        self, expected: np.ndarray, actual: np.ndarray, has_classes: bool, inputs: Sequence[Any]
    ) -> None:
        """All have the examples on their first axis."""
        self._is_real = expected.dtype.kind not in "iub"
        if has_classes or not self._is_real:
            a, b = (x.argmax(-1) if self._is_real else x for x in (expected, actual))
            self._choices += a.size
            self._agreed += int(np.sum(a == b))
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        if np.any(expected <= -_MASKED):
            counts = np.abs(expected) < _MASKED
            expected, actual = np.where(counts, expected, 0), np.where(counts, actual, 0)
        elif has_classes and self._is_real and expected.shape[-1] >= _MANY_CLASSES:
            self.leaders.add(expected, actual)
        for index, x in enumerate(inputs):
            is_alike = np.size(x) == expected.size and len(x) == len(expected)
            difference = expected - np.reshape(x, expected.shape) if is_alike else math.inf
            self._differences[index] += float(np.square(difference).sum())
        expected, actual = _by_column(expected), _by_column(actual)
        self._is_vector &= expected.shape[1] == 1
        self._tallies.setdefault(expected.shape[1:], Tally(expected[0])).add(expected, actual)

    @property
    def sums(self) -> Sums:
        return joined([tally.sums for tally in self._tallies.values()])

    def figures(self) -> Iterator[tuple[Figures, float, Any]]:
        """The whole's figures and then each detail's, with the signal and the columns of each."""
        sums, agreement = self.sums, self._agreed / self._choices if self._choices else None
        signal = self._signal(sums)
        decibels = in_decibels(signal, sums.error.sum())
        if self.leaders.apply:
            decibels = max(decibels, in_decibels(self.leaders.signal, self.leaders.error))
        whole = Figures(self.output, self.name, decibels if self._is_real else None, agreement)
        yield whole, signal, ...
        if not self._is_real or self.leaders.apply:
            return
        for aspect, detail, least, columns, signal, errors in self._details(sums):
            decibels = in_decibels(signal, errors[columns].sum())
            yield (
                Figures(self.output, self.name, decibels, None, aspect, detail, least),
                signal,
                columns,
            )

    def _signal(self, sums: Sums) -> float:
        """The energy of what varies. With one example, or a constant output, all of its energy."""
        variation, energy = float(sums.variation.sum()), float(sums.energy.sum())
        if variation <= ROUND_OFF * energy:
            return energy
        if self.values is Values.ANY:
            return variation
        is_softmax = self.values is Values.SOFTMAX
        even, choices = (
            (1 / sums.columns, sums.rows) if is_softmax else (0.5, sums.rows * sums.columns)
        )
        from_even = energy - 2 * even * sums.total.sum() + even**2 * sums.rows * sums.columns
        if from_even < _DECISIVE[self.values] * choices * (1 - even if is_softmax else even**2):
            return variation
        is_classifier = self._is_vector and (is_softmax or sums.columns <= FEW_COLUMNS)
        credited = _ONE_CLASS * variation + _ONE_DOUBT if is_classifier else variation
        return max(variation, min(from_even, credited + _ONE_STEP * choices * (1 + is_softmax)))

    def _details(self, sums: Sums) -> Iterator[tuple[Aspect, str, float, Any, float, np.ndarray]]:
        """For each: its name, the mark that passes, its columns, its signal, and the errors."""
        variation, error = sums.variation, sums.error
        difference = min(self._differences.values(), default=math.inf)
        if _COPY * variation.sum() < difference < variation.sum():
            name = "the difference from the input"
            yield Aspect.DIFFERENCE, name, LEAST_DETAIL_DECIBELS, ..., difference, error
        if self.values is not Values.ANY:
            if self.values is Values.SIGMOID or sums.columns <= FEW_COLUMNS:
                signals = np.maximum(variation, _FEWEST_EVENTS)
                worst = int(np.argmax(sums.gross_error / signals))
                name, least = f"column {worst}", _LEAST_EVENT_DECIBELS
                yield Aspect.EVENTS, name, least, worst, signals[worst], sums.gross_error
            return
        for group in small_groups(sums):
            name = f"column {group[0]}" if len(group) == 1 else f"a group of {len(group)} columns"
            yield Aspect.SMALL_COLUMNS, name, LEAST_DECIBELS, group, variation[group].sum(), error
        for column in live_columns(sums) if sums.has_few_columns and sums.columns > 1 else ():
            name = f"column {column}"
            yield Aspect.COLUMN, name, LEAST_DETAIL_DECIBELS, column, variation[column], error

    def weights(self) -> np.ndarray:
        """For each column, the share of the strictest figure's allowance that a unit error uses."""
        found = [each for each in self.figures() if each[0].aspect is not Aspect.EVENTS]
        weights = np.zeros(self.sums.columns)
        for figures, signal, columns in found:
            # The figures of one aspect share the error between them.
            rivals = sum(other.aspect is figures.aspect for other, *_ in found)
            strictness = 10 ** ((figures.least - LEAST_DECIBELS) / 10)
            weight = strictness / (signal * rivals) if signal > 0 else 0.0
            weights[columns] = np.maximum(weights[columns], weight)
        return weights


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
    """

    def __init__(self) -> None:
        self.examples = 0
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
        return [figures for part in self._parts.values() for figures, *_ in part.figures()]

    @property
    def figures(self) -> list[Figures]:
        """Those to report: each output's or part's, and its worst detail if only that is lost."""
        listed = []
        for part in self._parts.values():
            whole, *details = (figures for figures, *_ in part.figures())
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
