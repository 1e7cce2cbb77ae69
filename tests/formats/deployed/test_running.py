"""A file's `predict` takes any amount of data, whatever the file's batch size."""

import itertools

import keras
import pytest
import tensorflow as tf
from support import (
    calibrated,
    chain,
    decibels,
    file_predictions,
    forks_workers,
    function_model,
    noise,
)

import kqat

pytestmark = forks_workers

L = keras.layers


def test_a_file_predicts_all_of_a_long_stream(tmp_path):
    q = calibrated(chain(keras, L.Dense(2), shape=(3,)))
    assert len(file_predictions(q, itertools.repeat(noise(1, 3), 600), tmp_path)) == 600
    with pytest.raises(kqat.KqatError, match=r"without end.*\.take"):
        file_predictions(q, tf.data.Dataset.from_tensors(noise(1, 3)).repeat(), tmp_path)


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_predictions_keep_all_their_rows(batch_size, tmp_path):
    x = noise(7, 8)
    q = kqat.quantize_model(function_model(lambda x: tf.reshape(x, (-1, 4)), x), calibration_data=x)
    assert decibels(x.reshape(14, 4), file_predictions(q, x, tmp_path, batch_size=batch_size)) > 35


def test_a_batch_that_cannot_be_filled_up_is_refused(tmp_path):
    x = noise(3, 8)
    q = kqat.quantize_model(function_model(tf.transpose, x), calibration_data=x)
    with pytest.raises(kqat.KqatError, match="multiple of 4 examples"):
        file_predictions(q, x, tmp_path, batch_size=4)
