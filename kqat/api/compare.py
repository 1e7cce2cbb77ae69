"""`compare`: a quantized model or a file beside the float model."""

import os
from typing import Any

import tensorflow as tf

from kqat.analysis.answers import Answers
from kqat.analysis.comparison import Comparison, explained
from kqat.analysis.reference import Reference, check_is_reference
from kqat.analysis.sensitivity import Probe
from kqat.api.verify import opened, output_layouts
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.core.errors import KqatError
from kqat.core.files import PathLike
from kqat.layers.base import Mode
from kqat.layers.replay import Replay

_SAMPLE_SIZE = 256
_DATA = "The data"
_SUBJECT = "the quantized model"


def compare(model: compat.Model, other: compat.Model | PathLike, data: Any) -> Comparison:
    """Check that a quantized model or a file still gives the float model's answers.

    Each output, and each part of a concatenated one, must keep 17 dB of what varies between the
    examples. So must a small column beside large ones. Rare events count too, and so does the
    difference of an output from an input that it follows. Integer outputs must be 90% equal.
    No labels are needed.

    Args:
        model: The float model.
        other: A quantized model, or the path of a `.tflite` or `.onnx` file. Only a model shows
            which layers cost the outputs most.
        data: Whatever `model.predict` takes. A hundred examples are enough.

    Returns:
        A `Comparison`, which prints with its verdict first, and has `.ok`, `.to_dict()` and
        `.to_html(path)`.
    """
    check_is_reference(model)
    if isinstance(other, (str, os.PathLike)):
        return _compare_file(model, other, data)
    replay = Replay(other)
    replay.check_deployable()
    reference = Reference(model, compat.ends(other).inputs, len(replay.outputs))  # type: ignore[union-attr]
    probe = Probe(replay, Sample(_SAMPLE_SIZE))
    batches = feeding.batches(data, feeding.model_ports(other)[0], _DATA)
    batches = probe.sample.watching(probe.joined(batches))
    answers = reference.answers(probe, batches, Mode.DEPLOYED)
    return explained(_SUBJECT, answers, probe, not answers.ok and reference.differs_from(probe))


def _compare_file(model: compat.Model, path: PathLike, data: Any) -> Comparison:
    file = opened(path)
    layouts, answers = output_layouts(path, file), Answers()
    ends = compat.ends(model)
    for x, _ in feeding.raw_batches(data, _DATA):
        ports = file.inputs if ends is None else feeding.ports(ends.inputs)
        batch = feeding.conformed(x, ports, _DATA)
        expected = Reference(model, x, len(layouts))(batch)
        order = _matched(ports, [x.shape for x in batch], file.inputs)
        found = tf.nest.flatten(file.predict([batch[order.index(i)] for i in range(len(batch))]))
        outputs = file.outputs if ends is None else feeding.ports(ends.outputs)
        order = _matched(outputs, [y.shape for y in expected], file.outputs)
        answers.add([layouts[i] for i in order], batch, expected, [found[i] for i in order])
    result = Comparison(f"'{os.fspath(path)}'", answers.examples, answers.figures)
    if not result.ok:
        result.advice = (
            "Pass the quantized model in place of the file to see which layers cost most. "
            "kqat.auto_quantize(model, data) chooses what each layer needs."
        )
    return result


def _matched(
    ports: list[feeding.Port], shapes: list[tuple[int, ...]], theirs: list[feeding.Port]
) -> list[int]:
    """The place of each port among a file's. Other tools than kqat reorder them."""
    if len(ports) != len(theirs):
        raise KqatError(
            f"The model has {[p.name for p in ports]}, where the file has "
            f"{[p.name for p in theirs]}. Pass the float model that the file was made from."
        )
    ways: list[tuple[list[Any], list[Any]]] = [
        ([port.name for port in ports], [port.name for port in theirs]),
        ([shape[1:] for shape in shapes], [port.shape[1:] for port in theirs]),
    ]
    for ours, others in ways:
        if set(ours) == set(others) and len(set(ours)) == len(ours):
            return [others.index(item) for item in ours]
    return list(range(len(ports)))
