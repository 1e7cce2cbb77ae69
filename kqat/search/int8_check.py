"""The check by which `quantize_model` decides whether plain int8 will do, and what it reports.

With data, the model is calibrated and then compared with its unrounded self on a small share of
the examples. Only a model that fails goes on to the search. With no data, `protect_io_columns`
makes the changes that the weights alone call for.
"""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kqat.analysis.comparison import explain_answers
from kqat.analysis.error_attribution import BLAME_VALUES
from kqat.analysis.judging.answers import Answers
from kqat.analysis.judging.figures import Aspect
from kqat.analysis.judging.output_parts import Layout
from kqat.analysis.rare_examples import RareExampleFinder
from kqat.analysis.sensitivity import Probe
from kqat.analysis.untrained import DEEP, SHALLOW
from kqat.convert.conversion import Conversion
from kqat.core import AccuracyWarning, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.core.tables import printable
from kqat.layers import Mode, Replay
from kqat.search.candidates import Candidate
from kqat.search.converter import Converter
from kqat.search.dataflow import Dataflow
from kqat.search.examples import Examples, needs_extremes, with_rare
from kqat.search.io_columns import plan_from_weights
from kqat.search.limits import CandidateBuilder, Limits
from kqat.search.post_training import CHEAP_VALUES
from kqat.tuning.calibration import set_ranges

# The check after calibration runs this share of the examples, or all that cost next to nothing.
_CHECKED_SHARE = 1 / 12
_FREE_VALUES = 2**20
_FEWEST, _MOST_CHECKED = 4, 4096
# Between these margins, in decibels, a few examples cannot decide, and it runs more.
_DOUBTFUL = (-6.0, 2.0)
_ENOUGH = 32  # the fewest examples to run then


def protect_io_columns(
    converter: Converter, plain: Conversion, limits: Limits
) -> tuple[Conversion, Sequence[str]]:
    """Give more precision to the inputs and outputs whose columns the weights show to be unlike.

    Returns:
        A conversion with no ranges yet, which is `plain` itself if that keeps every column. With it
        come the names of the layers that were moved to float.
    """
    batch = converter.original.first_batch
    plan, floats = plan_from_weights(Dataflow(plain, limits.target), batch)
    if any(map(plain.annotator.has_request_for, floats)):
        floats = []
    if not floats and not plan.widened:
        return plain, ()
    builder = CandidateBuilder(converter.convert(floats) if floats else plain, limits)
    return builder.untuned_model(plan_from_weights(builder.flow, batch)[0]), floats


def describe_changes(q: compat.Model, finding: str) -> str:
    """One line on what kqat has changed in a model. `finding` says what plain int8 would lose."""
    notes = Counter(note for call in Replay(q).calls for note in sorted(set(call.site.notes)))
    changes = ", ".join(f"{count} x {note}" for note, count in notes.items())
    return printable(
        f"kqat: in plain int8, {finding}. So it changed model '{q.name}' "
        f"({changes or 'its ranges or its rounding'}); kqat.summary(q) shows each layer."
    )


def calibrate_and_check(
    conversion: Conversion, limits: Limits, untrained_depth: int
) -> Candidate | None:
    """Calibrate a model in place on all the data, and check that it keeps the answers.

    Args:
        conversion: The model, with the data that the user gave.
        limits: The target.
        untrained_depth: What `kqat.analysis.untrained` gives for it. The less trained a model is,
            the less is asked of it.

    Returns:
        None if all is well. Otherwise the model as a candidate, with what it loses.
    """
    replay, data = Replay(conversion.q), conversion.original.data
    if untrained_depth >= DEEP:  # its outputs are no answers yet
        set_ranges(replay, data, only_unseen=True)
        return None
    probe = Probe(replay, Sample(_MOST_CHECKED), RareExampleFinder(replay))
    if needs_extremes(replay):
        set_ranges(replay, data, only_unseen=True, probe=probe)
    else:
        for batch in feeding.batches(data, replay.input_ports, "The calibration data"):
            probe.sample.add(batch)
    examples = Examples(probe)
    answers = _measure_answers(probe, examples)
    is_lost = _has_lost_answers(answers, probe, untrained_depth)
    return Candidate(conversion, examples, limits, answers) if is_lost else None


def _measure_answers(probe: Probe, examples: Examples) -> Answers:
    """Compare a calibrated model with its unrounded self, on a small share of the data."""
    share = int(probe.sample.seen * _CHECKED_SHARE)
    count = max(share, probe.examples_within(_FREE_VALUES), _FEWEST)
    with probe.replay.caching_weights({}):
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
    """Whether rounding the model's real-valued inputs leaves enough of each of their columns."""
    replay, answers, batch = probe.replay, Answers(), next(probe.large_batches())
    pairs = [
        (np.asarray(signals[0].values), results[0].values)
        for call, signals, results in replay.walk(batch, Mode.DEPLOYED)
        if replay.rounds_input(call) and not call.site.attrs.get("takes_nan")
    ]
    reals = [(exact, rounded) for exact, rounded in pairs if exact.dtype.kind == "f"]
    if reals:
        answers.add([Layout("input", {})] * len(reals), batch, *zip(*reals, strict=True))
    return not reals or answers.ok


def warn_of_loss(lost: Candidate) -> None:
    """Warn of a loss that the user's own choices cause, with the rules that would remove it."""
    answers = lost.answers
    result = explain_answers("the quantized model", answers, lost.probe, values=BLAME_VALUES // 8)
    warnings.warn(
        f"Rounding loses the answers of model '{lost.conversion.q.name}': on {answers.examples} "
        f"calibration examples, {answers.worst}. {result.advice}",
        AccuracyWarning,
        stacklevel=3,
    )
