"""The public call `compare`, which sets a quantized model or a file beside the float model.

This module runs the two on the data. `kqat.analysis` judges their outputs.
"""

import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from kqat.analysis.comparison import Comparison, explain_answers
from kqat.analysis.judging.answers import Answers
from kqat.analysis.language import Language
from kqat.analysis.reference import Reference, check_is_reference
from kqat.analysis.sensitivity import Probe
from kqat.convert.tasks import as_predicted, tokenized
from kqat.core import KqatError, PathLike, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch, Sample
from kqat.formats.backends import backend_for, without_decoding
from kqat.layers import Mode, Replay

_SAMPLE_SIZE = 256  # the examples that are kept, to find the layers that cost most
_DATA = "The data"  # how errors name the argument


def compare(model: compat.Model, other: compat.Model | PathLike, data: Any) -> Comparison:
    """Check that a quantized model or a file still gives the float model's answers.

    No labels are needed. Each output must have a signal-to-noise ratio of at least 17 dB, where the
    signal is what varies between the examples. That also holds for each part of a concatenated
    output, and for a small column beside large ones. Rare events are checked too. If an output
    closely follows an input, their difference is also checked. Integer outputs must be 90% equal.
    A causal language model is judged by the divergence of its distributions over the next token.

    Args:
        model: The float model.
        other: A quantized model, or the path of a `.tflite` or `.onnx` file. Only with a model does
            the result show which layers add most of the error.
        data: Inputs, in any form that `model.predict` takes. A hundred examples are enough.

    Returns:
        A `Comparison`, which prints with its verdict first, and has `.ok`, `.to_dict()` and
        `.to_html(path)`. For a language model it also has `.kl_divergence`, `.perplexity`,
        `.float_perplexity` and `.top1_agreement`.

    Raises:
        KqatError: If the file cannot be run, or the two models and the data do not fit each other.
    """
    check_is_reference(model)
    model, data = as_predicted(model), tokenized(model, data)
    if isinstance(other, (str, os.PathLike)):
        with without_decoding(other) as network:
            return _compare_file(model, network, os.fspath(other), data)
    replay = Replay(other)
    replay.check_deployable()
    reference = Reference(model, compat.graph_io(other).inputs, len(replay.outputs))  # type: ignore[union-attr]
    probe = Probe(replay, Sample(_SAMPLE_SIZE))
    batches = feeding.batches(data, replay.input_ports, _DATA)
    batches = probe.sample.watching(probe.joined(batches))
    answers = reference.answers(probe, batches, Mode.DEPLOYED)
    has_drifted = not answers.ok and reference.differs_from(probe)
    return explain_answers("the quantized model", answers, probe, has_drifted)


def _compare_file(model: compat.Model, path: PathLike, name: str, data: Any) -> Comparison:
    """Run the float model and a file on each batch, and judge its outputs under `name`."""
    backend = backend_for(path)
    file = backend.open(path)
    layouts = backend.output_layouts(path)[: len(file.outputs)]  # without a stream's states
    answers, ends = Answers(), compat.graph_io(model)
    ports = file.inputs if ends is None else feeding.ports(ends.inputs)
    for x, batch in _batches(data, ports, layouts[0].language):
        expected = Reference(model, x, len(layouts))(batch)
        order = _positions_in_file(ports, [x.shape for x in batch], file.inputs)
        found = tf.nest.flatten(file.predict([batch[order.index(i)] for i in range(len(batch))]))
        outputs = file.outputs if ends is None else feeding.ports(ends.outputs)
        order = _positions_in_file(outputs, [y.shape for y in expected], file.outputs)
        answers.add([layouts[i] for i in order], batch, expected, [found[i] for i in order])
    result = Comparison(f"'{name}'", answers.examples, answers.figures)
    if not result.ok:
        result.advice = (
            "Pass the quantized model in place of the file to see which layers cost most. "
            "kqat.auto_quantize(model, data) chooses what each layer needs."
        )
    return result


def _batches(
    data: Any, ports: list[feeding.Port], language: Language | None
) -> Iterator[tuple[Any, Batch]]:
    """Yield each batch of the data, both nested as it came and as an array for each input."""
    for x, _ in feeding.raw_batches(data, _DATA):
        batches = [feeding.conform_batch(x, ports, _DATA)]
        yield from (
            (x, batch) for batch in (language.in_small_batches(batches) if language else batches)
        )


def _positions_in_file(
    ports: list[feeding.Port], shapes: list[tuple[int, ...]], theirs: list[feeding.Port]
) -> list[int]:
    """Find the position of each of the model's inputs, or outputs, among the file's.

    Other exporters than kqat reorder them. So they are paired by name if that is unambiguous, or
    else by shape, or else in order.
    """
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
