"""Callbacks that work in the `fit` of Keras 3, of tf_keras and of `kqat.training`.

`TFLiteMetrics` scores the exported file while a quantized model trains. `Monitor` prints the
progress of any model, and is what `kqat train` shows.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from kqat.analysis.scoring import score
from kqat.api.export import export
from kqat.convert.tasks import tokenized
from kqat.core import KqatError, compat
from kqat.core.compat.training import loss_totals, next_learning_rate
from kqat.core.data import feeding
from kqat.formats.deployed.detection import is_detector
from kqat.formats.litert.running.interpreter import TFLiteModel
from kqat.layers import Replay

__all__ = ["Monitor", "TFLiteMetrics"]


class TFLiteMetrics(compat.Callback):
    """Exports the model after each epoch, and logs the file's loss and metrics as `tflite_*`.

    List it before any ModelCheckpoint or EarlyStopping that monitors one of those values.

    Args:
        data: The data to score on: `(x, y)`, or a batched data set of such pairs. It is read again
            every epoch, so it cannot be a generator.
        y: The labels, if `data` is just the inputs.
        kernels: The LiteRT kernels that run the file: "xnnpack" or "reference".
        **options: Passed to `kqat.export`, such as `input_shape`.
    """

    def __init__(
        self, data: Any, y: Any = None, *, kernels: str = "xnnpack", **options: Any
    ) -> None:
        super().__init__()
        if feeding.is_read_once(data):
            raise KqatError("TFLiteMetrics reads its data every epoch. Give arrays or a data set.")
        self._data = data if isinstance(data, tuple) and len(data) == 2 and y is None else (data, y)
        self._kernels, self._options = kernels, options

    def on_train_begin(self, logs: Any = None) -> None:
        # Under distillation, `fit` runs on a wrapper that holds the quantized model.
        self._q = getattr(self.model, "student", self.model)
        Replay(self._q)  # refuses a float model now, not after the first epoch
        if is_detector(self._q):
            raise KqatError(
                "A detector's file gives boxes, which its loss cannot score. Leave out "
                "TFLiteMetrics, and watch val_loss."
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.tflite")
            export(self._q, path, **self._options)
            file = TFLiteModel(path, self._kernels)
        x, y = self._data
        outputs, labels = file.predictions_and_labels(tokenized(self._q, x), y)
        predictions = dict(zip(file.output_names, outputs, strict=True))
        results = score(
            compat.keras_of(self._q), predictions, labels, *compat.objectives(self.model)
        )
        if logs is not None:
            logs.update({f"tflite_{name}": value for name, value in results.items()})


class Monitor(compat.Callback):
    """Prints each step's loss, time and learning rate, and each epoch's means.

    `losses` holds the loss of every step; Keras's own `logs["loss"]` is the epoch's running mean.

    Args:
        stop_at: End training after this many steps.
        interval: The least seconds between two step lines; 0 prints every step.
        verbose: False prints nothing.
        initial_step: Steps already done, if the run is a resumed one.
    """

    def __init__(
        self,
        stop_at: int | None = None,
        *,
        interval: float = 0.0,
        verbose: bool = True,
        initial_step: int = 0,
    ) -> None:
        super().__init__()
        if stop_at is not None and stop_at < 1:
            raise KqatError(f"stop_at={stop_at!r} is not valid. Give 1 or more steps, or None.")
        self.stop_at = stop_at
        self.interval = interval
        self.verbose = verbose
        self.initial_step = initial_step
        self.losses: list[float] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.losses = []
        self._printed_at = time.perf_counter()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = f"epoch {epoch + 1}/{self.params['epochs']}"
        self._epoch_began = time.perf_counter()
        self._epoch_steps = 0
        self._totals = (0.0, 0.0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._rate = next_learning_rate(self.model.optimizer)
        self._first_batch = batch
        self._step_began = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With `steps_per_execution`, one call stands for several steps, which share their mean.
        steps = batch - self._first_batch + 1
        self.losses += [self._last_loss(logs)] * steps
        self._epoch_steps += steps
        now = time.perf_counter()
        if now - self._printed_at >= self.interval:
            self._printed_at = now
            self._print(
                f"{self._epoch}  step {batch + 1}/{self.params.get('steps') or '?'}  "
                f"loss {self.losses[-1]:.4f}  mean {self._mean_loss():.4f}  "
                f"{1000 * (now - self._step_began) / steps:.0f} ms  rate {self._rate:.3g}"
            )
        if self.stop_at is not None and self.initial_step + len(self.losses) >= self.stop_at:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._epoch_steps:
            seconds = time.perf_counter() - self._epoch_began
            self._print(
                f"{self._epoch}  {seconds:.1f} s  {1000 * seconds / self._epoch_steps:.1f} ms/step"
                f"  mean loss {self._mean_loss():.4f}"
            )

    def _last_loss(self, logs: Any) -> float:
        """The loss of the latest step alone, from the growth of the epoch's total and count."""
        totals = loss_totals(self.model)
        if totals is None or totals[1] == self._totals[1]:
            # A custom `train_step` that tracks no mean returns the step's own loss.
            totals = self._totals[0] + float(logs["loss"]), self._totals[1] + 1
        (total_before, count_before), self._totals = self._totals, totals
        return (totals[0] - total_before) / (totals[1] - count_before)

    def _mean_loss(self) -> float:
        return self._totals[0] / self._totals[1]

    def _print(self, line: str) -> None:
        if self.verbose:
            print(line, flush=True)
