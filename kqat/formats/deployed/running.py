"""Running a file on real values, as a Keras model runs.

`FileModel` is the base of `kqat.TFLiteModel` and `kqat.ONNXModel`. It quantizes the inputs, splits
them into the file's batches or a stream's calls, and dequantizes the outputs. The back end supplies
only the function that runs the file on its own types.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.analysis.scoring import score
from kqat.core import KqatError
from kqat.core.data import feeding
from kqat.formats.deployed.content import FREE, File, Tensor
from kqat.formats.deployed.streaming import clips

_DATA = "The data"  # how errors name the argument
Arrays = list[np.ndarray]  # one for each input, or for each output


def _port(name: str, tensor: Tensor, time_axis: int | None) -> feeding.Port:
    """Describe the real values that a tensor takes or gives. Its axis of time is left open."""
    sizes = enumerate(tensor.open_shape)
    shape = tuple(None if size == FREE or axis == time_axis else size for axis, size in sizes)
    return feeding.Port(name, shape, tensor.dtype if tensor.scale is None else "float32")


def ports_of(file: File) -> tuple[list[feeding.Port], list[feeding.Port]]:
    """Describe a file's inputs and its outputs as a caller with real values sees them.

    A tensor with a grid counts as float32. A streaming file takes and gives whole clips here, and
    its states are left out.
    """
    inputs, outputs = clips.io_tensors(file)
    input_axes: Sequence[int | None] = [None] * len(inputs)
    output_axes: Sequence[int | None] = [None] * len(outputs)
    if file.stream is not None:
        input_axes = [1 if is_timed else None for is_timed in file.stream.inputs]
        output_axes = file.stream.outputs
    ports = map(_port, file.input_names, inputs, input_axes)
    input_ports = [replace(x, takes_nan=x.name in file.usage.nan_inputs) for x in ports]
    return input_ports, list(map(_port, file.output_names, outputs, output_axes))


def outputs_by_run(file: File, run: clips.Runs, codes: Sequence[np.ndarray]) -> list[Arrays]:
    """Run a file on any number of examples, in its own types.

    Args:
        file: The file.
        run: clips.Runs it.
        codes: An array for each input of the model, with the examples on the first axis.

    Returns:
        The model's outputs for each of the file's batches, or for each clip of a streaming file.
        They include the rows for any copies that filled up the last batch.
    """
    if file.stream is None:
        return run(in_batches(file, codes))
    by_clip = clips.run_clips(file, run, codes)
    return [clips.clip_outputs(file.stream, calls, codes) for calls in by_clip]


def in_batches(file: File, inputs: Sequence[np.ndarray]) -> list[Arrays]:
    """Split the inputs into the file's batches. Copies of the last example fill up the last."""
    count, size = len(inputs[0]), file.main.inputs[0].open_shape[0]
    picks = clips.padded_groups(count, count if size == FREE else size)
    return [[array[rows] for array in inputs] for rows in picks]


class FileModel:
    """A file of any format, which takes and gives real values.

    Args:
        file: Its content, of which the inputs, the outputs and the stream are needed.
        runs: clips.Runs it on its own types.

    Attributes:
        input_names: The names of the inputs, without a stream's states.
        output_names: The names of the outputs, without a stream's states.
        input_shapes: The shape of each input with its batch axis, and None for an open size.
    """

    def __init__(self, file: File, runs: clips.Runs) -> None:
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
            The real values of the output, or a list of them if there are several. A detector's
            decoded boxes come as a dict, as from its `predict`.
        """
        outputs, _ = self._run(x)
        if self.file.usage.heads:
            return dict(zip(self.output_names, outputs, strict=True))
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
        by_name = dict(zip(self.output_names, outputs, strict=True))
        return score(tf.keras, by_name, labels, loss, metrics)

    def predictions_and_labels(self, x: Any, y: Any = None) -> tuple[Arrays, Arrays]:
        """Run the file, and gather the labels in the same pass.

        Args:
            x: Whatever `model.predict` takes, or a data set of (inputs, labels).
            y: The labels, unless `x` has them.

        Returns:
            An array of predictions for each output, and an array of labels for each.
        """
        return self._run(x, y, needs_labels=True)

    def _run(self, x: Any, y: Any = None, needs_labels: bool = False) -> tuple[Arrays, Arrays]:
        if isinstance(x, tf.data.Dataset) and x.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise KqatError(f"{_DATA} repeats without end. Limit it with .take(N).")
        batches, outputs, labels = [], [], []
        # The examples of a stateful model follow each other, so they must all run together.
        is_one_stream = self.file.stream is not None and self.file.stream.batch > 0
        for batch, targets in feeding.raw_batches(x, _DATA, y, most=None):
            if needs_labels and targets is None:
                raise KqatError("There are no labels. Pass y, or a data set of (inputs, labels).")
            if needs_labels:
                labels.append(feeding.in_order(targets, self.outputs, "The labels"))
            arrays = feeding.conform_batch(batch, self.inputs, _DATA)
            if is_one_stream:
                batches.append(arrays)
            else:
                outputs.append(self._outputs_for(arrays))
        found = self._outputs_for(_concatenate(batches)) if batches else _concatenate(outputs)
        return found, _concatenate(labels)

    def _outputs_for(self, arrays: Sequence[np.ndarray]) -> Arrays:
        """Quantize one batch of any size, run the file on it, and dequantize the outputs."""
        main = self.file.main
        codes = list(map(Tensor.codes, main.inputs, arrays))
        runs, count = outputs_by_run(self.file, self._runs, codes), len(arrays[0])
        size = main.inputs[0].open_shape[0]
        fillers = 0 if size == FREE else -count % size
        outputs = []
        for y, parts in zip(main.outputs, zip(*runs, strict=True), strict=False):
            *full, last = map(np.atleast_1d, parts)
            outputs.append(y.real(np.concatenate([*full, _drop_fillers(y, last, size, fillers)])))
        return outputs


def _drop_fillers(y: Tensor, values: np.ndarray, size: int, fillers: int) -> np.ndarray:
    """Drop an output's rows for the `fillers` copies that filled up a batch of `size`.

    An output may have several rows for each example. They are dropped only if they do repeat the
    last example's, which shows that the examples lie along the first axis.
    """
    if not fillers:
        return values
    if len(values) % size == 0:
        by_example = values.reshape(size, -1, *values.shape[1:])
        copies, original = by_example[-fillers:], by_example[-fillers - 1]
        if len(values) == size or np.allclose(copies, original, 1e-4):
            return values[: -fillers * by_example.shape[1]]
    raise KqatError(
        f"The output '{y.name}' does not hold the examples along its first axis, so the file's "
        f"batch of {size} cannot be filled up. Give a multiple of {size} examples in each batch, "
        "or export with batch_size=1."
    )


def _concatenate(batches: Sequence[Sequence[np.ndarray]]) -> Arrays:
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
