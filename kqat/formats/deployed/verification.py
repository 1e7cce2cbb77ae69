"""The real runtime beside the trained model, a layer at a time."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.analysis.answers import Answers
from kqat.analysis.comparison import explained
from kqat.analysis.reference import Reference
from kqat.analysis.sensitivity import Probe
from kqat.analysis.untrained import SHALLOW, untrained_depth
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.core.errors import KqatError
from kqat.core.files import PathLike
from kqat.core.numerics.grid import NARROW, Grid
from kqat.core.numerics.histogram import Histogram
from kqat.formats.deployed.content import FREE, File, Tensor
from kqat.formats.deployed.loop_lowering import Cell
from kqat.formats.deployed.lowering import Form, Lowered, io_dtype_of
from kqat.formats.deployed.probing import Probes, Seen
from kqat.formats.deployed.report import LayerFindings, Report
from kqat.formats.deployed.running import outputs_by_run, ports_of
from kqat.formats.deployed.streams import Runs, model_ends
from kqat.ir.ops import Placement
from kqat.layers.base import Mode, Signal
from kqat.layers.linear import QuantizedLinear
from kqat.layers.replay import Key, LayerCall, Replay

_VALUES_AT_ONCE = 2**25
_SAMPLE_SIZE = 64
_BLAME_VALUES = 2**26
_FLOAT_TOLERANCE = 1e-3
_BEYOND_ANY_TOLERANCE = 2**16


@dataclasses.dataclass
class Expected:
    """A fresh export of the model, set against the file.

    Attributes:
        lowered: Its content.
        probes: By kernels, finds the file's values of its tensors.
        operators: By layer, the kinds of its operators.
        mismatches: By layer, where the file's numbers differ.
        file_problems: The differences that belong to no one layer.
        tolerances: By layer, the quantization steps that its kernels may be off, if more than one.
        fused: The recurrent layers that run as one kernel.
    """

    lowered: Lowered
    probes: dict[str, Probes]
    operators: dict[str, list[str]]
    mismatches: dict[str, list[str]]
    file_problems: list[str]
    tolerances: dict[str, int] = dataclasses.field(default_factory=dict)
    fused: Collection[str] = ()


class Subject(NamedTuple):
    """The file under test, how to run it, and how to export the model in its format."""

    path: PathLike
    file: File
    runs: Runs
    expected: Callable[[Replay, Form], Expected]


def verified(replay: Replay, subject: Subject, data: Any, reference: Any) -> Report:
    with compat.in_full_precision():
        verifier = _Verifier(replay, subject, reference)
        for batch in verifier.chunks(data):
            verifier.add(batch)
        return verifier.finished()


class _Verifier:
    """Gathers a report over batches of data.

    Attributes:
        file: The file under test.
        ports: The model's inputs, with the file's sizes.
        tensors: For each tensor of the model, the one that a fresh export would give it.
        in_steps: For the calls in a loop, those tensors as one step has them.
        findings: By call, the report's entries.
        whole: Runs the file as it is.
        probes: By kernels, finds the file's values of those tensors.
    """

    def __init__(self, replay: Replay, subject: Subject, reference: Any) -> None:
        self.replay, self._subject = replay, subject
        self._answers, self._data = Answers(), Probe(replay, Sample(_SAMPLE_SIZE))
        nesting = compat.ends(replay.model).inputs  # type: ignore[union-attr]
        self._reference = (
            None if reference is None else Reference(reference, nesting, len(replay.outputs))
        )
        path, self.file, self.whole = subject.path, subject.file, subject.runs
        self.ports = self._input_ports(path)
        expected = self._pair_with([port.shape[1:] for port in self.ports])
        self.findings = self._blank_findings(expected)
        unclaimed = [f"At '{layer}', {m}." for layer, ms in expected.mismatches.items() for m in ms]
        problems = [*expected.file_problems, *unclaimed]
        self.report = Report(os.fspath(path), list(self.findings.values()), problems)
        self._agreed = self._choices = 0  # the counts behind the top-1 agreement

    def _pair_with(self, shapes: Sequence[compat.Shape]) -> Expected:
        file, size = self.file, self.file.main.inputs[0].open_shape[0]
        form = Form(shapes, None if size == FREE else size, io_dtype_of(file), bool(file.stream))
        expected = self._subject.expected(self.replay, form)
        lowered, self.probes, self._shapes = expected.lowered, expected.probes, shapes
        self.tensors = lowered.tensors
        self.in_steps = {call: step for cell, _, step in lowered.loops for call in cell.calls}
        self._fused = [cell for cell, *_ in lowered.loops if cell.first.name in expected.fused]
        self._frames = {call: loop.steps for cell, loop, _ in lowered.loops for call in cell.calls}
        return expected

    def _tensor(self, call: LayerCall, key: Key) -> Tensor | None:
        return self.in_steps.get(call, self.tensors).get(key)

    def _input_ports(self, path: PathLike) -> list[feeding.Port]:
        ours, theirs = feeding.model_ports(self.replay.model), ports_of(self.file)
        for ports, others in zip(ours, theirs, strict=True):
            pairs = zip(others, ports, strict=False)
            if len(ports) != len(others) or not all(
                _may_match(t.shape[1:], p.shape[1:]) for t, p in pairs
            ):
                raise KqatError(
                    f"'{path}' was exported from another model: it has inputs or outputs of shapes "
                    f"{[t.shape for t in others]}, not {[p.shape for p in ports]}."
                )
        clip = self.file.stream.clip if self.file.stream else None
        return [
            dataclasses.replace(p, shape=(t.shape[0], *(size or clip for size in t.shape[1:])))
            for p, t in zip(ours[0], theirs[0], strict=True)
        ]

    def _blank_findings(self, expected: Expected) -> dict[LayerCall, LayerFindings]:
        findings = {}
        for call in self.replay.deployed_calls():
            operators, is_linear = (
                expected.operators.get(call.name, []),
                isinstance(call.layer, QuantizedLinear),
            )
            is_written = self._tensor(call, call.outputs[0]) or call.layer is call.loop
            if is_written and (operators or call.grid is not None):
                findings[call] = LayerFindings(
                    call.name,
                    operators,
                    weight_bits=call.layer.rounder.bits if is_linear else None,
                    allowed_steps=expected.tolerances.get(call.name, 1),
                    mismatches=expected.mismatches.pop(call.name, []),
                    histogram=Histogram() if call.grid is not None else None,
                )
        return findings

    def chunks(self, data: Any) -> Iterator[list[np.ndarray]]:
        """Batches that are small enough to hold every layer's values, and fill the file's batch."""
        first = self.file.main.inputs[0]
        results = ((self._tensor(call, call.outputs[0]), call) for call in self.findings)
        values = sum(int(np.prod(y.shape)) * self._frames.get(call, 1) for y, call in results if y)
        size = int(np.clip(_VALUES_AT_ONCE // max(values, 1), 1, 512)) * first.shape[0]
        for batch in self._data.joined(feeding.batches(data, self.ports, "The data", size)):
            for start in range(0, len(batch[0]), size):
                yield [array[start : start + size] for array in batch]

    def add(self, batch: list[np.ndarray]) -> None:
        count, size = len(batch[0]), self.file.main.inputs[0].shape[0]
        rows = np.minimum(np.arange(-(-count // size) * size), count - 1)
        batch = [array[rows] for array in batch]
        codes = list(map(Tensor.codes, self.file.main.inputs, batch))
        shapes = [array.shape[1:] for array in batch]
        if self.file.stream and shapes != self._shapes:  # it takes clips of any length
            self._pair_with(shapes)
        seen = {name: probes(codes) for name, probes in self.probes.items()}
        read: dict[LayerCall, Sequence[Signal]] = {}
        outputs, unrounded = {}, {}
        deployed = self._data.watching(batch, self.replay.walk(batch, Mode.DEPLOYED))
        walks = deployed, self.replay.walk(batch, Mode.FLOAT)
        for (call, signals, results), (_, _, exact) in zip(*walks, strict=True):
            if call.outputs[0] in self.replay.outputs:
                outputs[call.outputs[0]] = np.asarray(results[0].values)
                unrounded[call.outputs[0]] = np.asarray(exact[0].values)
            for cell in (cell for cell in self._fused if call in cell.calls):
                read[call] = signals
                for name, values in seen.items() if call is cell.first else ():
                    self._measure_fused(cell, read, name, values)
            if call in self.findings and call.layer is not call.loop:
                _measure_noise(self.findings[call], call, signals, results[0], exact[0])
                for name, values in seen.items():
                    self._measure_distance(call, signals, results[0], name, values)
        ours = [outputs[key] for key in self.replay.outputs]
        found = self._measure_outputs(ours, codes, count)
        exact_outputs = [unrounded[key] for key in self.replay.outputs]
        expected = self._reference(batch) if self._reference else exact_outputs
        expected, found = (
            [y[:count] if y.shape[:1] == rows.shape else y for y in ys] for ys in (expected, found)
        )
        self._answers.add(self._data.layouts, [x[:count] for x in batch], expected, found)

    def finished(self) -> Report:
        """The report, with what the file keeps of the answers."""
        answers, reference, data = self._answers, self._reference, self._data
        has_drifted = not answers.ok and reference is not None and reference.differs_from(data)
        self.report.answers = explained("the file", answers, data, has_drifted, _BLAME_VALUES)
        self.report.has_reference = reference is not None
        self.report.only_warns = self._may_differ_from_unrounded()
        return self.report

    def _may_differ_from_unrounded(self) -> bool:
        """Whether the user chose few bits, or the model with nothing rounded is no float model.

        An untrained network has no answers, and training fits the weights to the rounding.
        """
        calls = self.replay.deployed_calls()
        widths = [x.weight_bits for x in self.report.layers] + [x.site.table_bits for x in calls]
        widths += [call.site.format.bits for call in calls if call.site.format]
        is_narrow = min(filter(None, widths), default=NARROW) < NARROW
        has_trained = any(call.grid.has_trained() for call in calls if call.grid is not None)
        return is_narrow or has_trained or untrained_depth(self.replay) >= SHALLOW

    def _measure_fused(
        self, cell: Cell, read: dict[LayerCall, Sequence[Signal]], kernels: str, seen: Seen
    ) -> None:
        """Each step of a fused LSTM, from the file's own input and its own last output."""
        (source,), loop = cell.sequences, cell.first.layer
        x, y = self.tensors[source], self.tensors[cell.slots[loop.wiring.results[0]]]
        if x.name not in seen or y.name not in seen:
            return
        given, made = (np.concatenate(seen[tensor.name]) for tensor in (x, y))
        values = {source: tf.constant(x.real(given))}

        def signals_of(call: LayerCall) -> list[Signal]:
            pairs = zip(call.inputs, read[call], strict=True)
            return [signal._replace(values=values.get(key, signal.values)) for key, signal in pairs]

        for call in cell.lead:
            values[call.outputs[0]] = call.run(signals_of(call), Mode.DEPLOYED)[0].values
        signals = signals_of(cell.first)
        previous = loop.previous_given(signals, tf.constant(y.real(made)))
        ours = loop.run_inner([*signals, *previous], Mode.DEPLOYED)[loop.wiring.feedbacks[0]]
        self.findings[cell.first].count(kernels, _distance(y.codes(ours.values), made, y))
        self.findings[cell.first].values += made.size * (kernels == next(iter(self.probes)))

    def _measure_distance(
        self, call: LayerCall, signals: Sequence[Signal], result: Signal, kernels: str, seen: Seen
    ) -> None:
        findings, output = self.findings[call], self._tensor(call, call.outputs[0])
        if not findings.operators or output is None or output.name not in seen:
            return
        sources = [self._tensor(call, key) for key in call.inputs]
        if call.site.op == "LastStep" and sources[0] and sources[0].name not in seen:
            return  # the loop keeps no other frames, and its own steps have been measured
        pairs = zip((*sources, output), (*signals, result), strict=True)
        shapes = {t.name: signal.values.shape for t, signal in pairs if t and t.name in seen}
        for run in _runs(seen, shapes):
            theirs = [
                signal._replace(values=tf.cast(t.real(run[t.name]), signal.values.dtype))
                if t and t.name in run
                else signal
                for t, signal in zip(sources, signals, strict=True)
            ]
            ours = output.codes(call.run(theirs, Mode.DEPLOYED)[0].values)
            findings.count(kernels, _distance(ours, run[output.name], output))

    def _measure_outputs(
        self, ours: list[np.ndarray], codes: list[np.ndarray], count: int
    ) -> list[np.ndarray]:
        """Set the file's outputs against the model's, and return them."""
        found = []
        report, runs = self.report, outputs_by_run(self.file, self.whole, codes)
        report.examples += count
        tensors = model_ends(self.file)[1]
        outputs = zip(self.replay.outputs, tensors, ours, zip(*runs, strict=True), strict=True)
        for key, tensor, expected, parts in outputs:
            actual = tensor.real(np.concatenate([np.atleast_1d(part) for part in parts]))
            found.append(actual if actual.shape == expected.shape else expected)
            if actual.shape != expected.shape:
                continue  # the output is not one for each example
            expected, actual = expected[:count], actual[:count]
            difference = float(np.abs(np.float64(expected) - np.float64(actual)).max())
            scale = self.tensors[key].scale
            report.largest_difference = max(report.largest_difference, difference)
            if scale is not None:
                report.largest_difference_steps = max(
                    report.largest_difference_steps, difference / float(scale[0])
                )
            if expected.ndim > 1 and expected.shape[-1] > 1:
                self._agreed += int(np.sum(expected.argmax(-1) == actual.argmax(-1)))
                self._choices += expected[..., 0].size
                report.top1_agreement = self._agreed / self._choices
        return found


def _may_match(first: compat.Shape, second: compat.Shape) -> bool:
    sizes = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in sizes)


def _runs(seen: Seen, shapes: dict[str, tf.TensorShape]) -> list[dict[str, np.ndarray]]:
    """The named tensors a run at a time; in one piece, if that gives the model's own `shapes`."""
    joined = {name: np.concatenate(list(map(np.atleast_1d, seen[name]))) for name in shapes}
    if all(joined[name].shape == shape for name, shape in shapes.items()):
        return [joined]
    by_run = zip(*(seen[name] for name in shapes), strict=True)
    return [dict(zip(shapes, values, strict=True)) for values in by_run]


def _distance(ours: np.ndarray, theirs: np.ndarray, tensor: Tensor) -> np.ndarray:
    """In quantization steps. A float's is a small share of the largest; integers must be equal."""
    difference = np.abs(ours.astype(np.float64) - theirs.reshape(ours.shape))
    if tensor.is_float:
        unit = _FLOAT_TOLERANCE * np.abs(ours).max(initial=1e-30)
        return np.floor(np.nan_to_num(difference / unit, nan=2**31, posinf=2**31))
    return difference if tensor.scale is not None else difference * _BEYOND_ANY_TOLERANCE


def _measure_noise(
    findings: LayerFindings,
    call: LayerCall,
    signals: Sequence[Signal],
    result: Signal,
    exact: Signal,
) -> None:
    findings.values += int(np.prod(result.values.shape))
    if call.site.placement is Placement.NONE:
        return
    findings.total.add(exact.values, result.values)
    if findings.histogram is None:
        return
    unrounded = np.asarray(call.run(signals, Mode.CALIBRATING)[0].values)
    has_weights = findings.weight_bits is not None or call.site.constants
    ideal = call.run(signals, Mode.FLOAT)[0].values if has_weights else unrounded
    findings.from_weights.add(ideal, unrounded)
    findings.from_activations.add(unrounded, result.values)
    findings.histogram.add(unrounded)
    scale, low, high, _ = map(float, Grid.unpack(result.grid))
    findings.limits = (low, high)
    findings.clipped += int(np.sum((unrounded < low - scale) | (unrounded > high + scale)))
