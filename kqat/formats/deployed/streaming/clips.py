"""Running a streaming file on whole clips, a call at a time.

`running.py` and `kqat.verify` use this, so that a streaming file takes the same data as its model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kqat.core import KqatError
from kqat.formats.deployed.content import File, Stream, Tensor

# A function that runs a file several times: from the inputs of each run to the outputs of each.
# An input of None stands for the previous run's output at the same place, counted from the end.
# That is how states pass from one run to the next.
Runs = Callable[[Sequence[Sequence[Any]]], list[list[np.ndarray]]]
Calls = list[list[np.ndarray]]  # the outputs of each call for one clip


def carried(inputs: Sequence[Any], earlier: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a run's inputs, with the `earlier` run's outputs in place of each None."""
    return [earlier[place] if x is None else x for place, x in enumerate(inputs, -len(inputs))]


def padded_groups(count: int, size: int) -> np.ndarray:
    """Split the indices below `count` into rows of `size`. The last index fills up the last row."""
    return np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)


def io_tensors(file: File) -> tuple[list[Tensor], list[Tensor]]:
    """Return the file's input tensors and its output tensors, without a stream's states."""
    inputs, outputs = file.main.inputs, file.main.outputs
    states = file.stream.states if file.stream else 0
    return inputs[: len(inputs) - states], outputs[: len(outputs) - states]


def initial_states(file: File) -> list[np.ndarray]:
    """Return the codes with which a stream's states start: each is at its zero point."""
    return [x.codes(np.zeros(x.shape)) for x in file.main.inputs[len(io_tensors(file)[0]) :]]


def _frame_count(stream: Stream, codes: Sequence[np.ndarray]) -> int:
    """Count the frames in the clips of `codes`, which has an array for each input of the model."""
    return codes[list(stream.inputs).index(True)].shape[1]


def run_clips(file: File, run: Runs, codes: Sequence[np.ndarray]) -> list[Calls]:
    """Run a streaming file on each clip of a batch.

    Args:
        file: The streaming file.
        run: Runs it. It may give more outputs than the file has, before the file's own.
        codes: An array for each input of the model, of shape [example, time, ...] if it has time.

    Returns:
        For each example, the outputs of each call.

    Raises:
        KqatError: If the clips' length is neither the model's own, nor a whole number of calls.
    """
    stream = file.stream
    assert stream is not None
    frames, size = _frame_count(stream, codes), file.main.inputs[stream.inputs.index(True)].shape[1]
    if not frames or (frames % size and frames != stream.clip):
        raise KqatError(
            f"The file takes {size} frames a call, and the clips have {frames}. Give a multiple."
        )
    picks = padded_groups(frames, size)
    zeros, examples = initial_states(file), len(codes[0])
    going_on = [None if index in stream.kept else x for index, x in enumerate(zeros)]
    # In a stateful model, an example goes on from the one at its place in the batch before.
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


def clip_outputs(stream: Stream, calls: Calls, codes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Assemble the model's outputs from the `calls` for one of the clips in `codes`.

    An output with an axis of time joins those of all the calls. Any other is the last call's.
    """
    outputs, frames = [], _frame_count(stream, codes)
    for index, (axis, length) in enumerate(zip(stream.outputs, stream.lengths, strict=True)):
        y = calls[-1][index] if axis is None else np.concatenate([c[index] for c in calls], axis)
        outputs.append(y.take(range(length), axis) if length and frames == stream.clip else y)
    return outputs
