"""The search's outer loop: finding the cheapest model that keeps the float model's answers.

`Search.best` tries all-integer candidates first, the cheapest first. If none keeps the answers, it
makes static layers dynamic, where the target has such layers. Then it falls back to keeping the
worst layers in float, and searches again. `check_answers_kept` then raises or warns if even that
has failed. `kqat.analysis.judging.answers` defines what keeping them means.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kqat.analysis import error_attribution
from kqat.analysis.judging.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.convert.conversion import Conversion
from kqat.core import AccuracyWarning, KqatError
from kqat.core.data.sampling import Sample
from kqat.core.numerics.grid import NARROW
from kqat.layers import Replay
from kqat.search.converter import Converter
from kqat.search.dataflow import Dataflow
from kqat.search.examples import SAMPLE_SIZE, Examples
from kqat.search.limits import CandidateBuilder, Limits
from kqat.search.measuring import Measurements
from kqat.search.post_training import CHEAP_VALUES, PostTrainingTuner
from kqat.tuning.progress import Progress
from kqat.tuning.rounding import rounding_chunks

_MOST_FLOAT_ROUNDS = 5  # how often more layers are moved to float before the search gives up
_PARTLY_DYNAMIC_ROUNDS = 2  # how often more layers are made dynamic before all of them are
# New data fares a little worse than the sample. So where a candidate is cheap to try, the search
# looks for this margin, in decibels.
_COMFORTABLE = 4.0
_BLAMED_RARE = 8  # the most rare examples to use in finding which layers are at fault


@dataclass(frozen=True)
class Candidate:
    """A calibrated model, and what it keeps of the float model's answers.

    Attributes:
        conversion: The model, with the graph that it was built from.
        examples: The data.
        limits: The target and the size that it meets.
        answers: The comparison of its outputs with the float model's.
        floats: The names of the layers that kqat chose to keep in float.
    """

    conversion: Conversion
    examples: Examples
    limits: Limits
    answers: Answers
    floats: Sequence[str] = ()

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.conversion, self.limits.target)

    @cached_property
    def probe(self) -> Probe:
        return Probe(self.flow.replay, self.examples.sample)

    @cached_property
    def costs(self) -> list[error_attribution.LayerCost]:
        """What each layer's rounding costs the outputs, the greatest first."""
        probe = self.probe
        count = max(probe.examples_within(error_attribution.BLAME_VALUES), 2)
        rare = self.examples.rare.part(0, min(_BLAMED_RARE, count // 2) * self.answers.has_rare)
        both = Sample(count, [*rare, *probe.sample])
        return error_attribution.layer_costs(Probe(probe.replay, both), self.answers, count)

    @property
    def has_asked_for_loss(self) -> bool:
        """Whether most of the error comes from a width, a range or the like that the user chose."""
        chosen = (x.has_chosen_weights or x.has_chosen_output for x in self.flow.choices.values())
        if not (self.conversion.original.quantized_parts or any(chosen)):
            return False
        faults = [fault for layer in self.costs for fault in layer.faults]
        return sum(x.cost for x in faults if self._is_chosen(x)) >= sum(x.cost for x in faults) / 2

    def _is_chosen(self, fault: error_attribution.Fault) -> bool:
        """Whether the user chose the rounding that this fault comes from."""
        nodes, call = self.flow.nodes, fault.call
        # A conversion between two grids has no node, and belongs to the layer that needs it.
        node = nodes.get(call) or next((nodes[x] for x in nodes if x.origin == call.origin), None)
        if node is None:
            return bool(call.prefix and self.conversion.original.quantized_parts)
        choice = self.flow.choices[node]
        is_of_weights = fault.cause == error_attribution.WEIGHTS
        return choice.has_chosen_weights if is_of_weights else choice.has_chosen_output

    @property
    def finding(self) -> str:
        """Says what is lost and in which layer, as the end of a sentence and one more sentence."""
        worst = self.costs[0] if self.costs else None
        blamed = f" Layer '{worst.name}' costs most, by its {worst.cause}." if worst else ""
        return f"on {self.answers.examples} examples, {self.answers.worst}.{blamed}"


@dataclass(frozen=True)
class Search:
    """Tries candidates, from the cheapest to the costliest.

    Attributes:
        converter: The float model with the user's options.
        examples: The data, and the number of training steps that each candidate gets.
        limits: The target and the size that each candidate must meet.
        progress: Shows the stages.
        optimizes_rounding: Whether every candidate's rounding is optimized. If not, that is done
            only for a model that would otherwise need float layers.
    """

    converter: Converter
    examples: Examples
    limits: Limits
    progress: Progress
    optimizes_rounding: bool

    def best(self, conversion: Conversion, has_parts: bool = True) -> Candidate:
        """The first candidate that keeps the answers, or else the cheapest that none clearly beats.

        The candidates are built from `conversion`, whose ranges play no part. `has_parts` is what
        `Converter.convert` was given for it.

        Raises:
            KqatError: If no model runs on the target or fits in the size limit.
        """
        floats: Sequence[str] = ()
        best = latest = self._first_good_enough(conversion, floats)
        is_constrained = self.converter.has_chosen_bits or best.has_asked_for_loss
        # The search cannot change a part that was quantized on its own.
        if conversion.parts and not (best.answers.ok or is_constrained):
            return self.best(self.converter.convert(has_parts=False), has_parts=False)
        if not best.answers.ok and (names := self._more_dynamic(best)):
            search = replace(self, converter=self.converter.with_dynamic(names))
            return _better(best, search.best(search.converter.convert((), has_parts), has_parts))
        for _ in range(_MOST_FLOAT_ROUNDS):
            if best.answers.ok or not (more := self._more_floats(latest)):
                break
            floats = (*floats, *more)
            try:
                latest = self._first_good_enough(self.converter.convert(floats, has_parts), floats)
            except KqatError:  # no file holds those layers in float, or not within the size
                break
            best = _better(best, latest)
        return best

    def _first_good_enough(self, conversion: Conversion, floats: Sequence[str]) -> Candidate:
        """Draw candidates until one has enough margin, and return the best of those drawn."""
        candidates = self._candidates(conversion, floats)
        best = next(candidates)
        is_cheap = best.probe.examples_within(CHEAP_VALUES) >= SAMPLE_SIZE
        is_cheap &= not (self.examples.steps or self.limits.max_bytes)
        enough = _COMFORTABLE if is_cheap else 0
        while best.answers.worst.margin < enough and (candidate := next(candidates, None)):
            best = _better(best, candidate)
        return best

    def _candidates(self, conversion: Conversion, floats: Sequence[str]) -> Iterator[Candidate]:
        """Measure a conversion once, and yield a tuned model for each plan, the cheapest first."""
        examples, progress, optimizes = self.examples, self.progress, self.optimizes_rounding
        builder = CandidateBuilder(conversion, self.limits)
        measured = Measurements(builder.flow, examples, progress)
        chunks = rounding_chunks(examples.for_rounding, measured.probe) if optimizes else []
        plans = builder.plans(measured, chunks, optimizes and examples.checks > 0, progress)
        tuner = PostTrainingTuner(measured, examples, optimizes, progress)
        tried = []
        for built, answers in builder.models(plans, tuner.tune):
            tried.append(Candidate(built, examples, self.limits, answers, floats))
            yield tried[-1]
            linears = (x.layer for x in Replay(built.q).calls if x.site.op == "Linear")
            if optimizes and any(layer.kernel_format.bits < NARROW for layer in linears):
                return  # the later plans only spend more on the activations
        closest = max(tried, key=lambda candidate: candidate.answers.worst.margin)
        if not (optimizes or closest.answers.ok or closest.has_asked_for_loss):
            answers = tuner.optimize_rounding(closest.flow.replay, closest.answers)
            yield replace(closest, answers=answers)

    def _more_dynamic(self, candidate: Candidate) -> set[str]:
        """The static layers to make dynamic next: the worst at first, and in the end all of them.

        It is empty if the target has no dynamic layers, or if they would be no help.
        """
        if not self.limits.target.has_dynamic or candidate.probe.is_random:
            return set()
        flow, earlier = candidate.flow, self.converter.made_dynamic
        static = (call for call in flow.nodes if call.site.format)
        names = {name for call in static for name in call.site.origins}.difference(*earlier)
        if not names or not candidate.costs or candidate.costs[0].has_narrow_weights:
            return set()
        worst = names & set(
            error_attribution.layers_to_keep_in_float(flow.replay, candidate.costs, False)
        )
        return worst if worst and len(earlier) < _PARTLY_DYNAMIC_ROUNDS else names

    def _more_floats(self, candidate: Candidate) -> list[str]:
        """The names of the layers to move to float next. Empty if that is ruled out or no help."""
        if candidate.probe.is_random or not self.limits.target.has_floats:
            return []
        at_ends = self.limits.max_bytes is not None or candidate.has_asked_for_loss
        replay, costs = candidate.flow.replay, candidate.costs
        names = error_attribution.layers_to_keep_in_float(replay, costs, only_at_ports=at_ends)
        return [] if any(map(candidate.conversion.annotator.has_request_for, names)) else names


def _better(best: Candidate, later: Candidate) -> Candidate:
    """Choose between two candidates. The later one costs more, so it must pass or gain 1 dB."""
    gain = later.answers.worst.margin - best.answers.worst.margin
    return later if gain > 1 or (later.answers.ok and not best.answers.ok) else best


def check_answers_kept(candidate: Candidate, is_allowed: bool) -> None:
    """Report a search whose best candidate loses the answers, with the layer and the remedy.

    Args:
        candidate: What the search returned.
        is_allowed: Whether a loss is acceptable, as it is for an untrained model.

    Raises:
        KqatError: If the answers are lost.

    Warns:
        AccuracyWarning: In place of that error, if the loss is allowed, or comes from a size limit
            or from another choice of the user's.
    """
    name, limits = candidate.conversion.q.name, candidate.limits
    if candidate.answers.ok or candidate.probe.is_random:
        return
    if is_allowed or limits.max_bytes is not None or candidate.has_asked_for_loss:
        remedy = "Give it more bits or skip it with a kqat.Rule"
        warnings.warn(
            f"Rounding loses the answers of model '{name}': {candidate.finding} "
            f"{'Raise max_bytes' if limits.max_bytes else remedy}, or train for more steps.",
            AccuracyWarning,
            stacklevel=3,
        )
        return
    target = limits.target
    lacks = ["16 bits"] * (not (target.has_16_bits or target.has_dynamic)) + ["floats"] * (
        not target.has_floats
    )
    where = f" for {target.title}, which has no {' or '.join(lacks)}," if lacks else ""
    inputs = {port.layer_name for port in candidate.flow.replay.input_ports}
    is_at_input = bool(candidate.costs) and candidate.costs[0].name in inputs
    remedy = (
        "Bring that input's columns to a like size around zero before they reach the model"
        if is_at_input
        else "Check that the data is scaled as in training"
    )
    raise KqatError(
        f"No file{where} keeps the answers of model '{name}': at best, {candidate.finding} "
        f"{remedy}. To accept the loss, or to win it back by training, pass bits=(8, 8), or "
        "--bits 8 8 to the command."
    )
