"""What `kqat.verify` finds for one layer.

`verifier.py` adds to these records batch by batch, and `report.py` shows them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kqat.core.numerics.histogram import Histogram


@dataclass
class Noise:
    """The running sums of squares of a signal and of its error."""

    signal: float = 0.0
    error: float = 0.0

    def add(self, reference: Any, other: Any) -> None:
        """Add a batch: the exact values, and an approximation of them with as many elements."""
        reference, other = (np.asarray(x, np.float32).ravel() for x in (reference, other))
        keep = np.abs(reference) < 1e8  # masked logits are huge, and would drown the rest
        self.signal += float(np.square(reference[keep], dtype=np.float64).sum())
        self.error += float(np.square((reference - other)[keep], dtype=np.float64).sum())

    @property
    def decibels(self) -> float | None:
        """The signal-to-quantization-noise ratio (SQNR). None with no signal, or no error."""
        return 10 * math.log10(self.signal / self.error) if self.signal and self.error else None


@dataclass
class LayerFindings:
    """What `kqat.verify` found for one call of a layer. Distances are in quantization steps.

    Attributes:
        name: The layer's name in the quantized model.
        operators: The kinds of the file's operators for it.
        weight_bits: The width of its kernel. None if it has none.
        allowed_steps: The greatest distance that passes.
        mismatches: The differences between the file's stored numbers and the model's.
        steps: For each set of kernels, the greatest distance of the runtime's output from the
            model's.
        identical: For each set of kernels, how many output values were the same in both.
        values: How many output values were seen.
        clipped: How many of them lay beyond the output's range.
        limits: The least and the greatest value of that range. None if it has none of its own.
        total: The noise in its output, against the model with its rounding turned off.
        from_weights: The noise that rounding its own weights adds.
        from_activations: The noise that rounding its own output adds.
        histogram: The distribution of its output before rounding.
    """

    name: str
    operators: list[str]
    weight_bits: int | None = None
    allowed_steps: int = 1
    mismatches: list[str] = field(default_factory=list)
    steps: dict[str, int] = field(default_factory=dict)
    identical: dict[str, int] = field(default_factory=dict)
    values: int = 0
    clipped: int = 0
    limits: tuple[float, float] | None = None
    total: Noise = field(default_factory=Noise)
    from_weights: Noise = field(default_factory=Noise)
    from_activations: Noise = field(default_factory=Noise)
    histogram: Histogram | None = None

    def count(self, kernels: str, distances: np.ndarray) -> None:
        """Record a batch of distances between the model's output and that of these kernels."""
        self.steps[kernels] = max(self.steps.get(kernels, 0), int(distances.max(initial=0)))
        self.identical[kernels] = self.identical.get(kernels, 0) + int(np.sum(distances == 0))

    @property
    def problems(self) -> list[str]:
        """Each reason for which the layer fails, as a phrase. Empty if it passes."""
        far = [f"{n} steps off on {k}" for k, n in self.steps.items() if n > self.allowed_steps]
        return self.mismatches + far

    @property
    def own_sqnr(self) -> float | None:
        """The SQNR in decibels that this layer's own rounding would leave, with no other noise."""
        error = self.from_weights.error + self.from_activations.error
        return Noise(self.from_weights.signal, error).decibels

    @property
    def share_clipped(self) -> float:
        return self.clipped / max(self.values, 1)

    def row(self, kernels: Sequence[str]) -> list[str]:
        """Format the layer's row of the report's table, with a column for each set of kernels."""
        operators = " ".join(dict.fromkeys(self.operators))
        numbers = "DIFFER" if self.mismatches else "equal"
        steps = [str(self.steps.get(name, "")) for name in kernels]
        sqnrs = ["" if db is None else f"{db:.1f}" for db in (self.total.decibels, self.own_sqnr)]
        clipped = f"{self.share_clipped:.3%}" if self.limits else ""
        return [self.name, operators, numbers, *steps, *sqnrs, clipped, "; ".join(self.problems)]

    def to_dict(self) -> dict[str, Any]:
        """Return the findings, as data that JSON can hold."""
        return {
            "name": self.name,
            "operators": self.operators,
            "problems": self.problems,
            "numbers_equal": not self.mismatches,
            "steps": self.steps,
            "identical": {k: n / max(self.values, 1) for k, n in self.identical.items()},
            "sqnr_db": self.total.decibels,
            "own_sqnr_db": self.own_sqnr,
            "clipped": self.share_clipped,
        }
