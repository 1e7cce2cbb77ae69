"""Mixed precision: choosing which calls get 16 bits and which tensors are equalized, all at once.

A tensor escapes its 8-bit grid only if both its producer and its reader have 16 bits, and each
change of width takes time. So the choices depend on each other, and an integer program makes them.
It minimizes the noise at the outputs, plus a price on the cost. Noise is the fraction of the
outputs' signal that is lost. Cost is the added time and bytes, each as a fraction of the model's.

A range of prices gives a range of plans, of which `plans_to_try` picks a few for `applying.py`.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kqat.analysis.judging.figures import LEAST_DECIBELS
from kqat.convert.passes.equalizers import LINEAR_FROM
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.integer_program import IntegerProgram
from kqat.layers import Key, LayerCall, Mode
from kqat.search import costs
from kqat.search.dataflow import Link
from kqat.search.equalization import Equalization, FactorSearch
from kqat.search.measuring import Measurements

# Each price is the noise that a cost of 1 is worth, from nearly none to any.
_PRICES = (*np.geomspace(1e-6, 10, 36), math.inf)
_MOST_TIME = 1.45  # times the target's baseline, unless the answers need more
_WORTH_A_DOUBLING = 12.0  # the decibels that a plan must gain if it doubles the model's cost
PLENTY = 35.0  # in decibels: no cost is taken on for more signal than this
# A 16-bit input or output changes what the file's user must handle. It counts as this cost.
_WIDE_PORT_COST = 0.03
_LEAST_SAVING = 0.15  # an equalization that saves less of its links' noise is not offered
_FINER_AT_16_BITS = 2.0**16  # 256 times finer steps have this much less variance
_NOISIEST = 100.0  # caps a link's noise, to keep the solver's numbers in range


@dataclass(frozen=True)
class Plan:
    """One set of choices, with what it is estimated to keep and to cost. By default, no change.

    Attributes:
        widened: The calls that go from 8 bits to 16.
        wide_outputs: The model's outputs that go from 8 bits to 16.
        folded: The calls whose weights divide their result's channels, with the factors.
        scaled: The tensors that an operator of their own divides, with the factors. The kernels
            that read them multiply the factors back in.
        split: The activations that run on equalized channels, with the factors before and after.
        decibels: The outputs' signal-to-noise ratio.
        time: The file's time, relative to the baseline of the target's `CostModel`.
        cost: The time and the bytes that the choices add, each as a fraction of the model's.
        bytes: The bytes that they add.
    """

    widened: frozenset[LayerCall] = frozenset()
    wide_outputs: frozenset[Key] = frozenset()
    folded: dict[LayerCall, np.ndarray] = field(default_factory=dict)
    scaled: dict[Key, np.ndarray] = field(default_factory=dict)
    split: dict[LayerCall, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    decibels: float = 0.0
    time: float = 1.0
    cost: float = 0.0
    bytes: float = 0.0


NO_CHANGE = Plan()


class Allowance(NamedTuple):
    """What a size limit leaves to a plan.

    Attributes:
        most_bytes: The most bytes that a plan may add.
        noise_a_byte: The noise that each of those adds, as the weights must then give it up.
    """

    most_bytes: float
    noise_a_byte: float


def plans_to_try(
    measured: Measurements, factors: FactorSearch, allowance: Allowance | None
) -> list[Plan]:
    """The plan that is best for its cost, followed by up to three costlier ones in case it fails.

    `allowance` is None if there is no size limit.
    """
    flow, planner = measured.flow, _Planner(measured, factors, allowance)
    plans = [planner.plan(price) for price in _PRICES]
    finest = max(plans, key=lambda plan: plan.decibels)

    def reaching(decibels: float) -> list[Plan]:
        """The plans that reach `decibels`, or nearly the best there is, the cheapest first."""
        enough = min(decibels, finest.decibels - 1)
        return sorted((x for x in plans if x.decibels >= enough), key=lambda plan: plan.cost)

    def best_of(candidates: list[Plan], decibels_for_a_doubling: float) -> Plan:
        price = decibels_for_a_doubling / (1 + candidates[0].cost)
        return max(candidates, key=lambda plan: min(plan.decibels, PLENTY) - price * plan.cost)

    passing = reaching(LEAST_DECIBELS)
    quick = [plan for plan in passing if plan.time <= _MOST_TIME]
    first = best_of(quick, _WORTH_A_DOUBLING) if quick else best_of(passing, 3 * _WORTH_A_DOUBLING)
    chosen = [first]
    for plan in (reaching(first.decibels + 3)[0], finest):
        if plan.decibels > chosen[-1].decibels + 1:
            chosen.append(plan)
    # The estimates are of first order, and see nothing behind a saturated activation or an argmax.
    # So the last resort is 16 bits wherever they are allowed.
    widened = frozenset(filter(flow.may_widen, flow.calls))
    leaving = (link for link in flow.links_to(None) if flow.may_widen_output(link))
    outputs = frozenset(x.key for x in leaving if x.producer in widened or flow.is_wide(x.producer))
    if allowance is None and (widened, outputs) != (chosen[-1].widened, chosen[-1].wide_outputs):
        chosen.append(Plan(widened, outputs))
    return chosen


class _Planner:
    """Writes the integer program once, and solves it for any price.

    Each variable is 0 or 1, and is named by a tuple:

    - `("wide", call)` and `("output", key)`: a call or an output has 16 bits.
    - `("convert", call, key)`: the call's result needs a conversion to the other width.
    - `("fold", call)`, `("scale", key)` and `("split", call)`: the three ways to equalize.
    - `("exact", link)`: both ends of the link have 16 bits.
    - `(equalization, link)`: the link's noise is that of this equalization.
    """

    def __init__(
        self, measured: Measurements, factors: FactorSearch, allowance: Allowance | None
    ) -> None:
        flow = self._flow = measured.flow
        self._measured, self._factors, self._costs = measured, factors, flow.target.costs
        self._program = IntegerProgram()
        # What each variable adds when it is 1. The key None holds what is there in any case.
        self._noise: dict[Hashable, float] = defaultdict(float)
        self._time: dict[Hashable, float] = defaultdict(float)
        self._bytes: dict[Hashable, float] = defaultdict(float)
        self._port_cost: dict[Hashable, float] = defaultdict(float)
        self._baseline_time = 0.0
        self._noise[None] = factors.plain_weight_noise
        self._options: dict[tuple[str, Hashable], Equalization] = {}
        self._splits: dict[LayerCall, tuple[np.ndarray, np.ndarray]] = {}
        # For each link, the variables that would equalize it, each with the noise that is left.
        self._remedies: dict[Link, dict[Hashable, float]] = defaultdict(dict)

        self._add_calls()
        by_producer = {link.producer: flow.links_from(link.producer) for link in flow.links}
        for producer, links in by_producer.items():
            self._offer_fold(producer, links)
            self._offer_scaling(producer, links)
            if len(links) == 1 and links[0].reader in by_producer:
                self._offer_split(links[0], by_producer[links[0].reader])
        for link in flow.links:
            self._add_link(link)
        if allowance is not None:
            sizes = self._added_bytes(self._program.variables)
            self._program.at_most(sizes, allowance.most_bytes)
            for name, size in sizes.items():
                self._noise[name] += allowance.noise_a_byte * size

    def _added_bytes(self, names: Iterable[Any]) -> dict[Hashable, float]:
        """The bytes of these variables, but for conversions: the model has some in any case."""
        return {name: self._bytes[name] for name in names if name[0] != "convert"}

    def plan(self, price: float) -> Plan:
        """Solve for the best plan, if a cost of 1 is as bad as `price` in noise."""
        shares = {
            name: self._time[name] / self._baseline_time
            + self._bytes[name] / self._bytes[None]
            + self._port_cost[name]
            for name in self._program.variables
        }
        # The solver's tolerances are absolute, so the objective is brought near 1.
        noise_weight = 1e-4 if math.isinf(price) else 1 / price
        totals = {name: 1e3 * (noise_weight * self._noise[name] + x) for name, x in shares.items()}
        ones = self._program.solve(totals)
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
            time / self._baseline_time,
            sum(shares[name] for name in ones),
            sum(self._added_bytes(ones).values()),
        )

    def _add_calls(self) -> None:
        """Add a variable for each call's width, with the time and the bytes that 16 bits add."""
        flow, own = self._flow, set(self._flow.calls)
        example = next(self._measured.probe.sample.batches(1, stop=1))
        for call, signals, results in flow.replay.walk(example, Mode.FLOAT):
            if call not in own:
                continue
            times, wide = costs.call_times(self._costs, call, signals, results[0]), ("wide", call)
            self._baseline_time += times.baseline
            self._bytes[None] += costs.int8_bytes(call)
            if flow.may_widen(call):
                self._program.add(wide)
                self._time[None] += times.int8
                self._time[wide] = times.int16 - times.int8
                self._bytes[wide] = costs.widening_bytes(call)
                if call.site.op == "Quantize" and call.inputs[0] in flow.replay.inputs:
                    self._port_cost[wide] = _WIDE_PORT_COST
            else:
                self._program.add(wide, fixed=flow.is_wide(call))
                self._time[None] += times.int16 if flow.is_wide(call) else times.int8
        self._baseline_time, self._bytes[None] = self._baseline_time or 1, self._bytes[None] or 1

    def _can_be_wide(self, call: LayerCall) -> bool:
        return self._flow.is_wide(call) or self._flow.may_widen(call)

    def _size(self, key: Key) -> float:
        return self._measured.probe.sizes[key]

    def _charge_for_equalizer(self, name: Hashable, key: Key) -> None:
        """Charge a variable for a 16-bit multiplication of the tensor `key` by a constant."""
        self._time[name] += self._costs.rates["other"].int16 * self._size(key)
        self._bytes[name] += costs.OPERATOR_BYTES + 2 * (self._flow.channels(key) or 0)

    def _offer(self, name: tuple[str, Hashable], option: Equalization | None) -> bool:
        """Add a variable for an equalization if it saves enough noise, and say whether it did."""
        if option is None or option.saving < _LEAST_SAVING:
            return False
        self._program.add(name)
        self._options[name] = option
        self._noise[name] = option.weight_noise
        for link, noise in option.noise.items():
            self._remedies[link][name] = noise
        return True

    def _offer_fold(self, producer: LayerCall, links: list[Link]) -> None:
        """Offer factors in the producer's weights.

        A reader with no kernel to take them must undo them by a multiplication, in 16 bits.
        """
        flow, name = self._flow, ("fold", producer)
        others = [link for link in links if not flow.takes_factors(link.reader)]
        if not flow.gives_factors(producer) or not all(self._can_be_wide(x.reader) for x in others):  # type: ignore[arg-type]
            return
        if self._offer(name, self._factors.best(links, producer.outputs[0], producer)):
            for link in others:
                self._program.at_most({name: 1, ("wide", link.reader): -1}, 0)
            for key in {link.key for link in others}:
                self._charge_for_equalizer(name, key)

    def _offer_scaling(self, producer: LayerCall, links: list[Link]) -> None:
        """Offer factors in an operator between a 16-bit producer and the kernels that read it."""
        flow = self._flow
        if not self._can_be_wide(producer) or flow.is_chosen(producer):
            return
        for key in dict.fromkeys(link.key for link in links):
            readers = [x for x in links if x.key == key and flow.takes_factors(x.reader)]
            name = ("scale", key)
            if self._offer(name, self._factors.best(readers, key)):
                self._program.at_most({name: 1, ("wide", producer): -1}, 0)
                self._charge_for_equalizer(name, key)
                if ("fold", producer) in self._options:
                    self._program.at_most({name: 1, ("fold", producer): 1}, 1)

    def _offer_split(self, into: Link, onward: list[Link]) -> None:
        """Offer factors on both sides of an activation, such as GELU, that stays in 8 bits."""
        flow, measured, call = self._flow, self._measured, onward[0].producer
        if call.site.op not in LINEAR_FROM or flow.is_wide(call) or flow.is_chosen(call):
            return
        is_taken_up = all(x.keeps_channels and flow.takes_factors(x.reader) for x in onward)
        source, result = into.producer.outputs[0], call.outputs[0]
        if not (is_taken_up and flow.gives_factors(into.producer)) or flow.has_other_uses(result):
            return
        before = self._factors.best([into], source, into.producer)
        after = self._factors.best(onward, result)
        if before is None or after is None or before.factors.size != after.factors.size:
            return
        name = ("split", call)
        self._program.add(name)
        for excluded in (("wide", call), ("wide", into.producer)):
            self._program.at_most({name: 1, excluded: 1}, 1)
        self._splits[call] = before.factors, after.factors
        self._noise[name] = before.weight_noise + after.weight_noise
        self._time[name] = self._costs.split_activation * self._size(into.key)
        channels = before.factors.size
        self._bytes[name] = 3 * costs.BYTES_A_CHANNEL * channels + 8 * costs.OPERATOR_BYTES
        # The bend's input spans both sides of zero, and its result one. The sum is rounded twice.
        fine = (LINEAR_FROM[call.site.op] / (2**NARROW - 1)) ** 2 / 12
        sensitivity = measured.link_sensitivity
        self._remedies[into][name] = before.noise[into] + 4 * fine * sensitivity[into].sum()
        for link, noise in after.noise.items():
            self._remedies[link][name] = 2 * noise + fine * sensitivity[link].sum()

    def _add_link(self, link: Link) -> None:
        """Add a link's conversion between widths, and its noise in each state that it can be in."""
        program, producer = self._program, ("wide", link.producer)
        reader: Hashable = ("wide", link.reader)
        if link.reader is None:
            reader = ("output", link.key)
            program.add(reader, fixed=None if self._flow.may_widen_output(link) else False)
            program.at_most({reader: 1, producer: -1}, 0)
            self._port_cost[reader] = _WIDE_PORT_COST
        elif link.reader.site.format is None:  # a float layer or an argmax takes either width
            reader = producer
        else:
            conversion = ("convert", link.producer, link.key)
            program.add(conversion)
            program.at_most({producer: 1, reader: -1, conversion: -1}, 0)
            program.at_most({producer: -1, reader: 1, conversion: -1}, 0)
            self._time[conversion] = self._costs.conversion * self._size(link.key)
            self._bytes[conversion] = costs.OPERATOR_BYTES

        # Each link is in at most one of these states, and else on a plain 8-bit grid.
        damage = self._measured.rounding[link].share
        plain, exact = min(damage, _NOISIEST), ("exact", link)
        self._noise[None] += plain
        program.add(exact)
        self._noise[exact] = min(damage / _FINER_AT_16_BITS, plain) - plain
        for end in {producer, reader}:
            program.at_most({exact: 1, end: -1}, 0)
        states: list[Hashable] = [exact]
        for name, noise in self._remedies[link].items():
            states.append((name, link))
            program.add(states[-1])
            program.at_most({states[-1]: 1, name: -1}, 0)
            self._noise[states[-1]] = min(noise - plain, 0)
        program.at_most(dict.fromkeys(states, 1), 1)
