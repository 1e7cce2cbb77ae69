"""What each sort of operator makes of operands that come a frame at a time.

A back end's table says which of these an operator of its own is, and reads its options.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from kqat.formats.deployed.content import Operator, Tensor, packed
from kqat.formats.deployed.loops import ends_of
from kqat.formats.deployed.timing import CAUSAL, Reach, Read, Timing, Unstreamable, check_no_lag


def _first(op: Operator, read: Read, position: int = 0) -> tuple[Tensor, Timing]:
    """The operand that holds the data, which must be the only one that is streamed."""
    x = op.tensors[position]
    if list(read) != [x]:
        raise _mixes_frames(op)
    return x, read[x]


def _mixes_frames(op: Operator) -> Unstreamable:
    return Unstreamable(op.layer, "needs frames from the future")


def _moved(timing: Timing, axis: int) -> Reach:
    """For an operator that treats each frame alike, and may make something of zeros."""
    lag = max(timing.lag, 0)
    return Reach(replace(timing, axis=axis, lag=lag), lag)


def elementwise(op: Operator, read: Read, keeps_zeros: bool = False) -> Reach:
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
    return Reach(latest, latest.lag) if keeps_zeros else _moved(latest, axis)


def _is_uniform(values: np.ndarray, axis: int) -> bool:
    return bool(np.all(values == values.take([0], axis)))


def concatenation(op: Operator, read: Read, axis: int) -> Reach:
    if any(axis % len(x.shape) == timing.axis for x, timing in read.items()):
        raise Unstreamable(op.layer, "joins clips one after another")
    return elementwise(op, read)


def reshape(op: Operator, read: Read) -> Reach:
    (x, timing), y = _first(op, read), op.outputs[0]
    before = math.prod(x.shape[: timing.axis])
    for axis, size in enumerate(y.shape):
        if size > 1 and math.prod(y.shape[:axis]) == before:
            ratio = Fraction(size, x.shape[timing.axis])
            lag = math.ceil(Fraction(timing.lag, ratio.denominator)) * ratio.denominator
            return Reach(Timing(axis, timing.stride / ratio, int(lag * ratio), timing.cause), lag)
    if y.shape == (1, math.prod(x.shape)):
        return Reach(None)
    raise Unstreamable(op.layer, "mixes time with other axes")


def transpose(op: Operator, read: Read, order: Sequence[int]) -> Reach:
    _, timing = _first(op, read)
    axis = list(order).index(timing.axis)
    return Reach(replace(timing, axis=axis), timing.lag)


def pad(op: Operator, read: Read, paddings: np.ndarray, fill: str) -> Reach:
    """`fill` is "zero", "value" or "mirror"."""
    _, timing = _first(op, read)
    before, after = map(int, paddings[timing.axis])
    if not before and not after:
        return Reach(timing, timing.lag) if fill == "zero" else _moved(timing, timing.axis)
    if after or fill == "mirror":
        raise Unstreamable(op.layer, "pads the clip's end, or with frames from the future", CAUSAL)
    if fill != "zero":
        raise Unstreamable(op.layer, "pads with another value than zero, at which a state starts")
    check_no_lag(timing)
    return Reach(replace(timing, lag=timing.lag - before), timing.lag)


def sliced(op: Operator, read: Read, firsts: Sequence[int], steps: Sequence[int]) -> Reach:
    _, timing = _first(op, read)
    first, step = int(firsts[timing.axis]), int(steps[timing.axis])
    if step < 0 or first < 0:
        raise _mixes_frames(op)
    shifted = replace(timing, lag=timing.lag + first, cause=timing.cause or op.layer)
    reach = _sliding(op, shifted, 1, step)
    return replace(reach, lag=reach.lag - first)


def _sliding(op: Operator, timing: Timing, window: int, stride: int) -> Reach:
    """For a window that starts at every `stride`-th frame. Each result comes as soon as it can."""
    lag = max(math.ceil((timing.lag + window - stride) / stride), 0)
    cause = (timing.cause or op.layer) if lag else ""
    return Reach(
        Timing(timing.axis, timing.stride * stride, lag, cause), lag * stride, window - stride
    )


def windowed(op: Operator, read: Read, spans: Sequence[int], strides: Sequence[int]) -> Reach:
    """A convolution or a pool, with its window on each axis between the batch and the channels."""
    x, timing = _first(op, read)
    if timing.axis > len(spans):
        raise _mixes_frames(op)
    if timing.axis == 0:
        return _moved(timing, 0)
    window, stride = spans[timing.axis - 1], strides[timing.axis - 1]
    if (op.outputs[0].shape[timing.axis] - 1) * stride + window > x.shape[timing.axis]:
        raise Unstreamable(op.layer, "needs frames from the future, by its padding='same'", CAUSAL)
    return _sliding(op, timing, window, stride)


def enlargement(op: Operator, read: Read, position: int, spreads: Sequence[float]) -> Reach:
    """Over time it may only make frames out of one each.

    `spreads` says how far a value of the operand at `position` reaches, on each axis between the
    batch and the channels. Infinity is for an interpolation, which is exact only at the same size.
    """
    (x, timing), y = _first(op, read, position), op.outputs[0]
    factor, rest = divmod(y.shape[timing.axis], x.shape[timing.axis])
    spread = [1, *spreads, 1][timing.axis]
    is_apart = spread <= factor or (math.isinf(spread) and factor == 1)
    if rest or not is_apart or timing.axis == len(x.shape) - 1:
        raise Unstreamable(op.layer, "spreads each frame over its neighbours")
    lag = max(timing.lag, 0)
    return Reach(replace(timing, stride=timing.stride / factor, lag=lag * factor), lag)


def dense(op: Operator, read: Read, keeps_rank: bool = True) -> Reach:
    x, timing = _first(op, read)
    if timing.axis == len(x.shape) - 1:
        return Reach(None)
    return _moved(timing, timing.axis if keeps_rank else 0)


def on_last_axis(op: Operator, read: Read) -> Reach:
    x, timing = _first(op, read)
    if timing.axis == len(x.shape) - 1:
        raise _mixes_frames(op)
    return _moved(timing, timing.axis)


def product(op: Operator, read: Read, turns_left: bool) -> Reach:
    if all(timing.axis < len(x.shape) - 2 for x, timing in read.items()):
        return elementwise(op, read)
    if turns_left or op.inputs[0] is op.inputs[1]:
        raise _mixes_frames(op)
    return on_last_axis(op, read)


def reduction(op: Operator, read: Read, reduced: Sequence[int]) -> Reach:
    x, timing = _first(op, read)
    axes = {int(axis) % len(x.shape) for axis in reduced}
    if timing.axis in axes:
        return Reach(None)
    drops = len(op.outputs[0].shape) < len(x.shape)
    return _moved(timing, timing.axis - drops * sum(axis < timing.axis for axis in axes))


def gather(op: Operator, read: Read, axis: int, shared: int) -> Reach:
    """The first `shared` axes of the table and of the indices pair up."""
    table, indices = op.tensors[:2]
    if all(timing.axis < shared for timing in read.values()) and len(read) == 2:
        return _moved(read[table], read[table].axis)
    x, timing = _first(op, read, int(indices in read))
    if x is indices and not shared:
        return _moved(timing, timing.axis + axis)
    if timing.axis == axis or shared:
        raise _mixes_frames(op)
    return _moved(timing, timing.axis + (len(indices.shape) - 1) * (timing.axis > axis))


def rearrangement(op: Operator, read: Read, reversed_axes: Sequence[int] = ()) -> Reach:
    """Of other axes than time."""
    (x, timing), y = _first(op, read), op.outputs[0]
    axis = timing.axis + len(y.shape) - len(x.shape)
    if timing.axis in reversed_axes or y.shape[axis] != x.shape[timing.axis]:
        raise _mixes_frames(op)
    return _moved(timing, axis)


def loop(op: Operator, read: Read) -> Reach:
    sequences = ends_of(op)[1]
    if set(read) - set(sequences) or any(t.axis != 1 or x.shape[0] > 1 for x, t in read.items()):
        raise Unstreamable(op.layer, "runs over another axis than time")
    for timing in read.values():
        check_no_lag(timing)
    return elementwise(replace(op, inputs=list(sequences)), read)


def with_frame_constants(op: Operator, axis: int) -> Operator:
    """A broadcasting operator, whose constants are the same for each frame, for a call's frames."""
    y, inputs = op.outputs[0], list(op.inputs)
    for position, x in enumerate(inputs):
        own = -1 if x is None or x.data is None else axis - len(y.shape) + len(x.shape)
        if x is not None and own >= 0 and x.shape[own] > 1:
            values = x.array().take([0] * y.shape[axis], own)
            inputs[position] = replace(x, shape=values.shape, data=packed(values, x.dtype))
    return replace(op, inputs=inputs)
