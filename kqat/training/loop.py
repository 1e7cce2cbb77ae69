"""`kqat.training.fit`: a training loop for every tf.distribute strategy and either Keras.

Keras 3's own `fit` fails across workers while it inspects the first batch and gathers its logs. Its
`train_step` is sound, so this loop calls that and leaves the rest to Keras's callbacks.
"""

import itertools
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import tensorflow as tf

from kqat.core import KqatError, compat
from kqat.core.compat.training import build_for_training, unshared_norms
from kqat.layers import QuantizedLinear


def fit(
    model: Any,
    data: Any,
    *,
    steps_per_epoch: int,
    epochs: int = 1,
    callbacks: Sequence[Any] = (),
    initial_step: int = 0,
    batches_per_step: int = 1,
) -> Any:
    """Train a compiled model under the distribution strategy that it was built in.

    Args:
        model: A compiled model of either Keras, quantized or not.
        data: A `tf.data.Dataset` of global batches, or one that is already distributed. It must
            last for every step, so that no worker is left waiting for another: use `repeat()`.
        steps_per_epoch: How many training steps make an epoch.
        epochs: The number of the last epoch.
        callbacks: Keras callbacks. They run on every worker.
        initial_step: Steps already done, counted over all epochs. `data` starts after them.
        batches_per_step: The optimizer's `gradient_accumulation_steps`, if it has any.

    Returns:
        Keras's `History`.

    Raises:
        KqatError: The model is not compiled, an argument is not valid, or the data runs out.
    """
    keras = compat.keras_of(model)
    if getattr(model, "optimizer", None) is None:
        raise KqatError("The model is not compiled. Call model.compile in the strategy's scope.")
    for name, count in (("steps_per_epoch", steps_per_epoch), ("epochs", epochs)):
        if not isinstance(count, Integral) or count < 1:
            raise KqatError(f"{name}={count!r} is not valid. Give a whole number of 1 or more.")
    strategy = model.distribute_strategy
    if isinstance(data, tf.data.Dataset):
        data = strategy.experimental_distribute_dataset(data)
    elif not isinstance(data, tf.distribute.DistributedDataset):
        raise KqatError(
            f"fit takes a tf.data.Dataset of batches, not {type(data).__name__}. Make one with "
            "tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(size)."
        )

    statistics = _unshared_statistics(model) if strategy.num_replicas_in_sync > 1 else []

    def on_replica(batch: Any) -> None:
        before = [tf.convert_to_tensor(variable) for variable in statistics]
        model.train_step(batch)
        if statistics:
            _average_changes(statistics, before)

    @tf.function(reduce_retracing=True)
    def train_on(batch: Any) -> dict[str, tf.Tensor]:
        strategy.run(on_replica, args=(batch,))
        return model.get_metrics_result()

    hooks = keras.callbacks.CallbackList(
        list(callbacks), add_history=True, model=model, epochs=epochs, steps=steps_per_epoch
    )
    first_epoch, first_step = divmod(initial_step, steps_per_epoch)
    batches = _until_exhausted(data)
    first_batch = next(batches)
    batches = itertools.chain([first_batch], batches)
    logs: dict[str, float] = {}
    with strategy.scope():
        build_for_training(model, first_batch)
        model.stop_training = False
        hooks.on_train_begin()
        for epoch in range(first_epoch, epochs):
            model.reset_metrics()
            hooks.on_epoch_begin(epoch)
            for step in range(first_step if epoch == first_epoch else 0, steps_per_epoch):
                hooks.on_train_batch_begin(step)
                for batch in itertools.islice(batches, batches_per_step):
                    logs = {name: value.numpy().tolist() for name, value in train_on(batch).items()}
                hooks.on_train_batch_end(step, logs)
                if model.stop_training:
                    break
            hooks.on_epoch_end(epoch, dict(logs))
            if model.stop_training:
                break
        hooks.on_train_end(logs)
    return model.history


def _unshared_statistics(model: Any) -> list[Any]:
    """The moving statistics of batch normalization that would drift apart between replicas.

    A quantized layer averages those of the normalization that it has folded in, so they are left
    out.
    """
    folded = {
        id(part.norm) for part in compat.layer_tree(model) if isinstance(part, QuantizedLinear)
    }
    norms = [norm for norm in unshared_norms(model) if id(norm) not in folded]
    return [variable for norm in norms for variable in (norm.moving_mean, norm.moving_variance)]


def _average_changes(variables: list[Any], before: list[tf.Tensor]) -> None:
    """Set each variable to its value `before` the step, plus the replicas' mean change.

    Averaging the values themselves could move frozen statistics, through rounding.
    """
    changes = [variable - old for variable, old in zip(variables, before, strict=True)]
    means = tf.distribute.get_replica_context().all_reduce("MEAN", changes)
    for variable, old, change in zip(variables, before, means, strict=True):
        variable.assign(old + change)


def _until_exhausted(data: Any) -> Iterator[Any]:
    """Yield the batches, and raise a KqatError if one more is asked for."""
    yield from data
    raise KqatError("The data ran out before the last step. Add .repeat() to the dataset.")
