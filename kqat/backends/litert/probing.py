"""What a file computes for each of the model's tensors, wherever in the file that happens.

A loop computes a tensor a step at a time, and a streaming file a call at a time. Here the pieces
are put together in the model's own shapes.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from kqat.backends.litert import flatbuffer
from kqat.backends.litert.content import File, Operator, Subgraph, Tensor
from kqat.backends.litert.footprint import steps_of
from kqat.backends.litert.kernel_sets import Runs, runs_on
from kqat.backends.litert.loops import Loop
from kqat.backends.litert.lowering import Lowered
from kqat.backends.litert.runtime import in_batches
from kqat.backends.litert.streaming import Streamed
from kqat.backends.litert.streams import model_ends, run_clips
from kqat.files import PathLike

Seen = dict[str, list[np.ndarray]]  # by name, a tensor's value for each of the file's batches
Ticks = dict[str, list[np.ndarray]]  # by name, its value at each call or step for one of them


class Probes:
    """Runs copies of a file's subgraphs whose outputs are the tensors that stand for the model's.

    `lowered` is a fresh export of the model, whose tensors pair up with the file's by name.
    """

    def __init__(self, file: File, lowered: Lowered, kernels: str, path: PathLike) -> None:
        self._file, self._lowered = file, lowered
        kept = set(lowered.file.tensors())
        # For each tensor that a merged reshape removed, one with the same values.
        self._merged = {y: x for y, x in lowered.origins.items() if y not in kept}
        self._wanted = {_form(self._root(x)) for x in self._pieces()}
        self._loops = [op for op in file.main.operators if self._is_own_loop(op)]
        self._wanted |= {_form(x) for op in self._loops for x in op.tensors}

        def opened(graph: Subgraph, carried: Sequence[Tensor]) -> tuple[list[Tensor], Runs]:
            computed = (y for op in graph.operators for y in op.outputs)
            probes = [y for y in computed if _form(y) in self._wanted and y not in carried]
            outputs = [*probes, *carried] or graph.outputs
            others = file.subgraphs[1:] if graph is file.main else []
            probed = File([dataclasses.replace(graph, outputs=outputs), *others])
            return outputs, runs_on(kernels, path, probed, flatbuffer.encode(probed))

        self._main = opened(file.main, file.main.outputs[len(model_ends(file)[1]) :])
        self._bodies = [opened(self._body(op), self._body(op).outputs) for op in self._loops]

    def _body(self, op: Operator) -> Subgraph:
        return self._file.subgraphs[op.options.bodySubgraphIndex]

    def _is_own_loop(self, op: Operator) -> bool:
        """A float layer's loop is judged by its results alone."""
        is_loop = op.kind == "WHILE" and op.options.bodySubgraphIndex < len(self._file.subgraphs)
        return is_loop and any(_form(x) in self._wanted for x in self._body(op).tensors())

    def _pieces(self) -> Iterator[Tensor]:
        lowered = self._lowered
        for x in lowered.tensors.values():
            x = self._clip_of(x)
            yield lowered.streamed[x].tensor if x in lowered.streamed else x
        for _, loop, step in lowered.loops:
            yield from (copy for x in step.values() for copy in self._copies(x, loop))

    def _root(self, x: Tensor) -> Tensor:
        return self._root(self._merged[x]) if x in self._merged else x

    def _clip_of(self, x: Tensor) -> Tensor:
        return x if x in self._lowered.streamed else self._merged.get(x, x)

    def __call__(self, codes: Sequence[np.ndarray]) -> Seen:
        batches = self._ticks(codes)
        seen: Seen = {}

        # The file does not compute them all, as within a fused kernel.
        for x in self._lowered.tensors.values():
            with suppress(KeyError):
                seen[x.name] = [self._whole(x, ticks) for ticks in batches]
        for _, loop, step in self._lowered.loops:
            for x in step.values():
                with suppress(KeyError):
                    seen[x.name] = [self._rows(x, loop, ticks) for ticks in batches]
        for x, array in zip(self._file.main.inputs, codes, strict=False):
            seen[x.name] = np.split(array, len(batches))
        return seen

    def _values(self, x: Tensor, ticks: Ticks) -> list[np.ndarray]:
        if x.data is not None:  # a start, in a loop that is written out
            return [x.array()]
        if x not in self._merged:
            return ticks[x.name]
        return [value.reshape(x.open_shape) for value in self._values(self._merged[x], ticks)]

    def _whole(self, x: Tensor, ticks: Ticks) -> np.ndarray:
        clip = self._clip_of(x)
        if (part := self._lowered.streamed.get(clip)) is None:
            return self._values(x, ticks)[-1]
        return _clip(clip, part, self._values(part.tensor, ticks)).reshape(x.shape)

    def _copies(self, x: Tensor, loop: Loop) -> list[Tensor]:
        """Of a tensor of the loop's body: one for each step that is written out."""
        x = self._lowered.origins.get(x, x)
        return [copy[x] for copy in loop.copies if x in copy] or [x]

    def _rows(self, x: Tensor, loop: Loop, ticks: Ticks) -> np.ndarray:
        """Each example's steps in turn."""
        by_tick = zip(*(self._values(copy, ticks) for copy in self._copies(x, loop)), strict=True)
        values = [value.reshape(-1, *x.shape[1:]) for tick in by_tick for value in tick]
        return np.stack(values[: loop.steps], 1).reshape(-1, *x.shape[1:])

    def _ticks(self, codes: Sequence[np.ndarray]) -> list[Ticks]:
        file, (probes, run) = self._file, self._main

        def recording(runs: Sequence[Sequence]) -> list[list[np.ndarray]]:
            return _with_inputs(runs, run(runs))

        if file.stream is None:
            batches = [[outputs] for outputs in recording(in_batches(file, codes))]
        else:
            batches = run_clips(file, recording, codes)
        found = [_by_name([*file.main.inputs, *probes], calls) for calls in batches]
        for op, (probes, run) in zip(self._loops, self._bodies, strict=True):
            steps, runs = steps_of(file, op), list[Sequence]()
            for ticks in found:
                first = [x.array() if x.data else ticks[x.name][-1] for x in op.inputs if x]
                runs += [first, *[[None] * len(first)] * (steps - 1)]
            results = _with_inputs(runs, run(runs))
            for index, ticks in enumerate(found):
                own = results[index * steps : (index + 1) * steps]
                ticks.update(_by_name([*self._body(op).inputs, *probes], own))
        return found


def _form(x: Tensor) -> tuple:
    return x.name, x.shape, x.dtype


def _with_inputs(runs: Sequence[Sequence], results: list[list[np.ndarray]]) -> list[list]:
    """For each run, what it read and then what it gave."""
    both = []
    for inputs, earlier, outputs in zip(runs, [[], *results], results, strict=False):
        places = enumerate(inputs, -len(inputs))
        both.append([*(earlier[place] if x is None else x for place, x in places), *outputs])
    return both


def _by_name(tensors: Sequence[Tensor], runs: Sequence[Sequence[np.ndarray]]) -> Ticks:
    return {x.name: [run[index] for run in runs] for index, x in enumerate(tensors)}


def _clip(x: Tensor, part: Streamed, values: Sequence[np.ndarray]) -> np.ndarray:
    axis, lag = part.timing.axis, part.timing.lag
    stream = np.moveaxis(np.concatenate(values, axis), axis, 0)
    zeros = x.codes(np.zeros((max(-lag, 0), *stream.shape[1:])))
    frames = np.concatenate([zeros, stream[max(lag, 0) :]])
    if len(frames) < x.shape[axis]:
        raise KeyError(x.name)
    return np.moveaxis(frames[: x.shape[axis]], 0, axis)
