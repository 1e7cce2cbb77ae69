"""Choosing which calls get 16 bits and which tensors are equalized, all at once.

A tensor escapes its 8-bit grid only if both its maker and its reader have 16 bits, and each change
of width takes time. So the choices hang together, and are made by an integer program: the least
noise at the outputs, plus a price on time and bytes. A few prices give a few plans.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from kqat.layers.base import Mode
from kqat.model.answers import LEAST_DECIBELS
from kqat.model.replay import Key, LayerCall
from kqat.model.sensitivity import Probe
from kqat.numerics.integer_program import IntegerProgram
from kqat.tuning.search import burden
from kqat.tuning.search.equalization import Equalization, Kernels, best_equalization
from kqat.tuning.search.flow import Flow, Link
from kqat.tuning.search.survey import Survey

# The noise that is worth doubling the burden for, from nearly none to any.
_PRICES = (*np.geomspace(1e-6, 10, 22), math.inf)
_MOST_TIME = 1.35  # of the float file's, unless the answers need more
_DECIBELS_FOR_A_DOUBLING = 15.0
_PLENTY = 32.0  # no burden is taken on for more signal than this
_SAFE = LEAST_DECIBELS + 2  # estimates are not exact
_WIDE_OUTPUT_BURDEN = 0.1
_WORTH_A_FOLD = 0.15
_FINER_AT_16_BITS = 2.0**16
_NOISIEST = 100.0


@dataclass(frozen=True)
class Plan:
    """One set of choices.

    Attributes:
        widened: The calls that go from 8 bits to 16.
        wide_outputs: The model's outputs that do.
        folded: The calls whose weights divide their result's channels by factors.
        scaled: The tensors that an operator of their own divides, for the kernels that read them.
        decibels: The signal that the outputs are estimated to keep.
        time: The file's estimated time, over the float file's.
        burden: The time and the bytes that the choices add, as shares of the whole.
    """

    widened: frozenset[LayerCall]
    wide_outputs: frozenset[Key]
    folded: dict[LayerCall, np.ndarray]
    scaled: dict[Key, np.ndarray]
    decibels: float
    time: float
    burden: float


def plans_to_try(flow: Flow, probe: Probe, survey: Survey) -> list[Plan]:
    """The plan that is best for its burden, and then, for if that fails, more costly ones."""
    planner = _Planner(flow, probe, survey)
    plans = [planner.plan(price) for price in _PRICES]
    lightest, finest = plans[-1], max(plans, key=lambda plan: plan.decibels)

    def merit(plan: Plan) -> float:
        return min(plan.decibels, _PLENTY) - _DECIBELS_FOR_A_DOUBLING * plan.burden

    def lightest_with(decibels: float) -> Plan:
        enough = min(decibels, finest.decibels - 1)
        return min((plan for plan in plans if plan.decibels >= enough), key=lambda x: x.burden)

    best = max((plan for plan in plans if plan.time <= _MOST_TIME or plan is lightest), key=merit)
    if best.decibels < _SAFE:
        best = lightest_with(_SAFE + 4)
    chosen = [best]
    for plan in (lightest_with(best.decibels + 10), finest):
        if (plan.widened, plan.wide_outputs) != (chosen[-1].widened, chosen[-1].wide_outputs):
            chosen.append(plan)
    return chosen


class _Planner:
    """Writes the integer program. Its variables are named by a word and what they are about."""

    def __init__(self, flow: Flow, probe: Probe, survey: Survey) -> None:
        self._flow, self._probe, self._survey = flow, probe, survey
        self._program = IntegerProgram()
        # What each variable adds when it is 1. The key None holds what is there in any case.
        self._noise: dict[Hashable, float] = defaultdict(float)
        self._time: dict[Hashable, float] = defaultdict(float)
        self._bytes: dict[Hashable, float] = defaultdict(float)
        self._float_time = 0.0
        self._kernels = Kernels(flow, survey)
        self._noise[None] = self._kernels.total
        self._options: dict[tuple[str, Hashable], Equalization] = {}

        self._add_calls()
        by_maker: dict[LayerCall, list[Link]] = defaultdict(list)
        for link in flow.links:
            by_maker[link.maker].append(link)
        for maker, links in by_maker.items():
            self._offer_fold(maker, links)
            self._offer_scaling(maker, links)
            for link in links:
                self._add_link(link)

    def plan(self, price: float) -> Plan:
        """The best plan, if a burden of 1 is as bad as this much noise."""
        burdens = {
            name: self._time[name] / self._float_time + self._bytes[name] / self._bytes[None]
            for name in self._program.variables
        }
        # The solver's tolerances are absolute, so the costs are brought near 1.
        noise_weight = 1e-4 if math.isinf(price) else 1 / price
        costs = {name: 1e3 * (noise_weight * self._noise[name] + x) for name, x in burdens.items()}
        ones = self._program.solve(costs)
        noise, time = (sum(x[name] for name in (None, *ones)) for x in (self._noise, self._time))

        def factors(word: str) -> dict:
            names = (name for name in self._options if name[0] == word and name in ones)
            return {name[1]: self._options[name].factors for name in names}

        widened = (call for call in self._flow.calls if ("wide", call) in ones)
        return Plan(
            frozenset(filter(self._flow.may_widen, widened)),
            frozenset(key for key in self._flow.replay.outputs if ("output", key) in ones),
            factors("fold"),
            factors("scale"),
            -10 * math.log10(max(noise, 1e-12)),
            time / self._float_time,
            sum(burdens[name] for name in ones),
        )

    def _add_calls(self) -> None:
        flow, own = self._flow, set(self._flow.calls)
        example = next(self._probe.sample.batches(1, stop=1))
        for call, signals, results in flow.replay.walk(example, Mode.FLOAT):
            if call not in own:
                continue
            times, wide = burden.call_times(call, signals, results[0]), ("wide", call)
            self._float_time += times.exact
            self._bytes[None] += burden.narrow_bytes(call)
            if flow.may_widen(call):
                self._program.add(wide)
                self._time[None] += times.narrow
                self._time[wide] = times.wide - times.narrow
                self._bytes[wide] = burden.widening_bytes(call)
            else:
                self._program.add(wide, fixed=flow.is_wide(call))
                self._time[None] += times.wide if flow.is_wide(call) else times.narrow
        self._float_time, self._bytes[None] = self._float_time or 1, self._bytes[None] or 1

    def _can_be_wide(self, call: LayerCall) -> bool:
        return self._flow.is_wide(call) or self._flow.may_widen(call)

    def _size(self, key: Key) -> int:
        return self._probe.shapes[key].shape.num_elements()

    def _charge_for_equalizer(self, name: Hashable, key: Key) -> None:
        self._time[name] += burden.EQUALIZER_TIME * self._size(key)
        channels = self._flow.channels(key) or 0
        self._bytes[name] += 3 * burden.OPERATOR_BYTES + burden.BYTES_A_CHANNEL * channels

    def _offer(self, name: tuple[str, Hashable], option: Equalization | None) -> bool:
        if option is None or option.saving < _WORTH_A_FOLD:
            return False
        self._program.add(name)
        self._options[name] = option
        self._noise[name] = option.weight_noise
        return True

    def _offer_fold(self, maker: LayerCall, links: list[Link]) -> None:
        """Factors in the maker's weights. A reader that cannot take them undoes them in 16 bits."""
        flow, name = self._flow, ("fold", maker)
        others = [link for link in links if not flow.takes_factors(link.reader)]
        if not flow.gives_factors(maker) or not all(self._can_be_wide(x.reader) for x in others):  # type: ignore[arg-type]
            return
        values = self._survey.channels[maker.outputs[0]]
        if self._offer(
            name, best_equalization(links, values, self._survey, self._kernels, flow, maker)
        ):
            for link in others:
                self._program.at_most({name: 1, ("wide", link.reader): -1}, 0)
            for key in {link.key for link in others}:
                self._charge_for_equalizer(name, key)

    def _offer_scaling(self, maker: LayerCall, links: list[Link]) -> None:
        """Factors in an operator between a 16-bit maker and the kernels that read it."""
        flow = self._flow
        if not self._can_be_wide(maker) or flow.is_chosen(maker):
            return
        for key in dict.fromkeys(link.key for link in links):
            readers = [x for x in links if x.key == key and flow.takes_factors(x.reader)]
            values, name = self._survey.channels[key], ("scale", key)
            if self._offer(
                name, best_equalization(readers, values, self._survey, self._kernels, flow, None)
            ):
                self._program.at_most({name: 1, ("wide", maker): -1}, 0)
                self._charge_for_equalizer(name, key)
                if ("fold", maker) in self._options:
                    self._program.at_most({name: 1, ("fold", maker): 1}, 1)

    def _add_link(self, link: Link) -> None:
        program, maker = self._program, ("wide", link.maker)
        reader: Hashable = ("wide", link.reader)
        if link.reader is None:
            # It changes what the file's user must handle, so it has a price of its own.
            reader = ("output", link.key)
            program.add(reader, fixed=None if self._flow.may_widen_output(link) else False)
            program.at_most({reader: 1, maker: -1}, 0)
            self._bytes[reader] = _WIDE_OUTPUT_BURDEN * self._bytes[None]
        elif link.reader.site.codes is None:  # a float layer or an argmax takes either width
            reader = maker
        else:
            conversion = ("convert", link.maker, link.key)
            program.add(conversion)
            program.at_most({maker: 1, reader: -1, conversion: -1}, 0)
            program.at_most({maker: -1, reader: 1, conversion: -1}, 0)
            self._time[conversion] = burden.CONVERSION_TIME * self._size(link.key)
            self._bytes[conversion] = burden.OPERATOR_BYTES

        # Each link is in at most one of these states, and else on a plain 8-bit grid.
        damage = self._survey.rounding[link].share
        plain, exact = min(damage, _NOISIEST), ("exact", link)
        self._noise[None] += plain
        program.add(exact)
        self._noise[exact] = min(damage / _FINER_AT_16_BITS, plain) - plain
        for end in {maker, reader}:
            program.at_most({exact: 1, end: -1}, 0)
        states: list[Hashable] = [exact]
        for name in (("fold", link.maker), ("scale", link.key)):
            if name in self._options and link in self._options[name].noise:
                states.append((name[0] + "ed", link))
                program.add(states[-1])
                program.at_most({states[-1]: 1, name: -1}, 0)
                self._noise[states[-1]] = min(self._options[name].noise[link] - plain, 0)
        program.at_most(dict.fromkeys(states, 1), 1)
