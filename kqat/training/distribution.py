"""Choosing a tf.distribute strategy, and keeping its workers in step.

A worker is one process of a multi-worker run. The chief is the worker that writes files. The
functions that exchange values are collective: every worker must call them, in the same order.
"""

import functools
import hashlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.core import KqatError

# Gradients travel in packs of this size: few messages, yet the first leaves during backprop.
_BYTES_PER_PACK = 32 * 2**20
_EXAMPLE = '{"cluster": {"worker": ["a:1234", "b:1234"]}, "task": {"type": "worker", "index": 0}}'


# Two strategies in one process give their collectives the same keys, and TensorFlow aborts them.
@functools.cache
def make_strategy(kind: str, devices: int | None = None) -> tf.distribute.Strategy:
    """Make the strategy for `--distribute KIND`, over `devices` devices if it is "mirrored".

    Call this before TensorFlow does any other work, which would fix the set of devices.
    """
    if kind == "multi-worker":
        _check_cluster()
        print("Waiting for the other workers", flush=True)
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=_BYTES_PER_PACK)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    if kind == "mirrored":
        return tf.distribute.MirroredStrategy(_local_devices(devices))
    return tf.distribute.get_strategy()


def _check_cluster() -> None:
    """Raise unless TF_CONFIG lists the workers, and this process among them."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        config["cluster"][config["task"]["type"]][config["task"]["index"]]
    except (LookupError, TypeError, ValueError) as error:
        raise KqatError(
            "--distribute multi-worker needs TF_CONFIG to list the workers and say which one this "
            f"is, as in TF_CONFIG='{_EXAMPLE}'."
        ) from error


def _local_devices(count: int | None) -> list[str]:
    """The names of `count` GPUs, or of all for None. With no GPU, the CPU is split into `count`."""
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and count:
        cpu = tf.config.list_physical_devices("CPU")[0]
        if not tf.config.get_logical_device_configuration(cpu):
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, parts)
    names = [device.name for device in tf.config.list_logical_devices("GPU" if gpus else "CPU")]
    if count and count > len(names):
        raise KqatError(f"--devices asks for {count}, but there are {len(names)}. Lower it.")
    return names[:count]


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Whether this process is the one that writes files."""
    return not has_workers(strategy) or strategy.extended.should_checkpoint


def has_workers(strategy: tf.distribute.Strategy) -> bool:
    """Whether the strategy spans several processes."""
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def from_chief(strategy: tf.distribute.Strategy, arrays: Sequence[Any]) -> list[np.ndarray]:
    """Send the chief's `arrays` to every worker, so that workers need share no file system.

    The other workers must pass arrays of the same shapes and types, whose values are ignored.
    """
    if not has_workers(strategy):
        return [np.asarray(array) for array in arrays]
    # A new distributed variable starts from the chief's value.
    with strategy.scope():
        return [np.asarray(tf.Variable(array).numpy()) for array in arrays]


def digests(strategy: tf.distribute.Strategy, arrays: Sequence[np.ndarray]) -> list[str]:
    """A short hash of each worker's own `arrays`, in the order of the workers."""
    mine = hashlib.blake2b(digest_size=8)
    for array in arrays:
        mine.update(np.asarray(array).tobytes())
    return [bytes(row.tolist()).hex() for row in _by_worker(strategy, list(mine.digest()))]


def check_agreement(strategy: tf.distribute.Strategy, values: Mapping[str, Any]) -> None:
    """Raise on every worker if they differ in any of `values`, whose keys name them for the user.

    Such workers would otherwise hang, or silently train different models.
    """
    if not has_workers(strategy):
        return
    rows = _by_worker(strategy, [zlib.crc32(repr(value).encode()) for value in values.values()])
    if names := [name for name, hashes in zip(values, rows.T, strict=True) if np.ptp(hashes)]:
        raise KqatError(
            f"The workers differ in {', '.join(names)}. Give each the same flags and the same "
            "data, also with --resume."
        )


def _by_worker(strategy: tf.distribute.Strategy, numbers: list[int]) -> np.ndarray:
    """Gather every worker's `numbers` into an array with one row for each worker."""
    row = tf.constant([numbers], tf.int64)
    rows = strategy.gather(strategy.run(lambda: tf.identity(row)), axis=0).numpy()
    return rows[:: len(strategy.extended.worker_devices)]


def wait_for_all(strategy: tf.distribute.Strategy) -> None:
    """Block until every worker gets here. One that left early would seem to have died."""
    if has_workers(strategy):
        strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), axis=None).numpy()
