"""Ranges and checks see the extremes of all the data, however long it is."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import chain, noise, output_grid

import kqat
from kqat.core.data import feeding

L = keras.layers
pytestmark = pytest.mark.filterwarnings("error::kqat.AccuracyWarning")


def detector(rows, faults=5):
    """A model that finds a spike in its first column, its data, and the rows with one."""
    model = chain(keras, L.Dense(2, "relu"), L.Dense(1, "sigmoid", name="alarm"), shape=(3,))
    hidden = np.float32([[1, 0], [0, 1], [0, -1]])
    model.set_weights([hidden, np.zeros(2), np.float32([[2], [0.1]]), np.float32([-16])])
    x, spikes = noise(rows, 3), np.linspace(rows // 2, rows - 1, faults).astype(int)
    x[spikes, 0] = np.linspace(11, 14, faults)
    return model, x, spikes


def alarms(q, x):
    return np.flatnonzero(np.array(q(x))[:, 0] > 0.5).tolist()


@pytest.mark.parametrize("call", ["quantize_model", "auto_quantize"])
def test_rare_events_are_found_late_in_a_long_generator(call):
    model, x, spikes = detector(12_000)
    data = (x[start : start + 8] for start in range(0, len(x), 8))
    if call == "auto_quantize":
        q = kqat.auto_quantize(model, data)
    else:
        q = kqat.quantize_model(model, calibration_data=data)
    assert alarms(q, x) == spikes.tolist() and "int16" not in kqat.summary(q)


@pytest.mark.parametrize(("faults", "least", "most"), [(5, 13.9, 14.1), (2, 4, 10)])
def test_calibration_keeps_an_extreme_that_recurs_and_clips_a_glitch(faults, least, most):
    model, x, _ = detector(400_000, faults)
    q = kqat.quantize_model(model)
    kqat.calibrate(q, x)
    assert least < output_grid(q, "image_quantize")[2] < most


def test_a_single_event_that_the_usual_range_clips_is_kept_all_the_same():
    model, x, spikes = detector(200_000, 1)
    assert alarms(kqat.quantize_model(model, calibration_data=x), x) == spikes.tolist()


def test_compare_sees_lost_events_and_passes_rows_that_have_none():
    model, x, _ = detector(8000)
    blind = kqat.quantize_model(model, calibration_data=x[:4000])
    assert kqat.compare(model, blind, x[:4000]).ok and kqat.compare(model, blind, x[:64]).ok
    assert not kqat.compare(model, blind, x).ok


@pytest.mark.parametrize("kind", ["generator", "data set"])
def test_data_that_repeats_ends_in_silence(kind, recwarn):
    x = noise(1400, 3)
    repeated = tf.data.Dataset.from_tensor_slices(x).batch(2).repeat()
    data = itertools.cycle(np.split(x, 700)) if kind == "generator" else repeated
    batches = [batch for batch, _ in feeding.raw_batches(data, "The data", most=2000)]
    assert np.array_equal(np.concatenate(batches), x) and not recwarn


def test_data_that_is_ever_new_ends_with_a_warning():
    data = (np.full((1, 3), n) for n in itertools.count())
    with pytest.warns(UserWarning, match="has not ended after 20,000 batches"):
        assert len(list(feeding.raw_batches(data, "The data"))) == 20_000


def test_compare_sees_lost_events_in_an_output_of_integers():
    scores, x, spikes = detector(4000)
    model = keras.Model(scores.inputs[0], keras.ops.cast(scores.outputs[0] > 0.5, "int32"))
    blind, q = (kqat.quantize_model(model, calibration_data=data) for data in (x[:2000], x))
    assert "the value 1 of" in kqat.compare(model, blind, x).verdict
    assert kqat.compare(model, q, x).ok and alarms(q, x) == spikes.tolist()


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_rare_events_survive_training(is_calibrated):
    model, x, _ = detector(6400, 0)
    x[150::200, 0] = np.linspace(11, 14, 32)
    q = kqat.auto_quantize(model, x) if is_calibrated else kqat.quantize_model(model)
    q.compile(keras.optimizers.SGD(1e-4), "binary_crossentropy")
    q.fit(x, np.float32(x[:, 0] > 8), verbose=0)
    assert alarms(q, x) == list(range(150, 6400, 200))


def test_the_search_knows_of_a_quiet_frame_that_its_sample_lacks(tmp_path):
    model, x = chain(keras, L.Masking(), L.SimpleRNN(4), shape=(3, 2)), 2 + noise(3000, 3, 2) / 4
    x[::2, 2], x[1501, 2] = 0, 1e-3
    kqat.export(kqat.auto_quantize(model, x), tmp_path / "q.tflite")
    assert kqat.inspect(tmp_path / "q.tflite").inputs[0]["dtype"] == "float32"
