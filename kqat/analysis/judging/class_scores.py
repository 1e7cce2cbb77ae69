"""What counts as signal in a classifier's outputs, which their variation alone would misjudge.

There are two cases. Confident probabilities hardly vary among the examples of one class, so they
are credited with more signal. And among many classes only the top scores matter, so errors in the
others are left out. `answers.py` applies both.
"""

from dataclasses import dataclass, field

import numpy as np

from kqat.analysis.judging.columns import FEW_COLUMNS, Sums
from kqat.analysis.judging.figures import LEAST_DECIBELS
from kqat.analysis.judging.output_parts import ValueKind

# With this many classes, most scores are far from being chosen, and their errors change no answer.
# The top five are judged then, if at least half of `_MANY_WINNERS` classes win at some time.
MANY_CLASSES, _LEADERS, _MANY_WINNERS = 50, 5, 20
# How many standard deviations the top score must stand out by, on average. The greatest of a
# thousand normal values has about 3.2.
_CLEAR_LEAD = 5.0
# Probabilities are decisive if they are this far from even odds, as a share of the farthest.
_DECISIVE = {ValueKind.SOFTMAX: 0.5, ValueKind.SIGMOID: 0.75}
# Decisive ones hardly vary among the examples of one class. They count as varying this many times
# as much, plus what lets them be one step of their grid off, plus one doubtful example's worth.
_ONE_CLASS, _ONE_STEP, _ONE_DOUBT = 5.0, 10 ** (LEAST_DECIBELS / 10) / 256**2, 0.5


def signal_of_probabilities(sums: Sums, values: ValueKind, is_vector: bool) -> float:
    """The energy that confident probabilities are credited with. It is 0 for any other values.

    Args:
        sums: The sums of the output, or of one of its columns.
        values: Whether the values come from a softmax, a sigmoid or neither.
        is_vector: Whether each example has one row of them, and not a map or a sequence.
    """
    if values is ValueKind.ANY:
        return 0.0
    is_softmax, count = values is ValueKind.SOFTMAX, sums.rows * sums.columns
    even, choices = (1 / sums.columns, sums.rows) if is_softmax else (0.5, count)
    from_even = float(sums.energy.sum() - 2 * even * sums.total.sum() + even**2 * count)
    if from_even < _DECISIVE[values] * choices * (1 - even if is_softmax else even**2):
        return 0.0
    credited = float(sums.variation.sum())
    if is_vector and (is_softmax or sums.columns <= FEW_COLUMNS):
        credited = _ONE_CLASS * credited + _ONE_DOUBT
    return min(from_even, credited + _ONE_STEP * choices * (2 if is_softmax else 1))


@dataclass
class Leaders:
    """Running sums over the five top scores of a classifier with many classes.

    Each score is taken relative to its row's mean, as a shift of all the scores changes no answer.

    Attributes:
        signal: The energy of the float model's scores, at each model's top five classes.
        error: The energy of the difference between the models, at those classes.
        leads: The sum over rows of the top score, in standard deviations of its row.
        rows: How many rows of scores there were.
        winners: The classes that the float model has chosen.
    """

    signal: float = 0.0
    error: float = 0.0
    leads: float = 0.0
    rows: int = 0
    winners: set[int] = field(default_factory=set)

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """Take in a batch of scores from each model, with the classes on the last axis."""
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
    def are_clear(self) -> bool:
        """Whether one class stands out in each example, and not always the same one."""
        varies = len(self.winners) >= max(min(self.rows, _MANY_WINNERS) / 2, 2)
        return varies and self.leads > _CLEAR_LEAD * self.rows

    def emphasis(self, scores: np.ndarray) -> np.ndarray | None:
        """Factors that scale errors in the top scores to shares of the signal, and others to 0.

        It returns None unless the leaders are clear.
        """
        if not self.are_clear:
            return None
        least = np.partition(scores, -_LEADERS, -1)[..., -_LEADERS, None]
        # `signal` counts each leader twice: once for each model that names it.
        factor = (2 * self.rows / self.signal / np.prod(scores.shape[1:-1])) ** 0.5
        return np.where(scores >= least, factor, 0).astype(np.float32)
