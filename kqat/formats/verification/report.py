"""The result of `kqat.verify`: its verdict, and its forms as text, JSON data and a web page.

`verifier.py` fills it in. It answers two questions. Does the file compute what the quantized model
does? And does it still give the float model's answers?
"""

from dataclasses import dataclass, field
from typing import Any

from kqat.analysis.comparison import Comparison
from kqat.core import KqatError, PathLike, is_same_file, pages
from kqat.core.tables import printable, table
from kqat.formats.verification import plots
from kqat.formats.verification.findings import LayerFindings

_MOST_HISTOGRAMS = 6
_OTHER_LOWERING = (
    "Another release of kqat wrote it, with another lowering (the operators and names that a layer "
    "becomes), so this is no proof of a bad file. Export it again, or check it with kqat.compare."
)


@dataclass(repr=False)
class Report:
    """The result of `kqat.verify`. It prints as a table, and is true if `ok` is.

    Attributes:
        path: The file that was checked.
        layers: The findings for each layer.
        file_problems: The differences that belong to no one layer.
        examples: The number of examples that were run.
        top1_agreement: The share of examples on which the file and the quantized model choose the
            same class. None if no output has classes to choose from.
        largest_difference: The largest difference between the file's outputs and the model's.
        largest_difference_steps: The largest such difference, counted in quantization steps.
        answers: How well the file keeps the float model's answers. If that model was not given, the
            quantized one with its rounding turned off takes its place.
        has_reference: Whether the float model was given, so that `answers` counts for `ok`.
        only_warns: Whether even a total loss of the answers leaves `ok` true, if there is no
            reference. That is so with fewer than 8 bits, for an untrained network, and after
            quantization-aware training.
        has_other_lowering: Whether a release of kqat with another lowering wrote the file. A
            difference from the model is then no proof of a bad file.
        remark: How far the runtime's own rounding may differ from training's, or an empty string.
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
    has_other_lowering: bool = False
    remark: str = ""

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
        """Whether the file computes what the quantized model does, and still gives answers.

        With a `reference`, the file must keep that model's answers. Without one, it only must not
        be at chance level.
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
        """Sentences that say whether the file is the quantized model, and where it differs."""
        if self.is_the_model:
            return f"OK: '{self.path}' is the model that was trained."
        names = ", ".join(f"'{layer.name}'" for layer in self.failed[:5])
        more = f" and {len(self.failed) - 5} more" if len(self.failed) > 5 else ""
        where = [f"It differs at {names}{more}."] if self.failed else []
        where += self.file_problems
        if self.has_other_lowering:
            return " ".join([f"FAILED: '{self.path}' cannot be verified.", *where, _OTHER_LOWERING])
        return " ".join([f"FAILED: '{self.path}' is not the model that was trained.", *where])

    @property
    def answers_verdict(self) -> str:
        """A sentence on whether the outputs have kept their signal."""
        if self.has_reference:
            return self.answers.verdict
        finding = "OK: the outputs keep" if self.answers.ok else "The outputs have lost"
        worst = self.answers.worst
        return f"{finding} their signal. Against the model with nothing rounded, {worst}."

    @property
    def overall(self) -> str:
        """A sentence on how far the outputs differ."""
        share = self.top1_agreement
        agreement = "" if share is None else f"top-1 agrees on {share:.2%}, and "
        steps = self.largest_difference_steps
        in_steps = f" ({steps:.0f} steps)" if steps or not self.largest_difference else ""
        return (
            f"On {self.examples:,} examples, {agreement}the outputs differ by at most "
            f"{self.largest_difference:.3g}{in_steps}. {self.remark}"
        ).rstrip()

    def columns(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows of the printed table."""
        kernels = list(dict.fromkeys(name for layer in self.layers for name in layer.steps))
        header = ["Layer", "Operators", "Numbers", *(f"Steps, {k}" for k in kernels)]
        rows = [layer.row(kernels) for layer in self.layers]
        return [*header, "SQNR dB", "Own dB", "Clipped", "Problems"], rows

    def __repr__(self) -> str:
        sentences = [self.overall, self.verdict, self.answers_verdict, self.answers.advice]
        return "\n".join([table(*self.columns()), "", *map(printable, filter(None, sentences))])

    def to_dict(self) -> dict[str, Any]:
        """Return all the findings, as data that JSON can hold."""
        overall = {name: value for name, value in vars(self).items() if name != "layers"}
        overall |= {"is_the_model": self.is_the_model, "answers": self.answers.to_dict()}
        layers = [layer.to_dict() for layer in self.layers]
        return {"ok": self.ok, "verdict": self.verdict, **overall, "layers": layers}

    def to_html(self, path: PathLike) -> None:
        """Write the findings as one self-contained web page.

        Args:
            path: The file to write.

        Raises:
            KqatError: If matplotlib is not installed, or `path` is the file that was checked.
        """
        if is_same_file(path, self.path):
            raise KqatError(
                f"The page would overwrite '{path}', which it is about. Choose a new name."
            )
        parts = [
            pages.banner(self.verdict, self.is_the_model and self.answers.ok),
            pages.banner(self.answers_verdict, self.answers.ok),
            pages.paragraph(self.overall),
        ]
        if self.failed:
            rows = ([layer.name, "; ".join(layer.problems)] for layer in self.failed)
            parts.append(pages.table(["Layer", "Problem"], rows))
        parts += self.answers.markup()
        drawable = {x.name: x for x in self.layers if x.histogram and x.limits}
        names = dict.fromkeys(layer.faults[0].call.name for layer in self.answers.layers)
        if costliest := [drawable[name] for name in names if name in drawable][:_MOST_HISTOGRAMS]:
            title = "Their activations, and the ranges that hold them"
            parts += [pages.heading(title), plots.draw_histograms(costliest)]
        if measured := [layer for layer in self.layers if layer.own_sqnr is not None]:
            title = "Signal kept, against the model with nothing rounded"
            parts += [pages.heading(title), plots.draw_sqnr(measured)]
        parts += [pages.heading("Every layer"), pages.table(*self.columns())]
        pages.write(path, f"kqat verify: {self.path}", parts)
