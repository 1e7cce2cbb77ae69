"""Choosing which calls get 16 bits and which tensors are equalized, all at once.

A tensor escapes its 8-bit grid only if both its maker and its reader have 16 bits, and each change
of width takes time. So the choices hang together, and are made by an integer program: the least
noise at the outputs, plus a price on time and bytes. A few prices give a few plans.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kqat.analysis.figures import LEAST_DECIBELS
from kqat.analysis.sensitivity import Probe
from kqat.convert.passes.equalizers import LINEAR_FROM
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.integer_program import IntegerProgram
from kqat.layers.base import Mode
from kqat.layers.replay import Key, LayerCall
from kqat.search import costs
from kqat.search.equalization import Equalization, Kernels, best_equalization
from kqat.search.flow import Flow, Link
from kqat.search.survey import Survey

# The noise that is worth doubling the burden for, from nearly none to any.
_PRICES = (*np.geomspace(1e-6, 10, 36), math.inf)
_MOST_TIME = 1.45  # of the float file's, unless the answers need more
_WORTH_A_DOUBLING = 12.0  # decibels
_PLENTY = 35.0  # no burden is taken on for more signal than this
# A 16-bit input or output changes what the file's user must handle. It counts as this burden.
_WIDE_PORT_BURDEN = 0.03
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
        split: The activations that run on equalized channels, with the factors before and after.
        decibels: The signal that the outputs are estimated to keep.
        time: The file's estimated time, over the float file's.
        burden: The time and the bytes that the choices add, as shares of the whole.
        bytes: Those bytes.
    """

    widened: frozenset[LayerCall]
    wide_outputs: frozenset[Key]
    folded: dict[LayerCall, np.ndarray]
    scaled: dict[Key, np.ndarray]
    split: dict[LayerCall, tuple[np.ndarray, np.ndarray]]
    decibels: float
    time: float
    burden: float
    bytes: float


NO_CHANGE = Plan(frozenset(), frozenset(), {}, {}, {}, 0.0, 1.0, 0.0, 0.0)


class Allowance(NamedTuple):
    """Under a budget: the bytes that a plan may add, and what each one costs the weights."""

    most_bytes: float
    noise_a_byte: float


def plans_to_try(
    flow: Flow, probe: Probe, survey: Survey, kernels: Kernels, allowance: Allowance | None = None
) -> list[Plan]:
    """The plan that is best for its burden, and then, for if that fails, more costly ones."""
    planner = _Planner(flow, probe, survey, kernels, allowance)
    plans = [planner.plan(price) for price in _PRICES]
    finest = max(plans, key=lambda plan: plan.decibels)

    def reaching(decibels: float) -> list[Plan]:
        enough = min(decibels, finest.decibels - 1)
        return sorted((x for x in plans if x.decibels >= enough), key=lambda plan: plan.burden)

    def best_of(candidates: list[Plan], decibels_for_a_doubling: float) -> Plan:
        price = decibels_for_a_doubling / (1 + candidates[0].burden)
        return max(candidates, key=lambda plan: min(plan.decibels, _PLENTY) - price * plan.burden)

    passing = reaching(LEAST_DECIBELS)
    quick = [plan for plan in passing if plan.time <= _MOST_TIME]
    chosen = [
        best_of(quick, _WORTH_A_DOUBLING) if quick else best_of(passing, 3 * _WORTH_A_DOUBLING)
    ]
    for plan in (reaching(chosen[0].decibels + 3)[0], finest):
        if plan.decibels > chosen[-1].decibels + 1:
            chosen.append(plan)
    # The estimates are of first order, and see nothing behind a saturated activation or a choice.
    widened = frozenset(filter(flow.may_widen, flow.calls))
    leaving = (link for link in flow.links if link.reader is None and flow.may_widen_output(link))
    outputs = frozenset(x.key for x in leaving if x.maker in widened or flow.is_wide(x.maker))
    if allowance is None and (widened, outputs) != (chosen[-1].widened, chosen[-1].wide_outputs):
        chosen.append(replace(NO_CHANGE, widened=widened, wide_outputs=outputs))
    return chosen


class _Planner:
    """Writes the integer program. Its variables are named by a word and what they are about."""

    def __init__(
        self,
        flow: Flow,
        probe: Probe,
        survey: Survey,
        kernels: Kernels,
        allowance: Allowance | None,
    ) -> None:
        self._flow, self._probe, self._survey = flow, probe, survey
        self._program = IntegerProgram()
        # What each variable adds when it is 1. The key None holds what is there in any case.
        self._noise: dict[Hashable, float] = defaultdict(float)
        self._time: dict[Hashable, float] = defaultdict(float)
        self._bytes: dict[Hashable, float] = defaultdict(float)
        self._nuisance: dict[Hashable, float] = defaultdict(float)
        self._float_time = 0.0
        self._kernels = kernels
        self._noise[None] = self._kernels.total
        self._options: dict[tuple[str, Hashable], Equalization] = {}
        self._splits: dict[LayerCall, tuple[np.ndarray, np.ndarray]] = {}
        # For each link, the variables that would equalize it, each with the noise that is left.
        self._remedies: dict[Link, dict[Hashable, float]] = defaultdict(dict)

        self._add_calls()
        by_maker: dict[LayerCall, list[Link]] = defaultdict(list)
        for link in flow.links:
            by_maker[link.maker].append(link)
        for maker, links in by_maker.items():
            self._offer_fold(maker, links)
            self._offer_scaling(maker, links)
            if len(links) == 1 and links[0].reader in by_maker:
                self._offer_split(links[0], by_maker[links[0].reader])
        for link in flow.links:
            self._add_link(link)
        if allowance is not None:
            sizes = self._added_bytes(self._program.variables)
            self._program.at_most(sizes, allowance.most_bytes)
            for name, size in sizes.items():
                self._noise[name] += allowance.noise_a_byte * size

    def _added_bytes(self, names: Iterable[Any]) -> dict[Hashable, float]:
        """Without the conversions, some of which the model has in any case."""
        return {name: self._bytes[name] for name in names if name[0] != "convert"}

    def plan(self, price: float) -> Plan:
        """The best plan, if a burden of 1 is as bad as this much noise."""
        burdens = {
            name: self._time[name] / self._float_time
            + self._bytes[name] / self._bytes[None]
            + self._nuisance[name]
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
            {call: pair for call, pair in self._splits.items() if ("split", call) in ones},
            -10 * math.log10(max(noise, 1e-12)),
            time / self._float_time,
            sum(burdens[name] for name in ones),
            sum(self._added_bytes(ones).values()),
        )

    def _add_calls(self) -> None:
        flow, own = self._flow, set(self._flow.calls)
        example = next(self._probe.sample.batches(1, stop=1))
        for call, signals, results in flow.replay.walk(example, Mode.FLOAT):
            if call not in own:
                continue
            times, wide = costs.call_times(call, signals, results[0]), ("wide", call)
            self._float_time += times.exact
            self._bytes[None] += costs.narrow_bytes(call)
            if flow.may_widen(call):
                self._program.add(wide)
                self._time[None] += times.narrow
                self._time[wide] = times.wide - times.narrow
                self._bytes[wide] = costs.widening_bytes(call)
                if call.site.op == "Quantize" and call.inputs[0] in flow.replay.inputs:
                    self._nuisance[wide] = _WIDE_PORT_BURDEN
            else:
                self._program.add(wide, fixed=flow.is_wide(call))
                self._time[None] += times.wide if flow.is_wide(call) else times.narrow
        self._float_time, self._bytes[None] = self._float_time or 1, self._bytes[None] or 1

    def _can_be_wide(self, call: LayerCall) -> bool:
        return self._flow.is_wide(call) or self._flow.may_widen(call)

    def _size(self, key: Key) -> float:
        return self._probe.sizes[key]

    def _charge_for_equalizer(self, name: Hashable, key: Key) -> None:
        self._time[name] += costs.EQUALIZER_TIME * self._size(key)
        self._bytes[name] += costs.OPERATOR_BYTES + 2 * (self._flow.channels(key) or 0)

    def _offer(self, name: tuple[str, Hashable], option: Equalization | None) -> bool:
        if option is None or option.saving < _WORTH_A_FOLD:
            return False
        self._program.add(name)
        self._options[name] = option
        self._noise[name] = option.weight_noise
        for link, noise in option.noise.items():
            self._remedies[link][name] = noise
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

    def _offer_split(self, into: Link, onward: list[Link]) -> None:
        """Factors on both sides of an activation that stays in 8 bits."""
        flow, survey, call = self._flow, self._survey, onward[0].maker
        if call.site.op not in LINEAR_FROM or flow.is_wide(call) or flow.is_chosen(call):
            return
        is_taken_up = all(x.keeps_channels and flow.takes_factors(x.reader) for x in onward)
        if (
            not is_taken_up
            or not flow.gives_factors(into.maker)
            or flow.reaches_loss(call.outputs[0])
        ):
            return
        inputs, results = (survey.channels[x.outputs[0]] for x in (into.maker, call))
        before = best_equalization([into], inputs, survey, self._kernels, flow, into.maker)
        after = best_equalization(onward, results, survey, self._kernels, flow, None)
        if before is None or after is None or inputs.extremes.size != results.extremes.size:
            return
        name = ("split", call)
        self._program.add(name)
        for excluded in (("wide", call), ("wide", into.maker)):
            self._program.at_most({name: 1, excluded: 1}, 1)
        self._splits[call] = before.factors, after.factors
        self._noise[name] = before.weight_noise + after.weight_noise
        self._time[name] = costs.SPLIT_TIME * self._size(into.key)
        self._bytes[name] = (
            3 * costs.BYTES_A_CHANNEL * inputs.extremes.size + 8 * costs.OPERATOR_BYTES
        )
        # The bend's input spans both sides of zero, and its result one. The sum is rounded twice.
        fine = (LINEAR_FROM[call.site.op] / (2**NARROW - 1)) ** 2 / 12
        self._remedies[into][name] = before.noise[into] + 4 * fine * survey.link_weights[into].sum()
        for link, noise in after.noise.items():
            self._remedies[link][name] = 2 * noise + fine * survey.link_weights[link].sum()

    def _add_link(self, link: Link) -> None:
        program, maker = self._program, ("wide", link.maker)
        reader: Hashable = ("wide", link.reader)
        if link.reader is None:
            reader = ("output", link.key)
            program.add(reader, fixed=None if self._flow.may_widen_output(link) else False)
            program.at_most({reader: 1, maker: -1}, 0)
            self._nuisance[reader] = _WIDE_PORT_BURDEN
        elif link.reader.site.format is None:  # a float layer or an argmax takes either width
            reader = maker
        else:
            conversion = ("convert", link.maker, link.key)
            program.add(conversion)
            program.at_most({maker: 1, reader: -1, conversion: -1}, 0)
            program.at_most({maker: -1, reader: 1, conversion: -1}, 0)
            self._time[conversion] = costs.CONVERSION_TIME * self._size(link.key)
            self._bytes[conversion] = costs.OPERATOR_BYTES

        # Each link is in at most one of these states, and else on a plain 8-bit grid.
        damage = self._survey.rounding[link].share
        plain, exact = min(damage, _NOISIEST), ("exact", link)
        self._noise[None] += plain
        program.add(exact)
        self._noise[exact] = min(damage / _FINER_AT_16_BITS, plain) - plain
        for end in {maker, reader}:
            program.at_most({exact: 1, end: -1}, 0)
        states: list[Hashable] = [exact]
        for name, noise in self._remedies[link].items():
            states.append((name, link))
            program.add(states[-1])
            program.at_most({states[-1]: 1, name: -1}, 0)
            self._noise[states[-1]] = min(noise - plain, 0)
        program.at_most(dict.fromkeys(states, 1), 1)
