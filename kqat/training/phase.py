"""One phase of a run, float or quantized: replicate, restore, train, checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.callbacks import Monitor
from kqat.core import compat
from kqat.core.compat.training import build_optimizer, optimizer_variables, synchronize_batch_norm
from kqat.core.errors import KqatError
from kqat.core.numerics import xla
from kqat.training import distribution
from kqat.training.checkpoints import PHASES, Checkpoints, Position
from kqat.training.loop import fit
from kqat.training.model_files import load_model
from kqat.training.objective import make_loss, make_optimizer
from kqat.training.pipeline import Feed
from kqat.training.settings import Settings


@dataclass(frozen=True)
class Phase:
    """One stretch of training with a schedule of its own: in float, or with quantization."""

    name: str
    steps: int
    peak_rate: float

    @property
    def index(self) -> int:
        return PHASES.index(self.name)


@dataclass(frozen=True)
class Trainer:
    """What the phases of a run share."""

    settings: Settings
    strategy: tf.distribute.Strategy
    feed: Feed
    checkpoints: Checkpoints
    from_logits: bool

    def train(self, model: Any, phase: Phase, resume: Position | None = None) -> dict[str, Any]:
        """Train `model` in place, from its checkpoint at `resume`; return what to record of it.

        `model` itself stays uncompiled and outside the strategy, so that the chief can save,
        evaluate and export it without the other workers taking part.
        """
        settings, chief = self.settings, distribution.is_chief(self.strategy)
        if resume and chief:
            model.set_weights(load_model(self.checkpoints.path(resume)).get_weights())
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

        first = resume.step if resume else 0
        last = min(phase.steps, settings.max_steps or phase.steps)
        if not resume:
            checkpoint(0)
        if first >= last:
            return {}
        per_epoch = self.feed.steps_per_epoch
        monitor = Monitor(last, interval=settings.log_interval, verbose=chief, initial_step=first)
        every = max(1, round(settings.checkpoint_every * per_epoch))
        fit(
            compiled,
            self._distributed_batches(first),
            steps_per_epoch=per_epoch,
            epochs=-(-phase.steps // per_epoch),
            callbacks=[monitor, _Periodically(checkpoint, first, every, last)],
            initial_step=first,
            batches_per_step=settings.accumulate,
        )
        mean = float(np.mean(monitor.losses))
        facts: dict[str, Any] = {"first_step": first + 1, "last_step": last}
        facts["mean_loss"] = mean if np.isfinite(mean) else None
        if distribution.has_workers(self.strategy):
            facts["weights_by_worker"] = distribution.digests(self.strategy, model.get_weights())
        return facts

    def _replicate(self, model: Any) -> Any:
        if self.settings.distribute == "off":
            return model
        weights = distribution.from_chief(self.strategy, model.get_weights())
        with self.strategy.scope():
            replicated = type(model).from_config(model.get_config())
            if not replicated.built:
                replicated(tf.zeros((1, *self.feed.preprocessing.shape)))
            replicated.set_weights(weights)
        if self.settings.sync_bn:
            synchronize_batch_norm(replicated)
        return replicated

    def _compile(self, model: Any, phase: Phase) -> Any:
        """A compiled model around `model`, whose saved form then names no loss or schedule."""
        keras, settings = compat.keras_of(model), self.settings
        with self.strategy.scope():
            images = keras.Input(self.feed.preprocessing.shape)
            outer = keras.Model(images, model(images))
            loss = make_loss(
                model, self.from_logits, settings.label_smoothing, settings.weight_decay
            )
            optimizer = make_optimizer(model, settings, phase.peak_rate, phase.steps)
            outer.compile(optimizer, loss, jit_compile=self._compiles_steps)
            build_optimizer(outer.optimizer, outer.trainable_variables)
        return outer

    @property
    def _compiles_steps(self) -> bool:
        """On a CPU, XLA's convolutions are the slower. Nor can it hold the steps of replicas."""
        return not xla.on_cpu() and self.settings.distribute == "off" and xla.xla_available()

    def _restore_optimizer(self, variables: list[Any], position: Position) -> None:
        state = [variable.numpy() for variable in variables]
        if distribution.is_chief(self.strategy):
            state = self.checkpoints.optimizer_state(position, like=state)
        state = distribution.from_chief(self.strategy, state)
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)

    def _distributed_batches(self, first_step: int) -> Any:
        part = self.feed.batch_size // (
            self.strategy.num_replicas_in_sync * self.settings.accumulate
        )

        def of_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
            shard, shards = context.input_pipeline_id, context.num_input_pipelines
            return self.feed.batches(first_step, shard, shards).rebatch(part, drop_remainder=True)

        return self.strategy.distribute_datasets_from_function(of_worker)


class _Periodically(compat.Callback):
    """Calls `action(step)` every so many steps, and at the last."""

    def __init__(self, action: Callable[[int], None], step: int, every: int, last: int) -> None:
        super().__init__()
        self.action, self.step, self.every, self.last = action, step, every, last

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step += 1
        if self.step % self.every == 0 or self.step == self.last:
            self.action(self.step)
