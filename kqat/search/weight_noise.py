"""Predicting the noise that each format of each kernel would cause, after optimized rounding.

Optimized rounding leaves errors that cancel each other on real inputs, by very different amounts in
different layers. So each kernel is given random errors of just that shape, once, and one backward
pass says what they do to the outputs. A format's noise then follows from the size of its rounding
errors. `weight_formats.py` chooses by the result.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.backpropagation import CallGradients
from kqat.analysis.sensitivity import ErrorShare
from kqat.core.data.sampling import Batch
from kqat.core.numerics.blocks import snap_table
from kqat.core.numerics.gptq import error_after_feedback
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.row_scales import round_rows
from kqat.core.tensor_format import TensorFormat
from kqat.ir import apply
from kqat.layers import Mode, QuantizedLinear
from kqat.search.measuring import Measurements, slope_examples
from kqat.search.smoothing import Smoothing
from kqat.search.weight_formats import NARROW_TABLE_BITS, FormatOptions
from kqat.tuning.chunked import ChunkedArray, ChunkedWalk
from kqat.tuning.kernel_edits import can_shift
from kqat.tuning.moments import split_groups
from kqat.tuning.progress import Progress
from kqat.tuning.refitting import can_move_weights, clips_weights, sampled_inputs
from kqat.tuning.rounding import count_examples
from kqat.tuning.threads import serial_blas

_ROWS_FOR_AN_ERROR = 512  # enough to estimate a column's mean squared error
# The fractions of a kernel's full range that are tried as its clipped range.
_STRETCHES = np.linspace(1.0, 0.2, 17, dtype=np.float32)


@serial_blas()
def format_noise(
    options: FormatOptions,
    measured: Measurements,
    chunks: list[Batch],
    smoothings: Sequence[Smoothing],
    progress: Progress,
) -> dict[tuple[Any, TensorFormat], float]:
    """The fraction of the outputs' signal that is lost, by layer and format.

    Only the layers with more than one format are measured. `chunks` has the examples that the
    rounding will be fitted to, and `smoothings` are those that narrow kernels are likely to get.
    """
    random, layers, probe = np.random.default_rng(0), options.undecided, measured.probe
    errors, squares = {}, {}
    kernels = [x for x in probe.replay.calls if x.layer in layers and x.site.op == "Linear"]
    walk = ChunkedWalk(probe.replay, chunks, Mode.FLOAT, kernels)
    smoothed = {call.layer: x.factors for x in smoothings for call in x.readers}
    for layer in progress.stage([call.layer for call in kernels], "Sampling the kernels"):
        (signals, x), factors = walk.advance(), smoothed.get(layer, np.ones(1, np.float32))
        matrix = layer.folded_matrix(signals)[0] * factors[:, None]
        white = random.standard_normal(matrix.shape, np.float32)
        errors[layer] = _simulated_error(layer, x, factors, white)
        for form in options.formats(layer):
            clips = form.bits < NARROW and clips_weights(layer, form.bits, count_examples(chunks))
            squares[layer, form] = _mean_squared_errors(matrix, form, clips)
    # By the key of a table that is also a dynamic kernel, that kernel's layer, whose format it has.
    tied = (x for x in probe.replay.calls if x.layer in errors and x.site.is_float)
    heads = {key: x.layer for x in tied if x.layer.kernel_format.is_table for key in x.inputs[1:]}

    by_channel: dict[Any, Any] = defaultdict(float)
    tables: dict[tuple[Any, TensorFormat], ErrorShare] = defaultdict(ErrorShare)
    examples = slope_examples(probe)
    slopes = probe.slopes(measured.answers, examples)
    for count, calls in progress.stage(slopes, "Weighing the kernels"):
        for at in (x for x in calls if x.gradient is not None):
            layer = at.call.layer
            if at.call.site.table_format:
                layer = next((heads[key] for key in at.call.inputs if key in heads), layer)
            if at.call.layer in errors:
                by_channel[layer] += _channel_effects(at, *errors[layer], count) / examples
            elif layer in layers:
                for form, error in _table_errors(at, options.formats(layer)).items():
                    tables[layer, form].add(at.gradient, error, count)

    noise = {pair: damage.share for pair, damage in tables.items()}
    for (layer, form), by_column in squares.items():
        own = float(np.sum(by_channel[layer] * by_column))
        noise[layer, form] = noise.get((layer, form), 0.0) + own
    return noise


def _simulated_error(
    layer: QuantizedLinear, x: ChunkedArray, factors: np.ndarray, white: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The error that GPTQ would leave in a kernel, if each single rounding erred by `white`.

    The kernel is rounded with its input `x` divided by `factors`. The result applies to `x` itself.

    Returns:
        That error, of shape [rows, output channels] like `white`, and the mean error of each output
        channel, which bias correction would remove. The first is in float16, to save memory.
    """
    if not can_move_weights(layer):
        return (white / factors[:, None]).astype(np.float16), np.zeros(white.shape[1], np.float32)
    inputs = sampled_inputs(layer, x, factors)
    error = split_groups(white, inputs.groups)
    taken_up = np.zeros(white.shape[1], np.float32)
    for m in inputs:
        error[:, m.rows] = error_after_feedback(error[:, m.rows], m.factors)
        taken_up += (m.mean @ error[:, m.rows]).ravel() if can_shift(layer) else 0
    return (np.concatenate(error, -1) / factors[:, None]).astype(np.float16), taken_up


def _channel_effects(
    at: CallGradients, error: np.ndarray, taken_up: np.ndarray, examples: int
) -> np.ndarray:
    """For each output channel, the squared effect of a kernel's error, summed over a batch."""
    layer = at.call.layer
    x = layer.operands(at.signals, at.call.site_index)[0]
    change = layer.linear(
        x, layer.linear.as_kernel(tf.cast(tf.constant(error), tf.float32), layer.kernel_shape)
    )
    low, high = at.call.site.clamp
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    is_clamped = (at.values <= low) | (at.values >= high)
    effects = tf.where(is_clamped, 0.0, at.gradient * (change - taken_up))
    # One weight's error is the same at all positions of an example, so those add up first.
    rows = examples if effects.shape[0] == examples else 1
    sums = tf.reduce_sum(tf.reshape(effects, [rows, -1, effects.shape[-1]]), 1)
    return np.square(sums.numpy().astype(np.float64)).sum(0)


def _table_errors(at: CallGradients, forms: set[TensorFormat]) -> dict[TensorFormat, tf.Tensor]:
    """The error in an embedding's result, for each of these formats that has one worth weighing."""
    if at.call.site.is_float:
        return {form: snap_table(at.values, form) - at.values for form in forms}
    table, *rest = at.call.layer.operands(at.signals, at.call.site_index)
    error = round_rows(table, NARROW_TABLE_BITS).values - table
    error = apply(at.call.site.op, [error, *rest], at.call.site.attrs)
    return {form: error for form in forms if form.bits == NARROW_TABLE_BITS and form.per_channel}


def _mean_squared_errors(matrix: np.ndarray, form: TensorFormat, clips: bool) -> np.ndarray:
    """Each column's mean squared rounding error, on the range that rounding will choose."""
    random, size = np.random.default_rng(0), form.block_size or len(matrix)
    blocks = matrix.reshape(-1, size, matrix.shape[1])
    blocks = blocks[random.permutation(len(blocks))[: -(-_ROWS_FOR_AN_ERROR // size)]]
    steps = np.abs(blocks).max(1 if form.per_channel else None, keepdims=True) / form.highest
    units, errors = blocks[:, random.permutation(size)[:_ROWS_FOR_AN_ERROR]] / (steps + 1e-30), []
    for stretch in _STRETCHES if clips else _STRETCHES[:1]:
        rounded = np.clip(np.round(units / stretch), form.lowest, form.highest) * stretch
        errors.append(np.square(rounded - units).mean(1) * steps[:, 0] ** 2)
    return (np.min(errors, 0) if form.per_channel else min(errors, key=np.sum)).mean(0)
