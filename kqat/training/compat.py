"""Where the optimizers, metrics and layers of the two Keras differ for training."""

from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.layers.linear import QuantizedLinear


def plain_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def next_learning_rate(optimizer: Any) -> float:
    """The rate of the coming step; tf_keras's `learning_rate` is that of the last one."""
    optimizer = plain_optimizer(optimizer)
    rate: Any = getattr(optimizer, "_learning_rate", None)
    step = getattr(optimizer, "_iterations", None)
    rate = (
        rate(step) if hasattr(rate, "get_config") and step is not None else optimizer.learning_rate
    )
    return float(tf.convert_to_tensor(rate))


def optimizer_variables(optimizer: Any) -> list[Any]:
    """All that resuming needs; tf_keras leaves the loss scale out of `variables`."""
    scale = getattr(optimizer, "_loss_scale", None)
    extra = [scale.current_loss_scale, scale.counter] if scale is not None else []
    return [*optimizer.variables, *extra]


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    (optimizer if hasattr(optimizer, "build") else optimizer.inner_optimizer).build(variables)


def build_for_training(model: Any, batch: Any) -> None:
    """Make the variables of the optimizer and the metrics, which a replica's step cannot."""
    if not getattr(plain_optimizer(model.optimizer), "built", True):
        build_optimizer(model.optimizer, model.trainable_variables)
    if compat.is_keras3(compat.keras_of(model)) and tf.distribute.has_strategy():
        local = model.distribute_strategy.experimental_local_results(batch)[0]
        model._symbolic_build(data_batch=local)


def loss_totals(model: Any) -> tuple[float, float] | None:
    """The sum of the epoch's losses so far and the sum of their weights, if Keras tracks them."""
    tracker: Any = next((metric for metric in model.metrics if metric.name == "loss"), None)
    if not hasattr(tracker, "total") or not hasattr(tracker, "count"):
        return None
    total, count = (compat.as_tf_variable(v) for v in (tracker.total, tracker.count))
    return float(total.numpy()), float(count.numpy())


def synchronize_batch_norm(model: Any) -> None:
    """Make each BN layer take its statistics over all replicas."""
    for layer in _batch_norms(model):
        layer.synchronized = True
        if not compat.is_keras3(compat.keras_of(model)):
            layer.fused = False


def unshared_statistics(model: Any) -> list[Any]:
    """Keras 3 lets a float BN's moving statistics go their own way on each replica.

    tf_keras averages them, and so does a quantized layer for the BN that it folds.
    """
    if not compat.is_keras3(compat.keras_of(model)):
        return []
    folded = {id(part.norm) for part in compat.parts(model) if isinstance(part, QuantizedLinear)}
    layers = [bn for bn in _batch_norms(model) if not bn.synchronized and id(bn) not in folded]
    return [variable for layer in layers for variable in (layer.moving_mean, layer.moving_variance)]


def _batch_norms(model: Any) -> list[Any]:
    kind = compat.keras_of(model).layers.BatchNormalization
    return [layer for layer in compat.parts(model) if isinstance(layer, kind)]
