"""Checkpoints, resuming and the run's folder."""

import keras
import numpy as np
import pytest
from support import slow_on_tf_keras
from training.launch import as_json, python_process, refusal, sample, saved_model, train, weights_in

import kqat
from kqat.core.numerics import convolution, xla
from kqat.training.model_files import load_model


@pytest.fixture
def small(tmp_path):
    """Flags for epochs of four steps."""
    images, labels = sample(96)
    splits = {"x_train": images[:64], "y_train": labels[:64], "x_val": images, "y_val": labels}
    np.savez(tmp_path / "data.npz", **splits)
    return "--dataset", tmp_path / "data.npz", "--batch-size", 16


@pytest.fixture
def in_float(tmp_path, small):
    model = saved_model(keras, tmp_path / "start.keras")
    return *small, "--model", model, "--float-only", "--no-evaluate"


@slow_on_tf_keras
def test_a_seeded_run_gives_the_same_file_even_if_resumed(tmp_path, small, K):
    model = saved_model(K, tmp_path / "start.keras")
    flags = (*small, "--model", model, "--epochs", 2, "--flip", "--warmup-steps", 2)
    flags += ("--no-evaluate",)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(whole, *flags, "--formats", "tflite")
    train(parts, *flags, "--max-steps", 3, "--formats", "pb")
    assert (weights_in(parts / "model.keras") != weights_in(whole / "model.keras")).any()
    results = train(parts, "--resume", "--max-steps", 8, "--formats", "tflite")
    assert results["training"]["qat"]["first_step"] == 4
    assert (parts / "model.tflite").read_bytes() == (whole / "model.tflite").read_bytes()
    assert not (parts / "model.pb").exists()


def test_the_steps_for_other_devices_give_the_same_weights(tmp_path, small, monkeypatch):
    model = saved_model(keras, tmp_path / "start.keras")
    flags = (*small, "--model", model, "--steps", 2, "--optimizer", "sgd", "--learning-rate", 0.01)
    flags += ("--no-evaluate", "--formats", "tflite")
    train(tmp_path / "cpu", *flags)
    for module in (xla, convolution):
        monkeypatch.setattr(module, "on_cpu", lambda: False)
    train(tmp_path / "compiled", *flags)
    start, cpu, compiled = (
        load_model(path).get_layer("head").kernel.numpy()
        for path in (model, tmp_path / "cpu/model.keras", tmp_path / "compiled/model.keras")
    )
    assert np.abs(compiled - cpu).max() < 0.02 * np.abs(cpu - start).max()


def test_the_seed_decides_the_first_weights(tmp_path, small):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        flags = ("--float-only", "--float-epochs", 0, "--steps", 0, "--no-evaluate")
        train(tmp_path / name, *small, *flags, "--seed", seed)
    a, b, c = (weights_in(tmp_path / name / "model.keras") for name in "abc")
    assert (a == b).all()
    assert (a != c).mean() > 0.9


def test_a_run_killed_while_it_writes_resumes_from_the_checkpoint_before(tmp_path, in_float):
    out = tmp_path / "run"
    dying = (
        "import os, sys, kqat.cli; from pathlib import Path; replace = Path.replace\n"
        "Path.replace = lambda a, b: os._exit(9) if '008' in b.name[-9:] else replace(a, b)\n"
        "kqat.cli.main(sys.argv[1:])"
    )
    flags = ("train", "--out", out, *in_float, "--keep-checkpoints", 1)
    with python_process("-c", dying, *flags) as process:
        assert process.wait() == 9, process.stderr.read()
    assert len(list(out.rglob(".*"))) == 1
    assert train(out, "--resume")["training"]["tune"]["first_step"] == 5
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["tune-00000012.keras"]


def test_an_earlier_run_is_replaced_only_when_asked(tmp_path, in_float):
    out = tmp_path / "run"
    train(out, *in_float, "--epochs", 2, "--checkpoint-every", 0.5, "--keep-checkpoints", 2)
    names = sorted(path.name for path in (out / "checkpoints").iterdir())
    assert names == ["tune-00000006.keras", "tune-00000008.keras"]

    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    for flags, message in (
        ((), "already holds a run"),
        (("--resume", "--seed", 5), "cannot change --seed from 0 to 5"),
        (("--resume", "--dataset", "sample"), "other examples or classes"),
        (("--overwrite", "--model", out / "model.keras"), "its own start"),
        (("--overwrite", "--image-size", 20), "--image-size cannot change"),
        (("--overwrite", "--no-float-only", "--skip", "cnov"), "cnov"),
    ):
        assert message in refusal("train", "--out", out, *in_float, *flags)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before

    train(out, *in_float, "--steps", 0, "--overwrite")
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["tune-00000000.keras"]
    assert (out / "notes.txt").exists()


def test_another_programs_run_json_is_kept(tmp_path, in_float):
    (tmp_path / "run.json").write_text("{}")
    assert "run.json" in refusal("train", "--out", tmp_path, *in_float)
    assert (tmp_path / "run.json").read_text() == "{}"


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(tmp_path, in_float):
    flags = ("--optimizer", "sgd", "--learning-rate", 1e30)
    assert "NaN or infinite" in refusal("train", "--out", tmp_path / "run", *in_float, *flags)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert np.isfinite(weights_in(checkpoint)).all()


def test_accumulating_gives_the_whole_batchs_step(tmp_path, small):
    layers = [keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    keras.Sequential(layers).save(model := tmp_path / "start.keras")
    flags = ("--model", model, "--float-only", "--optimizer", "sgd", "--learning-rate", 0.05)
    flags += ("--no-evaluate",)
    whole, parts = (
        train(tmp_path / str(n), *small, *flags, "--accumulate", n)["training"]["tune"]
        for n in (1, 4)
    )
    assert parts["mean_loss"] == pytest.approx(whole["mean_loss"], rel=1e-5)
    a, b = (weights_in(tmp_path / name / "model.keras") for name in "14")
    np.testing.assert_allclose(a, b, atol=1e-6)


def test_a_quantized_checkpoint_starts_a_new_run(tmp_path, in_float):
    flags = (*in_float, "--no-float-only", "--steps", 0, "--formats", "onnx")
    train(tmp_path / "first", *flags, "--mean", 0.5, "--bits", 4, 8)
    assert kqat.inspect(tmp_path / "first/model.onnx").macs
    flags = (*flags, "--model", tmp_path / "first/checkpoints/qat-00000000.keras")
    record = as_json("train", "--out", tmp_path / "second", *flags)
    assert record["preprocessing"]["mean"] == [0.5]
    line = refusal("train", "--out", tmp_path / "third", *flags, "--bits", 6, 8)
    assert "already quantized" in line
