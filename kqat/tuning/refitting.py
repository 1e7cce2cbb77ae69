"""Giving one layer the codes and the bias that best keep its unrounded output.

1. A least-squares fit changes the kernel to make up for the errors of earlier layers.
2. GPTQ rounds one row of the kernel at a time, and lets the other rows make up for its error.
   Below 8 bits, coordinate descent then improves the codes.
3. Bias correction moves the mean error that is left into the bias.

`rounding.py` visits the layers. The linear algebra is in `kqat.core.numerics.gptq`.

Sources: Frantar et al. 2022, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers" (arXiv:2210.17323). Nagel et al. 2019, "Data-Free Quantization Through Weight
Equalization and Bias Correction" (arXiv:1906.04721).
Li et al. 2025, "GPTAQ: Efficient Finetuning-Free Quantization for Asymmetric Calibration"
(arXiv:2504.02692).
"""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kqat.core.numerics.gptq import error_costs, improve_by_descent, round_with_feedback
from kqat.layers import QuantizedLinear, Signal
from kqat.tuning.chunked import ChunkedArray
from kqat.tuning.kernel_edits import shift_by, store_matrix, stored_matrix
from kqat.tuning.moments import MOST_INPUTS, Exact, KernelInputs, Moments, split_groups

_POSITIONS_AN_INPUT, FEWEST_EXAMPLES = 16, 8  # enough for an estimate of a Gram matrix
# Training gains most from weights that lie on their codes. Exactly there, though, they would
# look pruned and clustered to a later `quantize_model`, so they keep this share of their distance.
_OFF_CENTRE = 1e-3
# A grid follows its channel's extreme weight. Just outside the range that weight gets no gradient,
# so training does not shift the grid from under codes that were chosen to cancel each other.
_WIDEST_RANGE = 0.99


def is_on_tokens(layer: QuantizedLinear) -> bool:
    """Whether the layer is a Dense that is applied at each position of a sequence."""
    return layer.linear.kind == "dense" and len(layer.sites[0].shape) > 2


def can_refit(layer: Any, frozen_too: bool) -> bool:
    """Whether the layer stores a kernel of a kind that can be rounded anew, and may change it."""
    if not isinstance(layer, QuantizedLinear) or layer.custom or layer.stored_kernel is None:
        return False
    is_trainable = any(layer.stored_kernel is variable for variable in layer.trainable_weights)
    return layer.linear.kind in ("conv", "depthwise", "dense") and (frozen_too or is_trainable)


def can_move_weights(layer: QuantizedLinear) -> bool:
    """Whether the search's rounding lets this layer's weights make up for each other's errors."""
    return can_refit(layer, True) and len(layer.sites) == 1 and layer.structure is None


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
    part = x[: max(_POSITIONS_AN_INPUT * min(size, MOST_INPUTS) // positions, FEWEST_EXAMPLES)]
    return KernelInputs(layer, part / factors, stands_for=len(x))


def refit(
    layer: QuantizedLinear, signals: list[Signal], x: ChunkedArray, exact: Exact | None
) -> None:
    """Round one layer's kernel anew and correct its bias.

    `x` is its input, and `signals` are all that it reads for some of the examples. `exact` may be
    None for a Dense on tokens that has no bias.
    """
    matrix, gain = layer.folded_matrix(signals)
    inputs = KernelInputs(layer, x, exact)
    if inputs.positions < FEWEST_EXAMPLES:  # a fit to so few would harm all other inputs
        return
    kernel = split_groups(matrix, inputs.groups)
    structure = layer.structure
    if structure is not None and structure.is_clustered:
        # Its weights cannot move one by one.
        deployed = layer.linear.as_matrix(layer.deployed_weights(signals).kernel)
        rounded = split_groups(deployed, inputs.groups)
        parts: Iterable[tuple[Moments, np.ndarray]] = ((m, rounded[:, m.rows]) for m in inputs)
    else:
        wanted = kernel
        if exact and (exact.fits_tokens or not is_on_tokens(layer)):
            wanted = kernel + np.concatenate([m.correction() for m in inputs], 1)
        parts = _move_kernel(layer, signals, kernel, wanted, gain, inputs)
    if exact is None:
        deque(parts, maxlen=0)
        return
    # Bias correction: the bias takes up the mean error, this layer's and the earlier ones'.
    shift = sum(m.mean_error + m.mean @ (kernel[:, m.rows] - rounded) for m, rounded in parts)
    shift_by(layer, np.ravel(shift), gain)


def _move_kernel(
    layer: QuantizedLinear,
    signals: list[Signal],
    kernel: np.ndarray,
    wanted: np.ndarray,
    gain: np.ndarray,
    inputs: KernelInputs,
) -> Iterator[tuple[Moments, np.ndarray]]:
    """Give the layer a kernel with better codes. It is stored once the iterator is exhausted.

    `kernel` is the folded one, of shape [groups, rows, outputs], and `wanted` makes up for earlier
    layers' errors as well. `gain` is folding's factor for each output channel. For each part of the
    rows, this yields the moments and the rounded values.
    """
    groups = inputs.groups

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
