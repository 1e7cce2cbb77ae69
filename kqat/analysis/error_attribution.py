"""Attributes a model's output error to its layers, and suggests what to change.

`comparison.py` shows the costliest layers and the rules to the user. The search uses the same costs
to choose the layers that fall back to float. A cost is a share of the outputs' signal, as
`sensitivity.py` estimates it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.backpropagation import CallGradients
from kqat.analysis.judging.answers import Answers
from kqat.analysis.judging.figures import LEAST_DECIBELS
from kqat.analysis.sensitivity import ErrorShare, Probe
from kqat.core.numerics.grid import NARROW, WIDE, Grid
from kqat.core.targets import CPU, LITERT
from kqat.ir import Placement
from kqat.layers import Key, LayerCall, Mode, QuantizedLinear, Replay

# The causes of error, in the words of the report.
WEIGHTS, ROUNDING, CLIPPING = "rounded weights", "rounded output", "clipped output"
DYNAMIC = "rounded input"  # of a dynamic product
# What suggested rules may leave of the error that passes. It is small, as costs are estimates.
_HARMLESS = 0.25 * 10 ** (-LEAST_DECIBELS / 10)
_MOST_RULES = 8
# A layer matters if it has this share of all the error, or of what the costliest layer has.
_GOOD_PART = 0.3
# How many values, over all tensors and examples, the estimate of the costs may go through.
BLAME_VALUES = 2**28
_BLAME_TOKENS = 128  # and how much of a language model's text
# Each further bit divides the energy of the rounding error by four.
_FINER_AT_16_BITS = 4.0 ** (WIDE - NARROW)


@dataclass(frozen=True)
class Fault:
    """One cause of error at one call.

    Attributes:
        call: Where the error arises.
        cause: WEIGHTS, ROUNDING, CLIPPING or DYNAMIC.
        cost: The share of the outputs' signal that it destroys.
        cost_at_16_bits: The share that rounding the call's result to 16 bits would destroy.
    """

    call: LayerCall
    cause: str
    cost: float
    cost_at_16_bits: float = 0.0


@dataclass
class LayerCost:
    """What the rounding in one layer of the float model costs the outputs.

    Attributes:
        name: The layer's name, as a `Rule` takes it.
        faults: Its causes of error, the greatest first.
        share: Its share of all the layers' cost, from 0 to 1.
    """

    name: str
    faults: list[Fault] = field(default_factory=list)
    share: float = 0.0

    @property
    def cost(self) -> float:
        """The share of the outputs' signal that the layer destroys."""
        return sum(fault.cost for fault in self.faults)

    @property
    def cause(self) -> str:
        """The greatest cause, such as "rounded weights" or "clipped output"."""
        return self.faults[0].cause

    @property
    def has_narrow_weights(self) -> bool:
        """Whether the greatest cause is weights of under 8 bits."""
        return self.cause == WEIGHTS and _weight_bits(self.faults[0].call) < NARROW

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "share": self.share, "cause": self.cause}


def layer_costs(probe: Probe, answers: Answers, examples: int) -> list[LayerCost]:
    """Estimate what each layer's rounding costs the outputs.

    Each call's own errors are weighed by the outputs' gradient at its result.

    Args:
        probe: The quantized model and its data.
        answers: The model's figures, which say how much signal each output has.
        examples: How many of the probe's examples to use.

    Returns:
        The layers that cost anything, the costliest first.
    """
    first = next(probe.sample.batches(1, stop=1))
    grids = {
        call: ([signal.grid for signal in signals], results[0].grid)
        for call, signals, results in probe.replay.walk(first, Mode.DEPLOYED)
    }
    damages: dict[tuple[LayerCall, str], ErrorShare] = defaultdict(ErrorShare)
    wide: dict[LayerCall, float] = defaultdict(float)
    for count, calls in probe.slopes(answers, examples, _BLAME_TOKENS):
        for at in calls:
            site = at.call.site
            rounds = site.is_float or (site.format and not site.only_observes)
            if at.gradient is not None and rounds:
                for cause, error in _errors(at, *grids[at.call]).items():
                    damages[at.call, cause].add(at.gradient, error, count)
                # Uniform rounding noise has the variance step^2 / 12.
                step = float(Grid.unpack(grids[at.call][1]).scale)
                wide[at.call] += float(tf.reduce_sum(tf.square(at.gradient * step))) / 12

    faults = [
        Fault(call, cause, damage.share, wide[call] / damage.examples / _FINER_AT_16_BITS)
        for (call, cause), damage in damages.items()
        if damage.share > 0
    ]
    layers: dict[str, LayerCost] = {}
    for fault in sorted(faults, key=lambda fault: -fault.cost):
        layers.setdefault(fault.call.origin, LayerCost(fault.call.origin)).faults.append(fault)
    total = sum(fault.cost for fault in faults)
    for layer in layers.values():
        layer.share = layer.cost / total
    return sorted(layers.values(), key=lambda layer: -layer.cost)


def _errors(
    at: CallGradients, input_grids: Sequence[tf.Tensor], packed: tf.Tensor
) -> dict[str, Any]:
    """What a call's own rounding adds to its exact result, by cause. `packed` is its grid."""
    call, errors, unrounded = at.call, {}, at.values
    signals = [x._replace(grid=grid) for x, grid in zip(at.signals, input_grids, strict=True)]
    if isinstance(call.layer, QuantizedLinear) or call.site.rounds_constants:
        unrounded = call.run(signals, Mode.CALIBRATING)[0].values
        errors[WEIGHTS] = unrounded - at.values
    if call.site.row_axes:
        errors[DYNAMIC] = call.run(signals, Mode.DEPLOYED)[0].values - unrounded
    if call.grid is not None:
        scale, low, high, _ = Grid.unpack(packed)
        clipped = tf.clip_by_value(unrounded, low - scale / 2, high + scale / 2)
        errors[CLIPPING] = clipped - unrounded
        errors[ROUNDING] = tf.round(clipped / scale) * scale - clipped
    return errors


def suggest_rules(replay: Replay, layers: Sequence[LayerCost]) -> list[str]:
    """Suggest the rules under which the answers should survive.

    It takes the costliest faults in turn, until the rest is harmless. Narrow weights get 8 bits,
    and activations get 16 where that is enough. Any other layer is kept in float.

    Args:
        replay: The quantized model.
        layers: Its layers' costs, from `layer_costs`.

    Returns:
        Python source for each `kqat.Rule`. It is empty if rules would not help, if it would take
        many, or if the target might not run their result.
    """
    faults = sorted((f for layer in layers for f in layer.faults), key=lambda f: -f.cost)
    left = np.cumsum([fault.cost for fault in faults][::-1])[::-1]
    inputs = {port.layer_name for port in replay.input_ports}
    skipped: list[str] = []
    widths: dict[str, list[int]] = {}
    for fault, remaining in zip(faults, left, strict=True):
        call = fault.call
        if remaining < _HARMLESS and fault is not faults[0]:
            break
        if fault.cause == CLIPPING:
            return []  # the range is at fault, and calibration fixes that
        if fault.cause == WEIGHTS:
            if _weight_bits(call) < NARROW:
                widths.setdefault(call.origin, _widths(call))[0] = NARROW
            else:
                skipped.append(call.origin)
            continue
        if fault.cause == DYNAMIC:
            skipped.append(call.origin)
            continue
        touched = _sharing_grid(replay, call)
        can_widen = all(other.op.has_16_bits for other in touched) and _widths(call)[1] < WIDE
        if can_widen and fault.cost_at_16_bits < _HARMLESS:
            for other in touched:
                widths.setdefault(other.origin, _widths(other))[1] = WIDE
        else:
            skipped += [other.origin for other in touched if other.origin not in inputs]
    rules = {name: f"bits={tuple(bits)}" for name, bits in widths.items()}
    rules |= dict.fromkeys(skipped, "skip=True")
    # A device may lack a float or a 16-bit kernel for a layer. `auto_quantize` tries each out.
    adds_types = skipped or any(bits[1] > NARROW for bits in widths.values())
    if adds_types and replay.target not in (None, LITERT, CPU):
        return []
    named = {origin for call in replay.calls for origin in call.site.origins}
    if len(rules) > _MOST_RULES or not named.issuperset(rules):
        return []
    return [f"kqat.Rule({name!r}, {option})" for name, option in rules.items()]


def layers_to_keep_in_float(
    replay: Replay, layers: Sequence[LayerCost], only_at_ports: bool
) -> list[str]:
    """Choose the few layers that most of the error comes from, to fall back to float.

    A layer whose error comes from weights of under 8 bits is never chosen, as more bits cost less.

    Args:
        replay: The quantized model.
        layers: Its layers' costs, from `layer_costs`.
        only_at_ports: Whether to consider only the costliest layer, and only if that lies at an
            input or an output and causes a good part of the error.

    Returns:
        The layers' names, as a `Rule` takes them. There may be none.
    """
    unquantized = {port.layer_name for port in replay.input_ports} | set(replay.float_layers)
    found: list[str] = []
    for layer in layers:
        fault = layer.faults[0]
        is_port = fault.call.origin in unquantized or fault.call.site.op == "Quantize"
        calls = _sharing_grid(replay, fault.call) if is_port else [fault.call]
        if fault.cause in (ROUNDING, CLIPPING) and not is_port:
            # These would round its result again, even if the layer itself were in float.
            sharing = _sharing_grid(replay, fault.call)
            calls += [call for call in sharing if call.site.placement is Placement.SHARED]
        names = [x for call in calls for x in call.site.origins if x not in unquantized]
        if only_at_ports:
            is_due = layer.share >= _GOOD_PART and not layer.has_narrow_weights
            at_ports = _layers_at_ports(replay)
            return [x for x in dict.fromkeys(names) if x in at_ports and is_due]
        if found and layer.share < layers[0].share * _GOOD_PART:
            break
        found += [] if layer.has_narrow_weights else names
    return list(dict.fromkeys(found))[:_MOST_RULES]


def _layers_at_ports(replay: Replay) -> set[str]:
    """The layers with no integer layer between them and an input, or between them and an output."""
    calls, found = replay.deployed_calls(), set[str]()
    for keys, order in ((set(replay.inputs), calls), (set(replay.outputs), calls[::-1])):
        for call in order:
            near, far = (call.reads, call.outputs) if order is calls else (call.outputs, call.reads)
            if keys.intersection(near):
                computes = call.site.placement in (Placement.FREE, Placement.FIXED)
                computes |= call.site.op == "Linear"
                keys.update(() if computes and call.site.op != "Quantize" else far)
                found.update(call.site.origins)
    return found - set(replay.float_layers)


def _weight_bits(call: LayerCall) -> int:
    if isinstance(call.layer, QuantizedLinear):
        return call.layer.kernel_format.bits
    return call.site.table_format.bits if call.site.table_format else NARROW


def _widths(call: LayerCall) -> list[int]:
    """The bits of a call's weights and of its result, as a `Rule` takes them."""
    return [_weight_bits(call), call.site.format.bits if call.site.format else NARROW]


def _sharing_grid(replay: Replay, producer: LayerCall) -> list[LayerCall]:
    """The calls that make, pass on or read the values on a call's grid. All need its width."""
    calls = replay.deployed_calls()
    found = [call for call in calls if call.grid is producer.grid]
    if producer.site.op == "Quantize":  # it only converts what another layer made
        found += [call for call in calls if set(call.outputs) & set(producer.inputs)]
    keys: set[Key] = {key for call in found for key in call.outputs}
    for call in calls:
        if keys.intersection(call.reads):
            found.append(call)
            passes = call.site.placement is Placement.SHARED or call.site.op == "Quantize"
            keys.update(call.outputs if passes or call.op.only_trains else ())
    return [call for call in found if call.site.format is not None]
