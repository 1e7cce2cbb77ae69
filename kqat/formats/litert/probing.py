"""Running copies of a `.tflite` file's subgraphs, whose outputs are its inner tensors."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kqat.core.files import PathLike
from kqat.formats.deployed.content import File, Operator, Subgraph, Tensor
from kqat.formats.deployed.lowering import Lowered
from kqat.formats.deployed.probing import Probes, Ticks, with_inputs
from kqat.formats.deployed.streams import Runs, model_ends
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.footprint import steps_of
from kqat.formats.litert.kernel_sets import runs_on


class LiteProbes(Probes):
    def __init__(self, file: File, lowered: Lowered, kernels: str, path: PathLike) -> None:
        super().__init__(file, lowered)
        self._wanted = set(map(_form, self._computed))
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

    def _ticks(self, codes: Sequence[np.ndarray]) -> list[Ticks]:
        file, (probes, run) = self._file, self._main
        batches = self._calls(run, codes)
        found = [_by_name([*file.main.inputs, *probes], calls) for calls in batches]
        for op, (probes, run) in zip(self._loops, self._bodies, strict=True):
            steps, runs = steps_of(file, op), list[Sequence]()
            for ticks in found:
                first = [x.array() if x.data else ticks[x.name][-1] for x in op.inputs if x]
                runs += [first, *[[None] * len(first)] * (steps - 1)]
            results = with_inputs(runs, run(runs))
            for index, ticks in enumerate(found):
                own = results[index * steps : (index + 1) * steps]
                ticks.update(_by_name([*self._body(op).inputs, *probes], own))
        return found


def _form(x: Tensor) -> tuple:
    return x.name, x.shape, x.dtype


def _by_name(tensors: Sequence[Tensor], runs: Sequence[Sequence[np.ndarray]]) -> Ticks:
    return {x.name: [run[index] for run in runs] for index, x in enumerate(tensors)}
