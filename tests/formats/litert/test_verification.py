"""`verify` passes a true `.tflite` file, and names the layer in which a changed one differs."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import calibrated, chain, classifier, compiled, images, labels, read

import kqat
from kqat.formats.litert import flatbuffer, operators
from kqat.formats.litert.lowerings import general


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    keras.utils.set_random_seed(0)
    q = compiled(calibrated(classifier(keras)), metrics=["accuracy"])
    q.fit(images(), labels(), verbose=0)
    path = tmp_path_factory.mktemp("verify") / "model.tflite"
    kqat.export(q, path, batch_size=3)
    return q, path


def test_a_true_file_passes(trained):
    report = kqat.verify(*trained, images(200))
    assert report.ok and report.examples == 200 and report.top1_agreement > 0.98
    for layer in report.to_dict()["layers"]:
        if layer["name"] in ("conv", "head"):
            assert layer["identical"]["xnnpack"] >= 0.999 and layer["steps"]["reference"] <= 1
            assert 20 < layer["sqnr_db"] < 60
    assert "OK:" in str(report)


def one_weight(tensor):
    tensor.data = bytes([tensor.data[0] ^ 1]) + tensor.data[1:]


def one_scale(tensor):
    tensor.scale = tensor.scale * np.float32([1.0001, *[1] * (len(tensor.scale) - 1)])


def zero_point(tensor):
    tensor.zero_point = tensor.zero_point + 1


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("conv/kernel", one_weight),
        ("head/bias", one_weight),
        ("conv/kernel", one_scale),
        ("head", one_scale),
        ("head", zero_point),
    ],
)
def test_one_changed_number_names_its_layer(trained, tmp_path, name, change):
    file = read(trained[1])
    change(next(tensor for tensor in file.main.tensors() if tensor.name == name))
    (tmp_path / "changed.tflite").write_bytes(flatbuffer.encode(file))
    report = kqat.verify(trained[0], tmp_path / "changed.tflite", images())
    assert not report.ok and [layer.name for layer in report.failed] == [name.split("/")[0]]


def test_another_checkpoint_fails(trained):
    other = calibrated(kqat.to_float(trained[0]))
    other.set_weights(trained[0].get_weights())
    assert kqat.verify(other, trained[1], images()).ok
    other.get_layer("head").kernel.assign(other.get_layer("head").kernel * 1.1)
    assert "differs at 'head'" in kqat.verify(other, trained[1], images()).verdict


def test_a_wrong_operator_fails_even_if_the_exporter_agrees(tmp_path, monkeypatch):
    monkeypatch.delitem(operators.BUILTINS["MAX_POOL_2D"].lowers, "MaxPool")
    monkeypatch.setitem(operators.BUILTINS["AVERAGE_POOL_2D"].lowers, "MaxPool", general.pool)
    q = calibrated(chain(keras, keras.layers.MaxPool2D(name="pool")))
    kqat.export(q, tmp_path / "q.tflite")
    (failed,) = kqat.verify(q, tmp_path / "q.tflite", images()).failed
    assert failed.name == "pool" and not failed.mismatches and failed.steps["xnnpack"] > 50


def test_the_page_keeps_names_as_text(trained, tmp_path):
    report = kqat.verify(*trained, images())
    name = "<script>$\\x$&"
    report.layers = [dataclasses.replace(x, name=name) for x in report.layers]
    report.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "cost the outputs most" in page
    assert page.index("OK:") < page.index("<img") and page.count("src=") == page.count('src="data:')


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
def test_the_file_evaluates_as_the_model_does(trained, kernels):
    (q, path), x, y = trained, images(100), labels(100)
    expected = q.evaluate(x, y, verbose=0, return_dict=True)
    file = kqat.TFLiteModel(path, kernels)
    assert file.evaluate(x, y, loss=q.loss) == pytest.approx(expected, abs=0.011)
    assert file.evaluate(tf.data.Dataset.from_tensor_slices((x, y)).batch(7)) == file.evaluate(x, y)


def test_inspect(trained):
    found = kqat.inspect(trained[1])
    assert found.operators == {"CONV_2D": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}
    assert found.integer_only and found.bytes == trained[1].stat().st_size and found.latency_ms > 0
    assert found.inputs[0]["scale"] == pytest.approx(2 / 255, rel=0.01)


@pytest.mark.parametrize("keep", [0, 6, 200, -200])
def test_a_truncated_file_is_named(trained, tmp_path, keep):
    (tmp_path / "cut.tflite").write_bytes(trained[1].read_bytes()[:keep])
    with pytest.raises(kqat.KqatError, match=r"cut\.tflite"):
        kqat.TFLiteModel(tmp_path / "cut.tflite")
