"""Small labelled images, and the files that hold them."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from PIL import Image

from kqat.training.pipeline import plain_batches
from kqat.training.preprocessing import Preprocessing

PROPERTY = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def pictures(count, side=8, channels=3, classes=3):
    """Noise, with labels in ascending order."""
    images = np.random.default_rng(0).integers(0, 256, (count, side, side, channels), np.uint8)
    return images, np.arange(count) * classes // count


def contents(split, size=None):
    """Every image of a split as pixels in 0..255, and the labels."""
    unchanged = Preprocessing((*(size or split.size), split.channels), white=255)
    images, labels = zip(*plain_batches(split, unchanged).as_numpy_iterator(), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def write_class_folders(root, images, labels, names=("ant", "bee", "cat")):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{index:04}.png")
    return root


def cifar_bytes(images, labels):
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return np.column_stack([labels, planes]).astype(np.uint8).tobytes()


@st.composite
def damaged(draw, data):
    """`data` with stretches overwritten, cut out or put in, and perhaps its end lost."""
    data = bytearray(data)
    for _ in range(draw(st.integers(0, 3))):
        start, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
        data[start : start + draw(st.just(len(new)) | st.integers(0, 4))] = new
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])
