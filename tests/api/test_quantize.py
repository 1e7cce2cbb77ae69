"""`quantize_model` leaves its model alone, and names the cause and the remedy of bad input."""

import keras
import numpy as np
import pytest
from support import (
    IMAGE,
    calibrated,
    classifier,
    compiled,
    decibels,
    images,
    labels,
    mark_kerases,
    quick,
    refused,
    same,
    slow_on_tf_keras,
    state,
)

import kqat


@slow_on_tf_keras
def test_quantizing_changes_neither_the_model_nor_its_answers(K):
    model = classifier(K)
    before, x = state(model), images()
    assert decibels(model(x), kqat.quantize_model(model)(x)) > 38
    q = compiled(calibrated(model))
    assert type(q).__name__ == "Functional" and kqat.core.compat.keras_of(q) is K
    assert decibels(model(x), q(x)) > 30
    q.fit(x, labels(), verbose=0)
    assert same(before, state(model))


@pytest.fixture(scope="module")
def model():
    return classifier(keras)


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
@quick
def test_bad_arguments_of_quantize_model(model, options, message):
    with refused(message):
        kqat.quantize_model(model, **options)


@quick
def test_the_wrong_kind_of_model(model, tmp_path):
    with refused("takes a Keras model, but got str"):
        kqat.quantize_model("model.keras")
    with refused("already quantized"):
        kqat.quantize_model(calibrated(model))
    with refused("does not state its inputs. Pass input_shape"):
        kqat.quantize_model(keras.Sequential([keras.layers.Dense(2)]))
    with refused("is not quantized"):
        kqat.export(model, tmp_path / "q.tflite")
    with refused("never seen data.*kqat.calibrate"):
        kqat.export(kqat.quantize_model(model), tmp_path / "q.pb")
    with refused("before it has seen data"):
        kqat.quantize_model(model, freeze_ranges=0)(images(), training=True)


@mark_kerases(keras=quick)
def test_weights_that_are_not_finite(K, tmp_path):
    model = classifier(K)
    q = calibrated(model)
    for network in (model, q):
        network.get_layer("head").bias.assign(np.float32([0, 0, np.inf, 0, 0]))
    with refused("'bias' of layer 'head' holds NaN or infinite"):
        kqat.quantize_model(model)
    with refused("'bias' of layer 'head' holds NaN or infinite"):
        kqat.export(q, tmp_path / "q.tflite")
