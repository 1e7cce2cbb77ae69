"""A short default run, and the other commands on what it wrote."""

import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from training.datasets import write_class_folders
from training.launch import as_json, command, refusal, sample

import kqat
from kqat.training.record import read_record

pytestmark = pytest.mark.xdist_group("default run")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("première") / "my run"
    flags = ("--float-epochs", 1, "--steps", 5, "--mean", 0.3, "--std", 0.35)
    status, printed, err = command("train", "--out", out, *flags, "--traceback")
    assert (status, err) == (0, "")
    return out, printed


@pytest.fixture
def out(first_run):
    return first_run[0]


def test_train_reports_three_accuracies_and_the_sizes(first_run):
    out, printed = first_run
    scores = read_record(out / "run.json").results["accuracy"]
    for title, name in (("float", "float"), ("QAT", "qat"), ("interpreter", "tflite")):
        assert f"{title:<14}{scores[name]['top1']:>8.2%}" in printed
        assert scores[name]["top1"] > 0.7
    for name in ("model.keras", "model.tflite", "model.pb"):
        assert f"{(out / name).stat().st_size / 1000:,.1f} kB  {out / name}" in printed


@pytest.mark.parametrize(
    ("file", "name"), [("float.keras", "float"), ("model.keras", "qat"), ("model.tflite", "tflite")]
)
def test_evaluate_gives_the_runs_number_again(out, file, name):
    recorded = read_record(out / "run.json").results["accuracy"][name]
    assert as_json("evaluate", out / file).items() >= recorded.items()


def test_evaluate_does_not_guess(out, tmp_path):
    alone = shutil.copy(out / "model.tflite", tmp_path)
    assert "no run.json beside" in refusal("evaluate", alone)
    images, labels = sample(40)
    data = write_class_folders(tmp_path / "data", images, labels % 3)
    flags = ("evaluate", alone, "--dataset", data)
    assert "does not show how its pixels are scaled" in refusal(*flags)
    assert "10 classes and the data names 3" in refusal(*flags, "--white", 1)

    record = read_record(out / "run.json")
    moved = record.settings.updated({"dataset": str(tmp_path / "moved")})
    replace(record, path=tmp_path / "run.json", settings=moved).write()
    assert "is no longer there" in refusal("evaluate", alone)
    np.savez(tmp_path / "unsplit.npz", x=images, y=labels)
    printed = command("evaluate", alone, "--dataset", tmp_path / "unsplit.npz").out
    assert "even any that were trained on" in printed


def test_export_gives_the_runs_file_again(out, tmp_path):
    report = as_json("export", out / "model.keras", tmp_path / "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == (out / "model.tflite").read_bytes()
    assert report["bytes"] == (out / "model.tflite").stat().st_size


def test_export_passes_its_options_on(out, tmp_path):
    path = tmp_path / "model.tflite"
    as_json("export", out / "model.keras", path, "--io-dtype", "uint8", "--batch-size", "free")
    (details,) = Interpreter(str(path)).get_input_details()
    assert (details["dtype"], details["shape_signature"][0]) == (np.uint8, -1)


def test_a_refused_export_keeps_the_earlier_file(out, tmp_path):
    (tmp_path / "model.tflite").write_text("earlier")
    assert "quantize_model" in refusal("export", out / "float.keras", tmp_path / "model.tflite")
    assert ".mlmodel" in refusal("export", out / "model.keras", tmp_path / "model.mlmodel")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_verify_passes_on_the_runs_own_files(out, tmp_path):
    page = tmp_path / "report.html"
    files = (out / "model.keras", out / "model.tflite")
    assert as_json("verify", *files, "--examples", 8, "--html", page)["ok"] is True
    assert "dense2" in page.read_text()


def test_verify_fails_on_another_checkpoint(out, tmp_path):
    np.save(tmp_path / "x.npy", sample(4)[0] / np.float32(255))
    files = (out / "checkpoints/qat-00000000.keras", out / "model.tflite")
    status, printed, err = command("verify", *files, "--inputs", tmp_path / "x.npy")
    assert (status, err) == (1, "")
    assert "conv1" in printed


def test_verify_takes_several_inputs_by_name(tmp_path):
    inputs = {name: keras.Input((size,), name=name) for name, size in (("b", 2), ("a", 3))}
    joined = keras.layers.Concatenate()(list(inputs.values()))
    random = np.random.default_rng(0)
    arrays = {"b": random.random((8, 2), np.float32), "a": random.random((8, 3), np.float32)}
    q = kqat.quantize_model(keras.Model(inputs, joined), calibration_data=arrays)
    files = (tmp_path / "q.keras", tmp_path / "q.tflite")
    q.save(files[0])
    kqat.export(q, files[1])
    np.savez(tmp_path / "x.npz", **arrays)
    assert as_json("verify", *files, "--inputs", tmp_path / "x.npz")["ok"] is True
    np.savez(tmp_path / "x.npz", c=arrays["a"])
    assert "holds ['c']" in refusal("verify", *files, "--inputs", tmp_path / "x.npz")


def test_verify_takes_the_image_size_that_the_export_fixed(tmp_path):
    model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.Conv2D(2, 3)])
    q = kqat.quantize_model(model, calibration_data=sample(4)[0] / np.float32(255))
    files = (tmp_path / "q.keras", tmp_path / "q.tflite")
    q.save(files[0])
    kqat.export(q, files[1], input_shape=(12, 12, 1))
    assert as_json("verify", *files, "--dataset", "sample", "--examples", 2)["ok"] is True


def test_inspect(out):
    status, printed, _ = command("inspect", out / "model.tflite")
    assert status == 0
    assert "FULLY_CONNECTED" in printed
    assert "FULLY_CONNECTED" in str(as_json("inspect", out / "model.tflite"))
