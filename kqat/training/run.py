"""`kqat train` from end to end.

A run opens the data and builds the model, trains in float, quantizes, trains again, and then
exports and measures the result. Whatever can fail on bad input is tried before training starts, and
before an earlier run's files are touched.
"""

import importlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import kqat
from kqat.core import KqatError, atomic_path, compat
from kqat.scheme import Scheme
from kqat.training import distribution, evaluation, networks, run_folder
from kqat.training.phase import Phase, Trainer
from kqat.training.pipeline import BatchStream, plain_batches
from kqat.training.record import FILE_NAME, Record, find_record, open_data_like, read_record
from kqat.training.run_folder import PHASES, Checkpoints, Position
from kqat.training.settings import Settings, flag

FLOAT_EPOCHS_FROM_SCRATCH = 5  # the default of --float-epochs for random weights
CALIBRATION_EXAMPLES = 256  # training images that set the first ranges
# The settings that may differ between workers: paths, and how often to print.
_LOCAL = ("dataset", "data_dir", "model", "weights", "log_interval")


def train(
    settings: Settings, out: Path, resume: bool = False, overwrite: bool = False
) -> Record | None:
    """Carry out a training run, printing its progress.

    Args:
        settings: The run's settings.
        out: The run's folder, which is created if need be.
        resume: Go on from the last checkpoint in `out`, if there is one.
        overwrite: Replace an earlier run in `out`, once this one has finished.

    Returns:
        The run's record with its results. Of several workers, all but the chief get None.

    Raises:
        KqatError: The data, the model or the folder does not suit the settings, or training
            diverges.
    """
    run = _Run(settings, out, resume, overwrite)
    run.train_float()
    run.train_final()
    if run.chief:
        run.export_and_evaluate()
        if run.out != out:
            run_folder.replace_earlier_run(run.out, out)
            run.record.path = out / FILE_NAME
    distribution.wait_for_all(run.strategy)
    return run.record if run.chief else None


def _check_tflite_holds(scheme: Scheme) -> None:
    """Export a one-layer model under the scheme, so that no run trains only to be refused."""
    keras = compat.KERASES[0]
    dense = keras.layers.Dense(2, kernel_initializer="identity", name="dense")
    probe = keras.Sequential([keras.Input((2,), name="images"), dense])
    data = np.array([[-1, 2]], np.float32)
    q = kqat.quantize_model(probe, calibration_data=data, **vars(scheme))
    with tempfile.TemporaryDirectory() as folder:
        try:
            kqat.export(q, Path(folder) / "probe.tflite")
        except KqatError as error:
            raise KqatError(f"This scheme needs --formats pb. {error}") from error


class _Run:
    """One run of `kqat train`. Building it does all the checks, and claims the folder.

    Attributes:
        out: The folder that the run writes to.
        chief: Whether this worker is the one that writes.
        position: The checkpoint that the run resumes from, or None.
        model: The starting model, which the float phase trains in place.
        final: The model of the second phase. It is `model` quantized, or `model` itself if that is
            already quantized or the run is `--float-only`.
        stream: The training batches.
        held_back: The images to evaluate on.
        trained: Whether `model` has trained weights by the time it is quantized.
        float_steps: The length of the float phase.
        steps: The length of the second phase.
    """

    def __init__(self, settings: Settings, out: Path, resume: bool, overwrite: bool) -> None:
        strategy = distribution.make_strategy(settings.distribute, settings.devices)
        self.settings, self.strategy = settings, strategy
        self.out = run_folder.working_folder(out, resume, overwrite)
        self.chief = distribution.is_chief(strategy)
        self.checkpoints = Checkpoints(self.out)
        self.position = self._last_position(resume)
        if self.chief and not self.position:
            run_folder.check_replaceable(out, settings, overwrite)
        parts = strategy.num_replicas_in_sync * settings.accumulate
        if settings.batch_size % parts:
            raise KqatError(
                f"A batch of {settings.batch_size} does not divide into {parts} equal parts, for "
                f"the devices or --accumulate. Make --batch-size a multiple of {parts}."
            )
        for module in compat.KERASES:
            module.utils.set_random_seed(settings.seed)
        self._prepare()
        self._count_steps()
        distribution.check_agreement(strategy, self._shared_values())
        # A bad rule or layer must show now, not after hours in float or once a run is replaced.
        self.final = self._final_model(calibrate=not self.float_steps and not self.position)
        if self.chief:
            self._claim_folder()

    def _last_position(self, resume: bool) -> Position | None:
        """The chief's newest checkpoint, on every worker. None if the run starts afresh."""
        mine = self.checkpoints.positions() if self.chief and resume else []
        last = np.array(mine[-1] if mine else (-1, -1), np.int64)
        phase, step = distribution.from_chief(self.strategy, [last])[0].tolist()
        return Position(phase, step) if phase >= 0 else None

    def _prepare(self) -> None:
        """Open the data and build the model, which is where bad input shows."""
        settings = self.settings
        parent = find_record(Path(settings.model)) if Path(settings.model).is_file() else None
        data, _ = open_data_like(parent, settings)
        training, self.held_back, split = data.for_training(settings.split)
        classes = settings.classes or data.classes
        if classes < max(2, data.classes):
            raise KqatError(
                f"'{settings.dataset}' has labels for {data.classes} class(es), and the model "
                f"would get {classes}. It needs at least two, and one for every label."
            )
        self.model, preprocessing = networks.starting_model(settings, training, classes)
        self._check_scheme_applies()
        self.stream = BatchStream(training, preprocessing, settings)
        images, _ = next(iter(plain_batches(training, preprocessing, limit=4)))
        from_logits = not networks.returns_probabilities(self.model, images)
        self.trainer = Trainer(settings, self.strategy, self.stream, self.checkpoints, from_logits)

        summary = {"training_examples": training.count, "split": split, "classes": classes}
        summary["class_names"] = data.class_names and list(data.class_names)
        self.record = Record(self.out / FILE_NAME, settings, preprocessing, summary)
        self._say(
            f"Data: {settings.dataset}, {classes} classes, {training.count:,} images to train on "
            f"and {self.held_back.count:,} to evaluate on ({split})",
            *data.notes,
            f"Model: {self.model.name}, {self.model.count_params():,} parameters; {preprocessing}",
        )

    def _count_steps(self) -> None:
        """Work out the length of each phase."""
        settings, per_epoch = self.settings, self.stream.steps_per_epoch
        pretrained, epochs = networks.starts_trained(settings), settings.float_epochs
        if epochs is None:
            epochs = 0 if pretrained else FLOAT_EPOCHS_FROM_SCRATCH
        self.trained = pretrained or epochs > 0
        self.float_steps = epochs * per_epoch
        self.steps = settings.epochs * per_epoch if settings.steps is None else settings.steps

    def _shared_values(self) -> dict[str, Any]:
        """What all workers must agree on, by the flag that sets it."""
        given = {flag(name): v for name, v in vars(self.settings).items() if name not in _LOCAL}
        return given | {
            "--dataset": self.record.data,
            "--model": (self.model.count_params(), self.stream.preprocessing, self.trained),
        }

    def _check_scheme_applies(self) -> None:
        """Refuse quantization options that the model or the chosen formats cannot take."""
        settings = self.settings
        chosen = settings.scheme() != Scheme() or settings.skip
        needs_float_model = chosen or settings.float_only or settings.float_epochs
        if needs_float_model and kqat.is_quantized(self.model):
            raise KqatError(
                f"'{settings.model}' is already quantized, and keeps its scheme. Leave out the "
                "quantization options, --float-only and --float-epochs, or give a float model."
            )
        if "onnx" in settings.formats:  # now, and not after the training
            importlib.import_module("kqat.formats.onnx").require("onnx")
        if chosen and "tflite" in settings.formats:
            _check_tflite_holds(settings.scheme())

    def _claim_folder(self) -> None:
        """Take over a resumed run's results, or else clear the folder. Then write `run.json`."""
        if self.position:
            earlier = read_record(self.record.path)
            if earlier.data != self.record.data:
                raise KqatError(
                    f"'{self.settings.dataset}' has other examples or classes than the run began "
                    "with. Give the same data, or give a checkpoint as --model, with a new --out."
                )
            self.record.results = earlier.results
            self._say(f"Resuming from {self.checkpoints.path(self.position)}")
        else:
            for path in run_folder.model_files_in(self.out):
                path.unlink()
        run_folder.remove_half_written(self.out)
        self.record.write()

    def train_float(self) -> None:
        """Run the float phase unless the run resumes past it, then save and measure the model."""
        settings, model = self.settings, self.model
        if self.position and PHASES[self.position.phase] != "float":
            return
        if self.float_steps:
            self._train(model, Phase("float", self.float_steps, settings.float_learning_rate))
            self.final = self._final_model(calibrate=True)
        if self.chief and self.trained and self.final is not model:
            self._save(model, run_folder.FLOAT_MODEL)
            self._evaluate("float", evaluation.keras_predictor(model))

    def train_final(self) -> None:
        """Run the second phase: quantization-aware training, or more float training."""
        name = "tune" if self.settings.float_only else "qat"
        self._train(self.final, Phase(name, self.steps, self.settings.learning_rate))

    def _final_model(self, calibrate: bool) -> Any:
        """Make the model of the second phase. `calibrate` lets it take its ranges from the data."""
        settings, stream = self.settings, self.stream
        if settings.float_only or kqat.is_quantized(self.model):
            return self.model
        calibration = None
        # Untrained BN statistics would give ranges far from those that training is about to see.
        if calibrate and (self.trained or not self.steps or settings.freeze_ranges == 0):
            self._say("Calibrating")
            batches = plain_batches(stream.split, stream.preprocessing, CALIBRATION_EXAMPLES)
            calibration = batches.map(lambda images, _: images)
        return kqat.quantize_model(
            self.model,
            calibration_data=calibration,
            input_shape=stream.preprocessing.shape,
            rules=[kqat.Rule(pattern, skip=True) for pattern in settings.skip],
            **vars(settings.scheme()),
        )

    def _train(self, model: Any, phase: Phase) -> None:
        """Run one phase, from its checkpoint if the run resumes in it, and record its results."""
        self._say("Training with quantization" if phase.name == "qat" else "Training in float")
        resume = self.position if self.position and self.position.phase == phase.index else None
        if results := self.trainer.train(model, phase, resume):
            self.record.results.setdefault("training", {})[phase.name] = results
        if digests := results.get("weights_by_worker"):
            verdict = "the same" if len(set(digests)) == 1 else "DIFFERENT"
            self._say(f"The workers hold {verdict} weights and ranges: {' '.join(digests)}")

    def export_and_evaluate(self) -> None:
        """Save the final model, export it in each format, and measure its accuracy."""
        settings, model, results = self.settings, self.final, self.record.results
        # A resumed run may have finished once already. Those files and scores are out of date.
        for name in run_folder.FINAL_MODELS[1:]:
            (self.out / name).unlink(missing_ok=True)
            results.get("bytes", {}).pop(name, None)
        for name in ("float",) if settings.float_only else ("qat", "tflite"):
            results.get("accuracy", {}).pop(name, None)
        self._save(model, "model.keras")
        self._evaluate("float" if settings.float_only else "qat", evaluation.keras_predictor(model))
        if settings.float_only:
            return
        shape = self.stream.preprocessing.shape
        batch_size = None if settings.free_batch else 1
        # .pb holds every scheme, so it goes first, and is written even if the others refuse.
        for suffix in (x for x in ("pb", "onnx", "tflite") if x in settings.formats):
            path = self.out / f"model.{suffix}"
            try:
                kqat.export(model, path, input_shape=shape, batch_size=batch_size)
            except KqatError as error:
                saved = self.out / "model.keras"
                raise KqatError(f"{error} The trained model is '{saved}'.") from error
            self._note_size(path)
        if settings.evaluate and "tflite" in settings.formats:
            self._evaluate("tflite", kqat.TFLiteModel(self.out / "model.tflite").predict)

    def _save(self, model: Any, name: str) -> None:
        with atomic_path(self.out / name) as temporary:
            model.save(str(temporary))
        self._note_size(self.out / name)

    def _note_size(self, path: Path) -> None:
        self.record.results.setdefault("bytes", {})[path.name] = path.stat().st_size
        self.record.write()

    def _evaluate(self, name: str, predict: evaluation.Predict) -> None:
        """Measure a model's accuracy and record it under `name`, unless evaluation is off."""
        if self.settings.evaluate:
            self._say(f"Evaluating the {name} model")
            limit = self.settings.eval_examples
            batches = plain_batches(self.held_back, self.stream.preprocessing, limit)
            scores = evaluation.accuracy(predict, batches)
            self.record.results.setdefault("accuracy", {})[name] = scores
            self.record.write()

    def _say(self, *lines: str) -> None:
        """Print progress, on the chief only."""
        if self.chief:
            print(*lines, sep="\n", flush=True)
