"""The data sets and float checkpoints that the accuracy and fidelity benchmarks start from.

    python benchmarks/float_models.py mnist DATA --cache DIR

DATA holds gzipped IDX files (mnist, fashion_mnist) or the binary CIFAR-10 batches (cifar10).
The models are `tf_keras` ones, so that tfmot can start from the same checkpoint.
"""

import argparse
import gzip
import os
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras as keras

VALIDATION_IMAGES = 5000
BATCH = 64
CIFAR_SIZE = 64
EPOCHS = {"mnist": 6, "fashion_mnist": 10, "cifar10": 14}

Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Task:
    """A data set as uint8 images. Validation is the end of the official training set."""

    name: str
    train: Split
    validation: Split
    test: Split

    def prepare(self, images: tf.Tensor) -> tf.Tensor:
        images = tf.cast(images, tf.float32)
        if self.name == "cifar10":
            return tf.image.resize(images, (CIFAR_SIZE, CIFAR_SIZE)) / 127.5 - 1
        return images / 255

    def arrays(self, split: Split) -> Split:
        return self.prepare(split[0]).numpy(), split[1]

    def batches(self, seed: int) -> tf.data.Dataset:
        """Shuffled training batches without end."""
        data = tf.data.Dataset.from_tensor_slices(self.train)
        data = data.shuffle(len(self.train[1]), seed).repeat()
        if self.name == "cifar10":
            data = data.map(lambda image, label: (_crop_and_flip(image), label))
        return data.batch(BATCH).map(lambda x, y: (self.prepare(x), y)).prefetch(2)

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train[1]) // BATCH


def _crop_and_flip(image: tf.Tensor) -> tf.Tensor:
    padded = tf.pad(image, [[2, 2], [2, 2], [0, 0]], "REFLECT")
    return tf.image.random_flip_left_right(tf.image.random_crop(padded, (32, 32, 3)))


def _idx(folder: Path, prefix: str) -> Split:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
    labels = read(f"{prefix}-labels-idx1-ubyte.gz", 8)
    return np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]), labels.astype(np.int32)


def _cifar(folder: Path, pattern: str) -> Split:
    rows = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(folder.glob(pattern))])
    rows = rows.reshape(-1, 3073)
    return rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0].astype(np.int32)


def load_task(name: str, folder: Path) -> Task:
    if name == "cifar10":
        (x, y), test = _cifar(folder, "data_batch_*.bin"), _cifar(folder, "test_batch.bin")
    else:
        (x, y), test = _idx(folder, "train"), _idx(folder, "t10k")
    order = np.random.default_rng(0).permutation(len(y))
    train, held_out = order[:-VALIDATION_IMAGES], order[-VALIDATION_IMAGES:]
    return Task(name, (x[train], y[train]), (x[held_out], y[held_out]), test)


def compile_for_labels(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])


def _untrained(task: Task) -> keras.Model:
    if task.name == "cifar10":
        shape = (CIFAR_SIZE, CIFAR_SIZE, 3)
        model = keras.applications.MobileNetV2(
            shape, alpha=0.5, weights=None, classes=10, classifier_activation=None
        )
    else:
        import kqat

        model = kqat.applications.LeNet5(input_shape=(32, 32, 1), classes=10)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.95  # The stock 0.999 suits runs a hundred times as long.
    return model


def trained_float_model(task: Task, cache: Path) -> keras.Model:
    path = cache / f"{task.name}.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        model = _untrained(task)
        epoch = task.steps_per_epoch
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, (EPOCHS[task.name] - 1) * epoch, warmup_target=3e-3, warmup_steps=epoch
        )
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.05, jit_compile=False)
        optimizer.exclude_from_weight_decay(var_names=["gamma", "beta", "bias"])
        compile_for_labels(model, optimizer)
        model.fit(
            task.batches(seed=0),
            epochs=EPOCHS[task.name],
            steps_per_epoch=epoch,
            validation_data=task.arrays(task.validation),
            verbose=2,
        )
        cache.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return keras.models.load_model(path, compile=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=list(EPOCHS))
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    arguments = parser.parse_args()
    trained_float_model(load_task(arguments.task, arguments.data), arguments.cache)
