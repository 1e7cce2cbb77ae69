"""`kqat quantize`, on each kind of model file and of data."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import chain, classifier, graph, images, noise
from training.launch import command, refusal

import kqat
from kqat.training.model_files import load_any_model


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", images(60))
    return tmp_path / "x.npy"


@pytest.mark.parametrize(
    ("K", "name"),
    [(keras, "m.keras"), (keras, "m.h5"), (tf_keras, "m.hdf5"), (tf_keras, "saved")],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_each_format_opens_with_its_weights(K, name, tmp_path):
    model, x = classifier(K), images(4)
    model.save(str(tmp_path / name))
    np.testing.assert_array_equal(load_any_model(tmp_path / name)(x), model(x))


def test_a_saved_model_and_an_archive_with_labels_become_a_checked_file(tmp_path):
    model, out = classifier(tf_keras), tmp_path / "new" / "m.tflite"
    model.save(str(tmp_path / "saved"))
    np.savez(tmp_path / "x.npz", y_train=np.zeros(60), x_test=images(9), x_train=images(60))
    flags = (tmp_path / "saved", tmp_path / "x.npz", "--out", out)
    assert "is for a folder of images" in refusal("quantize", *flags, "--white", 255)
    status, printed, _ = command("quantize", *flags, "--traceback")
    assert status == 0 and printed.count("\nOK: ") == 2
    assert "60 examples from" in printed and "an arena of" in printed
    assert kqat.compare(model, out, images(32, seed=2)).ok


def test_a_model_of_several_inputs_with_every_option(tmp_path):
    L = keras.layers
    inputs = {"b": keras.Input((64,), name="b"), "a": keras.Input((2,), name="a")}
    keras.Model(inputs, L.Dense(2)(L.Concatenate()([L.Dense(64)(inputs["b"]), inputs["a"]]))).save(
        tmp_path / "m.keras"
    )
    np.savez(tmp_path / "x.npz", labels=np.zeros(80), a=noise(80, 2), b=noise(80, 64))
    files = [tmp_path / name for name in ("m.keras", "x.npz", "m.h", "page.html", "q.keras")]
    flags = ["--out", files[2], "--html", files[3], "--save", files[4], "--json"]
    _, out, _ = command(
        "quantize", *files[:2], *flags, "--max-bytes", "5.5kB", "--steps", 3, "--target", "micro"
    )
    found = json.loads(out)
    assert found["inspect"]["bytes"] <= 5500 and found["verify"]["is_the_model"]
    assert "g_m_self_test" in files[2].read_text() and "<html" in files[3].read_text()
    assert kqat.is_quantized(keras.models.load_model(files[4]))


def test_lost_answers_are_an_exit_status(data, tmp_path):
    classifier(keras).save(tmp_path / "m.h5")
    flags = ("--out", tmp_path / "m.tflite", "--bits", 2, 8)
    status, printed, _ = command("quantize", tmp_path / "m.h5", data, *flags)
    assert status == 1 and "Raise --bits or --steps" in printed and (tmp_path / "m.tflite").exists()


def test_all_the_data_sets_the_ranges(tmp_path):
    model, x = (
        chain(keras, keras.layers.Dense(1, kernel_initializer="ones"), shape=(2,)),
        noise(900, 2),
    )
    x[np.random.default_rng(0).permutation(900)[0], 0] = 15
    model.save(tmp_path / "m.keras")
    np.save(tmp_path / "x.npy", x)
    assert (
        command(
            "quantize", tmp_path / "m.keras", tmp_path / "x.npy", "--out", tmp_path / "m.tflite"
        )[0]
        == 0
    )
    found = kqat.TFLiteModel(tmp_path / "m.tflite").predict(x)
    assert found.max() == pytest.approx(x.sum(1).max(), rel=0.02)


def test_paths_may_begin_at_home(data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    classifier(keras).save(tmp_path / "m.keras")
    assert (
        command("quantize", "~/m.keras", "~/x.npy", "--out=~/m.tflite", "--save=~/q.keras")[0] == 0
    )
    assert command("verify", "~/q.keras", "~/m.tflite", "--inputs=~/x.npy")[0] == 0
    assert (tmp_path / "m.tflite").exists() and (tmp_path / "q.keras").exists()


@pytest.mark.parametrize("name", ["m.h5", "saved"])
def test_no_code_runs_from_an_old_format(name, data, tmp_path):
    mark = str(tmp_path / "ran")
    layer = tf_keras.layers.Lambda(
        lambda x, mark: (open(mark, "w").close(), x)[1], arguments={"mark": mark}
    )
    chain(tf_keras, layer).save(str(tmp_path / name))
    (tmp_path / "ran").unlink()
    assert "runs no code" in refusal(
        "quantize", tmp_path / name, data, "--out", tmp_path / "m.tflite"
    )
    assert not (tmp_path / "ran").exists()


def test_files_that_are_no_whole_model_are_named(data, tmp_path):
    model, out = classifier(tf_keras), ("--out", tmp_path / "m.tflite")
    model.save_weights(tmp_path / "weights.h5")
    assert "holds only weights" in refusal("quantize", tmp_path / "weights.h5", data, *out)
    model.save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "a") as file:
        file["model_weights/other"] = h5py.ExternalLink("weights.h5", "/")
    assert "from elsewhere" in refusal("quantize", tmp_path / "m.h5", data, *out)
    tf.saved_model.save(tf.Module(), str(tmp_path / "graphs"))
    assert "no layers that Keras can build" in refusal("quantize", tmp_path / "graphs", data, *out)
    assert "is not a .keras or .h5" in refusal("quantize", data, data, *out)


def test_no_input_is_overwritten(data, tmp_path):
    path = tmp_path / "m.keras"
    graph(keras, keras.layers.Dense(2)).save(path)
    before = path.read_bytes()
    for flags in (("--save", path), ("--html", data), ("--html", tmp_path / "m.tflite")):
        assert "would overwrite" in refusal(
            "quantize", path, data, "--out", tmp_path / "m.tflite", *flags
        )
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_a_streaming_file(tmp_path):
    convolution = keras.layers.Conv1D(4, 3, padding="causal")
    chain(keras, convolution, shape=(8, 3)).save(tmp_path / "m.keras")
    np.save(tmp_path / "x.npy", noise(60, 8, 3))
    model, x, out, saved = (tmp_path / name for name in ("m.keras", "x.npy", "m.tflite", "q.keras"))
    assert command("quantize", model, x, "--out", out, "--streaming", "--save", saved)[0] == 0
    assert [port["name"] for port in kqat.inspect(out).inputs] == ["image", "state_0"]
    assert command("export", saved, tmp_path / "again.tflite", "--streaming")[0] == 0
    assert (tmp_path / "again.tflite").read_bytes() == out.read_bytes()

    limit = out.stat().st_size - 600
    out.unlink()
    said = refusal("quantize", model, x, "--out", out, "--streaming", "--max-bytes", limit)
    assert "bytes" in said and not out.exists()
