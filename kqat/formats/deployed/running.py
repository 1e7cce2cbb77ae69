"""A file that takes and gives real values, as a Keras model does."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.scoring import score
from kqat.core.data import feeding
from kqat.core.errors import KqatError
from kqat.formats.deployed.content import FREE, File, Tensor
from kqat.formats.deployed.streams import Runs, clip_outputs, frames_in, model_ends, run_clips

_DATA = "The data"


def port_of(name: str, tensor: Tensor) -> feeding.Port:
    shape = tuple(None if size == FREE else size for size in tensor.open_shape)
    return feeding.Port(name, shape, tensor.dtype if tensor.scale is None else "float32")


def ports_of(file: File) -> tuple[list[feeding.Port], list[feeding.Port]]:
    """The inputs and the outputs. Those of a streaming file take clips, and are not its states."""
    inputs, outputs = model_ends(file)
    ends = (
        list(map(port_of, file.input_names, inputs)),
        list(map(port_of, file.output_names, outputs)),
    )
    if file.stream is not None:
        axes = [1 if is_timed else None for is_timed in file.stream.inputs], file.stream.outputs
        for ports, timed in zip(ends, axes, strict=True):
            for index, (port, axis) in enumerate(zip(ports, timed, strict=True)):
                shape = tuple(None if i == axis else size for i, size in enumerate(port.shape))
                ports[index] = dataclasses.replace(port, shape=shape)
    return ends


def outputs_by_run(file: File, run: Runs, codes: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """The model's outputs for each of the file's batches."""
    if file.stream is None:
        return run(in_batches(file, codes))
    frames = frames_in(file.stream, codes)
    return [clip_outputs(file.stream, calls, frames) for calls in run_clips(file, run, codes)]


def in_batches(file: File, inputs: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """The inputs of each run of the file. The last example fills up a fixed batch."""
    count, size = len(inputs[0]), file.main.inputs[0].open_shape[0]
    size = count if size == FREE else size
    picks = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    return [[array[rows] for array in inputs] for rows in picks]


class FileModel:
    """A file of any format, with the function that runs it on its own types."""

    def __init__(self, file: File, runs: Runs) -> None:
        self.file, self._runs = file, runs
        self.inputs, self.outputs = ports_of(self.file)
        self.input_names = [port.name for port in self.inputs]
        self.output_names = [port.name for port in self.outputs]
        self.input_shapes = [port.shape for port in self.inputs]

    def predict(self, x: Any) -> Any:
        """Run the file on real values, whatever batch size it was written with.

        Args:
            x: Whatever `model.predict` takes.

        Returns:
            The real values of the output, or a list of them if there are several.
        """
        outputs, _ = self._run(x, None)
        return outputs[0] if len(outputs) == 1 else outputs

    def evaluate(
        self, x: Any, y: Any = None, *, loss: Any = None, metrics: Any = ("accuracy",)
    ) -> dict[str, float]:
        """Score the file's predictions as Keras would.

        Args:
            x: Whatever `model.predict` takes, or a data set of (inputs, labels).
            y: The labels, unless `x` has them.
            loss: As for `model.compile`. With None, no loss is reported.
            metrics: As for `model.compile`.

        Returns:
            The loss and the metrics by name.
        """
        outputs, labels = self.predictions_and_labels(x, y)
        metrics = list(metrics) * len(outputs) if metrics == ("accuracy",) else metrics
        return score(
            tf.keras, dict(zip(self.output_names, outputs, strict=True)), labels, loss, metrics
        )

    def predictions_and_labels(
        self, x: Any, y: Any = None
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Run the file, and gather the labels in the same pass.

        Args:
            x: Whatever `model.predict` takes, or a data set of (inputs, labels).
            y: The labels, unless `x` has them.

        Returns:
            An array of predictions for each output, and an array of labels for each.
        """
        return self._run(x, y, needs_labels=True)

    def _run(
        self, x: Any, y: Any, needs_labels: bool = False
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise KqatError(f"{_DATA} repeats without end. Limit it with .take(N).")
        batches, outputs, labels = [], [], []
        is_one_stream = self.file.stream is not None and self.file.stream.batch > 0
        for batch, targets in feeding.raw_batches(x, _DATA, y, most=None):
            if needs_labels and targets is None:
                raise KqatError("There are no labels. Pass y, or a data set of (inputs, labels).")
            if needs_labels:
                labels.append(feeding.in_order(targets, self.outputs, "The labels"))
            arrays = feeding.conformed(batch, self.inputs, _DATA)
            if is_one_stream:
                batches.append(arrays)
            else:
                outputs.append(self._outputs_for(arrays))
        return self._outputs_for(_joined(batches)) if batches else _joined(outputs), _joined(labels)

    def _outputs_for(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        main = self.file.main
        codes = list(map(Tensor.codes, main.inputs, arrays))
        runs, count = outputs_by_run(self.file, self._runs, codes), len(arrays[0])
        size = main.inputs[0].open_shape[0]
        fillers = 0 if size == FREE else -count % size
        outputs = []
        for y, parts in zip(main.outputs, zip(*runs, strict=True), strict=False):
            *full, last = map(np.atleast_1d, parts)
            outputs.append(y.real(np.concatenate([*full, _unfilled(y, last, size, fillers)])))
        return outputs


def _unfilled(y: Tensor, values: np.ndarray, size: int, fillers: int) -> np.ndarray:
    """A run's output without the rows for the copies of the last example that filled its batch."""
    if not fillers:
        return values
    if len(values) % size == 0:
        by_example = values.reshape(size, -1, *values.shape[1:])
        if len(values) == size or np.allclose(
            by_example[-fillers:], by_example[-fillers - 1], 1e-4
        ):
            return values[: -fillers * by_example.shape[1]]
    raise KqatError(
        f"The output '{y.name}' does not hold the examples along its first axis, so the file's "
        f"batch of {size} cannot be filled up. Give a multiple of {size} examples in each batch, "
        "or export with batch_size=1."
    )


def _joined(batches: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
