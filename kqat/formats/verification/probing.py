"""Getting a file's values for each of the model's tensors, wherever the file computes them.

A loop computes a tensor a step at a time, and a streaming file a call at a time. Here the pieces
are put together in the model's own shapes, for `verifier.py`. Each back end subclasses `Probes`
with a way to read inner tensors out of its runtime.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.loops import Loop
from kqat.formats.deployed.lowering import Lowered
from kqat.formats.deployed.running import in_batches
from kqat.formats.deployed.streaming.clips import Calls, Runs, carried, run_clips
from kqat.formats.deployed.streaming.rewrite import Streamed

# By a tensor's name: its value for each of the file's batches, in the model's shape.
Seen = dict[str, list[np.ndarray]]
# By a tensor's name: within one batch, its value at each call of a stream or step of a loop.
Ticks = dict[str, list[np.ndarray]]


class Probes(ABC):
    """Executes a copy of a file whose outputs include the tensors that stand for the model's.

    Args:
        file: The file under test.
        lowered: A fresh export of the model, whose tensors pair up with the file's by name.
    """

    def __init__(self, file: File, lowered: Lowered) -> None:
        self._file, self._lowered = file, lowered
        kept = set(lowered.file.tensors())
        # For each tensor that a merged reshape removed, one with the same values.
        self._merged = {y: x for y, x in lowered.origins.items() if y not in kept}
        self._computed = [self._root(x) for x in self._file_tensors()]

    @abstractmethod
    def _ticks(self, codes: Sequence[np.ndarray]) -> list[Ticks]:
        """Run the file. For each of its batches, return the values that it has of `_computed`."""

    def _file_tensors(self) -> Iterator[Tensor]:
        """Yield the tensors of the fresh export that hold a piece of any of the model's."""
        lowered = self._lowered
        for x in lowered.tensors.values():
            x = self._clip_of(x)
            yield lowered.streamed[x].tensor if x in lowered.streamed else x
        for _, loop, step in lowered.loops:
            yield from (copy for x in step.values() for copy in self._copies(x, loop))

    def _root(self, x: Tensor) -> Tensor:
        """Follow merged reshapes back to the tensor that the file does compute."""
        return self._root(self._merged[x]) if x in self._merged else x

    def _clip_of(self, x: Tensor) -> Tensor:
        """Return the tensor under which `lowered.streamed` would list the values of `x`."""
        return x if x in self._lowered.streamed else self._merged.get(x, x)

    def __call__(self, codes: Sequence[np.ndarray]) -> Seen:
        """Run the file on `codes`, an array for each input, and return all the values it shows."""
        batches = self._ticks(codes)
        seen: Seen = {}

        # A KeyError means that the file does not compute the tensor, as within a fused kernel.
        for x in self._lowered.tensors.values():
            with suppress(KeyError):
                seen[x.name] = [self._whole(x, ticks) for ticks in batches]
        for name, row in self._lowered.kept_rows.items():
            if name in seen:  # the one position stands for them all
                seen[name] = [np.repeat(values, row.size, row.axis) for values in seen[name]]
        for _, loop, step in self._lowered.loops:
            for x in step.values():
                with suppress(KeyError):
                    seen[x.name] = [self._rows(x, loop, ticks) for ticks in batches]
        for x, array in zip(self._file.main.inputs, codes, strict=False):
            seen[x.name] = np.split(array, len(batches))
        return seen

    def _values(self, x: Tensor, ticks: Ticks) -> list[np.ndarray]:
        """Return the codes of a tensor at each call or step, in the tensor's own shape."""
        if x.data is not None:  # an initial state, in an unrolled loop
            return [x.array()]
        if x not in self._merged:
            return ticks[x.name]
        return [value.reshape(x.open_shape) for value in self._values(self._merged[x], ticks)]

    def _whole(self, x: Tensor, ticks: Ticks) -> np.ndarray:
        """Return a tensor outside any loop for one batch. A stream's calls are joined."""
        clip = self._clip_of(x)
        if (part := self._lowered.streamed.get(clip)) is None:
            return self._values(x, ticks)[-1]
        return _join_frames(clip, part, self._values(part.tensor, ticks)).reshape(x.shape)

    def _copies(self, x: Tensor, loop: Loop) -> list[Tensor]:
        """List each unrolled step's copy of a tensor of the loop's body, or else the tensor."""
        x = self._lowered.origins.get(x, x)
        return [copy[x] for copy in loop.copies if x in copy] or [x]

    def _rows(self, x: Tensor, loop: Loop, ticks: Ticks) -> np.ndarray:
        """Return a tensor of a loop's body as the model has it: each example's steps in turn."""
        by_tick = zip(*(self._values(copy, ticks) for copy in self._copies(x, loop)), strict=True)
        values = [value.reshape(-1, *x.shape[1:]) for tick in by_tick for value in tick]
        return np.stack(values[: loop.steps], 1).reshape(-1, *x.shape[1:])

    def _calls(self, run: Runs, codes: Sequence[np.ndarray]) -> list[Calls]:
        """Run the file. For each of its batches, list each call's inputs and then its outputs."""

        def recording(runs: Sequence[Sequence]) -> list[list[np.ndarray]]:
            return prepend_inputs(runs, run(runs))

        if self._file.stream is None:
            return [[outputs] for outputs in recording(in_batches(self._file, codes))]
        return run_clips(self._file, recording, codes)


def prepend_inputs(runs: Sequence[Sequence], results: list[list[np.ndarray]]) -> list[list]:
    """Put each run's inputs before its outputs.

    Args:
        runs: The inputs of each run, with None for a state that the previous run gave.
        results: The outputs of each run.

    Returns:
        One list of arrays for each run, with every None filled in.
    """
    triples = zip(runs, [[], *results], results, strict=False)
    return [[*carried(inputs, earlier), *outputs] for inputs, earlier, outputs in triples]


def _join_frames(x: Tensor, part: Streamed, values: Sequence[np.ndarray]) -> np.ndarray:
    """Join the frames of a stream's calls into the clip's tensor `x`, and undo their lag.

    Raises:
        KeyError: If the calls give fewer frames than the clip has.
    """
    axis, lag = part.timing.axis, part.timing.lag
    stream = np.moveaxis(np.concatenate(values, axis), axis, 0)
    zeros = x.codes(np.zeros((max(-lag, 0), *stream.shape[1:])))
    frames = np.concatenate([zeros, stream[max(lag, 0) :]])
    if len(frames) < x.shape[axis]:
        raise KeyError(x.name)
    return np.moveaxis(frames[: x.shape[axis]], 0, axis)
