"""Measures how much of a float model's answers another model keeps.

`kqat.compare`, `kqat.verify` and the search all get their verdicts from `Answers`.

An output that is nearly the same for every example can look accurate and still say nothing. So the
error is set against what varies between the examples, not against the values themselves. A sum over
a whole output can hide a loss too, so its details are judged as well: single columns, rare events,
and its difference from an input that it follows.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kqat.analysis.judging.class_scores import MANY_CLASSES, Leaders, signal_of_probabilities
from kqat.analysis.judging.columns import FEW_COLUMNS, ROUND_OFF, Sums, Tally, joined
from kqat.analysis.judging.figures import LEAST_DECIBELS, LEAST_EQUAL, Aspect, Figures, in_decibels
from kqat.analysis.judging.next_tokens import NextTokens
from kqat.analysis.judging.output_parts import Layout, ValueKind
from kqat.core import KqatError

_MASKED = 1e8  # a logit of this size stands for "never", and a file holds its lowest code there
# The decibels that each kind of detail needs. At 12, the error is a quarter of the variation.
_LEAST = {
    Aspect.SMALL_COLUMNS: LEAST_DECIBELS,
    Aspect.COLUMN: 12,
    Aspect.DIFFERENCE: 12,
    Aspect.EVENTS: LEAST_DECIBELS,
}
# The least signal of a column of probabilities. With it, a column fails for a single lost event,
# unless it has more than forty.
_FEWEST_EVENTS = 8.0
# Each of an integer output's few values may be lost in this share of its examples and three more.
_MOST_LOST, _SPARE_EXAMPLES = 0.3, 3
# A column with more than this share of the columns' mean energy counts as large.
_LARGE = 1 / 3**2
_COPY = 1e-9  # an output within this share of its variation of a multiple of its input is a copy


class _Judged(NamedTuple):
    """One figure, with the energy of its signal and the index of the columns that it is about."""

    figures: Figures
    signal: float = 0.0
    columns: Any = ...


class _Part:
    """The running totals for one output, or for one part of a concatenated output.

    Args:
        output: The output's name.
        name: The layer that made this part, or None for a whole output.
        values: Whether its values are probabilities, and of which sort.
    """

    def __init__(self, output: str, name: str | None, values: ValueKind) -> None:
        self.output, self.name, self.values = output, name, values
        self.leaders = Leaders()
        self._is_real, self._is_vector = True, True
        self._choices = self._agreed = 0
        self._seen, self._kept = Counter[int](), Counter[int]()  # of an output of few integers
        self._tallies: dict[tuple[int, ...], Tally] = {}
        # For each input x, with d = output - x: the sums of d * d, d * x and x * x.
        self._differences: dict[int, Any] = defaultdict(float)

    def add(
        self, expected: np.ndarray, actual: np.ndarray, has_classes: bool, inputs: Sequence[Any]
    ) -> None:
        """Take in one batch. Every array has the examples on its first axis.

        Args:
            expected: The float model's values.
            actual: The other model's values, in the same shape.
            has_classes: Whether the greatest value on the last axis is the model's answer.
            inputs: The batch's inputs, to find one that the output follows.
        """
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
        """Give the figure of the whole part, and then that of each detail."""
        sums, agreement = self.sums, self._agreed / self._choices if self._choices else None
        if not self._is_real:
            yield _Judged(Figures(self.output, self.name, None, agreement, least=LEAST_EQUAL))
            yield from self._by_value()
            return
        signal = self._signal(sums)
        decibels = in_decibels(signal, sums.error.sum())
        if self.leaders.are_clear:
            decibels = max(decibels, in_decibels(self.leaders.signal, self.leaders.error))
        yield _Judged(Figures(self.output, self.name, decibels, agreement), signal)
        yield from () if self.leaders.are_clear else self._details(sums)

    def _signal(self, sums: Sums) -> float:
        """The energy of what varies. For one example or a constant output, it is all the energy."""
        variation, energy = float(sums.variation.sum()), float(sums.energy.sum())
        own = variation if variation > ROUND_OFF * energy else energy
        return max(own, signal_of_probabilities(sums, self.values, self._is_vector))

    def _by_value(self) -> Iterator[_Judged]:
        """For an output of a few distinct integers, judge how often each value is kept."""
        for value, count in self._seen.items() if len(self._seen) <= FEW_COLUMNS else ():
            least = 1 - _MOST_LOST * (count + _SPARE_EXAMPLES) / count
            share, name = self._kept[value] / count, f"the value {value}"
            yield _Judged(Figures(self.output, self.name, None, share, Aspect.EVENTS, name, least))

    def _details(self, sums: Sums) -> Iterator[_Judged]:
        """Judge the details of a real-valued output that its overall figure could hide."""

        def detail(aspect: Aspect, name: str, columns: Any, signal: float) -> _Judged:
            errors = sums.gross_error if aspect is Aspect.EVENTS else sums.error
            decibels = in_decibels(signal, errors[columns].sum())
            figures = Figures(self.output, self.name, decibels, None, aspect, name, _LEAST[aspect])
            return _Judged(figures, signal, columns)

        variation = sums.variation
        # An output that stays close to an input, as a denoiser's does, is judged by the difference.
        for difference, shared, energy in self._differences.values():
            beyond_a_factor = difference - shared**2 / energy if energy else 0.0
            if beyond_a_factor > _COPY * variation.sum() > _COPY * difference:
                yield detail(Aspect.DIFFERENCE, "the difference from the input", ..., difference)
        if self.values is ValueKind.ANY:
            for group in sums.small_groups():
                count = len(group)
                name = f"a group of {count} columns" if count > 1 else f"column {group[0]}"
                # The score of a class that never wins is large and steady, and needs no more.
                is_steady = sums.energy[group].mean() > _LARGE * sums.energy.mean()
                aspect = Aspect.COLUMN if is_steady else Aspect.SMALL_COLUMNS
                yield detail(aspect, name, group, variation[group].sum())
        elif self.values is ValueKind.SIGMOID or sums.columns <= FEW_COLUMNS:
            signals = np.maximum(variation, _FEWEST_EVENTS)
            worst = int(np.argmax(sums.gross_error / signals))
            yield detail(Aspect.EVENTS, f"column {worst}", worst, signals[worst])
        if self.values is not ValueKind.SOFTMAX and sums.has_few_columns and sums.columns > 1:
            for column in sums.live_columns():
                signal = self._signal(sums.of_column(column))
                yield detail(Aspect.COLUMN, f"column {column}", column, signal)

    def weights(self) -> np.ndarray:
        """Weigh each column's squared error by the strictest figure that covers the column.

        A weight is one over that figure's signal, and more if the figure needs more decibels.
        """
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
    """For an input x and d = output - x, the sums of d * d, d * x and x * x."""
    x = np.asarray(given, np.float64).ravel()
    difference = output.ravel() - x
    return np.array([difference @ difference, difference @ x, x @ x])


def _counts(integers: np.ndarray) -> dict[int, int]:
    values, counts = np.unique(integers, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _by_column(values: np.ndarray) -> np.ndarray:
    """Reshape a batch to (examples, positions, columns). An image's columns are its channels."""
    # Square maps with few channels show by their shape that the channels come first.
    if values.ndim == 4 and values.shape[1] < values.shape[2] == values.shape[3]:
        values = np.moveaxis(values, 1, -1)
    return values.reshape(len(values), -1, values.shape[-1] if values.ndim > 1 else 1)


def _picked(values: np.ndarray, where: np.ndarray | None) -> np.ndarray:
    """Select from each example the values that the mask `where` marks. None marks them all.

    They stay in columns if the mask is a block of whole columns. Otherwise they become one column.
    """
    if where is None:
        return values
    columns = int(where.reshape(-1, where.shape[-1]).any(0).sum())
    is_block = columns * where.any(-1).sum() == where.sum()
    return values[:, where].reshape(len(values), -1, columns if is_block else 1)


class Answers:
    """The figures of all of a model's outputs, gathered a batch at a time.

    Attributes:
        examples: How many examples it has seen.
        has_rare: Whether the data's rare examples were added to a random sample. The caller that
            adds them sets it.
        next_tokens: The totals of a causal language model, whose output has no parts. Else None.
    """

    def __init__(self) -> None:
        self.examples, self.has_rare = 0, False
        self._parts: dict[tuple[int, str | None], _Part] = {}
        self.next_tokens: NextTokens | None = None

    def add(
        self,
        layouts: Sequence[Layout],
        inputs: Sequence[Any],
        expected: Sequence[Any],
        actual: Sequence[Any],
    ) -> None:
        """Take in both models' outputs for one batch.

        Args:
            layouts: For each output, what it is made of.
            inputs: An array for each input, with the examples on the first axis.
            expected: An array for each output of the float model.
            actual: An array for each output of the other model.

        Raises:
            KqatError: If an output's shapes differ, or the float model gives NaN.
        """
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
            if layout.language:
                self.next_tokens = self.next_tokens or NextTokens(layout.name, layout.language)
                self.next_tokens.add(a, b, inputs)
                continue
            if a.shape[:1] != (count,):  # it is one value for the whole batch
                a, b = a[None], b[None]
            for name, where in self._places(layout, a).items():
                blank = _Part(layout.name, name, layout.values.get(name, ValueKind.ANY))
                part = self._parts.setdefault((index, name), blank)
                part.add(_picked(a, where), _picked(b, where), layout.has_classes, inputs)

    @staticmethod
    def _places(layout: Layout, values: Any) -> dict[str | None, np.ndarray | None]:
        """A mask for each part, or just the whole if this batch's shape does not fit the masks."""
        fits = layout.parts and all(x.shape == values.shape[1:] for x in layout.parts.values())
        return dict(layout.parts.items()) if fits else {None: None}

    def emphasis(self, index: int, layout: Layout, values: Any) -> np.ndarray:
        """Give the factors that scale an output's errors to shares of its signal.

        The squares of an example's scaled errors add up to its noise-to-signal ratio, by the
        strictest figure. The sensitivity analysis and the distillation loss use this.

        Args:
            index: The output's position among the model's outputs.
            layout: What the output is made of.
            values: A batch of the output. Only its shape is read.

        Returns:
            A float32 array in the shape of one example's output.
        """
        shape = tuple(values.shape[1:])
        places, factors = np.arange(math.prod(shape)).reshape(1, *shape), np.zeros(math.prod(shape))
        for name, where in self._places(layout, values).items():
            if part := self._parts.get((index, name)):
                own, weights = _by_column(_picked(places, where)), part.weights() * self.examples
                factors[own] = np.sqrt(weights if own.shape[-1] == len(weights) else weights.mean())
        return factors.reshape(shape).astype(np.float32)

    def emphasis_on_leaders(self, index: int, values: Any) -> np.ndarray | None:
        """Give factors like those of `emphasis`, for an output that its top scores stand for.

        Args:
            index: The output's position among the model's outputs.
            values: A batch of the output.

        Returns:
            An array in the shape of `values`, which is 0 but at each example's top scores. None if
            the output is not judged by those.
        """
        part = self._parts.get((index, None))
        return None if part is None else part.leaders.emphasis(np.asarray(values))

    @property
    def all_figures(self) -> list[Figures]:
        """The figures of each output or part, and of every detail."""
        if self.next_tokens:
            return [self.next_tokens.figures]
        return [figures for part in self._parts.values() for figures, *_ in part.judged()]

    @property
    def figures(self) -> list[Figures]:
        """The figures to report: each part's, and its worst detail if only that fails."""
        listed = [self.next_tokens.figures] if self.next_tokens else []
        for part in self._parts.values():
            whole, *details = (figures for figures, *_ in part.judged())
            worst = min(details, key=lambda figures: figures.margin, default=whole)
            listed += [whole, worst] if whole.ok and not worst.ok else [whole]
        return listed

    @property
    def keeps_magnitudes(self) -> bool:
        """Whether the error is small beside the values themselves, probabilities aside.

        This is a weaker test than `ok`, which sets the error against the values' variation.
        """
        sums = (part.sums for part in self._parts.values() if part.values is ValueKind.ANY)
        return all(in_decibels(x.energy.sum(), x.error.sum()) >= LEAST_DECIBELS for x in sums)

    @property
    def worst(self) -> Figures:
        """The figure that passes by least, or fails by most."""
        return min(self.all_figures, key=lambda figures: figures.margin)

    @property
    def ok(self) -> bool:
        """Whether every figure passes."""
        return self.worst.ok
