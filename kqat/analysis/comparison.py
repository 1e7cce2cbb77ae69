"""The report of `kqat.compare`: whether the answers are kept, and if not, where they are lost.

`kqat.verify` includes such a report in its own, and `quantize_model` takes its warning from one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kqat.analysis import error_attribution
from kqat.analysis.error_attribution import BLAME_VALUES, CLIPPING, WEIGHTS, LayerCost
from kqat.analysis.judging.answers import Answers
from kqat.analysis.judging.figures import Figures
from kqat.analysis.sensitivity import Probe
from kqat.core import PathLike, pages
from kqat.core.tables import printable, table

_LISTED = 8  # how many of the costliest layers the table shows


@dataclass(repr=False)
class Comparison:
    """The result of `compare`. It prints with its verdict first, and is true if `ok` is.

    Attributes:
        subject: What was compared with the float model, such as "the file".
        examples: How many examples were run.
        outputs: The figures of each output, or of each part of one that was concatenated. A detail
            that is lost, such as a column, follows its output.
        layers: The layers by what their rounding costs the outputs, the costliest first.
        rules: Python source for the rules under which the answers should survive, if a few suffice.
        advice: What to do if the answers are lost, in words.
    """

    subject: str
    examples: int
    outputs: list[Figures]
    layers: list[LayerCost] = field(default_factory=list)
    rules: list[str] = field(default_factory=list)
    advice: str = ""

    @property
    def ok(self) -> bool:
        """Whether every output, and every part of one, keeps its signal."""
        return all(figures.ok for figures in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def worst(self) -> Figures:
        """The output or part that keeps least."""
        return min(self.outputs, key=lambda figures: figures.margin)

    @property
    def top1_agreement(self) -> float | None:
        """The least share of equal choices in any output. None if no output makes choices."""
        return min((x.agreement for x in self.outputs if x.agreement is not None), default=None)

    @property
    def kl_divergence(self) -> float | None:
        """A causal language model's mean KL divergence from the float model, in nats. Else None."""
        return self.worst.text.kl_divergence if self.worst.text else None

    @property
    def perplexity(self) -> float | None:
        """A causal language model's perplexity on the data. None for any other model."""
        return self.worst.text.perplexity if self.worst.text else None

    @property
    def float_perplexity(self) -> float | None:
        """The float model's perplexity, if `perplexity` is not None."""
        return self.worst.text.float_perplexity if self.worst.text else None

    @property
    def verdict(self) -> str:
        """`ok` as a sentence, with the figure of the worst output."""
        opening = f"OK: {self.subject} keeps" if self.ok else f"FAILED: {self.subject} has lost"
        return f"{opening} the float model's answers. On {self.examples:,} examples, {self.worst}."

    def tables(self) -> dict[str, tuple[list[str], list[list[str]]]]:
        """For each table of the report, its title mapped to its header and its rows."""
        outputs = [
            [
                ", ".join(filter(None, [x.output, x.part and f"part {x.part}", x.detail])),
                "" if x.decibels is None else f"{x.decibels:.1f}",
                "" if x.agreement is None else f"{x.agreement:.2%}",
                "kept" if x.ok else "LOST",
            ]
            for x in self.outputs
        ]
        layers = [[x.name, f"{x.share:.0%}", x.cause] for x in self.layers[:_LISTED]]
        found = {"The outputs": (["Output", "Signal, dB", "Top-1 agreement", "Answers"], outputs)}
        if layers:
            header = ["Layer", "Share of the error", "Mostly from"]
            found["The layers that cost the outputs most"] = (header, layers)
        return found

    def __repr__(self) -> str:
        sentences = [printable(text) for text in (self.verdict, self.advice) if text]
        return "\n\n".join([*sentences, *(table(*each) for each in self.tables().values())])

    def to_dict(self) -> dict[str, Any]:
        """All the findings, as data that JSON can hold."""
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "examples": self.examples,
            "top1_agreement": self.top1_agreement,
            "outputs": [figures.to_dict() for figures in self.outputs],
            "layers": [layer.to_dict() for layer in self.layers],
            "rules": self.rules,
            "advice": self.advice,
        }

    def markup(self) -> list[str]:
        """The pieces of HTML that a page shows below the verdict."""
        parts = [pages.paragraph(self.advice)] if self.advice else []
        for title, content in self.tables().items():
            parts += [pages.heading(title), pages.table(*content)]
        return parts

    def to_html(self, path: PathLike) -> None:
        """Write the findings as one self-contained page.

        Args:
            path: The file to write.
        """
        pages.write(path, "kqat compare", [pages.banner(self.verdict, self.ok), *self.markup()])


def explain_answers(
    subject: str,
    answers: Answers,
    probe: Probe,
    has_drifted: bool = False,
    values: int = BLAME_VALUES,
) -> Comparison:
    """Make the report for a model's figures, with its costliest layers and any advice.

    Args:
        subject: What the verdict calls the model or the file.
        answers: Its figures against the float model.
        probe: The quantized model and its data, on which the layers' costs are estimated.
        has_drifted: Whether the answers are lost even with nothing rounded.
        values: How many values, over all tensors and examples, that estimate may go through.
    """
    layers = error_attribution.layer_costs(probe, answers, max(probe.examples_within(values), 2))
    result = Comparison(subject, answers.examples, answers.figures, layers)
    if not result.ok and has_drifted:
        result.advice = (
            "It differs even with nothing rounded: training has moved its weights, or it was made "
            "from another model. Compare it with kqat.to_float(q) to see what rounding costs."
        )
    elif not result.ok:
        result.rules = error_attribution.suggest_rules(probe.replay, layers)
        result.advice = _advice(layers, result.rules)
    return result


def _advice(layers: Sequence[LayerCost], rules: Sequence[str]) -> str:
    """Say which layer costs most, and what the user can do about its kind of error."""
    automatic = "kqat.auto_quantize(model, data) chooses what each layer needs."
    if not layers:
        return automatic
    worst = layers[0]
    sentences = [f"Layer '{worst.name}' costs most, by its {worst.cause}."]
    if worst.cause == CLIPPING:
        sentences.append(
            "Remove any range that you gave it, and call kqat.calibrate(q, data, 'minmax') on data "
            "such as this."
        )
        return " ".join(sentences)
    if worst.cause == WEIGHTS:
        sentences.append("kqat.optimize_rounding(q, data) and training make up for some of that.")
    sentences.append(automatic)
    if rules:
        floats = ", and export with io_dtype='float32'" if "skip=True" in "".join(rules) else ""
        sentences.append(f"Or put these first in rules=: [{', '.join(rules)}]{floats}.")
    return " ".join(sentences)
