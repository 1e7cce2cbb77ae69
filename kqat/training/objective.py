"""The loss and the optimizer of a run."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.training.networks import policies_of
from kqat.training.schedules import make_schedule
from kqat.training.settings import Settings


def make_loss(
    model: Any, from_logits: bool, label_smoothing: float = 0.0, weight_decay: float = 0.0
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Cross-entropy of class numbers, whose gradient has `weight_decay` x kernel added."""
    keras = compat.keras_of(model)
    kernels = [weight for weight in model.trainable_weights if "kernel" in weight.name]

    def cross_entropy(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        classes = outputs.shape[-1]
        targets = tf.one_hot(tf.cast(tf.reshape(labels, [-1]), tf.int32), classes)
        # Keras spreads its share over all classes, the true one included.
        spread = label_smoothing * classes / (classes - 1)
        loss = keras.losses.categorical_crossentropy(
            targets, tf.cast(outputs, tf.float32), from_logits, spread
        )
        if not weight_decay:
            return loss
        penalty = weight_decay * tf.add_n([tf.nn.l2_loss(kernel) for kernel in kernels])
        # The penalty gives its gradient but not its value, so the loss that is reported is the
        # cross-entropy alone.
        return loss + (penalty - tf.stop_gradient(penalty))

    return cross_entropy


def make_optimizer(model: Any, settings: Settings, peak_rate: float, steps: int) -> Any:
    keras = compat.keras_of(model)
    schedule = make_schedule(
        keras, settings.schedule, peak_rate, steps, settings.warmup_steps, settings.accumulate
    )
    options: dict[str, Any] = {"learning_rate": schedule}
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
