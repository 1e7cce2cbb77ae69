"""Callbacks for `fit`, in either Keras."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kqat import compat
from kqat.errors import KqatError
from kqat.exporting import export
from kqat.graph.replay import Replay
from kqat.litert.runtime import TFLiteModel
from kqat.scoring import score
from kqat.training.monitor import Monitor

__all__ = ["Monitor", "TFLiteMetrics"]


class TFLiteMetrics(compat.Callback):
    """Exports the model after each epoch, and logs the file's loss and metrics as `tflite_*`.

    List it before the ModelCheckpoint or EarlyStopping that is to follow one of them.

    Args:
        data: `(x, y)`, or a batched data set of such pairs.
        y: The labels, if `data` is just the inputs.
        kernels: "xnnpack" or "reference".
        **options: For `kqat.export`, such as `input_shape`.
    """

    def __init__(
        self, data: Any, y: Any = None, *, kernels: str = "xnnpack", **options: Any
    ) -> None:
        super().__init__()
        if isinstance(data, Iterator):
            raise KqatError("TFLiteMetrics reads its data every epoch. Give arrays or a data set.")
        self._data = data if isinstance(data, tuple) and len(data) == 2 and y is None else (data, y)
        self._kernels, self._options = kernels, options

    def on_train_begin(self, logs: Any = None) -> None:
        self._q = getattr(self.model, "student", self.model)
        Replay(self._q)  # refuses a float model now, not after the first epoch

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.tflite")
            export(self._q, path, **self._options)
            file = TFLiteModel(path, self._kernels)
        outputs, labels = file.predictions_and_labels(*self._data)
        predictions = dict(zip(file.output_names, outputs, strict=True))
        results = score(
            compat.keras_of(self._q), predictions, labels, *compat.objectives(self.model)
        )
        if logs is not None:
            logs.update({f"tflite_{name}": value for name, value in results.items()})
