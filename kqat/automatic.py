"""`auto_quantize`: the choices of an expert, made by measurement."""

import glob
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from kqat import compat
from kqat.annotate import Rule
from kqat.convert.choices import Annotator, check_rules
from kqat.convert.conversion import Conversion, convert
from kqat.convert.original import Original, check_is_float_model
from kqat.convert.own_steps.model import carry_over
from kqat.convert.own_steps.reading import OwnSteps
from kqat.devices import LITERT, check_target_name
from kqat.errors import AccuracyWarning, KqatError
from kqat.fitting import DoesNotFit, Fitter, Limits
from kqat.model import feeding
from kqat.model.answers import Answers
from kqat.model.blame import layers_to_keep_in_float
from kqat.model.comparison import explained
from kqat.model.replay import Replay
from kqat.model.sensitivity import Probe
from kqat.numerics.grid import NARROW
from kqat.scheme import Scheme
from kqat.trials import check_exportable, converted
from kqat.tuning.progress import Stages
from kqat.tuning.search.examples import Examples
from kqat.tuning.search.finishing import Finisher
from kqat.tuning.search.survey import survey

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
    target: str | None = None,
    max_bytes: int | None = None,
    steps: int = 0,
    rules: Sequence[Rule] = (),
    verbose: bool | None = None,
    **scheme: Any,
) -> compat.Model:
    """Quantize a trained model so that it keeps its answers. It needs no labels.

    It evens out channels wherever that leaves the function unchanged, gives 16 bits to the few
    tensors that need them, chooses each range by its effect on the outputs, and optimizes the
    rounding of the weights. Only if no integer form keeps the answers does it leave layers at the
    model's inputs or outputs in float, and then it warns.

    Args:
        model: A Keras 3 or `tf_keras` model of any kind. It is not changed.
        data: Whatever `model.predict` takes. A random sample of at most 512 examples is used,
            and training uses all of it.
        target: As for `export`. Only forms that run there are chosen, and `export` defaults to it.
        max_bytes: The most that the target's file may take. Each layer's weights then get the
            width and the granularity that keep most of the answers within it.
        steps: How many training steps to take toward `model`, at a batch of 32 unless the data
            comes in batches. The result is never worse on held-out examples than it was before.
        rules: As for `quantize_model`. A rule's widths, range or quantizers are kept.
        verbose: Show progress. By default, only on a terminal.
        **scheme: The options of `kqat.scheme.Scheme`. With `bits`, no tensor gets another width.

    Returns:
        A calibrated model, as `quantize_model` gives, to train, save or export. `summary` shows
        what was chosen.

    Raises:
        KqatError: If no file fits in `max_bytes`. The message gives the smallest that does.

    Warns:
        AccuracyWarning: If the answers are lost all the same.
    """
    options = Scheme().updated(scheme)
    check_rules(rules)
    check_target_name(target)
    steps = _whole_number("steps", steps, 0)
    max_bytes = None if max_bytes is None else _whole_number("max_bytes", max_bytes, 1)
    check_is_float_model(model)
    own_steps, stages = OwnSteps(model), Stages(model, verbose)
    with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
        original = Original(model, data, None)
    examples = Examples(original.data, feeding.ports(original.inputs), steps)
    if max_bytes is not None:
        target = target or LITERT  # so that a C file holds the same bytes
    limits = Limits(target, max_bytes, next(examples.sample.batches(2)))

    def with_floats(floats: Sequence[str]) -> Conversion:
        skips = [Rule(glob.escape(name), skip=True) for name in floats]

        def convert_with(first: Sequence[Rule]) -> Conversion:
            annotator = Annotator(options, [*first, *rules, *skips], scheme, target)
            return convert(original, own_steps.called_layers(), annotator)

        with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(model):
            conversion = converted(convert_with, target)
        if target is None and not floats:  # with a target, the search writes each model's file
            check_exportable(conversion, None)
        return conversion

    attempts = _all_attempts(with_floats, examples, limits, steps, stages)
    best = _first_that_keeps_answers(attempts)
    _warn_of_shortfalls(best, has_budget=max_bytes is not None)
    if own_steps.names:
        carry_over(model, best.conversion.q, best.conversion.variables)
    return best.conversion.q


def _whole_number(name: str, value: Any, least: int) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and int(value) >= least):
        raise KqatError(f"{name}={value!r} is not valid. Give a whole number of {least} or more.")
    return int(value)


def _first_that_keeps_answers(attempts: Iterator[_Attempt]) -> _Attempt:
    """If none does, the lightest that no other clearly beats."""
    best = next(attempts)
    while not best.answers.ok and (attempt := next(attempts, None)):
        if attempt.answers.ok or attempt.answers.worst.margin > best.answers.worst.margin + 1:
            best = attempt
    return best


def _all_attempts(
    with_floats: Callable[[Sequence[str]], Conversion],
    examples: Examples,
    limits: Limits,
    steps: int,
    stages: Stages,
) -> Iterator[_Attempt]:
    """The integer-only models first, and then those with more and more layers in float."""
    floats: tuple[str, ...] = ()
    for _ in range(1 + _MOST_FLOAT_ROUNDS):
        conversion = with_floats(floats)
        _mark_float_ports(conversion, floats)
        try:
            for attempt in _attempts(conversion, floats, examples, limits, steps, stages):
                yield attempt
        except DoesNotFit:
            if not floats:
                raise
            return
        if not limits.device.has_floats:
            return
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
    conversion: Conversion,
    floats: Sequence[str],
    examples: Examples,
    limits: Limits,
    steps: int,
    stages: Stages,
) -> Iterator[_Attempt]:
    """Finished models from one survey, the lightest first."""
    fitter = Fitter(conversion, limits)
    unrounded = Probe(fitter.flow.replay, examples.sample)
    measured = survey(fitter.flow, unrounded, stages)
    plans = fitter.plans(unrounded, measured, examples.for_rounding(unrounded), stages)
    finisher = Finisher(unrounded, measured.answers, examples, steps, stages)
    for built, answers in fitter.models(plans, finisher.finish):
        replay = Replay(built.q)
        yield _Attempt(built, Probe(replay, examples.sample), answers, floats)
        kernels = (call.layer.rounder for call in replay.calls if call.site.op == "Linear")
        if any(kernel.bits < NARROW for kernel in kernels):
            return  # the later plans only spend more on the activations


def _warn_of_shortfalls(attempt: _Attempt, has_budget: bool) -> None:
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
        remedy = (
            "Raise max_bytes" if has_budget else "Give it more bits or skip it with a kqat.Rule"
        )
        warnings.warn(
            f"Rounding loses the answers of model '{name}': on {answers.examples} examples, "
            f"{answers.worst}.{blamed} {remedy}, or train for more steps.",
            AccuracyWarning,
            stacklevel=3,
        )
