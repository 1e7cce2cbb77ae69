"""`kqat.summary` and `kqat.integer_weights`: the grids and integers of a quantized model.

Both run the model once on made-up inputs, as it is deployed. So they show what an export would
hold, with batch normalization folded in.
"""

from typing import Any

import numpy as np

from kqat.core import compat
from kqat.core.numerics.grid import Clamp, Grid, to_codes, zero_point
from kqat.core.tables import Text, table
from kqat.core.tensor_format import TensorFormat
from kqat.layers import (
    IntegerWeights,
    LayerCall,
    Mode,
    QuantizedLinear,
    QuantizedOperator,
    Replay,
    Signal,
    constant_format,
)
from kqat.layers.kept import KeptLayer

_CLAMP_NAMES: dict[Clamp, str] = {(0, None): "ReLU", (0, 6): "ReLU6"}


def summary(q: compat.Model) -> str:
    """Describe how each layer of a quantized model is quantized.

    Args:
        q: A quantized model, or several that were joined.

    Returns:
        A table to print, with each layer's operator, the float layers that it stands for, the
        format of its weights, and the type and range of its output. A last column says
        what `auto_quantize` chose.
    """
    replay = Replay(q)
    rows = [
        [
            call.name,
            _operator(call),
            ", ".join(call.site.origins),
            _weights(call) + _structure(call),
            *_grid(call, results[0]),
            ", ".join(call.site.notes),
        ]
        for call, _, results in replay.sample_walk(Mode.DEPLOYED)
        if call.site.op not in ("Passthrough", "Previous", "Feedback", "DropoutFactors")
    ]
    header = ["Layer", "Operator", "Stands for", "Weights", "Output", "Range", "Chosen"]
    if not any(row[-1] for row in rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    floats = ", ".join(replay.float_layers) or "none"
    return Text(f"{table(header, rows)}\n\nLayers kept in float: {floats}")


def _operator(call: LayerCall) -> str:
    """The summary's text for what a call computes, such as "conv + BN + ReLU"."""
    site = call.site
    parts = [site.attrs["kind"] if site.op == "Linear" else site.op.removesuffix("V2")]
    if isinstance(call.layer, KeptLayer):
        parts = [type(call.layer.layer).__name__]
    if isinstance(call.layer, QuantizedLinear) and call.layer.norm is not None:
        parts.append("BN")
    if site.clamp != (None, None):
        parts.append(_CLAMP_NAMES.get(site.clamp, "clamp"))
    return " + ".join(parts)


def _weights(call: LayerCall) -> str:
    """The summary's text for a call's weights, such as "int8 per channel". Empty if it has none."""
    if not isinstance(call.layer, QuantizedLinear):
        return _in_words(constant_format(call.site)) if call.site.rounds_constants else ""
    if call.layer.custom:
        return type(call.layer.quantizer).__name__
    return _in_words(call.layer.kernel_format)


def _in_words(form: TensorFormat) -> str:
    return f"int{form.bits} per {form.scale_unit}"


def _structure(call: LayerCall) -> str:
    """The summary's text for any pruning or clustering that the call's weights keep."""
    entries = call.layer.own.entries if call.layer.own else []
    return "".join(f", {spec.structure}" for spec, _ in entries if spec.structure)


def _grid(call: LayerCall, result: Signal) -> list[str]:
    """The summary's texts for the type and the range of a call's result."""
    if call.site.op in ("FloatLayer", "TrainingOnly"):
        return ["float" if call.site.op == "FloatLayer" else "training only", ""]
    if call.site.only_observes or call.site.is_float:
        return ["float", "dynamic" if call.site.row_axes else ""]
    if call.site.format is None:
        return [call.site.dtype, ""]
    grid = Grid.unpack(result.grid)
    kind = "shared" if call.shared_grid else call.site.placement.value
    limits = f"{float(grid.low):.4g} to {float(grid.high):.4g}" if grid.active else "no data yet"
    return [f"int{call.site.format.bits} {kind}", limits]


class _WeightsByLayer(dict[str, IntegerWeights]):
    """A dict that also finds its entries by `aliases`, the names of the float model's layers.

    It does not list the aliases, so that a loop over it counts no kernel twice.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.aliases: dict[str, str] = {}

    def __missing__(self, name: str) -> IntegerWeights:
        return self[self.aliases[name]]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.aliases

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def integer_weights(q: compat.Model) -> dict[str, IntegerWeights]:
    """The integers and scales that an exported file holds, with batch normalization folded in.

    Args:
        q: A quantized model whose ranges have seen data.

    Returns:
        By the name of each layer with weights, its `kernel`, `scale`, `zero_point`, `bits`, `bias`
        and `bias_scale`. A layer's second call is "name#2", and a part's layer "part/name". A layer
        that became several, such as a Dense with a softmax, is listed with a suffix, and its own
        name finds its first kernel too.
    """
    replay = Replay(q)
    replay.check_deployable()
    found = _WeightsByLayer()
    for call, signals, _ in replay.sample_walk(Mode.DEPLOYED):
        if isinstance(call.layer, QuantizedLinear):
            found[call.name] = call.layer.integer_weights(signals, call.site_index)
        elif call.site.table_format:
            found[call.name] = call.layer.float_table(signals, call.site_index)
        elif isinstance(call.layer, QuantizedOperator) and call.layer.own and call.site.constants:
            found[call.name] = _constant_integers(call, signals)
        else:
            continue
        site = f"#{call.site_index + 1}" if call.site_index else ""
        for origin in call.site.origins:
            found.aliases.setdefault(call.prefix + origin + site, call.name)
    return found


def _constant_integers(call: LayerCall, signals: list[Signal]) -> IntegerWeights:
    """The integers of a call's first constant operand, such as an embedding table."""
    operands = call.layer.rounded_operands(signals, call.site_index, Mode.DEPLOYED)
    values, packed = operands[call.site.constants[0]]
    grid, codes = Grid.unpack(packed), constant_format(call.site)
    if call.site.table_bits:
        scale = call.layer.table(signals, call.site_index).scales.numpy()
        zero = np.zeros(scale.shape, np.int32)
    else:
        scale, zero = (np.atleast_1d(x) for x in (grid.scale, zero_point(grid, codes)))
    integers = to_codes(values, scale, zero, np.int8 if codes.bits <= 8 else np.int16)
    no_bias = np.array([], np.int32), np.array([], np.float32)
    return IntegerWeights(integers, scale, zero, codes.bits, *no_bias)
