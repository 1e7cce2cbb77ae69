"""One figure of a verdict on a model's answers, and the marks that pass.

`Answers` makes these records, and users see them as `Comparison.outputs`.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

# The least signal that passes, in decibels. The error is then a seventh of the variation.
LEAST_DECIBELS = 17.0
# The least share of equal values that passes, for an output of integers such as class numbers.
LEAST_EQUAL = 0.9
# Below this, the error is about as large as what it is measured against.
_CHANCE_DECIBELS, _CHANCE_EQUAL = 3.0, 0.5


class Aspect(Enum):
    """What a figure looks at, within an output."""

    WHOLE = auto()
    SMALL_COLUMNS = auto()  # which larger ones would hide
    COLUMN = auto()  # one of a few that are alike in size
    EVENTS = auto()  # a column of probabilities, for its large changes alone; or one integer value
    DIFFERENCE = auto()  # from the input that the output follows


class Perplexities(NamedTuple):
    """A language model's figures on a text.

    Attributes:
        kl_divergence: The mean divergence of its distributions from the float model's, in nats.
        perplexity: Its perplexity.
        float_perplexity: The float model's.
    """

    kl_divergence: float
    perplexity: float
    float_perplexity: float

    def __str__(self) -> str:
        return "a KL divergence of {:.3g}, and a perplexity of {:.2f} against {:.2f}".format(*self)


@dataclass(frozen=True)
class Figures:
    """What is kept of one output, of one part of a concatenated output, or of a detail of either.

    Attributes:
        output: The output's name.
        part: The layer that made this part, or None for a whole output.
        decibels: The signal over the error. None for integers, and infinite if there is no error.
        agreement: The share of equal top-1 choices or integers. None if the output has neither.
        aspect: Whether the figure is for the whole, or for which kind of detail.
        detail: Which columns or which difference it is for, in words. None for the whole.
        least: The decibels that pass, or for integers the share of equal values.
        text: For a causal language model, its divergence and perplexity. Otherwise None.
    """

    output: str
    part: str | None
    decibels: float | None
    agreement: float | None = None
    aspect: Aspect = Aspect.WHOLE
    detail: str | None = None
    least: float = LEAST_DECIBELS
    text: Perplexities | None = None

    @property
    def margin(self) -> float:
        """By how many decibels the figure passes. It is negative if the figure fails.

        For integers, it compares the share of wrong values with the share that is allowed.
        """
        if self.decibels is not None:
            return self.decibels - self.least
        wrong = 1 - (self.agreement or 0)
        return 10 * math.log10((1 - self.least) / wrong) if wrong else math.inf

    @property
    def ok(self) -> bool:
        """Whether the figure passes."""
        return self.margin >= 0

    @property
    def is_at_chance(self) -> bool:
        """Whether next to nothing of the answers is left."""
        if self.decibels is None:
            return not self.ok and (self.agreement or 0) < _CHANCE_EQUAL
        return self.decibels < _CHANCE_DECIBELS

    @property
    def title(self) -> str:
        """What the figure is about, as a phrase such as "column 2 of output 'boxes'"."""
        names = [self.detail, self.part and f"the part '{self.part}'", f"output '{self.output}'"]
        return " of ".join(filter(None, names))

    def __str__(self) -> str:
        if self.decibels is None:
            return f"{self.title} has {self.agreement:.1%} equal values ({self.least:.0%} passes)"
        kept = f"{self.title} keeps {self.decibels:.1f} dB of signal ({self.least:.0f} passes)"
        return f"{kept}, with {self.text}" if self.text else kept

    def to_dict(self) -> dict[str, Any]:
        """The figure as data that JSON can hold. Infinite decibels become None."""
        decibels = self.decibels
        return {
            "output": self.output,
            "part": self.part,
            "detail": self.detail,
            "ok": self.ok,
            "signal_db": decibels if decibels is not None and math.isfinite(decibels) else None,
            "agreement": self.agreement,
            **(self.text._asdict() if self.text else {}),
        }


def in_decibels(signal: float, error: float) -> float:
    """The ratio of two energies in decibels. No error gives infinity, and NaN minus infinity."""
    if error == 0:
        return math.inf
    ratio = signal / error
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf
