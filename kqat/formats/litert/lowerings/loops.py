"""Replaces each LOOP, the format-independent form of a recurrent layer, by LiteRT's operators.

A loop becomes the fused LSTM if that computes the same. Otherwise it becomes a WHILE, or is
unrolled if the target has no WHILE or there is only one step. A short loop in float is unrolled
too, for speed. Sequences have time on axis 1.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kqat.formats.deployed.content import FREE, Operator, Subgraph, Tensor
from kqat.formats.deployed.loops import LOOP, Loop, loop_operands, slice_frames, unroll_loop
from kqat.formats.litert.lowerings.builder import UNIT_GRID, Builder
from kqat.formats.litert.lowerings.fused_lstm import as_fused_lstm

# XNNPACK runs an unrolled float loop in one partition. Each step adds some 3 kB to the file.
_MOST_UNROLLED = 128


def lower_loops(b: Builder, has_while: bool) -> None:
    """Replace the LOOPs of the main graph. `has_while` says whether the target runs WHILE."""
    main = b.file.main
    operators, main.operators = main.operators, []
    read = {*main.outputs, *(x for op in operators for x in op.inputs)}
    # For a result of which only the last frame is read: that frame.
    lasts: dict[Any, Tensor] = {}
    for op in operators:
        b.layer = op.layer
        if op.inputs[0] in lasts:
            b.reshape(lasts[op.inputs[0]], op.outputs[0])
        elif op.kind != LOOP:
            main.operators.append(op)
        else:
            _drop_results(op, [y for y in op.outputs if y not in read])
            is_first_state = op.options.lstm is not None and _gives_first_state(op.options)
            if is_first_state and as_fused_lstm(b, op):
                continue
            last_only = [y for y in op.outputs if _only_last_is_read(y, operators, main.outputs)]
            is_single = op.outputs[0].shape[1] == 1 and not op.outputs[0].signature
            is_short = op.outputs[0].shape[1] <= _MOST_UNROLLED and not op.outputs[0].signature
            is_unrolled = is_single or not has_while or (is_short and op.outputs[0].is_float)
            lower = _unrolled if is_unrolled else _as_while
            lasts.update(lower(b, op, last_only))


def _drop_results(op: Operator, unread: Sequence[Tensor]) -> None:
    """Remove these results from a LOOP, with the operators of its body that only they need."""
    loop: Loop = op.options
    pairs = zip(op.outputs, loop.body.outputs[loop.states :], strict=True)
    loop.body.outputs[loop.states :] = [frame for y, frame in pairs if y not in unread]
    op.outputs = [y for y in op.outputs if y not in unread]
    loop.body.prune()


def _gives_first_state(loop: Loop) -> bool:
    """Whether each of the loop's results is its first state, the only one a fused LSTM gives."""
    body = loop.body
    sources = {op.outputs[0]: op.inputs[0] for op in body.operators}
    return all(sources[y] is sources[body.outputs[0]] for y in body.outputs[loop.states :])


def _only_last_is_read(y: Tensor, operators: Sequence[Operator], outputs: Sequence[Tensor]) -> bool:
    """Whether every reader of the sequence `y` slices out its last frame."""

    def takes_last(op: Operator) -> bool:
        is_frame = op.kind == "SLICE" and op.outputs[0].shape == (y.shape[0], 1, y.shape[2])
        return is_frame and op.tensors[1].array()[1] == y.shape[1] - 1

    return y not in outputs and all(takes_last(op) for op in operators if y in op.inputs)


def _unrolled(b: Builder, op: Operator, last_only: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Write a copy of the loop's body for each step.

    The results in `last_only` are not joined into sequences. It returns the last frame of each.
    """
    starts, sequences = loop_operands(op)
    states = [
        start or b.codes_like(state, "start", state.codes(np.zeros(state.shape)))
        for start, state in zip(starts, op.options.body.inputs, strict=False)
    ]
    results = dict(zip(op.outputs, unroll_loop(b, op.options, states, sequences)[1], strict=True))
    for y, frames in results.items():
        if y not in last_only:
            b.joined(frames, 1, y)
    return {y: results[y][-1] for y in last_only}


def _as_while(b: Builder, op: Operator, last_only: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Write the loop as a WHILE, with a new subgraph each for its condition and its body.

    The loop's variables are the states, the input sequences, the results so far, and the time. For
    the results in `last_only`, it keeps just the newest frame, and returns the tensor of each.
    """
    loop: Loop = op.options
    (starts, sequences), step = loop_operands(op), loop.body
    states, frames = step.inputs[: loop.states], step.inputs[loop.states :]
    results = [b.resized(y, "last", {1: 1}) if y in last_only else y for y in op.outputs]
    b.sources = sequences
    # The variables' values before the first step.
    before = [
        _packed(b, start or b.zeros(b.like(state, "start")))
        for start, state in zip(starts, states, strict=True)
    ]
    before += [_packed(b, x) for x in sequences]
    before += [*(b.zeros(_variable(b, y, "start")) for y in results), b.constant("start", [0])]

    # The body picks each sequence's frame, runs one step, and appends to the results.
    kept = [_variable(b, x, "kept") if _is_packed(b, x) else x for x in states]
    clips, earlier = ([_variable(b, x, "so_far") for x in each] for each in (sequences, results))
    time = b.like(before[-1], "time")
    body = Subgraph([*kept, *clips, *earlier, time])
    with b.inside(body):
        for variable, state in zip(kept, states, strict=True):
            _unpack(b, variable, state)
        for clip, frame in zip(clips, frames, strict=True):
            picked = _variable(b, frame, "frame") if _is_packed(b, frame) else frame
            _unpack(b, b.add("GATHER", [clip, time], picked, axis=1), frame)
        body.operators += step.operators
        made = [_packed(b, y) for y in step.outputs]
        later = [_shifted(b, *pair) for pair in zip(earlier, made[loop.states :], strict=True)]
        following = b.add("ADD", [time, b.constant("tick", [1])], b.like(time, "time"))
        body.outputs = [*made[: loop.states], *clips, *later, following]

    # The condition is that the time is less than the number of frames.
    condition = Subgraph([b.like(x, "variable") for x in before])
    with b.inside(condition):
        steps = b.constant("steps", sequences[0].shape[1:2])
        if sequences[0].open_shape[1] == FREE:
            steps = b.from_shape(condition.inputs[loop.states], [1], [1], [0])
        operands = [condition.inputs[-1], steps]
        condition.outputs = [b.add("LESS", operands, b.like(time, "goes_on", dtype="bool"))]

    index = len(b.file.subgraphs)
    b.file.subgraphs += [condition, body]
    after = [b.like(x, "final") for x in (*kept, *clips)]
    finals = [_variable(b, y, "final") if _is_packed(b, y) else y for y in results]
    b.add("WHILE", before, after[0], condSubgraphIndex=index, bodySubgraphIndex=index + 1)
    b.graph.operators[-1].outputs = [*after, *finals, b.like(time, "final")]
    for final, y in zip(finals, results, strict=True):
        _unpack(b, final, y)
    return {y: last for y, last in zip(op.outputs, results, strict=True) if y in last_only}


def _is_packed(b: Builder, x: Tensor) -> bool:
    """Whether `x` must pass from step to step on the unit grid.

    OpenVINO casts a loop's variables to integers, which loses nothing only on that grid.
    """
    return b.device.has_many_runtimes and x.scale is not None


def _variable(b: Builder, x: Tensor, role: str) -> Tensor:
    """A new tensor in which a loop's variable can hold `x`."""
    return b.like(x, role, **(UNIT_GRID if _is_packed(b, x) else {}))


def _packed(b: Builder, x: Tensor) -> Tensor:
    """The codes of `x`, as a loop's variable holds them."""
    return b.on_unit_grid(x) if _is_packed(b, x) else x


def _unpack(b: Builder, variable: Tensor, output: Tensor) -> None:
    """Give `output` the codes that a loop's variable holds, unless it is that variable."""
    if variable is not output:
        b.from_unit_grid(variable, output)


def _shifted(b: Builder, frames: Tensor, newest: Tensor) -> Tensor:
    """Drop the oldest of `frames`, and append `newest`. Older runtimes cannot write in place."""
    count = frames.shape[1] - 1
    if frames.open_shape[1] == FREE:  # in this order, as no tensor may be empty
        longer = b.like(frames, "longer", shape=(frames.shape[0], count + 2, frames.shape[2]))
        return b.slice(
            b.concatenate([frames, newest], 1, longer), [0, 1, 0], b.like(frames, "shifted")
        )
    if not count:
        return newest
    return b.joined([slice_frames(b, frames, 1, 1, count), newest], 1, b.like(frames, "shifted"))
