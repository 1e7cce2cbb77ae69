"""Choosing each weight's code by its effect on the layer's output, not by nearness."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat import compat
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import QuantizedLinear
from kqat.model import feeding
from kqat.model.replay import LayerCall, Replay
from kqat.numerics.gptq import damped, improve_by_descent, round_with_feedback
from kqat.tuning.progress import with_progress

_VALUES_AT_ONCE = 2**21
_POSITIONS_AN_INPUT, _FEWEST_EXAMPLES = 16, 8  # enough for an estimate of a Gram matrix
# Training gains most from weights that lie on their codes. Exactly there, though, they would
# look pruned and clustered to a later `quantize_model`, so they keep this share of their distance.
_OFF_CENTRE = 1e-3
# A grid follows its channel's extreme weight. Just outside the range that weight gets no gradient,
# so training does not shift the grid from under codes that were chosen to cancel each other.
_WIDEST_RANGE = 0.99
# An input that varies by less than this share of its energy cannot be trusted with a correction.
_ROUND_OFF = 1e-5


def optimize_rounding(q: compat.Model, data: Any, *, verbose: bool | None = None) -> None:
    """Move the kernels and biases of `q` to the codes that best keep its unrounded outputs.

    It goes through the layers once, and needs neither labels nor gradients. Call it after
    calibration and before any training. It matters most below 8 bits. Layers that are frozen,
    transposed, called twice, tied or rounded by a custom quantizer stay as they are. A pruned
    kernel keeps its zeros, and of a clustered layer only the bias moves.

    Args:
        q: A calibrated model, which is changed in place.
        data: Whatever `model.predict` takes: a few hundred examples, which are run as one batch.
        verbose: Show a progress bar. By default, only on a terminal.
    """
    replay = Replay(q)
    replay.check_deployable()
    batches = feeding.batches(data, feeding.model_ports(q)[0], "The data")
    inputs = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    total = len(replay.calls)
    round_for_inputs(replay, inputs, lambda walk: with_progress(walk, q, total, verbose, "layer"))


def round_for_inputs(
    replay: Replay,
    inputs: Sequence[np.ndarray],
    progress: Callable[[Iterable[Any]], Iterable[Any]],
    frozen_too: bool = False,
) -> None:
    """`optimize_rounding` on one checked batch. `progress` wraps the walk through the layers."""
    q = replay.model
    exact_walk = replay.walk(inputs, Mode.FLOAT)
    calls = Counter(call.layer for call in replay.calls)

    def refit(call: LayerCall, signals: list[Signal]) -> None:
        _, exact, _ = next(exact_walk)  # before this layer's weights change
        if calls[call.layer] == 1 and _can_refit(call.layer, frozen_too):
            _refit(call.layer, signals, exact[0].values)

    before = q.get_weights()
    try:
        for _ in progress(replay.walk(inputs, Mode.DEPLOYED, refit)):
            pass
    except BaseException:
        q.set_weights(before)
        raise


def _can_refit(layer: Any, frozen_too: bool) -> bool:
    if not isinstance(layer, QuantizedLinear) or layer.custom:
        return False
    is_plain = layer.linear.kind in ("conv", "depthwise", "dense")
    kernel = layer.stored_kernel
    may_move = frozen_too or any(kernel is variable for variable in layer.trainable_weights)
    return is_plain and kernel is not None and may_move


def can_move_weights(layer: QuantizedLinear) -> bool:
    """Whether `round_for_inputs` lets the kernel's weights make up for each other's errors."""
    return _can_refit(layer, True) and len(layer.sites) == 1 and layer.structure is None


def clips_weights(layer: QuantizedLinear, bits: int, positions: int) -> bool:
    """Whether a kernel's range may leave out its greatest weights.

    Those of a classifier's head make its winning score. With fewer examples than inputs, the
    other weights cannot make up for them.
    """
    is_head = layer.linear.kind == "dense" and len(layer.sites[0].shape) == 2
    return bits < 4 or not is_head or positions >= layer.kernel_shape[0]


def input_statistics(layer: QuantizedLinear, x: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the Gram matrix that rounding would use, estimated from a part of `x`."""
    _, positions, size = layer.linear.patches(x[:1], layer.kernel_shape).shape
    part = x[: max(_POSITIONS_AN_INPUT * size // positions, _FEWEST_EXAMPLES)]
    m = _measure(layer, part, part, layer.stored_matrix())
    return _centred(layer, m._replace(positions=positions * len(x)))


class _Moments(NamedTuple):
    """Means of the input x, of the output's `miss` that x's error causes, and of products."""

    positions: int
    x: np.ndarray
    xx: np.ndarray
    miss: np.ndarray
    x_miss: np.ndarray


def _refit(layer: QuantizedLinear, signals: list[Signal], exact_input: tf.Tensor) -> None:
    matrix, gain = layer.folded(signals)
    m = _measure(layer, signals[0].values, exact_input, matrix)
    kernel = _grouped(matrix, len(m.x))
    structure = layer.structure
    if structure is not None and structure.is_clustered:
        # Its weights cannot move one by one.
        rounded = _grouped(layer.linear.as_matrix(layer.deployed(signals).kernel), len(m.x))
    else:
        rounded = _move_kernel(layer, signals, kernel, gain, m)
    layer.shift_by((m.miss + m.x @ (kernel - rounded)).ravel(), gain)


def _move_kernel(
    layer: QuantizedLinear, signals: list[Signal], kernel: np.ndarray, gain: np.ndarray, m: _Moments
) -> np.ndarray:
    """Give the layer a kernel with better codes, and return that folded and rounded."""
    groups = len(m.x)
    mean, gram = _centred(layer, m)
    # First make up for what the earlier layers' rounding did to the inputs. Attention makes the
    # errors of one sequence's tokens alike, so there that fit would only learn the examples.
    is_on_tokens = layer.linear.kind == "dense" and signals[0].values.shape.rank > 2
    wanted = kernel
    if not is_on_tokens:
        wanted = kernel + np.linalg.solve(gram, m.x_miss - mean.mT @ m.miss)

    def assign(folded: np.ndarray) -> None:
        old = layer.stored_matrix()
        layer.store_matrix(np.divide(np.concatenate(folded, -1), gain, out=old, where=gain != 0))

    is_pruned = layer.structure is not None
    start = kernel if is_pruned else wanted
    assign(start)
    may_clip = clips_weights(layer, layer.rounder.bits, m.positions)
    layer.fit_weight_range(signals, _WIDEST_RANGE, may_clip)
    scale, low, high = (
        _grouped(np.broadcast_to(field, (1, len(gain))), groups)
        for field in layer.deployed(signals).grid[:3]
    )
    # The grid follows each column's extremes, so those keep their values and nearest codes.
    least, greatest = start.min(1, keepdims=True), start.max(1, keepdims=True)
    stays = (start == least) | (start == greatest)
    if layer.rounder.symmetric:
        greatest = np.maximum(-least, greatest)
        least, stays = -greatest, np.abs(start) == greatest
    if is_pruned:
        stays |= start == 0

    def nearest(values: np.ndarray) -> np.ndarray:
        return np.floor(np.clip(np.clip(values, least, greatest), low, high) / scale + 0.5) * scale

    def round_row(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        at = (np.arange(groups), rows)
        return nearest(np.where(stays[at], start[at], values)[:, None])[:, 0]

    if is_pruned:
        rounded = improve_by_descent(nearest(start), wanted, gram, round_row)
    else:
        rounded = round_with_feedback(wanted, gram, round_row)
        if layer.rounder.bits < 8:
            rounded = improve_by_descent(rounded, wanted, gram, round_row)
    leaning = rounded + _OFF_CENTRE * np.clip(wanted - rounded, -scale / 2, scale / 2)
    assign(np.where(stays, start, np.clip(leaning, least, greatest)))
    return rounded


def _centred(layer: QuantizedLinear, m: _Moments) -> tuple[np.ndarray, np.ndarray]:
    """The mean that a bias takes up, and the Gram matrix of the rest."""
    mean = m.x if layer.can_shift else np.zeros_like(m.x)
    round_off = _ROUND_OFF * m.xx * np.eye(m.xx.shape[-1])
    return mean, damped(m.xx - mean.mT @ mean + round_off, m.positions)


def _grouped(matrix: np.ndarray, groups: int) -> np.ndarray:
    return np.stack(np.split(matrix, groups, -1))


def _measure(layer: QuantizedLinear, x: tf.Tensor, exact: tf.Tensor, matrix: Any) -> _Moments:
    linear, shape = layer.linear, layer.kernel_shape
    size = max(_VALUES_AT_ONCE // x.shape[1:].num_elements(), 1)
    count, sums = 0, [np.zeros(())] * 4
    # The sums are in float32. About zero, a small variance would be lost in its squared mean.
    centre = tf.reduce_mean(linear.patches(x[:size], shape), 1, keepdims=True)
    for start in range(0, len(x), size):
        part = slice(start, start + size)
        rows = linear.patches(x[part], shape) - centre
        miss = linear(exact[part] - x[part], linear.as_kernel(matrix, shape))
        miss = tf.transpose(tf.reshape(miss, [rows.shape[1], len(rows), -1]), [1, 0, 2])
        terms = (
            tf.reduce_sum(rows, 1, keepdims=True),
            tf.matmul(rows, rows, transpose_a=True),
            tf.reduce_sum(miss, 1, keepdims=True),
            tf.matmul(rows, miss, transpose_a=True),
        )
        count += rows.shape[1]
        sums = [total + np.asarray(t, np.float64) for total, t in zip(sums, terms, strict=True)]
    offset, spread, mean_miss, cross = (total / count for total in sums)
    mean = offset + centre.numpy()
    squares = spread - offset.mT @ offset + mean.mT @ mean
    return _Moments(count, mean, squares, mean_miss, cross + (mean - offset).mT @ mean_miss)
