"""The differences between the two Keras in optimizers, metrics and distributed training.

`callbacks.py` and the training loop in `training/` use these functions.
"""

from typing import Any

import keras
import tensorflow as tf

from kqat.core.compat.kerases import KERASES, Layer, Model, Variable, is_keras3, keras_of, tf_keras
from kqat.core.compat.reading import layer_tree
from kqat.core.compat.variables import as_tf_variable

_LOSS_SCALING = tuple(module.mixed_precision.LossScaleOptimizer for module in KERASES)


def next_learning_rate(optimizer: Any) -> float:
    """Return the coming step's learning rate. tf_keras's `learning_rate` is the last step's."""
    optimizer = _without_loss_scaling(optimizer)
    is_behind = isinstance(optimizer, tf_keras.optimizers.Optimizer)
    rate = optimizer._learning_rate if is_behind else optimizer.learning_rate
    if isinstance(rate, tf_keras.optimizers.schedules.LearningRateSchedule):
        rate = rate(optimizer.iterations)
    return float(tf.convert_to_tensor(rate))


def optimizer_variables(optimizer: Any) -> list[Variable]:
    """Return all the optimizer's variables that resuming needs.

    That includes a dynamic loss scale, which tf_keras leaves out of `variables`.
    """
    if isinstance(optimizer, tf_keras.mixed_precision.LossScaleOptimizer) and optimizer.dynamic:
        scale = optimizer._loss_scale
        return [*optimizer.variables, scale.current_loss_scale, scale.counter]
    return list(optimizer.variables)


def build_optimizer(optimizer: Any, variables: list[Variable]) -> None:
    """Make the optimizer's own variables, such as momentum, for training `variables`."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        optimizer = _without_loss_scaling(optimizer)
    optimizer.build(variables)


def build_for_training(model: Model, batch: Any) -> None:
    """Make the optimizer's and the metrics' variables, which a replica's step cannot do.

    Args:
        model: The compiled model.
        batch: A training batch, distributed if a strategy is in use. Only its shapes matter.
    """
    if not is_keras3(keras_of(model)):
        return  # tf_keras makes them in the first step, outside the replicas
    if not _without_loss_scaling(model.optimizer).built:
        build_optimizer(model.optimizer, model.trainable_variables)
    if tf.distribute.has_strategy():
        local = model.distribute_strategy.experimental_local_results(batch)[0]
        model._symbolic_build(data_batch=local)


def loss_totals(model: Model) -> tuple[float, float] | None:
    """Return the sum of the epoch's losses so far and the sum of their weights.

    Returns None if the model has no mean metric named "loss".
    """
    tracker: Any = next((metric for metric in model.metrics if metric.name == "loss"), None)
    if not isinstance(tracker, keras_of(model).metrics.Mean):
        return None
    total, count = (as_tf_variable(variable) for variable in (tracker.total, tracker.count))
    return float(total.numpy()), float(count.numpy())


def synchronize_batch_norm(model: Model) -> None:
    """Make each batch normalization layer in the model take its statistics over all replicas."""
    for layer in _batch_norms(model):
        layer.synchronized = True
        if not is_keras3(keras_of(model)):
            layer.fused = False


def unshared_norms(model: Model) -> list[Layer]:
    """Return the batch normalization layers whose moving statistics differ between replicas.

    Those are Keras 3's unsynchronized ones. tf_keras averages the statistics itself.
    """
    norms = _batch_norms(model) if is_keras3(keras_of(model)) else []
    return [norm for norm in norms if not norm.synchronized]


def _without_loss_scaling(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, _LOSS_SCALING) else optimizer


def _batch_norms(model: Model) -> list[Layer]:
    kind = keras_of(model).layers.BatchNormalization
    return [layer for layer in layer_tree(model) if isinstance(layer, kind)]
