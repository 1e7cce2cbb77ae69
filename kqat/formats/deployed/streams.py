"""Running a streaming file on whole clips."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kqat.core.errors import KqatError
from kqat.formats.deployed.content import File, Stream, Tensor

# From the inputs of each run to its outputs. An input of None is the last run's output at the same
# place, counted from the end.
Runs = Callable[[Sequence[Sequence[Any]]], list[list[np.ndarray]]]
Calls = list[list[np.ndarray]]  # the outputs of each call for one clip


def carried(inputs: Sequence[Any], earlier: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A run's inputs, with the last run's outputs in place of each None."""
    return [earlier[place] if x is None else x for place, x in enumerate(inputs, -len(inputs))]


def model_ends(file: File) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and the outputs that are no states."""
    inputs, outputs = file.main.inputs, file.main.outputs
    states = file.stream.states if file.stream else 0
    return inputs[: len(inputs) - states], outputs[: len(outputs) - states]


def first_states(file: File) -> list[np.ndarray]:
    """Each at its zero point."""
    return [x.codes(np.zeros(x.shape)) for x in file.main.inputs[len(model_ends(file)[0]) :]]


def frames_in(stream: Stream, codes: Sequence[np.ndarray]) -> int:
    return codes[list(stream.inputs).index(True)].shape[1]


def run_clips(file: File, run: Runs, codes: Sequence[np.ndarray]) -> list[Calls]:
    """`codes` has the model's inputs. `run` may give more outputs than the file, before its own."""
    stream = file.stream
    assert stream is not None
    frames, size = frames_in(stream, codes), file.main.inputs[stream.inputs.index(True)].shape[1]
    if not frames or (frames % size and frames != stream.clip):
        raise KqatError(
            f"The file takes {size} frames a call, and the clips have {frames}. Give a multiple."
        )
    picks = np.minimum(np.arange(-(-frames // size) * size), frames - 1).reshape(-1, size)
    zeros, examples = first_states(file), len(codes[0])
    going_on = [None if index in stream.kept else x for index, x in enumerate(zeros)]
    order = sorted(range(examples), key=lambda example: example % (stream.batch or examples))
    calls = []
    for example in order:
        states: Sequence = going_on if 0 < stream.batch <= example else zeros
        for pick in picks:
            pairs = zip((x[example : example + 1] for x in codes), stream.inputs, strict=True)
            calls.append([*(x[:, pick] if is_timed else x for x, is_timed in pairs), *states])
            states = [None] * len(zeros)
    results = run(calls)
    return [results[start : start + len(picks)] for start in np.argsort(order) * len(picks)]


def clip_outputs(stream: Stream, calls: Calls, frames: int) -> list[np.ndarray]:
    """The model's outputs: the calls' side by side, or the last one's answer for the clip."""
    outputs = []
    for index, (axis, length) in enumerate(zip(stream.outputs, stream.lengths, strict=True)):
        y = calls[-1][index] if axis is None else np.concatenate([c[index] for c in calls], axis)
        outputs.append(y.take(range(length), axis) if length and frames == stream.clip else y)
    return outputs
