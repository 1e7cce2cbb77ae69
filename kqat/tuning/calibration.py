"""Calibration: setting the activation ranges of a quantized model from data.

The model runs once over the data with its activations unrounded, and a histogram is kept for each
grid. Each range is then read off its histogram. Users call `calibrate`. `quantize_model`, the
search and trial exports call `set_ranges`, which has more options.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from kqat.analysis.sensitivity import Probe
from kqat.convert.tasks import tokenized
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch, Sample
from kqat.core.numerics.grid import WIDE
from kqat.core.numerics.histogram import GradientProfile, Histogram, widest
from kqat.ir import Placement
from kqat.layers import Key, LayerCall, Mode, QuantizedLinear, Replay, Signal, Visit
from kqat.tuning.progress import Progress

METHODS = ("minmax", "percentile", "mse")
# A batch normalization (BN) is stale if its deviation is this many times off the data's. It will
# give other values as soon as training updates it.
_STALE_RATIO = 2.0
_USUAL_PERCENTILE = 99.999
_ROWS_FOR_A_VARIANCE = 16  # with fewer, a batch's own variance is too noisy to judge a BN by
_GLITCHES = 2  # an extreme that more batches than this have is real data, and is not clipped
_UNUSUAL = 1.5  # an extreme is unusual if it is this many times that of a typical batch
_EXAMPLES_FOR_A_NORM, _VALUES_FOR_A_NORM = 4, 2**18  # the check of a BN reads whichever is more


def calibrate(
    q: compat.Model,
    data: Any,
    method: str = "percentile",
    *,
    percentile: float | None = None,
    verbose: bool | None = None,
) -> None:
    """Set the activation ranges of `q` from `data`, in one pass and in fixed memory.

    If batch normalization will give other values in training than it does now, as an untrained
    model's does, the ranges after it serve inference until the first training batch replaces them.

    Args:
        q: A quantized model, which is changed in place. Its weights and statistics stay.
        data: Whatever `model.predict` takes.
        method: "minmax" spans all values, "percentile" leaves out the rarest on each side, and
            "mse" has the least squared error. The model's outputs are never clipped.
        percentile: The share of the values, in percent, that "percentile" keeps on each side. By
            default it keeps 99.999, or more where clipping would cost more than it gains. It
            also keeps rare events: extremes that few batches have, but more than two.
        verbose: Show a progress bar. By default, only on a terminal.

    Raises:
        KqatError: If an option is not valid, or a layer gives NaN or infinite values on the data.
    """
    replay = Replay(q)
    if method not in METHODS:
        raise KqatError(f"method={method!r} is not valid. Choose from {', '.join(METHODS)}.")
    if percentile is not None and not 50 < percentile <= 100:
        raise KqatError(f"percentile={percentile!r} is not valid. Give more than 50, up to 100.")
    set_ranges(replay, tokenized(q, data), method, percentile, verbose)


def set_ranges(
    replay: Replay,
    data: Any,
    method: str = "percentile",
    percentile: float | None = None,
    verbose: bool | None = None,
    *,
    only_unseen: bool = False,
    probe: Probe | None = None,
    steepnesses: Mapping[Any, GradientProfile] | None = None,
    headroom_16_bit: float = 1.0,
    exact_kernels: bool = False,
    rare: Iterable[Batch] = (),
) -> None:
    """Set a model's activation ranges in place, as `calibrate` does, without checking the options.

    Args:
        replay: The quantized model.
        data: Whatever `model.predict` takes.
        method: One of `METHODS`.
        percentile: As for `calibrate`. None chooses it for each grid.
        verbose: Show a progress bar. None means only on a terminal.
        only_unseen: Leave alone the ranges that have seen data already.
        probe: A probe of the same model. It takes its sample of the data during this pass.
        steepnesses: By grid, how much the outputs depend on each part of its range. Unless `method`
            is "minmax", such a grid gets the range that harms the outputs least.
        headroom_16_bit: The factor on each 16-bit range but the outputs', for new data that goes
            beyond this data.
        exact_kernels: Run with unrounded kernels. That suits a model whose rounding is yet to be
            optimized, as its values will then be nearer the float model's than the nearest codes'.
        rare: Batches of rare examples. They count for the ranges, but not for a typical batch.

    Raises:
        KqatError: If a layer gives NaN or infinite values.
    """
    q, probe = replay.model, probe or Probe(replay, Sample(1))
    histograms: dict[Any, Histogram] = defaultdict(lambda: Histogram(method != "minmax"))
    stale_norms: list[LayerCall] = []

    def check_norm(call: LayerCall, signals: list[Signal]) -> None:
        if _has_stale_norm(call, signals):
            stale_norms.append(call)

    peaks: dict[Any, _Peaks] = defaultdict(_Peaks)
    first_size = 0
    size = next((x.wiring.kept_examples for x in replay.stateful_layers), feeding.BATCH_SIZE)
    batches = feeding.batches(data, replay.input_ports, "The calibration data", size)
    batches = Progress(q, verbose).bar(batches, feeding.batch_count(data))
    with replay.carrying_states(), replay.caching_weights({}):
        for batch in batches if replay.stateful_layers else probe.joined(batches):
            before = None if first_size else check_norm
            first_size = first_size or len(batch[0])
            walk = replay.walk(batch, Mode.CALIBRATING, before, exact_kernels)
            walk = probe.watching(batch, walk)
            # A joined batch counts as the batches that it was made of, to find typical extremes.
            pieces = len(batch[0]) // first_size if len(batch[0]) % first_size == 0 else 1
            for grid, extremes in _observe(walk, histograms, pieces).items():
                peaks[grid].add(extremes, len(batch[0]))
        for unusual in rare:
            _observe(replay.walk(unusual, Mode.CALIBRATING, None, exact_kernels), histograms, 1)

    # Clipping a logit or a regression's result changes the answer, however rarely it happens.
    unclipped = _output_grids(replay)
    ranges = {}
    for grid, histogram in histograms.items():
        if method == "minmax" or grid in unclipped:
            ranges[grid] = histogram.limits
        elif steepnesses and grid in steepnesses:
            ranges[grid] = histogram.least_effect_range(grid.format, steepnesses[grid])
        elif method == "mse":
            ranges[grid] = histogram.least_error_range(grid.format)
        elif percentile is None:
            paying = histogram.bounded_percentile_range(_USUAL_PERCENTILE, grid.format)
            ranges[grid] = widest(paying, peaks[grid].rare_events())
        else:
            ranges[grid] = histogram.percentile_range(percentile)
    for grid, partner in _rectified_summands(replay):
        # Below this, the sum is negative whatever its other term is, and the ReLU gives 0.
        ranges[grid] = np.maximum(ranges[grid], [-histograms[partner].limits[1], 0])
    # The first training batch replaces the ranges that follow a stale BN.
    provisional = _grids_after(stale_norms, replay)
    for grid, limits in ranges.items():
        if grid.format.bits == WIDE and grid not in unclipped:
            limits = limits * headroom_16_bit
        if not (only_unseen and grid.has_seen_data()):
            typical = peaks[grid].typical
            # Training goes on to track each batch's extremes, and keeps this ratio to them.
            kept = np.divide(limits, typical, out=np.ones(2), where=typical != 0)
            grid.set_range(limits, kept, grid in provisional)
    if not all(grid.can_restart or grid.is_pinned for grid in provisional):
        warnings.warn(
            f"The batch normalization of layer '{stale_norms[0].name}' has statistics that do not "
            "fit the calibration data, as an untrained model's do. Training will give other values "
            "than calibration saw, and frozen ranges or tfmot's quantizers will clip them. Use "
            "freeze_bn=0. Or quantize without calibration_data, and then call "
            "kqat.reestimate_bn(q, data) and kqat.calibrate(q, data).",
            stacklevel=3,
        )
    _widen_shared_grids(replay, [array[:1] for array in batch])


class _Peaks:
    """Tracks a tensor's extremes: those of a typical batch, and of the few farthest batches."""

    def __init__(self) -> None:
        self._total, self._examples = np.zeros(2), 0
        self._farthest = np.zeros((_GLITCHES + 1, 2))  # as sizes, the greatest last

    def add(self, extremes: np.ndarray, examples: int) -> None:
        """Count in `extremes`, of shape [batches, 2], for batches that have `examples` in all."""
        self._total += extremes.mean(0) * examples
        self._examples += examples
        sizes = np.vstack([self._farthest, np.abs(extremes)])
        self._farthest = np.sort(sizes, 0)[-len(self._farthest) :]

    @property
    def typical(self) -> np.ndarray:
        """The least and the greatest value of a batch, averaged over the batches."""
        return self._total / self._examples

    def rare_events(self) -> np.ndarray:
        """The range of the unusual extremes that recur. It ends at 0 on a side with none."""
        recurring, farthest = self._farthest[0], self._farthest[-1]
        is_event = recurring > _UNUSUAL * np.abs(self.typical)
        return np.where(is_event, np.minimum(farthest, _UNUSUAL * recurring), 0) * [-1, 1]


def _has_stale_norm(call: LayerCall, signals: list[Signal]) -> bool:
    """Whether the call has a BN that will give other values in training than it does now."""
    layer = call.layer
    if not isinstance(layer, QuantizedLinear) or not layer.has_live_norm(call.site_index):
        return False
    x = signals[0].values
    examples = max(_EXAMPLES_FOR_A_NORM, _VALUES_FOR_A_NORM // max(x.shape[1:].num_elements(), 1))
    sample = [signals[0]._replace(values=x[:examples]), *signals[1:]]
    rows, mean, variance = layer.batch_moments(sample, call.site_index)
    norm = layer.norm
    # The mean square about the moving mean is meaningful even for a single example.
    spreads = [variance + (mean - norm.moving_mean.numpy()) ** 2]
    if rows >= _ROWS_FOR_A_VARIANCE:
        spreads.append(variance)
    expected = norm.moving_variance.numpy() + norm.epsilon
    ratios = [np.sqrt(np.mean((spread + norm.epsilon) / expected)) for spread in spreads]
    return min(ratios) < 1 / _STALE_RATIO or max(ratios) > _STALE_RATIO


def _grids_after(sources: list[LayerCall], replay: Replay) -> set[Any]:
    """The grids of the calls `sources`, and of all the calls that depend on them."""
    reached: set[Key] = {key for call in sources for key in call.outputs}
    for call in replay.calls:
        if reached.intersection(call.inputs):
            reached.update(call.outputs)
    return {call.grid for call in replay.calls if call.outputs[0] in reached} - {None}


def _observe(
    walk: Iterable[Visit], histograms: dict[Any, Histogram], pieces: int
) -> dict[Any, np.ndarray]:
    """Add each result of a walk to its grid's histogram.

    The batch consists of `pieces` equal batches. The result has, by grid, the least and the
    greatest value of each piece, in the shape [pieces, 2].
    """
    extremes: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros((2, pieces)))
    for call, _, results in walk:
        if call.grid is not None:
            values = np.asarray(results[0].values)
            seen = histograms[call.grid].add(values)[:, None]
            if not np.isfinite(seen).all():
                raise KqatError(
                    f"Layer '{call.name}' gives NaN or infinite values on the calibration data. "
                    "Check its weights, and that the data is scaled as in training."
                )
            if pieces > 1 and values.size % pieces == 0:
                rows = values.reshape(pieces, -1)
                seen = np.stack([rows.min(1, initial=0), rows.max(1, initial=0)])
            extremes[call.grid] = widest(extremes[call.grid], seen)
    return {grid: pair.T for grid, pair in extremes.items()}


def _output_grids(replay: Replay) -> set[Any]:
    """The grids of the outputs, and those that feed a final softmax or sigmoid."""
    grids, pending = set(), set(replay.outputs)
    for call in reversed(replay.calls):
        if pending.intersection(call.outputs):
            grids.add(call.grid)
            if call.site.placement is not Placement.FREE or call.site.op == "Quantize":
                pending.update(call.reads)
    return grids


def _rectified_summands(replay: Replay) -> Iterator[tuple[Any, Any]]:
    """The grids that only a sum with a ReLU reads, each with the grid of the other term."""
    uses = Counter([*replay.outputs, *(key for call in replay.calls for key in call.inputs)])
    producers = {call.outputs[0]: call for call in replay.calls if call.grid is not None}
    for call in replay.calls:
        if (call.site.op, call.site.clamp[0]) != ("AddV2", 0) or call.site.constants:
            continue
        if len(call.inputs) == 2 and all(key in producers for key in call.inputs):
            for key, other in (call.inputs, call.inputs[::-1]):
                if uses[key] == 1 and producers[key].shared_grid is None:
                    yield producers[key].grid, producers[other].grid


def _widen_shared_grids(replay: Replay, example: list[np.ndarray]) -> None:
    """Widen each shared grid until every layer that writes to it can rescale to it."""
    is_settled = not any(call.shared_grid for call in replay.calls)
    while not is_settled:
        is_settled = True
        for call, signals, _ in replay.walk(example, Mode.DEPLOYED):
            if call.shared_grid is not None:
                request = call.layer.forward(signals, call.site_index, Mode.DEPLOYED).grid
                is_settled &= not call.shared_grid.widen_for(request)
