import numpy as np
import pytest
import tensorflow as tf
from training.datasets import pictures

from kqat.core.errors import KqatError
from kqat.training.data.splits import from_arrays
from kqat.training.evaluation import accuracy
from kqat.training.pipeline import BatchStream
from kqat.training.preprocessing import Preprocessing
from kqat.training.settings import Settings

X, Y = pictures(18, classes=18)


def batches(count, *, first_step=0, shard=(0, 1), seed=0, **augmentation):
    split = from_arrays("memory", {"train": (X, Y)}).splits["train"]
    settings = Settings(batch_size=4, seed=seed, **augmentation)
    stream = BatchStream(split, Preprocessing((8, 8, 3), white=255), settings)
    taken = stream.batches(first_step, *shard).take(count).as_numpy_iterator()
    return [np.stack(part) for part in zip(*taken, strict=True)]


def test_each_epoch_is_a_new_order_without_repeats():
    images, labels = batches(8)
    first, second = labels.reshape(2, 16).tolist()
    assert len(set(first)) == len(set(second)) == 16
    assert sorted(first) != first != second
    np.testing.assert_array_equal(images, X[labels])
    assert (batches(8, seed=1)[1] != labels).any()


def test_resuming_and_sharding_leave_the_stream_as_it_is():
    options = {"crop_padding": 2, "flip": True}
    whole, _ = batches(10, **options)
    np.testing.assert_array_equal(batches(5, first_step=5, **options)[0], whole[5:])
    for shard in range(2):
        part, _ = batches(10, shard=(shard, 2), **options)
        np.testing.assert_array_equal(part, whole[:, shard::2])


def test_augmentation_is_every_crop_and_flip_and_nothing_else():
    images, labels = batches(60, crop_padding=1, flip=True)
    padded = np.pad(X, [(0, 0), (1, 1), (1, 1), (0, 0)])
    seen = set()
    for image, label in zip(images.reshape(-1, 8, 8, 3), labels.ravel(), strict=True):
        (match,) = (
            (top, left, step)
            for top, left in np.ndindex(3, 3)
            for step in (1, -1)
            if np.array_equal(image, padded[label, top : top + 8, left : left + 8][:, ::step])
        )
        seen.add(match)
    assert len(seen) == 18


def test_preprocessing():
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.25, 2.0)
    images = Preprocessing((4, 6, 3), mean=mean, std=std)(tf.fill((1, 8, 8, 1), 51.0))
    np.testing.assert_allclose(images, np.tile([0.2, 0, -0.05], (1, 4, 6, 1)), atol=1e-6)
    with pytest.raises(KqatError, match="--mean has 3 values"):
        Preprocessing((4, 4, 1), mean=mean)


def test_a_tie_goes_to_the_lower_class():
    labelled = tf.data.Dataset.from_tensor_slices((tf.zeros((4, 7)), [0, 1, 4, 5])).batch(3)
    assert accuracy(lambda scores: scores, labelled) == {"top1": 0.25, "top5": 0.75, "examples": 4}
