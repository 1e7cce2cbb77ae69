"""What `quantize_model` does about a model whose answers plain int8 loses."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kqat.analysis.answers import Answers
from kqat.analysis.blame import BLAME_VALUES
from kqat.analysis.comparison import explained
from kqat.analysis.extremes import Extremes
from kqat.analysis.figures import Aspect
from kqat.analysis.output_parts import Layout
from kqat.analysis.sensitivity import Probe
from kqat.analysis.untrained import DEEP, SHALLOW
from kqat.convert.conversion import Conversion
from kqat.core.data.sampling import Sample
from kqat.core.errors import AccuracyWarning
from kqat.core.tables import printable
from kqat.layers.base import Mode
from kqat.layers.replay import Replay
from kqat.search.candidates import Attempt
from kqat.search.converter import Converter
from kqat.search.examples import Examples, with_rare
from kqat.search.flow import Flow
from kqat.search.port_columns import Needs, port_needs
from kqat.search.post_training import CHEAP_VALUES
from kqat.search.size_limit import Fitter, Limits
from kqat.tuning.calibration import set_ranges

# The check after calibration runs this share of the examples, or all that cost next to nothing.
_CHECKED_SHARE = 1 / 12
_FREE_VALUES = 2**20
_FEWEST, _MOST_CHECKED = 4, 4096
# Between these margins, in decibels, a few examples cannot decide, and it runs more.
_DOUBTFUL = (-6.0, 2.0)
_ENOUGH = 32


@dataclass(frozen=True)
class Mended:
    """A conversion, which prints as one line on what kqat has changed in it.

    Attributes:
        floats: The layers that kqat chose to keep in float.
        finding: What plain int8 would lose. Empty if this is plain int8.
    """

    conversion: Conversion
    floats: Sequence[str] = ()
    finding: str = ""

    def __str__(self) -> str:
        q = self.conversion.q
        notes = Counter(note for call in Replay(q).calls for note in sorted(set(call.site.notes)))
        changes = ", ".join(f"{count} x {note}" for note, count in notes.items())
        return printable(
            f"kqat: in plain int8, {self.finding}. So it changed model '{q.name}' "
            f"({changes or 'its ranges or its rounding'}); kqat.summary(q) shows each layer."
        )


def with_kept_ports(converter: Converter, conversion: Conversion, limits: Limits) -> Mended:
    """A conversion whose inputs and outputs hold the columns that the weights show.

    It is the one given, unless that would lose some.
    """

    def needs_of(flow: Flow) -> Needs:
        return port_needs(flow, converter.original.first_batch, limits.device.has_floats)

    needs = needs_of(Flow(conversion, limits.device))
    floats = [] if any(map(conversion.annotator.has_request_for, needs.floats)) else needs.floats
    if not floats and not needs.plan.widened:
        return Mended(conversion)
    fitter = Fitter(converter.convert(floats) if floats else conversion, limits)
    finding = "some columns of an input or an output would be lost beside larger ones"
    return Mended(fitter.built(needs_of(fitter.flow).plan), floats, finding)


def calibrated_loss(conversion: Conversion, limits: Limits, untrained_depth: int) -> Attempt | None:
    """Calibrate the model on all the data. If it loses the answers, return what it keeps."""
    replay = Replay(conversion.q)
    probe = (
        Probe(replay, Sample(_MOST_CHECKED), Extremes(replay)) if untrained_depth < DEEP else None
    )
    set_ranges(replay, conversion.original.data, only_unseen=True, probe=probe)
    if probe is None:
        return None
    examples = Examples(probe)
    answers = _checked(probe, examples)
    is_lost = _has_lost_answers(answers, probe, untrained_depth)
    return Attempt(conversion, examples, limits, answers) if is_lost else None


def _checked(probe: Probe, examples: Examples) -> Answers:
    """What a calibrated model keeps of its unrounded outputs, on a small share of the data."""
    count = max(
        int(probe.sample.seen * _CHECKED_SHARE), probe.examples_within(_FREE_VALUES), _FEWEST
    )
    with probe.replay.keeping_weights({}):
        answers = probe.answers(probe.large_batches(stop=count))
        if _DOUBTFUL[0] < answers.worst.margin < _DOUBTFUL[1]:
            more = max(_ENOUGH, probe.examples_within(CHEAP_VALUES))
            answers = probe.answers(probe.large_batches(answers.examples, more), answers)
        rare = examples.rare.part(0, max(count // 2, _FEWEST)).batches(probe.large_batch_size)
        return with_rare(answers, lambda usual: probe.answers(rare, usual))


def _has_lost_answers(answers: Answers, probe: Probe, untrained_depth: int) -> bool:
    """Whether the figures show a loss that matters. For an untrained model, only some sorts do."""
    if answers.ok or probe.is_random:
        return False
    figures = answers.all_figures
    is_whole_kept = all(x.ok for x in figures if x.aspect is Aspect.WHOLE)
    if not untrained_depth or (untrained_depth < SHALLOW and not is_whole_kept):
        return True
    small = (x for x in figures if x.aspect in (Aspect.SMALL_COLUMNS, Aspect.DIFFERENCE))
    loses_detail = any(x.is_at_chance or (is_whole_kept and not x.ok) for x in small)
    return loses_detail or not answers.keeps_magnitudes or not _keeps_inputs(probe)


def _keeps_inputs(probe: Probe) -> bool:
    replay, answers, batch = probe.replay, Answers(), next(probe.large_batches())
    pairs = [
        (np.asarray(signals[0].values), results[0].values)
        for call, signals, results in replay.walk(batch, Mode.DEPLOYED)
        if call.site.op == "Quantize" and set(call.inputs) <= set(replay.inputs)
    ]
    reals = [(exact, rounded) for exact, rounded in pairs if exact.dtype.kind == "f"]
    if reals:
        answers.add([Layout("input", {})] * len(reals), batch, *zip(*reals, strict=True))
    return not reals or answers.ok


def warn_of_loss(lost: Attempt) -> None:
    """Report a loss that the user asked for, with the rules that would mend it."""
    answers = lost.answers
    result = explained("the quantized model", answers, lost.probe, values=BLAME_VALUES // 8)
    warnings.warn(
        f"Rounding loses the answers of model '{lost.conversion.q.name}': on {answers.examples} "
        f"calibration examples, {answers.worst}. {result.advice}",
        AccuracyWarning,
        stacklevel=3,
    )
