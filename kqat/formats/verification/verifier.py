"""Running a file in its real runtime beside the quantized model, a layer at a time.

`kqat.verify` calls `verify_file`. The model is exported again, which shows the stored numbers that
the file should have, and the name of each layer's result in it. Each layer of the model is then run
on the runtime's own input to that layer. So rounding differences do not add up along the network,
and a fault shows at the layer that has it.
"""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.analysis.comparison import explain_answers
from kqat.analysis.judging.answers import Answers
from kqat.analysis.reference import Reference
from kqat.analysis.sensitivity import Probe
from kqat.analysis.untrained import SHALLOW, untrained_depth
from kqat.core import KqatError, PathLike, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.core.numerics.grid import NARROW, Grid
from kqat.core.numerics.histogram import Histogram
from kqat.formats.deployed.content import FREE, LOWERING_VERSION, File, Tensor
from kqat.formats.deployed.loop_lowering import Cell
from kqat.formats.deployed.lowering import ExportSpec, Lowered, io_dtype_of
from kqat.formats.deployed.running import outputs_by_run, ports_of
from kqat.formats.deployed.streaming.clips import Runs, io_tensors, padded_groups
from kqat.formats.verification import dynamic
from kqat.formats.verification.findings import LayerFindings
from kqat.formats.verification.probing import Seen
from kqat.formats.verification.report import Report
from kqat.ir import MASKED_LOGIT, Placement
from kqat.layers import Key, LayerCall, Mode, QuantizedLinear, Replay, Signal

_VALUES_AT_ONCE = 2**25  # bounds the memory of a batch, for which every layer's values are held
_SAMPLE_SIZE = 64  # the examples that are kept, to find the layers that cost the answers most
_BLAME_VALUES = 2**26  # bounds the work of that search
_FLOAT_TOLERANCE = 1e-3  # one "step" of a float tensor, as a share of its largest value
_BEYOND_ANY_TOLERANCE = 2**16  # the steps that an error of 1 counts as, in ids and other integers


@dataclasses.dataclass
class FreshExport:
    """A fresh export of the model, and how the file under test differs from it.

    Attributes:
        lowered: The fresh export.
        probes: For each set of kernels, finds the file's values of the export's tensors.
        operators: For each layer, the kinds of its operators.
        mismatches: For each layer, phrases that say where the file's stored numbers differ.
        file_problems: Sentences on the differences that belong to no one layer.
        tolerances: For each layer, the quantization steps that its kernels may be off. The default
            is one.
        fused: The names of the recurrent layers that run as one kernel.
        has_other_rounding: Whether the runtime rounds the input of a dynamic product otherwise than
            training does.
    """

    lowered: Lowered
    probes: dict[str, Callable[[Sequence[np.ndarray]], Seen]]
    operators: dict[str, list[str]]
    mismatches: dict[str, list[str]]
    file_problems: list[str]
    tolerances: dict[str, int] = dataclasses.field(default_factory=dict)
    fused: Collection[str] = ()
    has_other_rounding: bool = False


class FileUnderTest(NamedTuple):
    """A file to verify, with the functions that its back end supplies.

    Attributes:
        path: The file's path, for messages.
        file: Its content.
        load: Loads the file as it is into its runtime. It is called late, so that a file from
            another model is first refused for that.
        expected: Exports the model again in the file's format, and compares the two.
    """

    path: PathLike
    file: File
    load: Callable[[], Runs]
    expected: Callable[[Replay, ExportSpec], FreshExport]


def verify_file(replay: Replay, subject: FileUnderTest, data: Any, reference: Any) -> Report:
    """Compare a file with the quantized model, on all of the data.

    Args:
        replay: The quantized model.
        subject: The file.
        data: Inputs, in any form that `model.predict` takes.
        reference: The float model, whose answers the file must keep. With None, the quantized model
            with its rounding turned off takes its place.

    Returns:
        The report. A file that differs gives a failed report, and no error.

    Raises:
        KqatError: If the file's inputs or outputs do not fit the model, or the runtime refuses it.
    """
    with compat.in_full_precision():
        verifier = _Verifier(replay, subject, reference)
        for batch in verifier.chunks(data):
            verifier.add(batch)
        return verifier.finish()


class _Verifier:
    """Gathers a report over batches of data.

    Attributes:
        file: The file under test.
        ports: The model's inputs, with the file's sizes.
        tensors: For each tensor of the model, the one that a fresh export gives it.
        in_steps: For each call in a loop, those tensors as one step has them.
        findings: The report's entry for each call.
        probes: For each set of kernels, finds the file's values of those tensors.
    """

    def __init__(self, replay: Replay, subject: FileUnderTest, reference: Any) -> None:
        self.replay, self._subject = replay, subject
        self._answers, self._data = Answers(), Probe(replay, Sample(_SAMPLE_SIZE))
        nesting = compat.graph_io(replay.model).inputs  # type: ignore[union-attr]
        count = len(replay.outputs)
        self._reference = None if reference is None else Reference(reference, nesting, count)
        self.file = subject.file
        is_current = self.file.lowering_version == LOWERING_VERSION
        self._has_other_lowering = self.file.producer == "kqat" and not is_current
        self.ports = self._input_ports(subject.path)
        expected = self._pair_with([port.shape[1:] for port in self.ports])
        self._runs = subject.load()
        self.findings = self._blank_findings(expected)
        unclaimed = [f"At '{layer}', {m}." for layer, ms in expected.mismatches.items() for m in ms]
        problems = [*expected.file_problems, *unclaimed]
        self.report = Report(os.fspath(subject.path), list(self.findings.values()), problems)
        self._allow_for_other_rounding(expected.has_other_rounding)
        self._agreed = self._choices = 0  # the counts behind the top-1 agreement

    def _pair_with(self, shapes: Sequence[compat.Shape]) -> FreshExport:
        """Export the model as the file was, for these input shapes, and note its tensors."""
        file, size = self.file, self.file.main.inputs[0].open_shape[0]
        batch_size = None if size == FREE else size
        form = ExportSpec(shapes, batch_size, io_dtype_of(file), bool(file.stream), file.decoding)
        expected = self._subject.expected(self.replay, form)
        lowered, self.probes, self._shapes = expected.lowered, expected.probes, shapes
        differs = expected.file_problems or any(expected.mismatches.values())
        if differs and self._has_other_lowering:
            self.probes = {}  # a name may mean another tensor there, even one of another shape
        self.tensors, self._kept_rows = lowered.tensors, lowered.kept_rows
        self.in_steps = {call: step for cell, _, step in lowered.loops for call in cell.calls}
        self._fused = [cell for cell, *_ in lowered.loops if cell.first.name in expected.fused]
        self._frames = {call: loop.steps for cell, loop, _ in lowered.loops for call in cell.calls}
        return expected

    def _tensor(self, call: LayerCall, key: Key) -> Tensor | None:
        return self.in_steps.get(call, self.tensors).get(key)

    def _input_ports(self, path: PathLike) -> list[feeding.Port]:
        """Return the model's inputs with the file's sizes, and refuse a file that does not fit."""
        ours, theirs = feeding.model_ports(self.replay.model), ports_of(self.file)
        for ports, others in zip(ours, theirs, strict=True):
            if len(ports) != len(others) or not all(map(_shapes_fit, ports, others)):
                raise KqatError(
                    f"'{path}' was exported from another model: it has inputs or outputs of shapes "
                    f"{[t.shape for t in others]}, not {[p.shape for p in ports]}."
                )
        clip = self.file.stream.clip if self.file.stream else None
        return [
            dataclasses.replace(p, shape=(t.shape[0], *(size or clip for size in t.shape[1:])))
            for p, t in zip(self.replay.input_ports, theirs[0], strict=True)
        ]

    def _blank_findings(self, expected: FreshExport) -> dict[LayerCall, LayerFindings]:
        """Make an entry for each call that leaves an operator or a grid in the file.

        Each entry takes its layer's mismatches out of `expected`.
        """
        findings = {}
        for call in self.replay.deployed_calls():
            operators = expected.operators.get(call.name, [])
            is_linear = isinstance(call.layer, QuantizedLinear)
            is_written = self._tensor(call, call.outputs[0]) or call.layer is call.loop
            if is_written and (operators or call.grid is not None):
                findings[call] = LayerFindings(
                    call.name,
                    operators,
                    weight_bits=call.layer.kernel_format.bits if is_linear else None,
                    allowed_steps=expected.tolerances.get(call.name, 1),
                    mismatches=expected.mismatches.pop(call.name, []),
                    histogram=Histogram() if call.grid is not None else None,
                )
        return findings

    def _allow_for_other_rounding(self, is_everywhere: bool) -> None:
        """Widen the tolerance of the dynamic products whose input the file rounds otherwise.

        A stream does so for a convolution, which finds its range on a few frames and not on a clip.
        """
        streams = self.file.stream is not None
        affected = {x for x in self.findings if x.site.row_axes > (0 if is_everywhere else 1)}
        if not affected or not (is_everywhere or streams):
            return
        for call, signals, _ in self.replay.sample_walk(Mode.DEPLOYED):
            if call in affected:
                self.findings[call].allowed_steps = dynamic.steps_of_other_rounding(call, signals)
        most = max(self.findings[call].allowed_steps for call in affected)
        self.report.remark = (
            "The runtime rounds the input of a dynamic layer otherwise than training does. So such "
            f"a layer may be up to {most} steps off, where a step is the most that one input code "
            "adds to a result."
        )

    def chunks(self, data: Any) -> Iterator[list[np.ndarray]]:
        """Yield batches that are small enough to hold every layer's values.

        Their size is a multiple of the file's batch size, where the data allows it.
        """
        first = self.file.main.inputs[0]
        results = ((self._tensor(call, call.outputs[0]), call) for call in self.findings)
        values = sum(int(np.prod(y.shape)) * self._frames.get(call, 1) for y, call in results if y)
        size = int(np.clip(_VALUES_AT_ONCE // max(values, 1), 1, 512)) * first.shape[0]
        for batch in self._data.joined(feeding.batches(data, self.ports, "The data", size)):
            for start in range(0, len(batch[0]), size):
                yield [array[start : start + size] for array in batch]

    def add(self, batch: list[np.ndarray]) -> None:
        """Run the file and the model on one batch, and add what they show to the report."""
        count, size = len(batch[0]), self.file.main.inputs[0].shape[0]
        rows = padded_groups(count, size).ravel()
        batch = [array[rows] for array in batch]
        given = batch
        if decoding := self.file.decoding:
            # The layers are checked with tokens in place of the padding, which the file lacks.
            language, is_text = decoding.language, decoding.language.is_text(batch)
            batch = language.inputs_for(np.where(is_text, batch[language.tokens], 1), self.ports)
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
            for values in seen.values() if not self.file.stream else ():
                self._fill_in(call, signals, values)
        ours = [outputs[key] for key in self.replay.outputs]
        found = self._measure_outputs(ours, codes, count)
        exact_outputs = [unrounded[key] for key in self.replay.outputs]
        expected = self._reference(batch) if self._reference else exact_outputs

        def unpadded(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            return [y[:count] if y.shape[:1] == rows.shape else y for y in arrays]

        self._answers.add(self._data.layouts, unpadded(given), unpadded(expected), unpadded(found))

    def finish(self) -> Report:
        """Judge how well the file keeps the answers, and return the complete report."""
        answers, reference, data = self._answers, self._reference, self._data
        has_drifted = not answers.ok and reference is not None and reference.differs_from(data)
        self.report.answers = explain_answers("the file", answers, data, has_drifted, _BLAME_VALUES)
        self.report.has_reference = reference is not None
        self.report.has_other_lowering = self._has_other_lowering
        self.report.only_warns = self._may_differ_from_unrounded()
        return self.report

    def _may_differ_from_unrounded(self) -> bool:
        """Whether the model may be far from itself with its rounding turned off, and still be good.

        That is so if the user chose few bits. An untrained network has no answers to keep. Training
        fits the weights to the rounding, so that without it they are no float model.
        """
        calls = self.replay.deployed_calls()
        widths = [x.weight_bits for x in self.report.layers] + [x.site.table_bits for x in calls]
        widths += [call.site.table_format.bits for call in calls if call.site.table_format]
        widths += [call.site.format.bits for call in calls if call.site.format]
        is_narrow = min(filter(None, widths), default=NARROW) < NARROW
        has_trained = any(call.grid.has_trained() for call in calls if call.grid is not None)
        return is_narrow or has_trained or untrained_depth(self.replay) >= SHALLOW

    def _measure_fused(
        self, cell: Cell, read: dict[LayerCall, Sequence[Signal]], kernels: str, seen: Seen
    ) -> None:
        """Check each step of a fused LSTM, from the file's own input and previous output."""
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
        previous = loop.states_given(signals, tf.constant(y.real(made)))
        ours = loop.run_inner([*signals, *previous], Mode.DEPLOYED)[loop.wiring.feedbacks[0]]
        self.findings[cell.first].count(kernels, _distance(y.codes(ours.values), made, y))
        if kernels == next(iter(self.probes)):  # each value counts once
            self.findings[cell.first].values += made.size

    def _measure_distance(
        self, call: LayerCall, signals: Sequence[Signal], result: Signal, kernels: str, seen: Seen
    ) -> None:
        """Run one call on the file's values of its inputs, and compare the two results."""
        findings, output = self.findings[call], self._tensor(call, call.outputs[0])
        if not findings.operators or output is None or output.name not in seen:
            return
        sources = [self._tensor(call, key) for key in call.inputs]
        if call.site.op == "LastStep" and sources[0] and sources[0].name not in seen:
            return  # the loop keeps no other frames, and its own steps have been measured
        pairs = zip((*sources, output), (*signals, result), strict=True)
        shapes = {t.name: signal.values.shape for t, signal in pairs if t and t.name in seen}
        for run in _split_runs(seen, shapes):
            theirs = list(signals)
            for index, x in enumerate(sources):
                if x and x.name in run:
                    values = tf.cast(x.real(run[x.name]), signals[index].values.dtype)
                    theirs[index] = signals[index]._replace(values=values)
            ours = output.codes(call.run(theirs, Mode.DEPLOYED)[0].values)
            distances = _distance(ours, run[output.name], output, *dynamic.room_of(call, theirs))
            if row := self._kept_rows.get(output.name):
                distances = np.repeat(distances.take([row.index], row.axis), row.size, row.axis)
            findings.count(kernels, distances)

    def _fill_in(self, call: LayerCall, signals: Sequence[Signal], seen: Seen) -> None:
        """Compute a result that the file does not show from the file's values of the inputs.

        Its readers are then checked against that, and not against values that have drifted apart.
        """
        output, sources = self.tensors.get(call.outputs[0]), map(self.tensors.get, call.inputs)
        if output is None or output.name in seen or call.loop or not call.site.is_float:
            return
        theirs = list(signals)
        for index, (x, (values, _)) in enumerate(zip(sources, signals, strict=True)):
            parts = seen.get(x.name, ()) if x else ()
            if x and sum(map(np.size, parts)) == np.prod(values.shape):
                reals = x.real(np.concatenate(list(map(np.ravel, parts)))).reshape(values.shape)
                theirs[index] = signals[index]._replace(values=tf.cast(reals, values.dtype))
        seen[output.name] = [call.run(theirs, Mode.DEPLOYED)[0].values.numpy()]

    def _measure_outputs(
        self, ours: list[np.ndarray], codes: list[np.ndarray], count: int
    ) -> list[np.ndarray]:
        """Compare the file's outputs with the model's on the first `count` examples.

        Returns:
            The file's outputs as real values. For one that has no row for each example, the
            model's.
        """
        found = []
        report, runs = self.report, outputs_by_run(self.file, self._runs, codes)
        report.examples += count
        tensors = io_tensors(self.file)[1]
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
            steps = 0.0 if scale is None else difference / float(scale[0])
            report.largest_difference_steps = max(report.largest_difference_steps, steps)
            if expected.ndim > 1 and expected.shape[-1] > 1:
                self._agreed += int(np.sum(expected.argmax(-1) == actual.argmax(-1)))
                self._choices += expected[..., 0].size
                report.top1_agreement = self._agreed / self._choices
        return found


def _shapes_fit(first: feeding.Port, second: feeding.Port) -> bool:
    """Whether two ports could take the same example. An open size fits any other."""
    ours, theirs = first.shape[1:], second.shape[1:]
    sizes = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(a == b or None in (a, b) for a, b in sizes)


def _split_runs(seen: Seen, shapes: dict[str, tf.TensorShape]) -> list[dict[str, np.ndarray]]:
    """Group the named tensors by run of the file, or join them if that gives their `shapes`."""
    joined = {name: np.concatenate(list(map(np.atleast_1d, seen[name]))) for name in shapes}
    if all(joined[name].shape == shape for name, shape in shapes.items()):
        return [joined]
    by_run = zip(*(seen[name] for name in shapes), strict=True)
    return [dict(zip(shapes, values, strict=True)) for values in by_run]


def _distance(
    ours: np.ndarray, theirs: np.ndarray, tensor: Tensor, step: float = 0, free: Any = 0
) -> np.ndarray:
    """Return the distance of each value, in quantization steps.

    For floats, a step is a small share of the largest value, or `step` if that is more. Integers
    with no grid must be equal. A difference of up to `free` does not count.
    """
    difference = np.abs(ours.astype(np.float64) - theirs.reshape(ours.shape))
    difference = np.maximum(difference - free, 0)
    if tensor.is_float:
        largest = np.abs(ours).max(initial=1e-30, where=ours > MASKED_LOGIT / 2)
        unit = max(_FLOAT_TOLERANCE * largest, step)
        return np.floor(np.nan_to_num(difference / unit, nan=2**31, posinf=2**31))
    return difference if tensor.scale is not None else difference * _BEYOND_ANY_TOLERANCE


def _measure_noise(
    findings: LayerFindings, call: LayerCall, read: Sequence[Signal], result: Signal, exact: Signal
) -> None:
    """Add one batch to a layer's noise, histogram and clipping. This does not involve the file.

    `read` and `result` come from the deployed model, and `exact` from the model with no rounding.
    """
    findings.values += int(np.prod(result.values.shape))
    if call.site.placement is Placement.NONE:
        return
    findings.total.add(exact.values, result.values)
    if findings.histogram is None:
        return
    unrounded = np.asarray(call.run(read, Mode.CALIBRATING)[0].values)
    has_weights = findings.weight_bits is not None or call.site.constants
    ideal = call.run(read, Mode.FLOAT)[0].values if has_weights else unrounded
    findings.from_weights.add(ideal, unrounded)
    findings.from_activations.add(unrounded, result.values)
    findings.histogram.add(unrounded)
    scale, low, high, _ = map(float, Grid.unpack(result.grid))
    findings.limits = (low, high)
    findings.clipped += int(np.sum((unrounded < low - scale) | (unrounded > high + scale)))
