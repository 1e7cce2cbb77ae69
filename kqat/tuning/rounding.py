"""Optimized rounding: choosing each weight's code by its effect on the layer's output.

The layers are visited in order, each on the inputs that the already rounded layers give it:

1. A least-squares fit changes the kernel to make up for the errors in those inputs.
2. GPTQ rounds one row of the kernel at a time, and lets the other rows make up for its error.
   Below 8 bits, coordinate descent then improves the codes.
3. Bias correction moves the mean error that is left into the bias.

Users call `optimize_rounding`, and the search calls `round_kernels`. The linear algebra is in
`kqat.core.numerics.gptq`.

Sources: Frantar et al. 2022, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers" (arXiv:2210.17323). Nagel et al. 2019, "Data-Free Quantization Through Weight
Equalization and Bias Correction" (arXiv:1906.04721).
"""

import functools
import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kqat.analysis.sensitivity import Probe
from kqat.convert.tasks import tokenized
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch, Sample
from kqat.core.numerics.gptq import error_costs, improve_by_descent, round_with_feedback, solve
from kqat.layers import LayerCall, Mode, QuantizedLinear, Replay, Signal
from kqat.tuning.chunked import ChunkedArray, ChunkedWalk
from kqat.tuning.kernel_edits import can_shift, shift_by, store_matrix, stored_matrix
from kqat.tuning.moments import MOST_INPUTS, KernelInputs, Moments, split_groups
from kqat.tuning.progress import Progress
from kqat.tuning.threads import serial_blas

_MOST_EXAMPLES = 2**14
_HELD_VALUES = 2**26  # of the largest tensor, for all the examples that are held at once
_CHUNK_VALUES = 2**22  # and for those that go through an operator at once
_MOST_TOKENS = 2**14  # each is an example for a Dense on a sequence
_POSITIONS_AN_INPUT, _FEWEST_EXAMPLES = 16, 8  # enough for an estimate of a Gram matrix
# Training gains most from weights that lie on their codes. Exactly there, though, they would
# look pruned and clustered to a later `quantize_model`, so they keep this share of their distance.
_OFF_CENTRE = 1e-3
# A grid follows its channel's extreme weight. Just outside the range that weight gets no gradient,
# so training does not shift the grid from under codes that were chosen to cancel each other.
_WIDEST_RANGE = 0.99


def optimize_rounding(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Move the kernels and biases of `q` to the codes that best keep its unrounded outputs.

    It goes through the layers once, and needs neither labels nor gradients. Call it after
    calibration and before any training. It matters most below 8 bits. Layers that are frozen,
    transposed, called twice, tied or rounded by a custom quantizer stay as they are. A pruned
    kernel keeps its zeros, and of a clustered layer only the bias moves.

    Args:
        q: A calibrated model, which is changed in place. An error or an interrupt undoes that.
        data: Whatever `model.predict` takes: a few hundred examples. Of more than fit in memory
            together (0.25 GB for the model's largest tensor), a random sample is used.
        verbose: Show a progress bar. By default, only on a terminal.

    Raises:
        KqatError: If `q` is not calibrated, or has NaN or infinite weights.
    """
    replay = Replay(q)
    replay.check_deployable()
    sample = Sample(_MOST_EXAMPLES)
    for batch in feeding.batches(tokenized(q, data), replay.input_ports, "The data"):
        sample.add(batch)
    if len(sample) < _FEWEST_EXAMPLES:
        warnings.warn(
            f"The data has {len(sample)} example(s), too few to improve the rounding of a Dense "
            "layer on vectors, so those stay as they are. Give a few hundred.",
            stacklevel=2,
        )
    chunks = rounding_chunks(sample, Probe(replay, sample))
    progress, undo = Progress(q, verbose), compat.keep_weights(q)
    try:
        round_kernels(replay, chunks, lambda calls: progress.bar(calls, len(calls), "layer"))
    except BaseException:
        undo()
        raise


def rounding_chunks(sample: Sample, probe: Probe) -> list[Batch]:
    """As many of the sample's examples as rounding can hold in memory, in batches of one size.

    `probe` gives the sizes of the model's tensors. Only the most common shape is taken.
    """
    replay = probe.replay
    kernels = [call for call in replay.calls if call.site.op == "Linear"]
    before_last = replay.calls[: replay.calls.index(kernels[-1]) if kernels else 0]
    largest = max(
        probe.sizes[key] for key in (*replay.inputs, *(x.outputs[0] for x in before_last))
    )
    count = int(_HELD_VALUES // largest)
    for call in (x for x in kernels if _is_on_tokens(x.layer)):
        tokens = probe.sizes[call.outputs[0]] / call.layer.kernel_shape[-1]
        count = min(count, max(int(_MOST_TOKENS // max(tokens, 1)), _FEWEST_EXAMPLES))
    batch = next(sample.batches(max(count, 1)))
    count = len(batch[0])
    size = max(count // math.ceil(count * largest / _CHUNK_VALUES), 1)
    return [[x[end - size : end] for x in batch] for end in range(size, count + 1, size)]


def count_examples(chunks: Sequence[Batch]) -> int:
    """How many examples there are in all the batches."""
    return sum(len(chunk[0]) for chunk in chunks)


@serial_blas()
def round_kernels(
    replay: Replay,
    chunks: Sequence[Batch],
    progress: Callable[[list[LayerCall]], Iterable[LayerCall]],
    frozen_too: bool = False,
) -> None:
    """Optimize a model's rounding in place.

    Args:
        replay: A calibrated model.
        chunks: The examples to fit to, from `rounding_chunks`.
        progress: Wraps the list of the calls to round, to show a bar.
        frozen_too: Also change the layers that are not trainable.
    """
    calls = Counter(call.layer for call in replay.calls)
    due = [x for x in replay.calls if calls[x.layer] == 1 and _can_refit(x.layer, frozen_too)]
    rounded = ChunkedWalk(replay, chunks, Mode.DEPLOYED, due)
    # Only a fit to the unrounded outputs and the correction of a bias need a second, exact walk.
    is_exact = any(can_shift(call.layer) or not _is_on_tokens(call.layer) for call in due)
    exact = ChunkedWalk(replay, chunks, Mode.FLOAT, due) if is_exact else None
    undo = redo = lambda: None
    for call in progress(due):
        signals, x = rounded.advance()
        undo()  # the exact walk has yet to run the layer that was rounded last
        exact_input = exact.advance()[1] if exact else None
        redo()
        undo = compat.keep_weights(call.layer)
        _refit(call.layer, signals, x, exact_input)
        redo = compat.keep_weights(call.layer)
        del signals, x, exact_input  # or the walks could not release them


def _is_on_tokens(layer: QuantizedLinear) -> bool:
    return layer.linear.kind == "dense" and len(layer.sites[0].shape) > 2


def _can_refit(layer: Any, frozen_too: bool) -> bool:
    """Whether the layer stores a kernel of a kind that can be rounded anew, and may change it."""
    if not isinstance(layer, QuantizedLinear) or layer.custom or layer.stored_kernel is None:
        return False
    is_trainable = any(layer.stored_kernel is variable for variable in layer.trainable_weights)
    return layer.linear.kind in ("conv", "depthwise", "dense") and (frozen_too or is_trainable)


def can_move_weights(layer: QuantizedLinear) -> bool:
    """Whether the search's rounding lets this layer's weights make up for each other's errors."""
    return _can_refit(layer, True) and len(layer.sites) == 1 and layer.structure is None


def clips_weights(layer: QuantizedLinear, bits: int, positions: int) -> bool:
    """Whether a kernel's range may leave out its greatest weights.

    Those of a classifier's head make its winning score. With fewer examples than inputs, the other
    weights cannot make up for them.

    Args:
        layer: The layer with the kernel.
        bits: The kernel's width.
        positions: At how many places the kernel is applied in the data that it is fitted to.
    """
    is_head = layer.linear.kind == "dense" and len(layer.sites[0].shape) == 2
    return bits < 4 or not is_head or positions >= layer.kernel_shape[0]


def sampled_inputs(layer: QuantizedLinear, x: ChunkedArray, factors: np.ndarray) -> KernelInputs:
    """Estimate the statistics that rounding would gather from `x / factors`, the layer's input.

    Only as many examples are read as a Gram matrix needs.
    """
    _, positions, size = layer.linear.patches(x[:1], layer.kernel_shape).shape
    part = x[: max(_POSITIONS_AN_INPUT * min(size, MOST_INPUTS) // positions, _FEWEST_EXAMPLES)]
    return KernelInputs(layer, part / factors, stands_for=len(x))


def _refit(
    layer: QuantizedLinear, signals: list[Signal], x: ChunkedArray, exact_input: ChunkedArray | None
) -> None:
    """Round one layer's kernel anew and correct its bias.

    `x` is its input, and `signals` are all that it reads for some of the examples. `exact_input` is
    its unrounded input. That may be None for a Dense on tokens that has no bias.
    """
    matrix, gain = layer.folded_matrix(signals)
    inputs = KernelInputs(layer, x, None if exact_input is None else (exact_input, matrix))
    if inputs.positions < _FEWEST_EXAMPLES:  # a fit to so few would harm all other inputs
        return
    kernel = split_groups(matrix, inputs.groups)
    structure = layer.structure
    if structure is not None and structure.is_clustered:
        # Its weights cannot move one by one.
        deployed = layer.linear.as_matrix(layer.deployed_weights(signals).kernel)
        rounded = split_groups(deployed, inputs.groups)
        parts: Iterable[tuple[Moments, np.ndarray]] = ((m, rounded[:, m.rows]) for m in inputs)
    else:
        parts = _move_kernel(layer, signals, kernel, gain, inputs)
    if exact_input is None:
        deque(parts, maxlen=0)
        return
    # Bias correction: the bias takes up the mean error, this layer's and the earlier ones'.
    shift = sum(m.mean_error + m.mean @ (kernel[:, m.rows] - rounded) for m, rounded in parts)
    shift_by(layer, np.ravel(shift), gain)


def _move_kernel(
    layer: QuantizedLinear,
    signals: list[Signal],
    kernel: np.ndarray,
    gain: np.ndarray,
    inputs: KernelInputs,
) -> Iterator[tuple[Moments, np.ndarray]]:
    """Give the layer a kernel with better codes. It is stored once the iterator is exhausted.

    `kernel` is the folded one, of shape [groups, rows, outputs], and `gain` is folding's factor for
    each output channel. For each part of the rows, this yields the moments and the rounded values.
    """
    groups = inputs.groups
    # First make up for what the earlier layers' rounding did to the inputs. Attention makes the
    # errors of one sequence's tokens alike, so there that fit would only learn the examples.
    wanted = kernel
    if not _is_on_tokens(layer):
        wanted = kernel + np.concatenate([solve(m.factors, m.cross) for m in inputs], 1)

    def assign(folded: np.ndarray) -> None:
        old = stored_matrix(layer)
        store_matrix(layer, np.divide(np.concatenate(folded, -1), gain, out=old, where=gain != 0))

    is_pruned = layer.structure is not None
    start = kernel if is_pruned else wanted
    assign(start)
    may_clip = clips_weights(layer, layer.kernel_format.bits, inputs.positions)
    form, size = layer.kernel_format, layer.kernel_format.block_size or start.shape[1]
    # A block has so few weights that it matters which of them its range suits.
    costs = np.concatenate([error_costs(m.factors)[0] for m in inputs]) if form.block_size else None
    layer.fit_weight_range(signals, _WIDEST_RANGE, may_clip, costs)

    def for_each_weight(by_block: np.ndarray) -> np.ndarray:
        spread = np.repeat(by_block, size, 1) if form.block_size else by_block
        return np.broadcast_to(spread, start.shape)

    scale, low, high = (
        for_each_weight(
            split_groups(
                np.ones(len(gain), np.float32) * np.reshape(field, (start.shape[1] // size, -1)),
                groups,
            )
        )
        for field in layer.deployed_weights(signals).grid[:3]
    )
    # The grid follows the extremes of each column or block, so those keep their nearest codes.
    in_blocks = start.reshape(groups, -1, size, start.shape[2])
    least, greatest = for_each_weight(in_blocks.min(2)), for_each_weight(in_blocks.max(2))
    stays = (start == least) | (start == greatest)
    if form.symmetric:
        greatest = np.maximum(-least, greatest)
        least, stays = -greatest, np.abs(start) == greatest
    if is_pruned:
        stays |= start == 0

    lowest, highest = np.clip(least, low, high), np.clip(greatest, low, high)

    def nearest(values: np.ndarray, at: Any) -> np.ndarray:
        within = np.minimum(np.maximum(values, lowest[at]), highest[at])
        return np.floor(within / scale[at] + 0.5) * scale[at]

    def round_row(first: int, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        at = (np.arange(groups), first + rows)
        return nearest(np.where(stays[at], start[at], values), at)

    rounded = np.empty_like(wanted)
    for m in inputs:
        goal, rounder = wanted[:, m.rows], functools.partial(round_row, m.rows.start)
        if is_pruned:
            part = nearest(start[:, m.rows], np.s_[:, m.rows])
        else:
            part = round_with_feedback(goal, m.factors, rounder)
        if is_pruned or form.bits < 8:
            part = improve_by_descent(part, goal, m.gram, rounder)
        rounded[:, m.rows] = part
        yield m, part
    leaning = rounded + _OFF_CENTRE * np.clip(wanted - rounded, -scale / 2, scale / 2)
    assign(np.where(stays, start, np.clip(leaning, least, greatest)))
