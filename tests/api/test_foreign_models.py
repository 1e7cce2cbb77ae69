"""Models from Keras's other back ends or its own quantizer, and layers that cannot be copied."""

import keras
import numpy as np
import pytest
from support import chain, noise, refused, variation_kept
from training.launch import python_process

import kqat


def dense():
    return chain(keras, keras.layers.Dense(4, name="only"), shape=(8,))


def test_the_command_ignores_the_user_s_back_end(tmp_path, path):
    model, x = dense(), noise(64, 8)
    model.save(tmp_path / "m.keras"), np.save(tmp_path / "x.npy", x)
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    arguments = ("-m", "kqat", "quantize", tmp_path / "m.keras", tmp_path / "x.npy", "--out", path)
    with python_process(*arguments, KERAS_BACKEND="jax", KERAS_HOME=str(tmp_path)) as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert variation_kept(model(x), kqat.TFLiteModel(path).predict(x)) > 30


@pytest.mark.parametrize(
    "call", [kqat.quantize_model, lambda m: kqat.auto_quantize(m, noise(4, 8))]
)
def test_another_back_end_is_told_the_way_on(call, monkeypatch):
    model = dense()
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with refused(r"runs on 'jax'.*KERAS_BACKEND=tensorflow"):
        call(model)


def test_a_model_that_keras_has_quantized_is_refused_as_such():
    model = dense()
    model.quantize("int8")
    with refused("already quantized layer 'only' to int8"):
        kqat.quantize_model(model)


def test_a_broken_configuration_names_its_layer(K):
    class Broken(K.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(), initializer="ones")

        def call(self, x):
            return x * self.gain

        def get_config(self):
            return {"size": self.never_set}

    model = chain(K, Broken(name="faulty"), K.layers.Dense(2), shape=(3,))
    with refused("'faulty'.*get_config.*never_set"):
        kqat.quantize_model(model, rules=[kqat.Rule("faulty", skip=True)])
