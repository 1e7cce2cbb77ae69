"""Bad input gets an error that names the cause and the remedy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import IMAGE, calibrated, chain, classifier, images

import kqat


def refused(message):
    return pytest.raises(kqat.KqatError, match=message)


@pytest.fixture(scope="module")
def model():
    return classifier(keras)


@pytest.fixture(scope="module")
def q(model):
    return calibrated(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bit": (8, 8)}, "Unknown option 'bit'. Did you mean 'bits'"),
        ({"bits": 8}, r"bits=8 is not valid. Give a pair"),
        ({"bits": (1, 8)}, "from 2 to 16"),
        ({"per_channel": (True, True)}, "per-channel activations"),
        ({"freeze_bn": True}, "Give the training step"),
        ({"learned_ranges": True, "freeze_ranges": 5}, "only one of the two"),
        ({"rules": [kqat.Rule("cnv")]}, "matches no layer.*Did you mean 'conv'"),
        ({"rules": ["conv"]}, "list of kqat.Rule"),
        ({"input_shape": (1, *IMAGE)}, "does not fit input 'image'"),
        ({"calibration_data": images(0)}, "is empty"),
        ({"calibration_data": iter([])}, "is empty"),
        ({"calibration_data": images(2, (9, 9, 3))}, "input 'image' takes"),
        ({"calibration_data": images() * np.nan}, "NaN or infinite"),
        ({"calibration_data": "photos/"}, "not batches of numbers"),
        ({"calibration_data": [images(), images()]}, "holds 2 arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_of_quantize_model(model, options, message):
    with refused(message):
        kqat.quantize_model(model, **options)


def test_the_wrong_kind_of_model(model, q, tmp_path):
    with refused("takes a Keras model, but got str"):
        kqat.quantize_model("model.keras")
    with refused("already quantized"):
        kqat.quantize_model(q)
    with refused("does not state its inputs. Pass input_shape"):
        kqat.quantize_model(keras.Sequential([keras.layers.Dense(2)]))
    with refused("is not quantized"):
        kqat.export(model, tmp_path / "q.tflite")
    with refused("never seen data.*kqat.calibrate"):
        kqat.export(kqat.quantize_model(model), tmp_path / "q.pb")
    with refused("before it has seen data"):
        kqat.quantize_model(model, freeze_ranges=0)(images(), training=True)


def test_weights_that_are_not_finite(K, tmp_path):
    model = classifier(K)
    q = calibrated(model)
    for network in (model, q):
        network.get_layer("head").bias.assign(np.float32([0, 0, np.inf, 0, 0]))
    with refused("'bias' of layer 'head' holds NaN or infinite"):
        kqat.quantize_model(model)
    with refused("'bias' of layer 'head' holds NaN or infinite"):
        kqat.export(q, tmp_path / "q.tflite")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q.mlmodel", {}, "End it in one of .tflite"),
        ("q.tflite", {"io_dtype": "int4"}, "Choose from int8"),
        ("q.tflite", {"target": "gpu"}, "Choose from micro"),
        ("q.tflite", {"batch_size": 0}, "Give 1 or more"),
        ("q.pb", {"target": "micro"}, "Leave out target"),
    ],
)
def test_bad_arguments_of_export(q, tmp_path, name, options, message):
    with refused(message):
        kqat.export(q, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written(q, tmp_path):
    (tmp_path / "file").touch()
    with refused("Cannot write.*q.tflite"):
        kqat.export(q, tmp_path / "file" / "q.tflite")


def test_one_error_lists_every_layer_without_an_int8_form(K):
    L = K.layers
    sums = L.Lambda(lambda x: tf.cumsum(x, 1), name="sums")
    layers = [L.Conv3DTranspose(2, 1, name="volume"), L.Reshape((8, 2)), sums]
    with pytest.raises(kqat.KqatError) as error:
        kqat.quantize_model(chain(K, *layers, shape=(2, 2, 2, 1)))
    for part in (
        "'sums' (Lambda) uses the operator Cumsum",
        "'volume' (Conv3DT",
        'Rule("volume", skip=True)',
    ):
        assert part in str(error.value)


def test_a_model_that_branches_on_training_is_refused(K):
    class Branching(K.Model):
        def call(self, x, training=False):
            return x * 2 if training else x

    with refused("branches on `training`"):
        kqat.quantize_model(Branching(), input_shape=(3,))


def test_a_model_that_hides_from_the_trace_is_refused(K):
    class Shifty(K.Model):
        def call(self, x):
            return x * (2.0 if tf.executing_eagerly() else 3.0)

    with refused("gives other outputs"):
        kqat.quantize_model(Shifty(), input_shape=(3,))
