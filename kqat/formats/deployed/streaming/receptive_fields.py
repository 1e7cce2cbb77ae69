"""The receptive field in time of each sort of operator.

A back end's `TimeRules` map each of its operators to one of these functions, and read the
operator's options for it. Each function takes `op`, an operator of the graph for whole clips, and
`read`, the timing of each of its streamed operands. It returns the operator's receptive field, or
raises `Unstreamable` if the operator cannot work a frame at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.deployed.loops import loop_operands
from kqat.formats.deployed.streaming.timing import CAUSAL, ReceptiveField, Timing, Unstreamable

Timings = dict[Tensor, Timing]  # an operator's streamed operands, with their timings


def _data_operand(op: Operator, read: Timings, position: int = 0) -> tuple[Tensor, Timing]:
    """Return the operand that holds the data, and its timing. No other may be streamed."""
    x = op.tensors[position]
    if list(read) != [x]:
        raise _mixes_frames(op)
    return x, read[x]


def _mixes_frames(op: Operator) -> Unstreamable:
    return Unstreamable(op.layer, "needs frames from the future")


def _per_frame(timing: Timing, axis: int) -> ReceptiveField:
    """Make the field of an operator that treats each frame on its own, with time then on `axis`.

    It may turn zeros into something else. So the zeros that a negative lag implies must really be
    fed to it, and its lag is at least 0.
    """
    lag = max(timing.lag, 0)
    return ReceptiveField(replace(timing, axis=axis, lag=lag), lag)


def elementwise(op: Operator, read: Timings, keeps_zeros: bool = False) -> ReceptiveField:
    """Find the field of an operator that broadcasts its operands, and works value by value.

    Operands that are not streamed must be the same for every frame. `keeps_zeros` says that zeros
    stay zeros, so that padding before the operator can wait for a later one.
    """
    rank = len(op.outputs[0].shape)
    forms = {(t.axis + rank - len(x.shape), t.stride, x.shape[t.axis]) for x, t in read.items()}
    if len(forms) > 1:
        raise _mixes_frames(op)
    (axis, _, _), latest = forms.pop(), max(read.values(), key=lambda timing: timing.lag)
    for x in (x for x in op.inputs if x is not None and x not in read):
        own = axis - rank + len(x.shape)
        if own >= 0 and x.shape[own] > 1 and not (x.data and _is_uniform(x.array(), own)):
            reason = "has a value of its own for each position in the clip"
            raise Unstreamable(op.layer, reason)
    return ReceptiveField(latest, latest.lag) if keeps_zeros else _per_frame(latest, axis)


def _is_uniform(values: np.ndarray, axis: int) -> bool:
    return bool(np.all(values == values.take([0], axis)))


def concatenation(op: Operator, read: Timings, axis: int) -> ReceptiveField:
    """Find the field of a concatenation along `axis`, which must not be time."""
    if any(axis % len(x.shape) == timing.axis for x, timing in read.items()):
        raise Unstreamable(op.layer, "joins clips one after another")
    return elementwise(op, read)


def reshape(op: Operator, read: Timings) -> ReceptiveField:
    """Find the field of a reshape. It may stack or split frames, or flatten the whole clip."""
    (x, timing), y = _data_operand(op, read), op.outputs[0]
    before = math.prod(x.shape[: timing.axis])
    for axis, size in enumerate(y.shape):
        if size > 1 and math.prod(y.shape[:axis]) == before:
            ratio = Fraction(size, x.shape[timing.axis])
            lag = math.ceil(Fraction(timing.lag, ratio.denominator)) * ratio.denominator
            result = Timing(axis, timing.stride / ratio, int(lag * ratio), timing.cause)
            return ReceptiveField(result, lag)
    if y.shape == (1, math.prod(x.shape)):
        return ReceptiveField(None)
    raise Unstreamable(op.layer, "mixes time with other axes")


def transpose(op: Operator, read: Timings, order: Sequence[int]) -> ReceptiveField:
    """Find the field of a transpose, whose `order` has the operand's axis for each result axis."""
    _, timing = _data_operand(op, read)
    axis = list(order).index(timing.axis)
    return ReceptiveField(replace(timing, axis=axis), timing.lag)


def pad(op: Operator, read: Timings, paddings: np.ndarray, fill: str) -> ReceptiveField:
    """Find the field of a padding. In time, only zeros at the start are allowed.

    `paddings` has the shape [rank, 2]. `fill` is "zero", "value" or "mirror".
    """
    _, timing = _data_operand(op, read)
    before, after = map(int, paddings[timing.axis])
    if not before and not after:
        if fill == "zero":
            return ReceptiveField(timing, timing.lag)
        return _per_frame(timing, timing.axis)
    if after or fill == "mirror":
        raise Unstreamable(op.layer, "pads the clip's end, or with frames from the future", CAUSAL)
    if fill != "zero":
        raise Unstreamable(op.layer, "pads with another value than zero, at which a state starts")
    timing.check_no_lag()
    return ReceptiveField(replace(timing, lag=timing.lag - before), timing.lag)


def sliced(
    op: Operator, read: Timings, firsts: Sequence[int], steps: Sequence[int]
) -> ReceptiveField:
    """Find the field of a slice, from its first position and its step on each axis."""
    _, timing = _data_operand(op, read)
    first, step = int(firsts[timing.axis]), int(steps[timing.axis])
    if step < 0 or first < 0:
        raise _mixes_frames(op)
    shifted = replace(timing, lag=timing.lag + first, cause=timing.cause or op.layer)
    field = _sliding_window(op, shifted, 1, step)
    return replace(field, lag=field.lag - first)


def _sliding_window(op: Operator, timing: Timing, window: int, stride: int) -> ReceptiveField:
    """Make the field of a window that starts at every `stride`-th frame.

    Each result comes as soon as its last frame has.
    """
    lag = max(math.ceil((timing.lag + window - stride) / stride), 0)
    cause = (timing.cause or op.layer) if lag else ""
    result = Timing(timing.axis, timing.stride * stride, lag, cause)
    return ReceptiveField(result, lag * stride, window - stride)


def windowed(
    op: Operator, read: Timings, spans: Sequence[int], strides: Sequence[int]
) -> ReceptiveField:
    """Find the field of a convolution or a pool.

    `spans` and `strides` are those of its window, on each axis between the batch and the channels.
    A span includes the gaps of a dilation.
    """
    x, timing = _data_operand(op, read)
    if timing.axis > len(spans):
        raise _mixes_frames(op)
    if timing.axis == 0:
        return _per_frame(timing, 0)
    window, stride = spans[timing.axis - 1], strides[timing.axis - 1]
    if (op.outputs[0].shape[timing.axis] - 1) * stride + window > x.shape[timing.axis]:
        raise Unstreamable(op.layer, "needs frames from the future, by its padding='same'", CAUSAL)
    return _sliding_window(op, timing, window, stride)


def enlargement(
    op: Operator, read: Timings, position: int, spreads: Sequence[float]
) -> ReceptiveField:
    """Find the field of a resize or a transposed convolution.

    Each frame of the result must come from a single frame of the operand at `position`. `spreads`
    says how many results one value affects, on each axis between the batch and the channels.
    Infinity stands for an interpolation, which can stream only if the length stays the same.
    """
    (x, timing), y = _data_operand(op, read, position), op.outputs[0]
    factor, rest = divmod(y.shape[timing.axis], x.shape[timing.axis])
    spread = [1, *spreads, 1][timing.axis]
    is_apart = spread <= factor or (math.isinf(spread) and factor == 1)
    if rest or not is_apart or timing.axis == len(x.shape) - 1:
        raise Unstreamable(op.layer, "spreads each frame over its neighbours")
    lag = max(timing.lag, 0)
    return ReceptiveField(replace(timing, stride=timing.stride / factor, lag=lag * factor), lag)


def dense(op: Operator, read: Timings, keeps_rank: bool = True) -> ReceptiveField:
    """Find the field of a Dense layer. Without `keeps_rank`, it flattens the leading axes."""
    x, timing = _data_operand(op, read)
    if timing.axis == len(x.shape) - 1:
        return ReceptiveField(None)
    return _per_frame(timing, timing.axis if keeps_rank else 0)


def on_last_axis(op: Operator, read: Timings) -> ReceptiveField:
    """Find the field of an operator that mixes the values on the last axis, such as a softmax."""
    x, timing = _data_operand(op, read)
    if timing.axis == len(x.shape) - 1:
        raise _mixes_frames(op)
    return _per_frame(timing, timing.axis)


def product(op: Operator, read: Timings, turns_left: bool) -> ReceptiveField:
    """Find the field of a batched matrix product. `turns_left` transposes its first operand."""
    if all(timing.axis < len(x.shape) - 2 for x, timing in read.items()):
        return elementwise(op, read)
    if turns_left or op.inputs[0] is op.inputs[1]:
        raise _mixes_frames(op)
    return on_last_axis(op, read)


def reduction(op: Operator, read: Timings, reduced: Sequence[int]) -> ReceptiveField:
    """Find the field of a reduction over the axes `reduced`. Over time, it needs the whole clip."""
    x, timing = _data_operand(op, read)
    axes = {int(axis) % len(x.shape) for axis in reduced}
    if timing.axis in axes:
        return ReceptiveField(None)
    drops = len(op.outputs[0].shape) < len(x.shape)
    return _per_frame(timing, timing.axis - drops * sum(axis < timing.axis for axis in axes))


def gather(op: Operator, read: Timings, axis: int, shared: int) -> ReceptiveField:
    """Find the field of a gather along `axis`, with `shared` batch axes in table and indices."""
    table, indices = op.tensors[:2]
    if all(timing.axis < shared for timing in read.values()) and len(read) == 2:
        return _per_frame(read[table], read[table].axis)
    x, timing = _data_operand(op, read, int(indices in read))
    if x is indices and not shared:
        return _per_frame(timing, timing.axis + axis)
    if timing.axis == axis or shared:
        raise _mixes_frames(op)
    return _per_frame(timing, timing.axis + (len(indices.shape) - 1) * (timing.axis > axis))


def rearrangement(op: Operator, read: Timings, reversed_axes: Sequence[int] = ()) -> ReceptiveField:
    """Find the field of an operator that tiles, reverses or moves axes other than time."""
    (x, timing), y = _data_operand(op, read), op.outputs[0]
    axis = timing.axis + len(y.shape) - len(x.shape)
    if timing.axis in reversed_axes or y.shape[axis] != x.shape[timing.axis]:
        raise _mixes_frames(op)
    return _per_frame(timing, axis)


def loop(op: Operator, read: Timings) -> ReceptiveField:
    """Find the field of a LOOP, which must run forward over the time of a single example."""
    sequences = loop_operands(op)[1]
    if set(read) - set(sequences) or any(t.axis != 1 or x.shape[0] > 1 for x, t in read.items()):
        raise Unstreamable(op.layer, "runs over another axis than time")
    for timing in read.values():
        timing.check_no_lag()
    return elementwise(replace(op, inputs=list(sequences)), read)


def with_frame_constants(op: Operator, axis: int) -> Operator:
    """Cut the constants of a broadcasting operator down to one call's frames.

    Args:
        op: An operator whose computed tensors already hold one call's frames. Its constants are the
            same for each frame, as `elementwise` has checked.
        axis: The axis of time in its result.

    Returns:
        A copy of the operator.
    """
    y, inputs = op.outputs[0], list(op.inputs)
    for position, x in enumerate(inputs):
        own = -1 if x is None or x.data is None else axis - len(y.shape) + len(x.shape)
        if x is not None and own >= 0 and x.shape[own] > 1:
            inputs[position] = x.with_values(x.array().take([0] * y.shape[axis], own))
    return replace(op, inputs=inputs)
