"""Rewriting a graph for whole clips into one that takes a few frames at each call.

`lower_model` calls this after it has lowered every layer. Each operator keeps its weights and
grids, and gets shorter tensors. The earlier frames that it reads become states, which the file
takes as further inputs and gives as further outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kqat.core import KqatError
from kqat.formats.deployed.builder import Builder
from kqat.formats.deployed.content import Operator, Stream, Tensor
from kqat.formats.deployed.loops import LOOP, Loop, loop_operands, slice_frames, unroll_loop
from kqat.formats.deployed.streaming.timing import Timeline, TimeRules, Timing, Unstreamable


class Streamed(NamedTuple):
    """The part of a clip's tensor that one call computes."""

    tensor: Tensor
    timing: Timing


def _has_time(shapes: Sequence[Sequence[int | None]]) -> list[bool]:
    """Say which inputs have time as their first axis, from their shapes without the batch axis.

    The input with the most axes does, and so does any other that begins with the same size.
    """
    deepest = max(shapes, key=len)
    if not deepest:
        raise KqatError("streaming=True needs an input with a time axis after the batch axis.")
    return [tuple(shape[:1]) == tuple(deepest[:1]) for shape in shapes]


class Streamer:
    """Rewrites a builder's main graph as a stream.

    Args:
        b: Holds the graph for whole clips, at a batch of 1.
        rules: How the back end's operators treat time.
        is_open: Whether the model takes clips of any length.

    Raises:
        Unstreamable: Here or in `rewrite`, if a layer cannot run a frame at a time.
    """

    def __init__(self, b: Builder, rules: TimeRules, is_open: bool) -> None:
        self.b, self._rules, self._is_open = b, rules, is_open
        self._is_timed = _has_time([x.shape[1:] for x in b.graph.inputs])
        timed = [x for x, is_timed in zip(b.graph.inputs, self._is_timed, strict=True) if is_timed]
        self._clip = timed[0].shape[1]
        # A model of one frame is called for each frame as it is.
        self._timeline = Timeline(b.graph, timed if self._clip > 1 else [], rules)
        self._frames = self._timeline.frames_a_call
        self._calls = math.ceil(self._clip / self._frames)
        self._streamed = {x: self._part_of(x, t) for x, t in self._timeline.timings.items()}
        self._states: list[tuple[Tensor, Tensor]] = []  # each before and after a call
        self._kept: list[int] = []  # this and the next are as in `Stream`
        self._batch = 0
        # By tensor and number of earlier frames: those frames, joined with the call's own.
        self._windows: dict[tuple[Tensor, int], Tensor] = {}

    def rewrite(self) -> dict[Tensor, Streamed]:
        """Rewrite the graph in place, and return the part of each tensor that a call computes."""
        b, graph = self.b, self.b.graph
        operators, graph.operators = graph.operators, []
        for op in operators:
            b.layer, start = op.layer, len(graph.operators)
            self._add(op)
            for added in graph.operators[start:] if op.in_float_layer else ():
                added.in_float_layer = True
        clips = graph.outputs
        graph.outputs = [self._output(y) for y in clips]
        parts = self._streamed
        graph.inputs = [parts[x].tensor if x in parts else x for x in graph.inputs]
        b.file.stream = self._describe(clips)
        self._add_ports()
        return self._streamed

    def _describe(self, outputs: Sequence[Tensor]) -> Stream:
        """Make the record that the file keeps of its stream. `outputs` are those for a clip."""
        clip = None if self._is_open else self._clip
        axes = list(map(self._time_axis, outputs))
        pairs = zip(outputs, axes, strict=True)
        lengths = [None if clip is None or axis is None else y.shape[axis] for y, axis in pairs]
        states = len(self._states)
        return Stream(states, clip, self._is_timed, axes, lengths, self._kept, self._batch)

    def _time_axis(self, y: Tensor) -> int | None:
        """Find an output's axis of time. A model of one frame has no timings, so shapes decide."""
        if y in self._streamed:
            return self._streamed[y].timing.axis
        return 1 if self._clip == 1 and len(y.shape) > 2 and y.shape[1] == 1 else None

    def _add_ports(self) -> None:
        """Append each state to the file's inputs, and its next value to the outputs."""
        b, file = self.b, self.b.file
        for index, (before, after) in enumerate(self._states):
            b.layer = before.name.rpartition("/")[0]
            before.name = b.names.claim(f"state_{index}")
            port = replace(before, name=b.names.claim(f"next_state_{index}"))
            file.main.inputs.append(before)
            file.main.outputs.append(b.reshape(after, port))
            file.input_names = [*file.input_names, before.name]
            file.output_names = [*file.output_names, port.name]

    def _count(self, timing: Timing) -> int:
        """Count the frames that each call brings of a tensor with this timing."""
        return int(self._frames / timing.stride)

    def _part_of(self, x: Tensor, timing: Timing) -> Streamed:
        shape = list(x.shape)
        shape[timing.axis] = self._count(timing)
        return Streamed(replace(x, shape=tuple(shape)), timing)

    def _output(self, y: Tensor) -> Tensor:
        """Return one call's part of an output, delayed so that it lines up with the input."""
        if y not in self._streamed:
            return y
        part, self.b.layer = self._streamed[y], y.name
        if abs(y.shape[part.timing.axis] - self._clip / part.timing.stride) >= 1:
            raise Unstreamable(y.name, "gives another number of frames than the model takes")
        if not part.timing.lag:
            return part.tensor
        delayed = self._delayed(part, 0, self._count(part.timing))
        part.tensor.name = self.b.name("early")
        return self.b.reshape(delayed, replace(delayed, name=y.name))

    def _delayed(self, part: Streamed, lag: int, count: int) -> Tensor:
        """Return `count` frames of a tensor, as if it had this lag. States hold earlier frames."""
        b, (x, timing) = self.b, part
        axis, past = timing.axis, lag - timing.lag
        if past <= 0:
            return slice_frames(b, x, axis, -past, count)
        if (x, past) not in self._windows:
            history = b.resized(x, "history", {axis: past})
            window = b.resized(x, "window", {axis: past + x.shape[axis]})
            self._windows[x, past] = b.joined([history, x], axis, window)
            self._states.append((history, slice_frames(b, window, axis, x.shape[axis], past)))
        return slice_frames(b, self._windows[x, past], axis, 0, count)

    def _whole_clip(self, part: Streamed, length: int) -> Tensor:
        """Return the `length` frames that a tensor has for the clip that ends with this call."""
        count = self._count(part.timing)
        lag = (self._calls - 1) * count
        if length + part.timing.lag > lag + count:
            raise Unstreamable(self.b.layer, "needs more frames than the clip has")
        if self._is_open and (length > 1 or lag > part.timing.lag):
            remedy = "Pass input_shape with the length of a clip."
            raise Unstreamable(self.b.layer, "reads a whole clip, whose length is open", remedy)
        return self._delayed(part, lag, length)

    def _add(self, op: Operator) -> None:
        """Add the streaming form of one operator of the graph for whole clips."""
        b, field = self.b, self._timeline.fields.get(op)
        if field is None:
            is_one_step = op.kind == LOOP and op.outputs[0].shape[1] == self._clip == 1
            if is_one_step or (op.kind == LOOP and op.options.kept_examples):
                self._add_loop(op, loop_operands(op)[1], op.outputs)
            else:
                b.graph.operators.append(op)
        elif field.result is None:
            inputs = [self._as_clip(x) for x in op.inputs]
            b.graph.operators.append(replace(op, inputs=inputs))
        elif op.outputs[0] in self._streamed:
            self._add_on_frames(op, [self._streamed[y].tensor for y in op.outputs])
        else:  # a whole clip gives just one frame of the result
            parts = [self._part_of(b.like(y, "frames"), field.result) for y in op.outputs]
            self._add_on_frames(op, [part.tensor for part in parts])
            for part, y in zip(parts, op.outputs, strict=True):
                b.reshape(self._whole_clip(part, 1), y)

    def _as_clip(self, x: Tensor | None) -> Tensor | None:
        if x is None or x not in self._streamed:
            return x
        return self._whole_clip(self._streamed[x], x.shape[self._streamed[x].timing.axis])

    def _add_on_frames(self, op: Operator, outputs: list[Tensor]) -> None:
        """Add an operator that works on one call's frames, and on the earlier ones it reads."""
        b, field = self.b, self._timeline.fields[op]
        assert field.result is not None
        axis, inputs = field.result.axis, list(op.inputs)
        for position, x in enumerate(op.inputs):
            if x is not None and x in self._streamed:
                count = self._count(self._streamed[x].timing) + field.overhang
                inputs[position] = self._delayed(self._streamed[x], field.lag, count)
        if op.kind == LOOP:
            self._add_loop(op, [x for x in inputs[op.options.states :] if x], outputs)
        elif fitted := self._rules.on_frames(replace(op, inputs=inputs, outputs=outputs), axis):
            b.graph.operators.append(fitted)
        else:
            b.reshape(inputs[0], outputs[0])  # type: ignore[arg-type]

    def _add_loop(self, op: Operator, sequences: Sequence[Tensor], outputs: list[Tensor]) -> None:
        """Unroll a LOOP over one call's frames. Its states become states of the file."""
        b, loop = self.b, op.options
        assert isinstance(loop, Loop)
        before = [b.like(state, "state") for state in loop.body.inputs[: loop.states]]
        starts, first = loop_operands(op)[0], len(self._states)
        states = self._select_initial(before, starts) if any(starts) else before
        after, results = unroll_loop(b, loop, states, sequences)
        for frames, y in zip(results, outputs, strict=True):
            b.joined(frames, 1, y)
        self._states += zip(before, after, strict=True)
        if loop.kept_examples:
            self._kept += range(first, len(self._states))
            self._batch = loop.kept_examples

    def _select_initial(
        self, states: Sequence[Tensor], starts: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Use the layer's own initial states in the first call, and the file's after that.

        A caller starts every state at zero. So one more state records whether the file has run.
        """
        b = self.b
        unit_grid = np.ones(1, "float32"), np.zeros(1, "int64")
        has_run = Tensor(b.name("has_run"), (1,), "int8", None, *unit_grid)
        following, flag = b.has_run(has_run)
        self._states.append((has_run, following))
        return [
            b.select(flag, state, start, b.like(state, "state")) if start else state
            for state, start in zip(states, starts, strict=True)
        ]
