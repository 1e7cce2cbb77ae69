"""What the examples share: kqat's sample of Fashion-MNIST (Zalando Research), and a classifier."""

import argparse

import keras
import numpy as np
from keras import layers

from kqat.training.data import SAMPLE_FOLDER
from kqat.training.data.idx import read_idx

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def arguments(description: str, epochs: int = 5) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--examples", type=int, default=6000, help="of each split, at most")
    parser.add_argument("--epochs", type=int, default=epochs, help="of training in float")
    keras.utils.set_random_seed(0)
    return parser.parse_args()


def read(split: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Images in 0..1 and their classes. The splits are "train" and "t10k"."""
    images, labels = (
        read_idx(next(SAMPLE_FOLDER.glob(f"{split}-{x}*"))) for x in ("images", "labels")
    )
    return np.float32(images[:count].reshape(-1, 28, 28, 1)) / 255, labels[:count]


def convolutional() -> keras.Model:
    blocks = []
    for filters in (16, 32):
        blocks += [
            layers.Conv2D(filters, 3, 2),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
        ]
    head = [
        layers.Flatten(),
        layers.Dense(32, "relu", name="hidden"),
        layers.Dense(10, name="head"),
    ]
    return keras.Sequential([keras.Input((28, 28, 1), name="image"), *blocks, *head])


def train(
    model: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, rate: float = 2e-3
) -> keras.Model:
    model.compile(keras.optimizers.Adam(rate), LOSS)
    model.fit(x, y, epochs=epochs, verbose=0)
    return model


def accuracy(scores: np.ndarray, y: np.ndarray) -> str:
    return f"{np.mean(np.argmax(scores, -1) == y):.1%}"
