"""Where the optimizers, metrics and layers of the two Keras differ for training."""

from typing import Any

import keras
import tensorflow as tf

from kqat.core.compat.kerases import KERASES, Layer, Model, Variable, is_keras3, keras_of, tf_keras
from kqat.core.compat.portable import as_tf_variable
from kqat.core.compat.reading import parts

_LOSS_SCALING = tuple(module.mixed_precision.LossScaleOptimizer for module in KERASES)


def next_learning_rate(optimizer: Any) -> float:
    """The rate of the coming step. tf_keras's `learning_rate` is that of the last one."""
    optimizer = _without_loss_scaling(optimizer)
    is_behind = isinstance(optimizer, tf_keras.optimizers.Optimizer)
    rate = optimizer._learning_rate if is_behind else optimizer.learning_rate
    if isinstance(rate, tf_keras.optimizers.schedules.LearningRateSchedule):
        rate = rate(optimizer.iterations)
    return float(tf.convert_to_tensor(rate))


def optimizer_variables(optimizer: Any) -> list[Variable]:
    """All that resuming needs. tf_keras leaves the loss scale out of `variables`."""
    if isinstance(optimizer, tf_keras.mixed_precision.LossScaleOptimizer) and optimizer.dynamic:
        scale = optimizer._loss_scale
        return [*optimizer.variables, scale.current_loss_scale, scale.counter]
    return list(optimizer.variables)


def build_optimizer(optimizer: Any, variables: list[Variable]) -> None:
    """Make the optimizer's own variables."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        optimizer = _without_loss_scaling(optimizer)
    optimizer.build(variables)


def build_for_training(model: Model, batch: Any) -> None:
    """Make the variables of the optimizer and the metrics, which a replica's step cannot."""
    if not is_keras3(keras_of(model)):
        return  # tf_keras makes them in the first step, outside the replicas
    if not _without_loss_scaling(model.optimizer).built:
        build_optimizer(model.optimizer, model.trainable_variables)
    if tf.distribute.has_strategy():
        local = model.distribute_strategy.experimental_local_results(batch)[0]
        model._symbolic_build(data_batch=local)


def loss_totals(model: Model) -> tuple[float, float] | None:
    """The sum of the epoch's losses so far and the sum of their weights, if Keras tracks them."""
    tracker: Any = next((metric for metric in model.metrics if metric.name == "loss"), None)
    if not isinstance(tracker, keras_of(model).metrics.Mean):
        return None
    total, count = (as_tf_variable(variable) for variable in (tracker.total, tracker.count))
    return float(total.numpy()), float(count.numpy())


def synchronize_batch_norm(model: Model) -> None:
    """Make each BN layer take its statistics over all replicas."""
    for layer in _batch_norms(model):
        layer.synchronized = True
        if not is_keras3(keras_of(model)):
            layer.fused = False


def unshared_norms(model: Model) -> list[Layer]:
    """The BN layers whose moving statistics Keras 3 lets go their own way on each replica.

    tf_keras averages them.
    """
    norms = _batch_norms(model) if is_keras3(keras_of(model)) else []
    return [norm for norm in norms if not norm.synchronized]


def _without_loss_scaling(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, _LOSS_SCALING) else optimizer


def _batch_norms(model: Model) -> list[Layer]:
    kind = keras_of(model).layers.BatchNormalization
    return [layer for layer in parts(model) if isinstance(layer, kind)]
