"""Holding the search to a target and a size, by the real file of each model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kqat.analysis.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.convert.conversion import Conversion
from kqat.core import compat
from kqat.core.data.sampling import Batch
from kqat.core.errors import KqatError
from kqat.core.targets import DEVICES, LITERT, MICRO, MICRO_COMPRESSED, Device
from kqat.core.tensor_format import TensorFormat
from kqat.search.applying import apply_plan
from kqat.search.equalization import Kernels
from kqat.search.export_checks import trial_file
from kqat.search.flow import Flow
from kqat.search.formats import Formats, Menu
from kqat.search.kernel_effects import format_costs
from kqat.search.planning import NO_CHANGE, Allowance, Plan, plans_to_try
from kqat.search.survey import Survey
from kqat.tuning.progress import Stages

_PRICED_SHARE = 0.1  # of the room for weights, over which the worth of a byte is averaged


class DoesNotFit(KqatError):
    """No form of the model is small enough, or runs on the target."""


@dataclass(frozen=True)
class Limits:
    """What the default export must meet. `batch` has a few examples of the usual shapes."""

    target: str | None
    max_bytes: int | None
    batch: Batch
    streaming: bool = False

    @property
    def device(self) -> Device:
        return DEVICES[self.target or LITERT]

    def excess(self, q: compat.Model) -> int:
        """By how many bytes its file is too large. It raises if the target refuses the file."""
        if self.max_bytes is None and self.target is None:
            return 0
        try:
            content, _ = trial_file(q, self.batch, self.target, streaming=self.streaming)
        except KqatError as error:
            raise DoesNotFit(str(error)) from error
        return 0 if self.max_bytes is None else len(content) - self.max_bytes


class Fitter:
    """Builds the models that meet the limits. If none can, it says so as early as it can.

    Attributes:
        flow: The conversion that they are built from.
    """

    def __init__(self, conversion: Conversion, limits: Limits) -> None:
        self._conversion, self._limits = conversion, limits
        self.flow = Flow(conversion, limits.device)
        self._menu = Menu(self.flow, limits.device)
        self._costs: dict[tuple[Any, TensorFormat], float] = {}
        self._room = math.inf  # for what `Menu.bytes_of` counts
        if limits.max_bytes is not None:
            excess = limits.excess(self._build(NO_CHANGE, self._menu.smallest).q)
            # A normalization's operators grow with its range, which only calibration can tell.
            if excess > 0 and not any(x.site.op == "InverseDeviation" for x in self.flow.calls):
                raise self._too_small(limits.max_bytes + excess)
            self._room = self._menu.bytes_of(self._menu.smallest) - excess
        elif limits.target is not None:
            limits.excess(self._build(NO_CHANGE, self._menu.finest).q)

    def _too_small(self, least: int) -> DoesNotFit:
        limits = self._limits
        hint = (
            f" On TFLite Micro, target='{MICRO_COMPRESSED}' also packs convolutions in 2 or 3 bits."
            if limits.target in (LITERT, MICRO)
            else ""
        )
        return DoesNotFit(
            f"Model '{self._conversion.q.name}' does not fit in {limits.max_bytes} bytes. The "
            f"smallest file that these options allow has {least} bytes. Give at least that, or "
            f"a smaller model.{hint}"
        )

    def plans(
        self, probe: Probe, survey: Survey, fitted: Batch | None, stages: Stages
    ) -> list[Plan]:
        """Those to try, the lightest first.

        `fitted` are the examples that optimized rounding will see, or None if there will be none.
        """
        menu, room = self._menu, self._room
        if self._limits.max_bytes is None or fitted is None:
            kernels = Kernels(self.flow, survey, menu.finest, is_optimized=fitted is not None)
            return plans_to_try(self.flow, probe, survey, kernels)
        if menu.undecided:
            self._costs = format_costs(menu, probe, survey.answers, fitted, stages)
        formats, fewer = (
            menu.best_within(x, self._costs) for x in (room, room * (1 - _PRICED_SHARE))
        )
        costs = [sum(self._costs.get(pair, 0.0) for pair in x.items()) for x in (formats, fewer)]
        saved = menu.bytes_of(formats) - menu.bytes_of(fewer)
        allowance = Allowance(
            most_bytes=max(room - menu.bytes_of(menu.smallest), 0),
            noise_a_byte=(costs[1] - costs[0]) / saved if saved > 0 else 0.0,
        )
        kernels = Kernels(self.flow, survey, formats, is_optimized=True)
        return plans_to_try(self.flow, probe, survey, kernels, allowance)

    def models(
        self, plans: Sequence[Plan], finish: Callable[[Conversion], Answers]
    ) -> Iterator[tuple[Conversion, Answers]]:
        """A finished model for each plan that meets the limits, or else one with no plan."""
        has_any = False
        for plan in plans:
            try:
                built = self._fitted(plan, finish)
            except DoesNotFit:
                continue
            has_any = True
            yield built
        if not has_any:
            yield self._fitted(NO_CHANGE, finish)

    def built(self, plan: Plan) -> Conversion:
        """The plan's model, with no ranges yet."""
        built = self._build(plan, Menu(self.flow, self._limits.device, plan.widened).finest)
        self._limits.excess(built.q)
        return built

    def _fitted(
        self, plan: Plan, finish: Callable[[Conversion], Answers]
    ) -> tuple[Conversion, Answers]:
        menu, room = Menu(self.flow, self._limits.device, plan.widened), self._room - plan.bytes
        while True:
            formats = menu.best_within(room, self._costs)
            built = self._build(plan, formats)
            excess = self._limits.excess(built.q)
            if excess <= 0 or (plan is NO_CHANGE and formats == menu.smallest):
                answers = finish(built)
                # A clamp or a bias may need another form once the ranges are known.
                excess = self._limits.excess(built.q)
            if excess <= 0:
                return built, answers
            if formats == menu.smallest:
                raise self._too_small((self._limits.max_bytes or 0) + excess)
            room = menu.bytes_of(formats) - excess

    def _build(self, plan: Plan, formats: Formats) -> Conversion:
        with compat.EXCLUSIVE, compat.tfmot_wrappers_bypassed(self._conversion.original.model):
            return apply_plan(self._conversion, self.flow, plan, formats)
