"""Holding the search to the user's target and size limit, by the real file of each candidate.

The estimates of bytes are never trusted with the limit. Each candidate gets a trial export, and if
its file is too large, its weights' formats are chosen again in less room.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kqat.analysis.judging.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.convert.conversion import Conversion
from kqat.core import KqatError, compat
from kqat.core.data.sampling import Batch
from kqat.core.targets import LITERT, MICRO, MICRO_COMPRESSED, TARGETS, Target
from kqat.core.tensor_format import TensorFormat
from kqat.formats.trial_export import trial_size
from kqat.layers import Replay
from kqat.search.applying import apply_plan
from kqat.search.dataflow import Dataflow
from kqat.search.equalization import FactorSearch
from kqat.search.measuring import Measurements
from kqat.search.planning import NO_CHANGE, Allowance, Plan, plans_to_try
from kqat.search.smoothing import Smoother, dynamic_readers
from kqat.search.weight_formats import FormatOptions
from kqat.search.weight_noise import format_noise
from kqat.tuning.progress import Progress

_PRICED_SHARE = 0.1  # of the room for weights, over which the worth of a byte is averaged
_WORTH_OF_TIME = 0.25  # saving a tenth of the time is worth a tenth of this share of more noise


class DoesNotFit(KqatError):
    """No form of the model is small enough, or runs on the target."""


@dataclass(frozen=True)
class Limits:
    """What the model's default export must meet.

    Attributes:
        named_target: The target that the user named, if any.
        max_bytes: The most that the file may take, or None for any size.
        batch: A few examples of the usual shapes, for trial exports.
        streaming: Whether the limits are for the file of `export(streaming=True)`.
        context: The `context` of the file that they are for, if the user gave one.
        added_bytes: What the file holds beyond the model's graph, as a detector's decoding.
    """

    named_target: Target | None
    max_bytes: int | None
    batch: Batch
    streaming: bool = False
    context: int | None = None
    added_bytes: int = 0

    @property
    def target(self) -> Target:
        """The target to choose forms for, which is LiteRT if the user named none."""
        return self.named_target or TARGETS[LITERT]

    def excess(self, q: compat.Model) -> int:
        """By how many bytes a model's file is too large. The result is 0 or less if it fits.

        Raises:
            DoesNotFit: If the target will not run the model.
        """
        if self.max_bytes is None and self.named_target is None:
            return 0
        try:
            size = trial_size(q, self.batch, self.target, self.streaming, self.context)
        except KqatError as error:
            raise DoesNotFit(str(error)) from error
        return 0 if self.max_bytes is None else size + self.added_bytes - self.max_bytes


class CandidateBuilder:
    """Plans and builds the models that meet the limits.

    Attributes:
        flow: The view of the conversion that they are built from.

    Raises:
        DoesNotFit: If no model can meet the limits. Where possible the constructor raises this,
            before any time goes into measuring.
    """

    def __init__(self, conversion: Conversion, limits: Limits) -> None:
        self.flow, self._limits = Dataflow(conversion, limits.target), limits
        self._options = FormatOptions(self.flow)
        self._noise: dict[tuple[Any, TensorFormat], float] = {}
        self._smoother: Smoother | None = None
        self._room = math.inf  # for what `FormatOptions.bytes_of` counts
        if limits.max_bytes is not None:
            excess = limits.excess(apply_plan(self.flow, NO_CHANGE, self._options.smallest).q)
            # A normalization's operators grow with its range, which only calibration can tell.
            if excess > 0 and not any(x.site.op == "InverseDeviation" for x in self.flow.calls):
                raise self._too_small(limits.max_bytes + excess)
            self._room = self._options.bytes_of(self._options.smallest) - excess
        elif limits.named_target is not None:
            limits.excess(apply_plan(self.flow, NO_CHANGE, self._options.finest).q)
        gc.collect()  # a Keras model refers to itself, and the trial's weights are a whole copy

    def _too_small(self, least: int) -> DoesNotFit:
        """The error for a size limit below `least`, the bytes of the smallest file."""
        limits = self._limits
        hint = (
            f" On TFLite Micro, target='{MICRO_COMPRESSED}' also packs convolutions in 2 or 3 bits."
            if limits.target.name in (LITERT, MICRO)
            else ""
        )
        return DoesNotFit(
            f"Model '{self.flow.conversion.q.name}' does not fit in {limits.max_bytes} bytes. The "
            f"smallest file that these options allow has {least} bytes. Give at least that, or "
            f"a smaller model.{hint}"
        )

    def plans(
        self, measured: Measurements, chunks: list[Batch], is_optimized: bool, progress: Progress
    ) -> list[Plan]:
        """Choose the plans to try, the cheapest first.

        Args:
            measured: The model, and its measurements.
            chunks: The examples that rounding is fitted to. With none, it takes the nearest codes.
            is_optimized: Whether that rounding will be used, which needs examples to check it on.
            progress: Shows the stages.
        """
        options, room = self._options, self._room
        formats, allowance = options.finest, None
        if dynamic_readers(self.flow):
            self._smoother = Smoother(measured, is_optimized)
        if self._limits.max_bytes is not None and chunks:
            if options.undecided:
                likely = self._smoother.plan(options.narrow) if self._smoother else []
                self._noise = format_noise(options, measured, chunks, likely, progress)
                self._add_price_of_time(measured.probe)
            # A byte that a plan adds is taken from the weights. Less room shows what that costs.
            formats = options.best_within(room, self._noise)
            fewer = options.best_within(room * (1 - _PRICED_SHARE), self._noise)
            noise = [sum(self._noise.get(pair, 0) for pair in x.items()) for x in (formats, fewer)]
            saved = options.bytes_of(formats) - options.bytes_of(fewer)
            allowance = Allowance(
                most_bytes=max(room - options.bytes_of(options.smallest), 0),
                noise_a_byte=(noise[1] - noise[0]) / saved if saved > 0 else 0.0,
            )
        if not self.flow.calls:  # no layer is static
            return [NO_CHANGE]
        return plans_to_try(measured, FactorSearch(measured, formats, bool(chunks)), allowance)

    def _add_price_of_time(self, probe: Probe) -> None:
        """Count each dynamic format's time as noise, so that a slow one must earn its place."""
        if times := self._options.times(probe.rows_of):
            quietest = self._options.best_within(self._room, self._noise).items()
            noise, time = (sum(x.get(pair, 0) for pair in quietest) for x in (self._noise, times))
            for pair, own in times.items():
                self._noise[pair] = self._noise.get(pair, 0) + _WORTH_OF_TIME * noise * own / time

    def models(
        self, plans: Sequence[Plan], tune: Callable[[Conversion], Answers]
    ) -> Iterator[tuple[Conversion, Answers]]:
        """Yield a tuned model for each plan that meets the limits, or else one with no changes.

        `tune` changes a model in place. What it returns is yielded with the model.
        """
        has_any = False
        for plan in plans:
            try:
                built = self._build_within_limits(plan, tune)
            except DoesNotFit:
                continue
            has_any = True
            yield built
        if not has_any:
            yield self._build_within_limits(NO_CHANGE, tune)

    def untuned_model(self, plan: Plan) -> Conversion:
        """Build a plan's model with the finest formats and no ranges, and check that it runs."""
        built = apply_plan(self.flow, plan, FormatOptions(self.flow, plan.widened).finest)
        self._limits.excess(built.q)
        return built

    def _build_within_limits(
        self, plan: Plan, tune: Callable[[Conversion], Answers]
    ) -> tuple[Conversion, Answers]:
        """Build and tune a plan's model, with ever smaller formats until its file fits."""
        options, room = FormatOptions(self.flow, plan.widened), self._room - plan.bytes
        while True:
            formats = options.best_within(room, self._noise)
            smoothings = self._smoother.plan(formats) if self._smoother else []
            if added := sum(smoothing.bytes for smoothing in smoothings):
                formats = options.best_within(room - added, self._noise)
            if formats == options.smallest and self._limits.max_bytes:  # no byte is to spare
                smoothings = [x for x in smoothings if not x.operators]
            built = apply_plan(self.flow, plan, formats, smoothings)
            excess = self._limits.excess(built.q)
            if excess <= 0 or (plan is NO_CHANGE and formats == options.smallest):
                answers = tune(built)
                # A clamp or a bias may need another form once the ranges are known.
                excess = self._limits.excess(built.q) if Replay(built.q).has_ranges else excess
            if excess <= 0:
                return built, answers
            if formats == options.smallest:
                raise self._too_small((self._limits.max_bytes or 0) + excess)
            room = min(room - 1, options.bytes_of(formats) + added - excess)
