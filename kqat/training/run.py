"""`kqat train` from end to end: data, model, float phase, quantized phase, export, accuracy."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import kqat
from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.core.files import atomic_path
from kqat.scheme import Scheme
from kqat.training import distribution, networks, run_folder
from kqat.training.checkpoints import PHASES, Position
from kqat.training.evaluation import Predict, accuracy, keras_predictor, tflite_predictor
from kqat.training.phase import Phase, Trainer
from kqat.training.pipeline import Feed, plain_batches
from kqat.training.record import FILE_NAME, Record, find_record, open_data_like, read_record
from kqat.training.settings import Settings, flag

FLOAT_EPOCHS_FROM_SCRATCH = 5
CALIBRATION_EXAMPLES = 256
# Paths and pace, which may differ from one worker to the next.
_LOCAL = ("dataset", "data_dir", "model", "weights", "log_interval")


def train(
    settings: Settings, out: Path, resume: bool = False, overwrite: bool = False
) -> Record | None:
    """Carry out a run. The chief gets its record, and other workers None."""
    strategy = distribution.make_strategy(settings.distribute, settings.devices)
    run = _Run(settings, out, strategy, resume, overwrite)
    run.train_float()
    run.train_final()
    if run.chief:
        run.deliver()
        if run.out != out:
            run_folder.replace_earlier_run(run.out, out, settings)
            run.record.path = out / FILE_NAME
    distribution.wait_for_all(strategy)
    return run.record if run.chief else None


def _check_tflite_holds(scheme: Scheme) -> None:
    """Ask the exporter about a model of one layer, so that no run trains only to be refused."""
    keras = compat.KERASES[0]
    dense = keras.layers.Dense(2, kernel_initializer="identity", name="dense")
    probe, data = (
        keras.Sequential([keras.Input((2,), name="images"), dense]),
        np.array([[-1, 2]], np.float32),
    )
    q = kqat.quantize_model(probe, calibration_data=data, **vars(scheme))
    with tempfile.TemporaryDirectory() as folder:
        try:
            kqat.export(q, Path(folder) / "probe.tflite")
        except KqatError as error:
            raise KqatError(f"This scheme needs --formats pb. {error}") from error


class _Run:
    """One run of `kqat train`, from its data to its exported files.

    Attributes:
        out: The folder that it writes to.
        chief: Whether this worker writes to it.
        position: The phase and the step of the checkpoint that it resumes from, if any.
        model: The model as trained so far.
    """

    def __init__(
        self,
        settings: Settings,
        out: Path,
        strategy: tf.distribute.Strategy,
        resume: bool,
        overwrite: bool,
    ) -> None:
        self.settings, self.strategy = settings, strategy
        self.out = run_folder.to_work_in(out, settings, resume, overwrite)
        self.chief = distribution.is_chief(strategy)
        self.checkpoints = run_folder.checkpoints_of(self.out, settings)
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
        distribution.check_agreement(strategy, self._shared_facts())
        # A bad rule or layer must show now, not after hours in float or once a run is replaced.
        self.final = self._final_model(calibrate=not self.float_steps and not self.position)
        if self.chief:
            self._claim_folder()

    def _last_position(self, resume: bool) -> Position | None:
        mine = self.checkpoints.positions() if self.chief and resume else []
        last = np.array([mine[-1].phase, mine[-1].step] if mine else [-1, -1], np.int64)
        phase, step = distribution.from_chief(self.strategy, [last])[0].tolist()
        return Position(phase, step) if phase >= 0 else None

    def _prepare(self) -> None:
        """Open the data and build the model, which is where bad input shows."""
        settings = self.settings
        parent = find_record(Path(settings.model)) if Path(settings.model).is_file() else None
        data, _ = open_data_like(parent, settings.dataset, settings.data_dir)
        training, self.held_back, split = data.for_training(settings.split)
        classes = settings.classes or data.classes
        if classes < max(2, data.classes):
            raise KqatError(
                f"'{settings.dataset}' has labels for {data.classes} class(es), and the model "
                f"would get {classes}. It needs at least two, and one for every label."
            )
        self.model, preprocessing = networks.starting_model(settings, training, classes)
        self._check_scheme_applies()
        self.feed = Feed(
            training,
            preprocessing,
            settings.batch_size,
            settings.seed,
            settings.crop_padding,
            settings.flip,
        )
        images, _ = next(iter(plain_batches(training, preprocessing, limit=4)))
        from_logits = not networks.returns_probabilities(self.model, images)
        self.trainer = Trainer(settings, self.strategy, self.feed, self.checkpoints, from_logits)

        facts = {"training_examples": training.count, "split": split, "classes": classes}
        facts["class_names"] = data.class_names and list(data.class_names)
        self.record = Record(self.out / FILE_NAME, settings, preprocessing, facts)
        self._say(
            f"Data: {settings.dataset}, {classes} classes, {training.count:,} images to train on "
            f"and {self.held_back.count:,} to evaluate on ({split})",
            *data.notes,
            f"Model: {self.model.name}, {self.model.count_params():,} parameters; {preprocessing}",
        )

    def _count_steps(self) -> None:
        settings, per_epoch = self.settings, self.feed.steps_per_epoch
        pretrained, epochs = networks.starts_trained(settings), settings.float_epochs
        if epochs is None:
            epochs = 0 if pretrained else FLOAT_EPOCHS_FROM_SCRATCH
        self.trained = pretrained or epochs > 0
        self.float_steps = epochs * per_epoch
        self.steps = settings.epochs * per_epoch if settings.steps is None else settings.steps

    def _shared_facts(self) -> dict[str, Any]:
        given = {flag(name): v for name, v in vars(self.settings).items() if name not in _LOCAL}
        return given | {
            "--dataset": self.record.data,
            "--model": (self.model.count_params(), self.feed.preprocessing, self.trained),
        }

    def _check_scheme_applies(self) -> None:
        settings = self.settings
        chosen = settings.scheme() != Scheme() or settings.skip
        if kqat.is_quantized(self.model) and (
            chosen or settings.float_only or settings.float_epochs
        ):
            raise KqatError(
                f"'{settings.model}' is already quantized, and keeps its scheme. Leave out the "
                "quantization options, --float-only and --float-epochs, or give a float model."
            )
        if chosen and "tflite" in settings.formats:
            _check_tflite_holds(settings.scheme())

    def _claim_folder(self) -> None:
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
            for path in run_folder.earlier_files(self.out, self.settings):
                path.unlink()
        run_folder.remove_half_written(self.out)
        self.record.write()

    def train_float(self) -> None:
        settings, model = self.settings, self.model
        if self.position and PHASES[self.position.phase] != "float":
            return
        if self.float_steps:
            self._train(model, Phase("float", self.float_steps, settings.float_learning_rate))
            self.final = self._final_model(calibrate=True)
        if self.chief and self.trained and self.final is not model:
            self._save(model, run_folder.FLOAT_MODEL)
            self._evaluate("float", keras_predictor(model))

    def train_final(self) -> None:
        name = "tune" if self.settings.float_only else "qat"
        self._train(self.final, Phase(name, self.steps, self.settings.learning_rate))

    def _final_model(self, calibrate: bool) -> Any:
        settings, feed = self.settings, self.feed
        if settings.float_only or kqat.is_quantized(self.model):
            return self.model
        calibration = None
        # Untrained BN statistics would give ranges far from those that training is about to see.
        if calibrate and (self.trained or not self.steps or settings.freeze_ranges == 0):
            self._say("Calibrating")
            batches = plain_batches(feed.split, feed.preprocessing, CALIBRATION_EXAMPLES)
            calibration = batches.map(lambda images, _: images)
        return kqat.quantize_model(
            self.model,
            calibration_data=calibration,
            input_shape=feed.preprocessing.shape,
            rules=[kqat.Rule(pattern, skip=True) for pattern in settings.skip],
            **vars(settings.scheme()),
        )

    def _train(self, model: Any, phase: Phase) -> None:
        self._say("Training with quantization" if phase.name == "qat" else "Training in float")
        resume = self.position if self.position and self.position.phase == phase.index else None
        if facts := self.trainer.train(model, phase, resume):
            self.record.results.setdefault("training", {})[phase.name] = facts
        if digests := facts.get("weights_by_worker"):
            verdict = "the same" if len(set(digests)) == 1 else "DIFFERENT"
            self._say(f"The workers hold {verdict} weights and ranges: {' '.join(digests)}")

    def deliver(self) -> None:
        """Write the final files, and measure them."""
        settings, model, results = self.settings, self.final, self.record.results
        # What a shorter run left must not pass for this one's.
        for name in run_folder.FINAL_MODELS[1:]:
            (self.out / name).unlink(missing_ok=True)
            results.get("bytes", {}).pop(name, None)
        for name in ("float",) if settings.float_only else ("qat", "tflite"):
            results.get("accuracy", {}).pop(name, None)
        self._save(model, "model.keras")
        self._evaluate("float" if settings.float_only else "qat", keras_predictor(model))
        if settings.float_only:
            return
        # .pb holds every scheme, so it is safely there should TFLite refuse this one.
        for suffix in sorted(set(settings.formats)):
            path = self.out / f"model.{suffix}"
            batch_size = None if settings.free_batch else 1
            try:
                kqat.export(
                    model, path, input_shape=self.feed.preprocessing.shape, batch_size=batch_size
                )
            except KqatError as error:
                raise KqatError(
                    f"{error} The trained model is '{self.out / 'model.keras'}'."
                ) from error
            self._note_size(path)
        if settings.evaluate and "tflite" in settings.formats:
            self._evaluate("tflite", tflite_predictor(kqat.TFLiteModel(self.out / "model.tflite")))

    def _save(self, model: Any, name: str) -> None:
        with atomic_path(self.out / name) as temporary:
            model.save(str(temporary))
        self._note_size(self.out / name)

    def _note_size(self, path: Path) -> None:
        self.record.results.setdefault("bytes", {})[path.name] = path.stat().st_size
        self.record.write()

    def _evaluate(self, name: str, predict: Predict) -> None:
        if self.settings.evaluate:
            self._say(f"Evaluating the {name} model")
            batches = plain_batches(
                self.held_back, self.feed.preprocessing, self.settings.eval_examples
            )
            self.record.results.setdefault("accuracy", {})[name] = accuracy(predict, batches)
            self.record.write()

    def _say(self, *lines: str) -> None:
        if self.chief:
            print(*lines, sep="\n", flush=True)
