"""Paths under the home folder, and the permissions of a file that is replaced."""

import os
import stat

import keras
import pytest
from support import calibrated, chain, data_for

import kqat
from kqat.core.files import atomic_path


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.mark.parametrize(("name", "opened"), [("q.tflite", "TFLiteModel"), ("q.onnx", "ONNXModel")])
def test_every_call_takes_a_path_under_home(name, opened, home):
    model, path = chain(keras, keras.layers.Dense(4), shape=(8,)), f"~/new/{name}"
    q, x = calibrated(model), data_for(model)
    kqat.export(q, path)
    report, comparison = kqat.verify(q, path, x), kqat.compare(model, path, x)
    assert report.ok and comparison.ok and getattr(kqat, opened)(path).predict(x).shape == (16, 4)
    assert kqat.inspect(path).bytes == (home / "new" / name).stat().st_size
    comparison.to_html("~/page.html")
    with pytest.raises(kqat.KqatError, match="would overwrite"):
        report.to_html(home / "new" / name)
    assert (home / "page.html").exists() and os.listdir() == ["home"]


def test_a_network_takes_weights_from_home(home):
    home.mkdir()
    saved = kqat.applications.LeNet5()
    saved.save_weights(home / "net.weights.h5")
    loaded = kqat.applications.LeNet5(weights="~/net.weights.h5")
    assert (loaded.get_weights()[0] == saved.get_weights()[0]).all()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(mode, tmp_path):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert mode_of(temporary) == 0o600
    assert (mode_of(path), path.read_text()) == (mode, "new") and path.stat().st_mtime > 0


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_path(tmp_path / "new"):
        pass
    assert mode_of(tmp_path / "new") == mode_of(tmp_path / "usual")
