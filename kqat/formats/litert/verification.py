"""The part of `kqat.verify` that is particular to `.tflite` files.

`formats/verification/verifier.py` drives the check. For it, this module exports the model again and
compares the result with the file, tensor by tensor. It also runs copies of the file whose
outputs are the inner tensors, so that each layer's results can be checked.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kqat.core import PathLike
from kqat.core.targets import LITERT, TARGETS
from kqat.formats.deployed.content import FREE, SCALE_TOLERANCE, File, Operator, Subgraph, Tensor
from kqat.formats.deployed.lowering import ExportSpec, Lowered
from kqat.formats.deployed.streaming.clips import Runs, io_tensors
from kqat.formats.litert import flatbuffer, footprint
from kqat.formats.litert.lowering import lower
from kqat.formats.litert.lowerings.fused_lstm import FUSED_LSTM
from kqat.formats.litert.operators import layer_tolerance
from kqat.formats.litert.running.interpreter import text_runner
from kqat.formats.litert.running.kernel_sets import chosen_kernels, runs_on
from kqat.formats.litert.running.text import as_whole_model
from kqat.formats.litert.signature_probes import SignatureProbes
from kqat.formats.litert.targets import RUNTIME_RULES
from kqat.formats.verification.probing import Probes, Ticks, prepend_inputs
from kqat.formats.verification.verifier import FileUnderTest, FreshExport
from kqat.layers import Replay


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
    target = TARGETS[file.target if file.target in RUNTIME_RULES else LITERT]

    def probes(lowered: Lowered) -> dict[str, Any]:
        if not lowered.decoded:
            return {name: _Probes(file, lowered, name, path) for name in names}
        pairs = itertools.product(names, lowered.decoded)
        return {f"{x}, {call}": SignatureProbes(file, lowered, call, x) for x, call in pairs}

    def expected(replay: Replay, form: ExportSpec) -> FreshExport:
        lowered, _ = lower(replay, form, target)
        by_layer: dict[str, list[Operator]] = defaultdict(list)
        for operator in lowered.file.operators():
            by_layer[operator.layer].append(operator)
        return FreshExport(
            lowered,
            probes(lowered),
            {layer: [op.kind for op in operators] for layer, operators in by_layer.items()},
            *_differences(lowered.file, file),
            tolerances={x.name: layer_tolerance(x.site.op, by_layer[x.name]) for x in replay.calls},
            fused={op.layer for op in lowered.file.main.operators if op.kind == FUSED_LSTM},
        )

    if file.decoding:
        whole = as_whole_model(file)
        return FileUnderTest(
            path, whole, lambda: text_runner(path, file, content, names[0]).runs, expected
        )
    return FileUnderTest(path, file, lambda: runs_on(names[0], path, file, content), expected)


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
            if clip := next((x for x in op.tensors if x.open_shape[1:2] == (FREE,)), None):
                steps = found[0][clip.name][-1].shape[1]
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


def _differences(expected: File, actual: File) -> tuple[dict[str, list[str]], list[str]]:
    """List how a file differs from a fresh export of the model. Tensors pair up by name.

    This finds a changed weight, scale or option exactly, even where no test input would show it.
    Float layers are skipped here. Only their results can be compared.

    Args:
        expected: The fresh export.
        actual: The file that is being verified.

    Returns:
        The differences of each layer as phrases, and those of the whole file as sentences.
    """
    # Where two subgraphs have a tensor of one name, the earlier subgraph wins.
    operators = (op for graph in reversed(actual.subgraphs) for op in graph.operators)
    by_output = {op.outputs[0].name: op for op in operators}
    found: dict[str, list[str]] = defaultdict(list)
    converted = {y for op in expected.operators() if op.in_float_layer for y in op.outputs}
    for op in expected.operators():
        twin = by_output.get(op.outputs[0].name)
        if op.in_float_layer:
            continue  # the converter's names are its own, so only the results are compared
        if twin is None or (twin.kind, len(twin.tensors)) != (op.kind, len(op.tensors)):
            found[op.layer].append(f"the file lacks its {op.kind}")
        else:
            found[op.layer] += _operator_differences(op, twin, converted)
    whole = [
        f"Input '{ours.name}': {difference}."
        for ours, theirs in zip(expected.main.inputs, actual.main.inputs, strict=False)
        for difference in _tensor_differences("its", ours, theirs)
    ]
    if [y.name for y in expected.main.outputs] != [y.name for y in actual.main.outputs]:
        whole.append("Its outputs have other names or another order than those of this model.")
    pairs = zip(expected.subgraphs[1:], actual.subgraphs[1:], strict=False)
    if any(_port_names(ours) != _port_names(theirs) for ours, theirs in pairs if _is_own(ours)):
        whole.append("One of its loops passes other values from step to step.")
    count, expected_count = len(actual.main.operators), len(expected.main.operators)
    if count != expected_count:
        whole.append(f"It has {count} operators, not {expected_count}.")
    return found, whole


def _is_own(graph: Subgraph) -> bool:
    """Whether kqat wrote a subgraph, and not the converter."""
    return not any(operator.in_float_layer for operator in graph.operators)


def _port_names(graph: Subgraph) -> list[str]:
    return [tensor.name for tensor in (*graph.inputs, *graph.outputs)]


def _operator_differences(
    ours: Operator, theirs: Operator, converted: set[Tensor]
) -> Iterator[str]:
    """How the file's operator differs in its options, constants, results or wiring.

    The names of the tensors in `converted` come from TensorFlow's converter, and may differ.
    """
    if _options(ours) != _options(theirs):
        yield f"{ours.kind} has other options"
    for a, b in zip(ours.tensors, theirs.tensors, strict=True):
        if a.data is not None:
            yield from _tensor_differences(a.name.rsplit("/", 1)[-1], a, b)
        elif a in ours.outputs:
            yield from _tensor_differences("output", a, b)
        elif a.name != b.name and a not in converted:
            yield f"reads '{b.name}', not '{a.name}'"


def _options(operator: Operator) -> dict[str, np.float32]:
    fields = vars(operator.options) if operator.options is not None else {}
    return {name: np.float32(value) for name, value in fields.items() if value is not None}


def _tensor_differences(role: str, ours: Tensor, theirs: Tensor) -> Iterator[str]:
    """How the file's tensor differs in its type, shape, grid or data. `role` begins each phrase."""

    def form(tensor: Tensor) -> tuple[object, ...]:
        scales = np.shape(tensor.scale), tensor.block_size
        return tensor.dtype, tensor.shape, scales, len(tensor.data or b"")

    if form(ours) != form(theirs):
        yield f"{role} type or shape differs"
        return
    if ours.scale is not None and theirs.scale is not None:
        is_close = np.allclose(ours.scale, theirs.scale, SCALE_TOLERANCE, 0)
        if not is_close or ours.axis != theirs.axis:
            yield f"{role} scale differs"
        if np.any(ours.zero_point != theirs.zero_point):
            yield f"{role} zero point differs"
    if ours.block_scales and theirs.block_scales:
        yield from _tensor_differences(f"{role} scale", ours.block_scales, theirs.block_scales)
    # Folding on another processor can move a float in the last place.
    tolerance = SCALE_TOLERANCE if ours.dtype == "float32" else 0
    if ours.data != theirs.data:
        values = ours.array()
        if count := np.count_nonzero(~np.isclose(values, theirs.array(), tolerance, 0)):
            yield f"{role} differs in {count:,} of {values.size:,} values"
