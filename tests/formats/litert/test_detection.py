"""A detector's file gives the boxes that its `predict` gives."""

import hub_tasks
import keras
import numpy as np
import pytest
import tensorflow as tf
from hub_tasks import photos
from support import accepts_loss, decibels, forks_workers, operators, refused, slow

import kqat

pytestmark = [pytest.mark.hub, forks_workers]
X = photos(8)
SHAPE = X.shape[1:]


@pytest.fixture(scope="module")
def detectors():
    keras.utils.set_random_seed(0)
    model = hub_tasks.detector()
    return model, kqat.quantize_model(model, calibration_data=X)


def share_found(expected, found):
    """Of the expected boxes, those that are within a pixel of a found one of their class."""
    apart = np.abs(expected["boxes"][:, :, None] - found["boxes"][:, None]).max(-1)
    matches = (apart < 1) & (expected["labels"][:, :, None] == found["labels"][:, None])
    return matches.any(-1)[expected["labels"] >= 0].mean()


def test_the_file_decodes_and_suppresses(detectors, path):
    model, q = detectors
    kqat.export(q, path, input_shape=SHAPE)
    expected, found = model.predict(X), kqat.TFLiteModel(path).predict(X)
    assert "NON_MAX_SUPPRESSION_V4" in operators(path)
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in expected.items()}
    assert expected["num_detections"].min() > 1
    assert share_found(expected, found) > 0.8 and share_found(q.predict(X), found) > 0.9
    assert kqat.verify(q, path, iter([X[:2], X[2:4]]), reference=model).ok
    assert kqat.compare(model, path, X).ok


def test_verify_notices_another_decoding(detectors, path, monkeypatch):
    _, q = detectors
    kqat.export(q, path, input_shape=SHAPE)
    monkeypatch.setattr(q.prediction_decoder, "iou_threshold", 0.9)
    assert "'boxes' is not what the model decodes" in kqat.verify(q, path, X[:2]).verdict


@pytest.mark.parametrize(("name", "target"), [("q.onnx", None), ("q.tflite", "micro")])
def test_elsewhere_the_file_ends_before_the_decoding(detectors, name, target, tmp_path, capsys):
    model, q = detectors
    kqat.export(q, tmp_path / name, input_shape=SHAPE, target=target)
    assert "q.anchors.npy" in capsys.readouterr().out
    reader = kqat.ONNXModel if target is None else kqat.TFLiteModel
    offsets, scores = reader(tmp_path / name).predict(X)
    assert decibels(model(model.preprocessor(X)), [offsets, scores]) > 20
    anchors = np.load(tmp_path / "q.anchors.npy")
    assert anchors.shape == offsets.shape[1:]
    np.testing.assert_allclose(anchors[1], [-6, -6, 6, 6])  # 3 strides wide, around the corner


def test_open_sizes_are_refused(detectors, path):
    with refused("need fixed sizes"):
        kqat.export(detectors[1], path, input_shape=SHAPE, batch_size=None)


def test_it_trains_on_boxes_as_the_float_model_does(tmp_path):
    model = hub_tasks.detector("xywh")
    boxes = np.tile(np.float32([[8, 8, 16, 16], [-1] * 4]), (len(X), 1, 1))
    labels = np.tile(np.float32([1, -1]), (len(X), 1))
    data = tf.data.Dataset.from_tensors((X, {"boxes": boxes, "labels": labels}))
    q = kqat.quantize_model(model, calibration_data=X)
    for network in (model, q):
        network.compile(keras.optimizers.Adam(1e-3))
    before = model.evaluate(data, return_dict=True)["loss"]
    losses = q.fit(data, epochs=8).history["loss"]
    assert q.history and losses[-1] < 0.5 * losses[0] and before > losses[-1]
    q.save(tmp_path / "q.keras")
    again = keras.models.load_model(tmp_path / "q.keras")
    np.testing.assert_allclose(again.predict(X)["boxes"], q.predict(X)["boxes"], atol=1e-4)
    kqat.export(again, tmp_path / "q.tflite", input_shape=SHAPE, batch_size=2)
    assert kqat.verify(again, tmp_path / "q.tflite", X[:2]).ok


@slow
@accepts_loss
def test_a_size_limit_counts_the_decoding(detectors, path):
    model, q = detectors
    kqat.export(q, path, input_shape=SHAPE)
    most = path.stat().st_size - 1000
    kqat.export(kqat.auto_quantize(model, X, max_bytes=most), path, input_shape=SHAPE)
    assert path.stat().st_size <= most
