"""Training a model through one phase of a run, in float or with quantization.

`run.py` calls `Trainer.train` for each phase. The trainer replicates the model over the devices,
compiles it, restores any checkpoint, and runs `loop.fit` while it writes new checkpoints.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.callbacks import Monitor
from kqat.core import KqatError, compat
from kqat.core.compat.training import build_optimizer, optimizer_variables, synchronize_batch_norm
from kqat.core.numerics import xla
from kqat.training import distribution, loop, model_files, objective
from kqat.training.pipeline import BatchStream
from kqat.training.run_folder import PHASES, Checkpoints, Position
from kqat.training.settings import Settings


@dataclass(frozen=True)
class Phase:
    """One stretch of training with a learning-rate schedule of its own.

    Attributes:
        name: One of `PHASES`.
        steps: The length of the schedule. `--max-steps` may stop the phase sooner.
        peak_rate: The highest learning rate.
    """

    name: str
    steps: int
    peak_rate: float

    @property
    def index(self) -> int:
        return PHASES.index(self.name)


@dataclass(frozen=True)
class Trainer:
    """Trains a model through a phase. Its fields are what all phases of a run share.

    `from_logits` says whether the model returns logits, and not probabilities.
    """

    settings: Settings
    strategy: tf.distribute.Strategy
    stream: BatchStream
    checkpoints: Checkpoints
    from_logits: bool

    def train(self, model: Any, phase: Phase, resume: Position | None = None) -> dict[str, Any]:
        """Train `model` in place, to the end of the phase.

        `model` itself stays uncompiled and outside the strategy, so that the chief can save,
        evaluate and export it without the other workers taking part.

        Args:
            model: The float or quantized model.
            phase: The phase to run.
            resume: The checkpoint of this phase to go on from. None starts at step 0.

        Returns:
            The phase's entry for `run.json`, which is empty if no step was left to run.
        """
        settings, chief = self.settings, distribution.is_chief(self.strategy)
        if resume and chief:
            model.set_weights(model_files.load_model(self.checkpoints.path(resume)).get_weights())
        replicated = self._replicate(model)
        compiled = self._compile(replicated, phase)
        variables = optimizer_variables(compiled.optimizer)
        if resume:
            self._restore_optimizer(variables, resume)

        def checkpoint(step: int) -> None:
            # Every worker reads, because reading averages the replicas' BN statistics.
            weights = replicated.get_weights()
            if not all(np.isfinite(weight).all() for weight in weights):
                raise KqatError(
                    f"The weights are NaN or infinite at step {step}; earlier checkpoints are "
                    "kept. Lower the learning rate, or add --warmup-steps."
                )
            if replicated is not model:
                model.set_weights(weights)
            state = [variable.numpy() for variable in variables]
            if chief:
                self.checkpoints.save(Position(phase.index, step), model, state)
                self.checkpoints.keep_last(settings.keep_checkpoints)

        first = resume.step if resume else 0
        last = min(phase.steps, settings.max_steps or phase.steps)
        if not resume:
            checkpoint(0)
        if first >= last:
            return {}
        per_epoch = self.stream.steps_per_epoch
        monitor = Monitor(last, interval=settings.log_interval, verbose=chief, initial_step=first)
        every = max(1, round(settings.checkpoint_every * per_epoch))

        def after_step(*_: Any, **__: Any) -> None:
            step = first + len(monitor.losses)
            if step % every == 0 or step == last:
                checkpoint(step)

        saver = compat.keras_of(model).callbacks.LambdaCallback(on_train_batch_end=after_step)
        loop.fit(
            compiled,
            self._distributed_batches(first),
            steps_per_epoch=per_epoch,
            epochs=-(-phase.steps // per_epoch),
            callbacks=[monitor, saver],
            initial_step=first,
            batches_per_step=settings.accumulate,
        )
        mean = float(np.mean(monitor.losses))
        results: dict[str, Any] = {"first_step": first + 1, "last_step": last}
        results["mean_loss"] = mean if np.isfinite(mean) else None
        if distribution.has_workers(self.strategy):
            results["weights_by_worker"] = distribution.digests(self.strategy, model.get_weights())
        return results

    def _replicate(self, model: Any) -> Any:
        """A copy of `model` in the strategy's scope, with the chief's weights.

        A run that is not distributed needs no copy, and gets `model` itself.
        """
        if self.settings.distribute == "off":
            return model
        weights = distribution.from_chief(self.strategy, model.get_weights())
        with self.strategy.scope():
            replicated = type(model).from_config(model.get_config())
            if not replicated.built:
                replicated(tf.zeros((1, *self.stream.preprocessing.shape)))
            replicated.set_weights(weights)
        if self.settings.sync_bn:
            synchronize_batch_norm(replicated)
        return replicated

    def _compile(self, model: Any, phase: Phase) -> Any:
        """Wrap `model` in another model and compile that, so that `model` saves without a loss."""
        keras, settings = compat.keras_of(model), self.settings
        with self.strategy.scope():
            images = keras.Input(self.stream.preprocessing.shape)
            outer = keras.Model(images, model(images))
            loss = objective.make_loss(model, settings, self.from_logits)
            optimizer = objective.make_optimizer(model, settings, phase.peak_rate, phase.steps)
            # On a CPU, XLA's convolutions are slower. Nor can XLA compile a step of replicas.
            use_xla = not xla.on_cpu() and settings.distribute == "off" and xla.xla_available()
            outer.compile(optimizer, loss, jit_compile=use_xla)
            build_optimizer(outer.optimizer, outer.trainable_variables)
        return outer

    def _restore_optimizer(self, variables: list[Any], position: Position) -> None:
        """Set the optimizer's variables on every worker from the chief's checkpoint."""
        state = [variable.numpy() for variable in variables]
        if distribution.is_chief(self.strategy):
            state = self.checkpoints.optimizer_state(position, like=state)
        state = distribution.from_chief(self.strategy, state)
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)

    def _distributed_batches(self, first_step: int) -> Any:
        """The batches from `first_step` on, each split over the replicas or accumulated parts."""
        parts = self.strategy.num_replicas_in_sync * self.settings.accumulate
        size = self.settings.batch_size // parts

        def of_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
            shard, shards = context.input_pipeline_id, context.num_input_pipelines
            return self.stream.batches(first_step, shard, shards).rebatch(size, drop_remainder=True)

        return self.strategy.distribute_datasets_from_function(of_worker)
