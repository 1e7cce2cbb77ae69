"""The findings of `verify`."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kqat.analysis.comparison import Comparison
from kqat.core.errors import KqatError
from kqat.core.files import PathLike, is_same_file
from kqat.core.numerics.histogram import Histogram
from kqat.core.tables import printable, table
from kqat.formats.deployed.report_page import write_page


@dataclass
class Noise:
    """The running energy of a signal and of its error."""

    signal: float = 0.0
    error: float = 0.0

    def add(self, reference: Any, other: Any) -> None:
        reference, other = (np.asarray(x, np.float32).ravel() for x in (reference, other))
        keep = np.abs(reference) < 1e8  # masked logits say nothing
        self.signal += float(np.square(reference[keep], dtype=np.float64).sum())
        self.error += float(np.square((reference - other)[keep], dtype=np.float64).sum())

    @property
    def decibels(self) -> float | None:
        """None where there is no signal, or no error."""
        return 10 * math.log10(self.signal / self.error) if self.signal and self.error else None


@dataclass
class LayerFindings:
    """What `verify` found for one call of a layer. Distances are in quantization steps.

    Attributes:
        name: The layer's name in the quantized model.
        operators: The kinds of the file's operators for it.
        weight_bits: The width of its kernel, if it has one.
        allowed_steps: The greatest distance that passes.
        mismatches: The differences between the file's numbers and the model's.
        steps: By kernels, the greatest distance between the interpreter's output and the model's.
        identical: By kernels, how many output values were the same.
        values: How many output values were seen.
        clipped: How many of those lay beyond the range.
        limits: That range.
        total: The noise in its output, against the model with nothing rounded.
        from_weights: The noise that rounding its own weights adds.
        from_activations: The noise that rounding its own output adds.
        histogram: Of its output before rounding.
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
        self.steps[kernels] = max(self.steps.get(kernels, 0), int(distances.max(initial=0)))
        self.identical[kernels] = self.identical.get(kernels, 0) + int(np.sum(distances == 0))

    @property
    def problems(self) -> list[str]:
        far = [f"{n} steps off on {k}" for k, n in self.steps.items() if n > self.allowed_steps]
        return self.mismatches + far

    @property
    def own_sqnr(self) -> float | None:
        """What this layer's rounding alone leaves of the signal."""
        error = self.from_weights.error + self.from_activations.error
        return Noise(self.from_weights.signal, error).decibels

    @property
    def share_clipped(self) -> float:
        return self.clipped / max(self.values, 1)

    def to_dict(self) -> dict[str, Any]:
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


@dataclass(repr=False)
class Report:
    """The result of `verify`. It prints as a table, and is true if `ok` is.

    Attributes:
        path: The file that was checked.
        layers: The findings for each layer.
        file_problems: The differences that belong to no one layer.
        examples: How many were run.
        top1_agreement: The share on which the file and the model choose the same class. None if no
            output has classes to choose from.
        largest_difference: Between the file's outputs and the model's.
        largest_difference_steps: The same in quantization steps.
        answers: What the file keeps of the float model's answers. Without that model, the measure
            is the quantized one with nothing rounded.
        has_reference: Whether the float model was given, so that `answers` counts for `ok`.
        only_warns: Whether even a total loss leaves `ok` true, if there is no reference. So it is
            with fewer than 8 bits, for an untrained network, and after training with the rounding.
    """

    path: str
    layers: list[LayerFindings]
    file_problems: list[str]
    examples: int = 0
    top1_agreement: float | None = None
    largest_difference: float = 0.0
    largest_difference_steps: float = 0.0
    answers: Comparison = field(init=False)
    has_reference: bool = False
    only_warns: bool = False

    @property
    def failed(self) -> list[LayerFindings]:
        """The findings of the layers that have a problem."""
        return [layer for layer in self.layers if layer.problems]

    @property
    def is_the_model(self) -> bool:
        """Whether the file computes what the quantized model does."""
        return not self.failed and not self.file_problems

    @property
    def ok(self) -> bool:
        """That, and whether the file has answers.

        With a `reference`, it must keep that model's. Without one, it must not be at chance level.
        """
        if self.has_reference:
            return self.is_the_model and self.answers.ok
        is_at_chance = any(figures.is_at_chance for figures in self.answers.outputs)
        return self.is_the_model and (self.only_warns or not is_at_chance)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        """A sentence that starts with "OK" only if the file is the model and keeps its answers."""
        if not self.is_the_model or self.answers.ok:
            return self.file_verdict
        return (
            f"{'WARNING' if self.ok else 'FAILED'}: '{self.path}' is the model that was trained, "
            f"but that loses answers on this data: {self.answers.worst}."
        )

    @property
    def file_verdict(self) -> str:
        """`is_the_model`, as a sentence which names the layers that differ."""
        if self.is_the_model:
            return f"OK: '{self.path}' is the model that was trained."
        names = ", ".join(f"'{layer.name}'" for layer in self.failed[:5])
        more = f" and {len(self.failed) - 5} more" if len(self.failed) > 5 else ""
        where = [f"It differs at {names}{more}."] if self.failed else []
        return " ".join(
            [
                f"FAILED: '{self.path}' is not the model that was trained.",
                *where,
                *self.file_problems,
            ]
        )

    @property
    def answers_verdict(self) -> str:
        """A sentence on whether the outputs have kept their signal."""
        if self.has_reference:
            return self.answers.verdict
        finding = "OK: the outputs keep" if self.answers.ok else "The outputs have lost"
        return (
            f"{finding} their signal. Against the model with nothing rounded, {self.answers.worst}."
        )

    @property
    def overall(self) -> str:
        """A sentence on how far the outputs differ."""
        agreement = (
            ""
            if self.top1_agreement is None
            else f"top-1 agrees on {self.top1_agreement:.2%}, and "
        )
        return (
            f"On {self.examples:,} examples, {agreement}the outputs differ by at most "
            f"{self.largest_difference:.3g} ({self.largest_difference_steps:.0f} steps)."
        )

    def columns(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the printed table."""
        kernels = list(dict.fromkeys(name for layer in self.layers for name in layer.steps))
        header = ["Layer", "Operators", "Numbers", *(f"Steps, {k}" for k in kernels)]
        rows = [
            [
                layer.name,
                " ".join(dict.fromkeys(layer.operators)),
                "DIFFER" if layer.mismatches else "equal",
                *(str(layer.steps.get(k, "")) for k in kernels),
                *(
                    "" if db is None else f"{db:.1f}"
                    for db in (layer.total.decibels, layer.own_sqnr)
                ),
                f"{layer.share_clipped:.3%}" if layer.limits else "",
                "; ".join(layer.problems),
            ]
            for layer in self.layers
        ]
        return [*header, "SQNR dB", "Own dB", "Clipped", "Problems"], rows

    def __repr__(self) -> str:
        sentences = [self.overall, self.verdict, self.answers_verdict, self.answers.advice]
        return "\n".join([table(*self.columns()), "", *map(printable, filter(None, sentences))])

    def to_dict(self) -> dict[str, Any]:
        """All the findings, as data that JSON can hold."""
        overall = {name: value for name, value in vars(self).items() if name != "layers"}
        overall |= {"is_the_model": self.is_the_model, "answers": self.answers.to_dict()}
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            **overall,
            "layers": [layer.to_dict() for layer in self.layers],
        }

    def to_html(self, path: PathLike) -> None:
        """Write the findings as one self-contained page. It needs matplotlib.

        Args:
            path: The file to write.
        """
        if is_same_file(path, self.path):
            raise KqatError(
                f"The page would overwrite '{path}', which it is about. Choose a new name."
            )
        write_page(self, path)
