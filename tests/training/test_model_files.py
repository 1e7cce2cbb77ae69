"""A `.keras` file is data: whatever code it names is refused before Keras sees it."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from training.launch import refusal, saved_model

import kqat
from kqat.core.errors import KqatError
from kqat.training.model_files import load_model


def with_last_layer(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    change(config["config"]["layers"][-1])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.filterwarnings("ignore")
def test_a_lambda_is_refused(tmp_path, K):
    layers = [K.Input((28, 28, 1)), K.layers.Lambda(lambda x: x + 1)]
    K.Sequential(layers).save(str(tmp_path / "code.keras"))
    line = refusal("evaluate", tmp_path / "code.keras", "--dataset", "sample")
    assert "runs no code from a file" in line


def test_no_module_that_a_file_names_is_imported(tmp_path, monkeypatch):
    """tf_keras would import it, even in safe mode."""
    (tmp_path / "beside_the_model.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    path = saved_model(tf_keras, tmp_path / "model.keras")
    with_last_layer(path, lambda layer: layer.update(module="beside_the_model"))
    with pytest.raises(KqatError, match=r"uses 'beside_the_model\.Dense'"):
        load_model(path)
    assert not list(tmp_path.glob("*.ran"))


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({"module": "builtins", "class_name": "function", "config": "print"}, "builtins.print"),
        ({"module": "keras.utils", "class_name": "to_categorical"}, "to_categorical"),
        ({"class_name": "Missing", "registered_name": "print"}, "print"),
        ({"class_name": "TFOpLambda", "config": {"function": "print"}}, "tf.print"),
        ({"class_name": "TensorFlowOpLayer"}, "TensorFlowOpLayer"),
    ],
)
def test_a_function_in_place_of_a_layer_is_refused(tmp_path, entry, named):
    path = saved_model(tf_keras, tmp_path / "model.keras")
    with pytest.raises(KqatError, match=f"uses '{named}'"):
        load_model(with_last_layer(path, lambda layer: layer.update(entry)))


def test_operators_and_a_custom_loss_still_load(tmp_path, K):
    ops = keras.ops if K is keras else tf
    x = K.Input((4,))
    dense = K.layers.Dense(4, "gelu", kernel_regularizer="l2")
    model = K.Model(x, ops.maximum(dense(x)[:, :2] * 2 + 1, 0.5))

    def own_loss(truth, outputs):
        return outputs - truth

    model.compile("sgd", own_loss)
    data = np.random.default_rng(0).random((8, 4), np.float32)
    for original in (model, kqat.quantize_model(model, calibration_data=data)):
        original.save(str(tmp_path / "model.keras"))
        np.testing.assert_array_equal(load_model(tmp_path / "model.keras")(data), original(data))


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("kqat.training.data.limits.MAX_BYTES", 10**4)
    with zipfile.ZipFile(tmp_path / "big.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", bytes(10**5))
    assert "past the limit" in refusal("export", tmp_path / "big.keras", tmp_path / "model.pb")
