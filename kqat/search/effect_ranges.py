"""Measuring how much the outputs depend on each part of each activation's range."""

from collections import defaultdict
from typing import Any

from kqat.analysis.answers import Answers
from kqat.analysis.sensitivity import Probe
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.histogram import Steepness
from kqat.ir.ops import Placement
from kqat.layers.replay import LayerCall, Replay
from kqat.search.survey import Progress, slope_examples


def steepnesses(probe: Probe, answers: Answers, progress: Progress) -> dict[Any, Steepness]:
    """For each free grid of up to 8 bits, the outputs' slope at each of its values."""
    found: dict[Any, Steepness] = {}
    readers = _readers(probe.replay)
    for _, calls in progress(probe.slopes(answers, slope_examples(probe)), "Weighing the ranges"):
        for at in calls:
            grid = at.call.grid
            if grid is None or at.gradient is None or grid.is_pinned or grid.format.bits > NARROW:
                continue
            if grid not in found:
                found[grid] = Steepness(*_may_saturate(at.call, readers))
            found[grid].add(at.values.numpy(), at.gradient.numpy())
    return found


def _readers(replay: Replay) -> dict[int, list[LayerCall]]:
    readers: dict[int, list[LayerCall]] = defaultdict(list)
    for call in replay.deployed_calls():
        for key in call.reads:
            readers[key].append(call)
    return readers


def _may_saturate(call: LayerCall, readers: dict[int, list[LayerCall]]) -> tuple[bool, bool]:
    """Whether a flat stretch at the low end, and at the high end, is truly flat.

    That holds before an activation, and for the low scores of a softmax. Elsewhere a huge value
    may have no slope and still matter, as it does to a normalization.
    """
    following = readers[call.outputs[0]]
    if len(following) != 1 or call.shared_grid is not None:
        return False, False
    (reader,) = following
    if reader.site.op in ("Quantize", "Mask") or reader.op.only_reshapes:
        return _may_saturate(reader, readers)
    is_function = reader.op.pointwise or reader.site.op == "Table"
    is_activation = is_function and len(reader.reads) == 1 and not reader.site.constants
    is_activation &= reader.site.placement is not Placement.SHARED
    return is_activation or reader.site.op == "Softmax", is_activation
