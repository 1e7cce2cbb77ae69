"""`auto_quantize`: the choices of an expert, made by measurement."""

import glob
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kqat import compat
from kqat.annotate import Rule
from kqat.convert.choices import Annotator, check_rules
from kqat.convert.conversion import Conversion, convert
from kqat.convert.original import Original, check_is_float_model
from kqat.convert.own_steps.model import carry_over
from kqat.convert.own_steps.reading import OwnSteps
from kqat.errors import AccuracyWarning
from kqat.layers.base import Mode
from kqat.model import feeding
from kqat.model.answers import Answers
from kqat.model.blame import layers_to_keep_in_float
from kqat.model.comparison import explained
from kqat.model.reference import Reference
from kqat.model.replay import Replay
from kqat.model.sampling import Sample
from kqat.model.sensitivity import Probe
from kqat.scheme import Scheme
from kqat.tuning.calibration import set_ranges
from kqat.tuning.progress import Stages
from kqat.tuning.rounding import round_for_inputs
from kqat.tuning.search.applying import apply_plan
from kqat.tuning.search.effect_ranges import steepnesses
from kqat.tuning.search.flow import Flow
from kqat.tuning.search.planning import plans_to_try
from kqat.tuning.search.survey import survey

_SAMPLE_SIZE = 512
_ROUNDED_VALUES = 2**27  # of the largest tensor, for all the examples that rounding holds at once
_ONE_HELD_OUT_IN, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 5, 4, 64
_WIDE_ROOM = 2.0  # one bit of sixteen is a small price for never clipping new data
_MOST_FLOAT_ROUNDS = 3


@dataclass(frozen=True)
class _Attempt:
    """A finished model, and what it keeps of the answers."""

    conversion: Conversion
    probe: Probe
    answers: Answers
    floats: Sequence[str]  # the layers that had to stay in float


def auto_quantize(
    model: compat.Model,
    data: Any,
    *,
    rules: Sequence[Rule] = (),
    verbose: bool | None = None,
    **scheme: Any,
) -> compat.Model:
    """Quantize a trained model so that it keeps its answers, with no labels and no training.

    It evens out channels wherever that leaves the function unchanged, gives 16 bits to the few
    tensors that need them, chooses each range by its effect on the outputs, and optimizes the
    rounding of the weights. Only if no integer form keeps the answers does it leave layers at the
    model's inputs or outputs in float, and then it warns.

    Args:
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed.
        data: Whatever `model.predict` takes. A random sample of at most 512 examples is used.
        rules: As for `quantize_model`. A rule's widths, range or quantizers are kept.
        verbose: Show progress. By default, only on a terminal.
        **scheme: The options of `kqat.scheme.Scheme`. With `bits`, no tensor gets another width.

    Returns:
        A calibrated model, as `quantize_model` gives, to train, save or export. `summary` shows
        what was chosen.

    Warns:
        AccuracyWarning: If the answers are lost all the same.
    """
    options = Scheme().updated(scheme)
    check_rules(rules)
    check_is_float_model(model)
    steps, stages = OwnSteps(model), Stages(model, verbose)
    with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
        original = Original(model, data, None)
    sample = Sample(_SAMPLE_SIZE)
    for batch in feeding.batches(original.data, feeding.ports(original.inputs), "The data"):
        sample.add(batch)

    def converted(floats: Sequence[str]) -> Conversion:
        skips = [Rule(glob.escape(name), skip=True) for name in floats]
        annotator = Annotator(options, [*rules, *skips], has_bits="bits" in scheme)
        with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
            return convert(original, steps.called_layers(), annotator)

    best = _first_that_keeps_answers(_all_attempts(converted, sample, stages))
    _warn_of_shortfalls(best)
    if steps.names:
        carry_over(model, best.conversion.q, best.conversion.variables)
    return best.conversion.q


def _first_that_keeps_answers(attempts: Iterator[_Attempt]) -> _Attempt:
    """If none does, the lightest that no other clearly beats."""
    best = next(attempts)
    while not best.answers.ok and (attempt := next(attempts, None)):
        if attempt.answers.ok or attempt.answers.worst.margin > best.answers.worst.margin + 1:
            best = attempt
    return best


def _all_attempts(
    converted: Callable[[Sequence[str]], Conversion], sample: Sample, stages: Stages
) -> Iterator[_Attempt]:
    """The integer-only models first, and then those with more and more layers in float."""
    floats: tuple[str, ...] = ()
    for _ in range(1 + _MOST_FLOAT_ROUNDS):
        conversion = converted(floats)
        _mark_float_ports(conversion, floats)
        for attempt in _attempts(conversion, floats, sample, stages):
            yield attempt
        more = layers_to_keep_in_float(attempt.probe, attempt.answers)
        if not more or any(map(conversion.annotator.has_request_for, more)):
            return
        floats += tuple(more)


def _mark_float_ports(conversion: Conversion, floats: Sequence[str]) -> None:
    for node in conversion.graph.nodes() if floats else ():
        if node.op in ("Input", "Item"):
            node.attrs = {**node.attrs, "needs_floats": True}
        if node.op == "FloatLayer" and node.payload.name in floats:
            node.notes += ("kept in float",)


def _attempts(
    conversion: Conversion, floats: Sequence[str], sample: Sample, stages: Stages
) -> Iterator[_Attempt]:
    """Finished models from one survey, the lightest first."""
    flow, model = Flow(conversion), conversion.original.model
    unrounded = Probe(flow.replay, sample)
    measured = survey(flow, unrounded, stages)
    for plan in plans_to_try(flow, unrounded, measured):
        with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
            built = apply_plan(conversion, flow, plan)
        probe = Probe(Replay(built.q), sample)
        slopes = steepnesses(probe, measured.answers, stages)
        batches = ((batch,) for batch in stages(probe.large_batches(), "Setting the ranges"))
        set_ranges(
            probe.replay,
            batches,
            verbose=False,
            only_unseen=True,
            steepnesses=slopes,
            wide_room=_WIDE_ROOM,
        )
        yield _Attempt(built, probe, _round_if_it_helps(built, probe, stages), floats)


def _round_if_it_helps(conversion: Conversion, probe: Probe, stages: Stages) -> Answers:
    """Optimize the rounding, and undo that if it only suits the examples that it was fitted to."""
    sample, q = probe.sample, conversion.q
    held_out = min(max(len(sample) // _ONE_HELD_OUT_IN, _FEWEST_HELD_OUT), _MOST_HELD_OUT)
    if len(sample) < 2 * held_out:
        return _judged(conversion, probe, len(sample), stages)
    nearest, weights = _judged(conversion, probe, held_out, stages), q.get_weights()
    size = max(_ROUNDED_VALUES // probe.largest_tensor, 1)
    inputs = next(sample.batches(size, start=held_out))
    round_for_inputs(probe.replay, inputs, lambda x: stages(x, "Rounding the weights"), True)
    optimized = _judged(conversion, probe, held_out, stages)
    if optimized.worst.margin >= nearest.worst.margin:
        return optimized
    stages.say("Nearest rounding does better, and stays.")
    q.set_weights(weights)
    return nearest


def _judged(conversion: Conversion, probe: Probe, examples: int, stages: Stages) -> Answers:
    original, answers = conversion.original, Answers()
    reference = Reference(original.model, original.inputs, len(probe.replay.outputs))
    for batch in stages(probe.large_batches(stop=examples), "Checking the answers"):
        found = probe.replay.run(batch, Mode.DEPLOYED)
        answers.add(probe.layouts, reference(batch), found, len(batch[0]))
    stages.say(f"On {answers.examples} examples, {answers.worst}.")
    return answers


def _warn_of_shortfalls(attempt: _Attempt) -> None:
    answers, floats, name = attempt.answers, attempt.floats, attempt.conversion.q.name
    if floats:
        warnings.warn(
            f"No integer form keeps the answers of model '{name}', so these layers stay in float: "
            f"{', '.join(floats)}. Its file takes and gives floats. For a device without them, "
            "move those layers' work out of the model.",
            stacklevel=3,
        )
    if not answers.ok:
        layers = explained(name, answers, attempt.probe).layers
        blamed = (
            f" Layer '{layers[0].name}' costs most, by its {layers[0].cause}." if layers else ""
        )
        warnings.warn(
            f"Rounding loses the answers of model '{name}': on {answers.examples} examples, "
            f"{answers.worst}.{blamed} Give it more bits or skip it with a kqat.Rule, or train the "
            "model with kqat.distill.",
            AccuracyWarning,
            stacklevel=3,
        )
