"""The loss, the optimizer and the learning-rate schedule that `phase.py` compiles a model with."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.training.networks import policies_of
from kqat.training.settings import Settings

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def make_loss(model: Any, settings: Settings, from_logits: bool) -> Loss:
    """Make a cross-entropy loss that takes class numbers and the model's outputs.

    Args:
        model: The model to train.
        settings: Their `label_smoothing` is the probability that moves from the true class to the
            others, in equal shares (after Szegedy et al., 2016, arXiv:1512.00567). Their
            `weight_decay` times each kernel is added to that kernel's gradient.
        from_logits: Whether the model returns logits, and not probabilities.
    """
    keras = compat.keras_of(model)
    kernels = [weight for weight in model.trainable_weights if "kernel" in weight.name]

    def cross_entropy(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        classes = outputs.shape[-1]
        targets = tf.one_hot(tf.cast(tf.reshape(labels, [-1]), tf.int32), classes)
        # Keras spreads its share over all classes, the true one included.
        spread = settings.label_smoothing * classes / (classes - 1)
        loss = keras.losses.categorical_crossentropy(
            targets, tf.cast(outputs, tf.float32), from_logits, spread
        )
        if not settings.weight_decay:
            return loss
        penalty = settings.weight_decay * tf.add_n([tf.nn.l2_loss(kernel) for kernel in kernels])
        # The penalty gives its gradient but not its value, so the loss that is reported is the
        # cross-entropy alone.
        return loss + (penalty - tf.stop_gradient(penalty))

    return cross_entropy


def make_optimizer(model: Any, settings: Settings, peak_rate: float, steps: int) -> Any:
    """Make the optimizer for a phase of `steps` steps, whose learning rate peaks at `peak_rate`.

    A float16 model gets dynamic loss scaling (Micikevicius et al., 2018, arXiv:1710.03740).
    """
    keras = compat.keras_of(model)
    options: dict[str, Any] = {"learning_rate": make_schedule(keras, settings, peak_rate, steps)}
    if settings.accumulate > 1:
        if not compat.is_keras3(keras):
            raise KqatError("--accumulate needs Keras 3. Leave it out and lower --batch-size.")
        options["gradient_accumulation_steps"] = settings.accumulate
    if settings.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(momentum=settings.momentum, **options)
    else:
        optimizer = keras.optimizers.Adam(**options)
    if "mixed_float16" in policies_of(model):
        return keras.mixed_precision.LossScaleOptimizer(
            optimizer, initial_scale=settings.loss_scale
        )
    return optimizer


def make_schedule(keras: ModuleType, settings: Settings, peak: float, steps: int) -> Any:
    """Make a learning-rate schedule: a linear warm-up, then one of Keras's decays.

    Args:
        keras: The Keras that the optimizer belongs to.
        settings: Give the decay and the steps of warm-up. The decay "steps" divides the rate by 10
            at 30%, 60% and 80% of the steps.
        peak: The rate at the end of the warm-up.
        steps: The length of the schedule, including the warm-up.
    """
    name, warmup = settings.schedule, settings.warmup_steps
    schedules = keras.optimizers.schedules
    span = max(1, steps - warmup)
    if name == "cosine":
        decay = schedules.CosineDecay(peak, span)
    elif name == "steps":
        # Keras keeps the earlier rate at the boundary itself.
        boundaries = [steps * tenths // 10 - warmup - 1 for tenths in (3, 6, 8)]
        decay = schedules.PiecewiseConstantDecay(boundaries, [peak * 0.1**n for n in range(4)])
    else:
        end = peak if name == "constant" else 0.0
        decay = schedules.PolynomialDecay(peak, span, end, power=2 if name == "polynomial" else 1)
    if not warmup and settings.accumulate == 1:
        return decay

    class Shifted(schedules.LearningRateSchedule):  # type: ignore[name-defined]
        """The decay after a linear warm-up, counted in whole accumulated steps."""

        def __call__(self, step: Any) -> tf.Tensor:
            # Keras counts each batch of an accumulated step as a step of the schedule.
            step = tf.cast(step, tf.int32) // settings.accumulate
            rising = peak * tf.cast(step + 1, tf.float32) / max(1, warmup)
            return tf.where(step < warmup, rising, decay(tf.maximum(step - warmup, 0)))

    return Shifted()
