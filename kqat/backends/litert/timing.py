"""Where time lies in each tensor of a file, and which earlier frames each operator reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.backends.litert.content import Operator, Subgraph, Tensor
from kqat.backends.litert.loops import LOOP, ends_of

_ELEMENTWISE = (
    "ADD SUB MUL MAXIMUM MINIMUM PRELU SELECT SELECT_V2 RELU LEAKY_RELU HARD_SWISH ELU GELU "
    "LOGISTIC TANH QUANTIZE DEQUANTIZE CAST EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL "
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT ABS ADD_N CEIL COS DIV EXP FLOOR LOG NEG POW RELU6 ROUND "
    "RSQRT SIN SQRT SQUARE SQUARED_DIFFERENCE"
)
BROADCASTING = (*_ELEMENTWISE.split(), "CONCATENATION")
_REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY ARG_MAX ARG_MIN"
_IMAGE_ROWS, _IMAGE_CHANNELS = 1, 3
_CAUSAL = "Use padding='causal', or pad only the start."
_WHOLE_CLIP = "Export without streaming, or replace the layer."


@dataclass(frozen=True)
class Timing:
    """How a tensor of a clip comes about in a stream. A frame is one position on its axis.

    Attributes:
        axis: That of time.
        stride: How many of the input's frames pass for each of its own.
        lag: How many frames the stream gives before the clip's first. If that is negative, the
            clip begins with as many frames of zeros, which the stream does not give.
        cause: The layer that made the lag positive.
    """

    axis: int
    stride: Fraction = Fraction(1)
    lag: int = 0
    cause: str = ""


@dataclass(frozen=True)
class Reach:
    """What an operator makes of operands that are streamed.

    Attributes:
        result: The timing of its results. None if it needs its operands' whole clip.
        lag: It gets its operands with this lag, for which their earlier frames are kept.
        overhang: And with this many frames more than a call brings.
    """

    result: Timing | None
    lag: int = 0
    overhang: int = 0


class Timeline:
    """The timings in a graph for whole clips.

    Attributes:
        timings: For each tensor that changes from frame to frame.
        reaches: For each operator that reads one.
        summaries: For each tensor that stands for the whole clip, the layer that made it so.
    """

    def __init__(self, graph: Subgraph, streamed: Sequence[Tensor]) -> None:
        self.timings = {x: Timing(1) for x in streamed}
        self.reaches: dict[Operator, Reach] = {}
        self.summaries: dict[Tensor, str] = {}
        for op in graph.operators:
            self._add(op)
        for y in graph.outputs:
            if y in self.timings:
                check_no_lag(self.timings[y])

    @property
    def frames_a_call(self) -> int:
        """The fewest with which every tensor gets whole frames."""
        results = (reach.result for reach in self.reaches.values() if reach.result)
        return math.lcm(*(timing.stride.numerator for timing in results))

    def _add(self, op: Operator) -> None:
        read = {x: self.timings[x] for x in op.inputs if x is not None and x in self.timings}
        summary = next((self.summaries[x] for x in op.inputs if x in self.summaries), None)
        if read and summary is not None:
            raise Unstreamable(summary, f"needs the whole clip before '{op.layer}' can start on it")
        if read:
            if op.kind not in _RULES:
                raise Unstreamable(
                    op.layer, f"needs {op.kind}, which kqat cannot apply frame by frame"
                )
            reach = self.reaches[op] = _RULES[op.kind](op, read)
            if reach.result is not None and op.outputs[0].shape[reach.result.axis] > 1:
                self.timings.update(dict.fromkeys(op.outputs, reach.result))
                return
        if read or summary is not None:
            self.summaries.update(dict.fromkeys(op.outputs, summary or op.layer))


class Unstreamable(Exception):
    """`layer` is one of the quantized model's, and `reason` goes on from "it"."""

    def __init__(self, layer: str, reason: str, remedy: str = _WHOLE_CLIP) -> None:
        super().__init__(f"it {reason}. {remedy}")
        self.layer = layer


def check_no_lag(timing: Timing) -> None:
    if timing.lag > 0:
        raise Unstreamable(timing.cause, "needs frames from the future", _CAUSAL)


Read = dict[Tensor, Timing]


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


def _elementwise(op: Operator, read: Read) -> Reach:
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
    if op.kind in ("QUANTIZE", "DEQUANTIZE"):  # zeros stay zeros
        return Reach(latest, latest.lag)
    return _moved(latest, axis)


def _is_uniform(values: np.ndarray, axis: int) -> bool:
    return bool(np.all(values == values.take([0], axis)))


def _concatenation(op: Operator, read: Read) -> Reach:
    if any(op.options.axis % len(x.shape) == timing.axis for x, timing in read.items()):
        raise Unstreamable(op.layer, "joins clips one after another")
    return _elementwise(op, read)


def _reshape(op: Operator, read: Read) -> Reach:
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


def _transpose(op: Operator, read: Read) -> Reach:
    _, timing = _first(op, read)
    axis = op.tensors[1].array().tolist().index(timing.axis)
    return Reach(replace(timing, axis=axis), timing.lag)


def _pad(op: Operator, read: Read) -> Reach:
    _, timing = _first(op, read)
    before, after = map(int, op.tensors[1].array()[timing.axis])
    if not before and not after:
        return Reach(timing, timing.lag) if op.kind == "PAD" else _moved(timing, timing.axis)
    if after or op.kind == "MIRROR_PAD":
        raise Unstreamable(op.layer, "pads the clip's end, or with frames from the future", _CAUSAL)
    if op.kind != "PAD":
        raise Unstreamable(op.layer, "pads with another value than zero, at which a state starts")
    check_no_lag(timing)
    return Reach(replace(timing, lag=timing.lag - before), timing.lag)


def _slice(op: Operator, read: Read) -> Reach:
    (x, timing), y = _first(op, read), op.outputs[0]
    if len(x.shape) != len(y.shape) or any(limit.data is None for limit in op.tensors[1:-1]):
        raise Unstreamable(op.layer, "takes a slice that kqat cannot follow")
    first = int(op.tensors[1].array()[timing.axis])
    step = int(op.tensors[3].array()[timing.axis]) if op.kind == "STRIDED_SLICE" else 1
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


def _convolution(op: Operator, read: Read) -> Reach:
    (x, timing), options = _first(op, read), op.options
    if timing.axis == _IMAGE_CHANNELS:
        raise _mixes_frames(op)
    if timing.axis == 0:
        return _moved(timing, 0)
    side = "H" if timing.axis == _IMAGE_ROWS else "W"
    if op.kind.endswith("POOL_2D"):
        window = options.filterHeight if side == "H" else options.filterWidth
    else:
        taps = op.tensors[1].shape[timing.axis]
        window = (taps - 1) * getattr(options, f"dilation{side}Factor") + 1
    stride, steps = getattr(options, f"stride{side}"), op.outputs[0].shape[timing.axis]
    if (steps - 1) * stride + window > x.shape[timing.axis]:
        assert options.padding == schema.Padding.SAME
        raise Unstreamable(op.layer, "needs frames from the future, by its padding='same'", _CAUSAL)
    return _sliding(op, timing, window, stride)


def _enlargement(op: Operator, read: Read) -> Reach:
    """Over time it may only make frames out of one each."""
    (x, timing), y = _first(op, read, 2 if op.kind == "TRANSPOSE_CONV" else 0), op.outputs[0]
    factor, rest = divmod(y.shape[timing.axis], x.shape[timing.axis])
    if op.kind == "TRANSPOSE_CONV":
        is_apart = timing.axis == 0 or op.tensors[1].shape[timing.axis] <= factor
    else:
        is_apart = factor == 1 or (op.kind != "RESIZE_BILINEAR" and not op.options.alignCorners)
    if rest or not is_apart or timing.axis == _IMAGE_CHANNELS:
        raise Unstreamable(op.layer, "spreads each frame over its neighbours")
    lag = max(timing.lag, 0)
    return Reach(replace(timing, stride=timing.stride / factor, lag=lag * factor), lag)


def _dense(op: Operator, read: Read) -> Reach:
    x, timing = _first(op, read)
    if timing.axis == len(x.shape) - 1:
        return Reach(None)
    return _moved(timing, timing.axis if op.options.keepNumDims else 0)


def _on_last_axis(op: Operator, read: Read) -> Reach:
    x, timing = _first(op, read)
    if timing.axis == len(x.shape) - 1:
        raise _mixes_frames(op)
    return _moved(timing, timing.axis)


def _product(op: Operator, read: Read) -> Reach:
    if all(timing.axis < len(x.shape) - 2 for x, timing in read.items()):
        return _elementwise(op, read)
    if op.options.adjX or op.inputs[0] is op.inputs[1]:
        raise _mixes_frames(op)
    return _on_last_axis(op, read)


def _reduction(op: Operator, read: Read) -> Reach:
    x, timing = _first(op, read)
    axes = {int(axis) % len(x.shape) for axis in op.tensors[1].array().ravel()}
    if timing.axis in axes:
        return Reach(None)
    drops = len(op.outputs[0].shape) < len(x.shape)
    return _moved(timing, timing.axis - drops * sum(axis < timing.axis for axis in axes))


def _gather(op: Operator, read: Read) -> Reach:
    table, indices = op.tensors[:2]
    axis, shared = op.options.axis, op.options.batchDims
    if all(timing.axis < shared for timing in read.values()) and len(read) == 2:
        return _moved(read[table], read[table].axis)
    x, timing = _first(op, read, int(indices in read))
    if x is indices and not shared:
        return _moved(timing, timing.axis + axis)
    if timing.axis == axis or shared:
        raise _mixes_frames(op)
    return _moved(timing, timing.axis + (len(indices.shape) - 1) * (timing.axis > axis))


def _rearrangement(op: Operator, read: Read) -> Reach:
    """Of other axes than time."""
    (x, timing), y = _first(op, read), op.outputs[0]
    axis = timing.axis + len(y.shape) - len(x.shape)
    is_reversed = op.kind == "REVERSE_V2" and timing.axis in op.tensors[1].array()
    if is_reversed or y.shape[axis] != x.shape[timing.axis]:
        raise _mixes_frames(op)
    return _moved(timing, axis)


def _loop(op: Operator, read: Read) -> Reach:
    sequences = ends_of(op)[1]
    if set(read) - set(sequences) or any(t.axis != 1 or x.shape[0] > 1 for x, t in read.items()):
        raise Unstreamable(op.layer, "runs over another axis than time")
    for timing in read.values():
        check_no_lag(timing)
    return _elementwise(replace(op, inputs=list(sequences)), read)


def _for(kinds: str, rule: Callable[[Operator, Read], Reach]) -> dict:
    return dict.fromkeys(kinds.split(), rule)


_RULES: dict[str, Callable[[Operator, Read], Reach]] = {
    **_for(_ELEMENTWISE, _elementwise),
    **_for(_REDUCTIONS, _reduction),
    **_for("RESHAPE SQUEEZE EXPAND_DIMS", _reshape),
    **_for("PAD PADV2 MIRROR_PAD", _pad),
    **_for("SLICE STRIDED_SLICE", _slice),
    **_for("CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D AVERAGE_POOL_2D", _convolution),
    **_for("TRANSPOSE_CONV RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _enlargement),
    **_for("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION TOPK_V2", _on_last_axis),
    **_for("TILE BROADCAST_TO REVERSE_V2 DEPTH_TO_SPACE SPACE_TO_DEPTH", _rearrangement),
    "CONCATENATION": _concatenation,
    "TRANSPOSE": _transpose,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _product,
    "GATHER": _gather,
    LOOP: _loop,
}
