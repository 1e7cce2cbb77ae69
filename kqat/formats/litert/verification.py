"""The part of `kqat.verify` that is particular to `.tflite` files.

`formats/verification/verifier.py` drives the check. For it, this module exports the model again and
compares the result with the file, tensor by tensor (`differences.py`). It also runs copies of the
file whose outputs are the inner tensors, so that each layer's results can be checked.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kqat.core.files import PathLike
from kqat.formats.deployed.content import File, Operator, Subgraph, Tensor
from kqat.formats.deployed.lowering import ExportSpec, Lowered
from kqat.formats.deployed.streaming.clips import Runs, io_tensors
from kqat.formats.litert import flatbuffer, footprint
from kqat.formats.litert.differences import compare
from kqat.formats.litert.lowering import lower, target_of
from kqat.formats.litert.lowerings.fused_lstm import FUSED_LSTM
from kqat.formats.litert.operators import layer_tolerance
from kqat.formats.litert.running.kernel_sets import chosen_kernels, runs_on
from kqat.formats.verification.probing import Probes, Ticks, prepend_inputs
from kqat.formats.verification.verifier import FileUnderTest, FreshExport
from kqat.layers.replay import Replay


def subject(path: PathLike, kernels: Sequence[str] | None) -> FileUnderTest:
    """Open a `.tflite` file for verification.

    Args:
        path: The file.
        kernels: The names of the sets of kernels to run it on. None gives the usual ones.

    Returns:
        The file's content, a way to run it, and a way to work out what it should hold.

    Raises:
        KqatError: If the file cannot be read, or a name in `kernels` is not valid.
    """
    file, content = flatbuffer.read(path)
    names = chosen_kernels(kernels, file)

    def expected(replay: Replay, form: ExportSpec) -> FreshExport:
        lowered, _ = lower(replay, form, target_of(file))
        by_layer: dict[str, list[Operator]] = defaultdict(list)
        for operator in lowered.file.operators():
            by_layer[operator.layer].append(operator)
        return FreshExport(
            lowered,
            {name: _Probes(file, lowered, name, path) for name in names},
            {layer: [op.kind for op in operators] for layer, operators in by_layer.items()},
            *compare(lowered.file, file),
            tolerances={x.name: layer_tolerance(x.site.op, by_layer[x.name]) for x in replay.calls},
            fused={op.layer for op in lowered.file.main.operators if op.kind == FUSED_LSTM},
        )

    # LiteRT loads it on first use, so that a file from another model is first refused for that.
    load = functools.cache(lambda: runs_on(names[0], path, file, content))
    return FileUnderTest(path, file, lambda runs: load()(runs), expected)


class _Probes(Probes):
    """Runs copies of a file's subgraphs, whose outputs are the tensors that `verify` checks.

    LiteRT does not show the tensors inside a WHILE. So each loop's body runs as a file of its own,
    one step at a time, from the values that the main graph gave the loop.
    """

    def __init__(self, file: File, lowered: Lowered, kernels: str, path: PathLike) -> None:
        super().__init__(file, lowered)
        self._wanted = set(map(_form, self._computed))
        self._loops = [op for op in file.main.operators if self._is_own_loop(op)]
        self._wanted |= {_form(x) for op in self._loops for x in op.tensors}

        def probe(graph: Subgraph, carried: Sequence[Tensor]) -> tuple[list[Tensor], Runs]:
            computed = (y for op in graph.operators for y in op.outputs)
            probes = [y for y in computed if _form(y) in self._wanted and y not in carried]
            outputs = [*probes, *carried] or graph.outputs
            others = file.subgraphs[1:] if graph is file.main else []
            probed = File([dataclasses.replace(graph, outputs=outputs), *others])
            return outputs, runs_on(kernels, path, probed, flatbuffer.encode(probed))

        self._main = probe(file.main, file.main.outputs[len(io_tensors(file)[1]) :])
        self._bodies = [probe(self._body(op), self._body(op).outputs) for op in self._loops]

    def _body(self, op: Operator) -> Subgraph:
        return self._file.subgraphs[op.options.bodySubgraphIndex]

    def _is_own_loop(self, op: Operator) -> bool:
        """Whether it is a WHILE that kqat wrote. A float layer's is judged by its results alone."""
        is_loop = op.kind == "WHILE" and op.options.bodySubgraphIndex < len(self._file.subgraphs)
        return is_loop and any(_form(x) in self._wanted for x in self._body(op).tensors())

    def _ticks(self, codes: Sequence[np.ndarray]) -> list[Ticks]:
        file, (probes, run) = self._file, self._main
        batches = self._calls(run, codes)
        found = [_by_name([*file.main.inputs, *probes], calls) for calls in batches]
        for op, (probes, run) in zip(self._loops, self._bodies, strict=True):
            steps, runs = footprint.steps_of(file, op), list[Sequence]()
            for ticks in found:
                first = [x.array() if x.data else ticks[x.name][-1] for x in op.inputs if x]
                runs += [first, *[[None] * len(first)] * (steps - 1)]
            results = prepend_inputs(runs, run(runs))
            for index, ticks in enumerate(found):
                own = results[index * steps : (index + 1) * steps]
                ticks.update(_by_name([*self._body(op).inputs, *probes], own))
        return found


def _form(x: Tensor) -> tuple:
    """What a tensor of the file must share with one of the fresh export, to stand for it."""
    return x.name, x.shape, x.dtype


def _by_name(tensors: Sequence[Tensor], runs: Sequence[Sequence[np.ndarray]]) -> Ticks:
    return {x.name: [run[index] for run in runs] for index, x in enumerate(tensors)}
