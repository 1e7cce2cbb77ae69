"""How much of a model's answers another one keeps.

An output that is nearly the same for every example can look accurate and still say nothing. So
the error is set against what varies between the examples, not against the values themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kqat.errors import KqatError
from kqat.model.output_parts import Layout

# The least signal that passes, in decibels. The error is then a seventh of the variation.
LEAST_DECIBELS = 17.0
# The least share of equal values that passes, for an output of integers such as class numbers.
LEAST_EQUAL = 0.9
_MASKED = 1e8  # a logit of this size stands for "never", and a file holds its lowest code there
_CONSTANT = 1e-12  # a variation with this share of the energy is float32's round-off
# Of many classes' scores, most are far from ever being chosen, and their errors change no answer.
_MANY_CLASSES, _LEADERS, _MANY_WINNERS = 50, 5, 20
_CLEAR_LEAD = 5.0  # in deviations. The greatest of a thousand normal values has about 3.2


@dataclass
class _Spread:
    """The sums over examples of one shape, taken about the first for the sake of precision."""

    origin: np.ndarray
    count: int = 0
    total: Any = 0.0
    squares: float = 0.0

    def add(self, rows: np.ndarray) -> None:
        offsets = rows - self.origin
        self.count += len(rows)
        self.total += offsets.sum(0)
        self.squares += float(np.square(offsets).sum())

    @property
    def variation(self) -> float:
        about_mean = self.squares - float(np.square(self.total).sum()) / self.count
        return about_mean * self.count / max(self.count - 1, 1)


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

    @property
    def ratio(self) -> float:
        return self.signal / max(self.error, 1e-300) if self.apply else 0.0

    def emphasis(self, scores: np.ndarray) -> np.ndarray | None:
        if not self.apply:
            return None
        least = np.partition(scores, -_LEADERS, -1)[..., -_LEADERS, None]
        # `signal` counts each leader twice: once for each model that names it.
        factor = (2 * self.rows / self.signal / np.prod(scores.shape[1:-1])) ** 0.5
        return np.where(scores >= least, factor, 0).astype(np.float32)


@dataclass
class Figures:
    """What is kept of one output, or of one part of a concatenated output.

    Attributes:
        output: The output's name.
        part: The layer that made this part, or None for a whole output.
        is_real: False for integers and booleans, which are either equal or not.
        leaders: The figures of its greatest scores, if it has many classes.
    """

    output: str
    part: str | None = None
    is_real: bool = True
    _error: float = 0.0
    _energy: float = 0.0
    _choices: int = 0
    _agreed: int = 0
    _spreads: dict[tuple[int, ...], _Spread] = field(default_factory=dict)
    leaders: _Leaders = field(default_factory=_Leaders)

    def add(self, expected: np.ndarray, actual: np.ndarray, has_classes: bool) -> None:
        """Both have the examples on their first axis."""
        self.is_real = expected.dtype.kind not in "iub"
        if has_classes or not self.is_real:
            a, b = (x.argmax(-1) if self.is_real else x for x in (expected, actual))
            self._choices += a.size
            self._agreed += int(np.sum(a == b))
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        counts = np.abs(expected) < _MASKED if np.any(expected <= -_MASKED) else True
        expected, actual = np.where(counts, expected, 0), np.where(counts, actual, 0)
        if has_classes and self.is_real and expected.shape[-1] >= _MANY_CLASSES and counts is True:
            self.leaders.add(expected, actual)
        self._error += float(np.square(expected - actual).sum())
        self._energy += float(np.square(expected).sum())
        self._spreads.setdefault(expected.shape[1:], _Spread(expected[0])).add(expected)

    @property
    def signal(self) -> float:
        """The energy of what varies. With one example, or a constant output, all of its energy."""
        variation = sum(spread.variation for spread in self._spreads.values())
        return variation if variation > _CONSTANT * self._energy else self._energy

    @property
    def decibels(self) -> float | None:
        """The signal over the error. None for integers, and infinite if there is no error."""
        if not self.is_real:
            return None
        if self._error == 0:
            return math.inf
        ratio = max(self.signal / self._error, self.leaders.ratio)
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf  # NaN ends here too

    @property
    def agreement(self) -> float | None:
        """The share of equal top-1 choices or integers. None if the output has neither."""
        return self._agreed / self._choices if self._choices else None

    @property
    def margin(self) -> float:
        """By how many decibels it passes."""
        if self.decibels is not None:
            return self.decibels - LEAST_DECIBELS
        wrong = 1 - (self.agreement or 0)
        return 10 * math.log10((1 - LEAST_EQUAL) / wrong) if wrong else math.inf

    @property
    def ok(self) -> bool:
        return self.margin >= 0

    @property
    def title(self) -> str:
        whole = f"output '{self.output}'"
        return whole if self.part is None else f"the part '{self.part}' of {whole}"

    def __str__(self) -> str:
        if self.decibels is None:
            return f"{self.title} has {self.agreement:.1%} equal values ({LEAST_EQUAL:.0%} passes)"
        return f"{self.title} keeps {self.decibels:.1f} dB of signal ({LEAST_DECIBELS:.0f} passes)"

    def to_dict(self) -> dict[str, Any]:
        decibels = self.decibels
        return {
            "output": self.output,
            "part": self.part,
            "ok": self.ok,
            "signal_db": decibels if decibels is not None and math.isfinite(decibels) else None,
            "agreement": self.agreement,
        }


class Answers:
    """The figures of all of a model's outputs, gathered a batch at a time.

    Attributes:
        examples: How many it has seen.
    """

    def __init__(self) -> None:
        self.examples = 0
        self._figures: dict[tuple[int, str | None], Figures] = {}

    def add(
        self, layouts: Sequence[Layout], expected: Sequence[Any], actual: Sequence[Any], count: int
    ) -> None:
        """Take the outputs of both models for `count` examples."""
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
            for part, where in self._places(layout, a).items():
                figures = self._figures.setdefault((index, part), Figures(layout.name, part))
                figures.add(a[:, where], b[:, where], layout.has_classes)

    @staticmethod
    def _places(layout: Layout, values: Any) -> dict[str | None, Any]:
        fits = layout.parts and all(x.shape == values.shape[1:] for x in layout.parts.values())
        return dict(layout.parts.items()) if fits else {None: ...}

    def emphasis(self, index: int, layout: Layout, values: Any) -> np.ndarray:
        """For each value of an output, the factor that makes its part's signal 1 an example."""
        factors = np.zeros(values.shape[1:], np.float32)
        for part, where in self._places(layout, values).items():
            figures = self._figures.get((index, part))
            signal = figures.signal / self.examples if figures else 0
            factors[where] = signal**-0.5 if signal else 0
        return factors

    def emphasis_on_leaders(self, index: int, values: Any) -> np.ndarray | None:
        """The same for each example, if the output is judged by its leading scores."""
        figures = self._figures.get((index, None))
        return None if figures is None else figures.leaders.emphasis(np.asarray(values))

    @property
    def figures(self) -> list[Figures]:
        return list(self._figures.values())

    @property
    def worst(self) -> Figures:
        return min(self.figures, key=lambda figures: figures.margin)

    @property
    def ok(self) -> bool:
        return self.worst.ok
