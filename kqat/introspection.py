"""What a quantized model is made of: its grids and its integers."""

import numpy as np

from kqat import compat
from kqat.graph.replay import Replay, Step
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import IntegerWeights, QuantizedLinear
from kqat.layers.operator import QuantizedOperator, constant_codes
from kqat.numerics.grid import Clamp, Grid, to_codes, zero_point
from kqat.tables import Text, table

_CLAMP_NAMES: dict[Clamp, str] = {(0, None): "ReLU", (0, 6): "ReLU6"}


def summary(q: compat.Model) -> str:
    """A table of each layer's operator, weights and output grid."""
    replay = Replay(q)
    rows = [
        [
            step.name,
            _operator(step),
            ", ".join(step.site.origins),
            _weights(step) + _structure(step),
            *_grid(step, results[0]),
        ]
        for step, _, results in replay.sample_walk(Mode.DEPLOYED)
        if step.site.op != "Passthrough"
    ]
    header = ["Layer", "Operator", "Stands for", "Weights", "Output", "Range"]
    floats = ", ".join(replay.float_layers) or "none"
    return Text(f"{table(header, rows)}\n\nLayers kept in float: {floats}")


def _operator(step: Step) -> str:
    site = step.site
    parts = [site.attrs["kind"] if site.op == "Linear" else site.op.removesuffix("V2")]
    if hasattr(step.layer, "layer"):
        parts = [type(step.layer.layer).__name__]
    if getattr(step.layer, "norm", None) is not None:
        parts.append("BN")
    if site.clamp != (None, None):
        parts.append(_CLAMP_NAMES.get(site.clamp, "clamp"))
    return " + ".join(parts)


def _weights(step: Step) -> str:
    if not isinstance(step.layer, QuantizedLinear):
        return f"int{constant_codes(step.site).bits} per tensor" if step.site.constants else ""
    if step.layer.custom:
        return type(step.layer.quantizer).__name__
    quantizer = step.layer.quantizer
    return f"int{quantizer.bits} per {'channel' if quantizer.per_channel else 'tensor'}"


def _structure(step: Step) -> str:
    entries = step.layer.own.entries if step.layer.own else []
    return "".join(f", {spec.structure}" for spec, _ in entries if spec.structure)


def _grid(step: Step, result: Signal) -> list[str]:
    if step.site.op in ("FloatLayer", "TrainingOnly"):
        return ["float" if step.site.op == "FloatLayer" else "training only", ""]
    if step.site.codes is None:
        return [step.site.dtype, ""]
    grid = Grid.unpack(result.grid)
    kind = "shared" if step.shared_grid else step.site.placement.value
    limits = f"{float(grid.low):.4g} to {float(grid.high):.4g}" if grid.active else "no data yet"
    return [f"int{step.site.codes.bits} {kind}", limits]


def integer_weights(q: compat.Model) -> dict[str, IntegerWeights]:
    """By layer name, the integers and scales that an exported file holds, with BN folded in."""
    replay = Replay(q)
    replay.check_deployable()
    found = {}
    for step, signals, _ in replay.sample_walk(Mode.DEPLOYED):
        if isinstance(step.layer, QuantizedLinear):
            found[step.name] = step.layer.integers(signals, step.site_index)
        elif isinstance(step.layer, QuantizedOperator) and step.layer.own and step.site.constants:
            operands = step.layer.rounded_operands(signals, step.site_index, Mode.DEPLOYED)
            values, packed = operands[step.site.constants[0]]
            grid, codes = Grid.unpack(packed), constant_codes(step.site)
            scale, zero = (np.atleast_1d(x) for x in (grid.scale, zero_point(grid, codes)))
            integers = to_codes(values, scale, zero).astype(
                np.int8 if codes.bits <= 8 else np.int16
            )
            found[step.name] = IntegerWeights(
                integers, scale, zero, codes.bits, np.array([], np.int32), np.array([], np.float32)
            )
    return found
