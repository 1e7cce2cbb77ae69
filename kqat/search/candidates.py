"""The search for the lightest model that keeps the answers, and what to say if there is none."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kqat.analysis.answers import Answers
from kqat.analysis.blame import (
    BLAME_VALUES,
    WEIGHTS,
    Fault,
    LayerCost,
    layer_costs,
    layers_to_keep_in_float,
)
from kqat.analysis.sensitivity import Probe
from kqat.convert.conversion import Conversion
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.core.errors import AccuracyWarning, KqatError
from kqat.core.numerics.grid import NARROW
from kqat.layers.replay import Replay
from kqat.search.converter import Converter
from kqat.search.examples import SAMPLE_SIZE, Examples
from kqat.search.flow import Flow
from kqat.search.post_training import CHEAP_VALUES, Finisher
from kqat.search.size_limit import Fitter, Limits
from kqat.search.survey import survey
from kqat.tuning.progress import Stages

_MOST_FLOAT_ROUNDS = 5
# New data fares a little worse than the sample. Where a try is cheap, it looks for this margin.
_COMFORTABLE = 4.0
_BLAMED_RARE = 8


@dataclass(frozen=True)
class Attempt:
    """A calibrated model, and what it keeps of the answers.

    Attributes:
        floats: The layers that kqat chose to keep in float.
    """

    conversion: Conversion
    examples: Examples
    limits: Limits
    answers: Answers
    floats: Sequence[str] = ()

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.conversion, self.limits.device)

    @cached_property
    def probe(self) -> Probe:
        return Probe(self.flow.replay, self.examples.sample)

    @cached_property
    def costs(self) -> list[LayerCost]:
        """What each layer's rounding costs the outputs, the greatest first."""
        probe = self.probe
        count = max(probe.examples_within(BLAME_VALUES), 2)
        rare = self.examples.rare.part(0, min(_BLAMED_RARE, count // 2) * self.answers.has_rare)
        both = Sample(count, [*rare, *probe.sample])
        return layer_costs(Probe(probe.replay, both), self.answers, count)

    @property
    def has_asked_for_loss(self) -> bool:
        """Whether most of the error comes from a width, a range or the like that the user chose."""
        chosen = (x.has_chosen_weights or x.has_chosen_output for x in self.flow.choices.values())
        if not (self.conversion.original.quantized_parts or any(chosen)):
            return False
        faults = [fault for layer in self.costs for fault in layer.faults]
        return sum(x.cost for x in faults if self._is_chosen(x)) >= sum(x.cost for x in faults) / 2

    def _is_chosen(self, fault: Fault) -> bool:
        nodes, call = self.flow.nodes, fault.call
        # A conversion between two grids has no node, and belongs to the layer that needs it.
        node = nodes.get(call) or next((nodes[x] for x in nodes if x.origin == call.origin), None)
        if node is None:
            return bool(call.prefix and self.conversion.original.quantized_parts)
        choice = self.flow.choices[node]
        return choice.has_chosen_weights if fault.cause == WEIGHTS else choice.has_chosen_output

    @property
    def finding(self) -> str:
        """What is lost and where, as the end of a sentence and one more."""
        worst = self.costs[0] if self.costs else None
        blamed = f" Layer '{worst.name}' costs most, by its {worst.cause}." if worst else ""
        return f"on {self.answers.examples} examples, {self.answers.worst}.{blamed}"


@dataclass(frozen=True)
class Search:
    """Tries models from the lightest to the heaviest.

    Attributes:
        rounds: Whether every model's rounding is optimized. Else only that of one which would
            need floats without it.
        steps: How many training steps each model gets.
    """

    converter: Converter
    examples: Examples
    limits: Limits
    stages: Stages
    rounds: bool
    steps: int = 0

    def best(self, conversion: Conversion) -> Attempt:
        """The first model that keeps the answers, or else the lightest that none clearly beats.

        It starts from `conversion`, whose ranges play no part.
        """
        floats: Sequence[str] = ()
        best = latest = self._best_of(self._attempts(conversion, floats))
        is_bound = self.converter.has_chosen_bits or best.has_asked_for_loss
        if conversion.parts and not (best.answers.ok or is_bound):  # no choice reaches into a part
            whole = self.converter.in_one_piece()
            return replace(self, converter=whole).best(whole.convert())
        for _ in range(_MOST_FLOAT_ROUNDS):
            if best.answers.ok or not (more := self._more_floats(latest)):
                break
            floats = (*floats, *more)
            try:
                latest = self._best_of(self._attempts(self.converter.convert(floats), floats))
            except KqatError:  # no file holds those layers in float, or not within the size
                break
            best = _better(best, latest)
        return best

    def _best_of(self, attempts: Iterator[Attempt]) -> Attempt:
        best = next(attempts)
        is_cheap = best.probe.examples_within(CHEAP_VALUES) >= SAMPLE_SIZE
        enough = _COMFORTABLE if is_cheap and not self.steps and not self.limits.max_bytes else 0
        while best.answers.worst.margin < enough and (attempt := next(attempts, None)):
            best = _better(best, attempt)
        return best

    def _attempts(self, conversion: Conversion, floats: Sequence[str]) -> Iterator[Attempt]:
        """Finished models from one survey, the lightest first."""
        examples, stages, fitter = self.examples, self.stages, Fitter(conversion, self.limits)
        unrounded = Probe(fitter.flow.replay, examples.sample)
        measured = survey(fitter.flow, unrounded, examples.rare, stages)
        fitted = examples.for_rounding(unrounded) if self.rounds else None
        plans = fitter.plans(unrounded, measured, fitted, stages)
        finisher = Finisher(unrounded, measured.answers, examples, self.rounds, self.steps, stages)
        tried = []
        for built, answers in fitter.models(plans, finisher.finish):
            tried.append(Attempt(built, examples, self.limits, answers, floats))
            yield tried[-1]
            kernels = (x.layer.rounder for x in Replay(built.q).calls if x.site.op == "Linear")
            if self.rounds and any(kernel.bits < NARROW for kernel in kernels):
                return  # the later plans only spend more on the activations
        closest = max(tried, key=lambda attempt: attempt.answers.worst.margin)
        if not (self.rounds or closest.answers.ok or closest.has_asked_for_loss):
            yield replace(closest, answers=finisher.round(closest.conversion, closest.answers))

    def _more_floats(self, attempt: Attempt) -> list[str]:
        if attempt.probe.is_random or not self.limits.device.has_floats:
            return []
        is_bound = self.limits.max_bytes is not None or attempt.has_asked_for_loss
        names = layers_to_keep_in_float(attempt.flow.replay, attempt.costs, only_ends=is_bound)
        return [] if any(map(attempt.conversion.annotator.has_request_for, names)) else names


def _better(best: Attempt, later: Attempt) -> Attempt:
    gain = later.answers.worst.margin - best.answers.worst.margin
    return later if gain > 1 or (later.answers.ok and not best.answers.ok) else best


def warn_of_floats(name: str, floats: Sequence[str]) -> None:
    """Say which layers of the model `name` kqat has kept in float, if any."""
    if floats:
        warnings.warn(
            f"No integer form keeps the answers of model '{name}', so these layers stay in float: "
            f"{', '.join(floats)}. Its file takes and gives floats. For a device without them, "
            "move those layers' work out of the model.",
            stacklevel=3,
        )


def check_kept(attempt: Attempt, is_allowed: bool = False) -> None:
    """Raise if the answers are lost. Only warn if that `is_allowed`, or the user chose it."""
    name, limits = attempt.conversion.q.name, attempt.limits
    if attempt.answers.ok or attempt.probe.is_random:
        return
    if is_allowed or limits.max_bytes is not None or attempt.has_asked_for_loss:
        remedy = "Give it more bits or skip it with a kqat.Rule"
        warnings.warn(
            f"Rounding loses the answers of model '{name}': {attempt.finding} "
            f"{'Raise max_bytes' if limits.max_bytes else remedy}, or train for more steps.",
            AccuracyWarning,
            stacklevel=3,
        )
        return
    device = limits.device
    lacks = ["16 bits"] * (not device.has_16_bits) + ["floats"] * (not device.has_floats)
    where = f" for {device.title}, which has no {' or '.join(lacks)}," if lacks else ""
    inputs = {port.layer_name for port in feeding.model_ports(attempt.conversion.q)[0]}
    is_at_input = bool(attempt.costs) and attempt.costs[0].name in inputs
    remedy = (
        "Bring that input's columns to a like size around zero before they reach the model"
        if is_at_input
        else "Check that the data is scaled as in training"
    )
    raise KqatError(
        f"No file{where} keeps the answers of model '{name}': at best, {attempt.finding} "
        f"{remedy}. To accept the loss, or to win it back by training, pass bits=(8, 8), or "
        "--bits 8 8 to the command."
    )
