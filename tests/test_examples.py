"""Each example runs at a small size, and shows what it says."""

import runpy
import sys
from pathlib import Path

import hub_tasks
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import accepts_loss, slow

import kqat

FOLDER = Path(__file__).parents[1] / "examples"


SAYS = {
    "first_model": "is the model that was trained",
    "microcontroller": "an arena of",
    "transformer": "holds floats",
    "pruned": "Zeros in the file: 80%",
    "accuracy_dropped": "Trained, as file",
}


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs a script with arguments in the test's folder, and gives what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", SAYS)
@accepts_loss
def test_it_runs(name, run_example):
    assert SAYS[name] in run_example(name, "--examples", "64", "--epochs", "1")
    assert kqat.inspect("model.tflite").integer_only == (name != "transformer")


@slow
@accepts_loss
def test_the_language_example_generates_text(run_example, tmp_path):
    alphabet = "abcdefghijklmnopqrstuvwxyz "
    (tmp_path / "text").write_text(alphabet * 14)
    printed = run_example("language_model", "text", "--epochs", "4")
    assert "OK:" in printed and f"Generated: {2 * alphabet}" in printed


@slow
def test_the_speech_example_runs(run_example, tmp_path):
    time = np.arange(3000) / 8000
    for digit, index in np.ndindex(2, 20):
        tone = np.float32(np.sin(2 * np.pi * (400 + 900 * digit + 5 * index) * time))[:, None] / 4
        (tmp_path / f"{digit}_tone_{index}.wav").write_bytes(
            tf.audio.encode_wav(tone, 8000).numpy()
        )
    printed = run_example("spoken_digits", ".")
    assert "OK:" in printed and "Streamed file: 100.0% right" in printed


@pytest.mark.hub
@slow
@accepts_loss
def test_the_detector_example_draws_boxes(run_example, tmp_path):
    models = hub_tasks.hub().models
    encoder = models.ResNetBackbone([64], [3], [64, 8, 8, 8], [1] * 4, [1, 2, 2, 2], "basic_block")
    encoder.save_to_preset("encoder")
    for folder in ("ImageSets/Main", "JPEGImages", "Annotations"):
        (tmp_path / folder).mkdir(parents=True)
    Image.fromarray(np.uint8(hub_tasks.photos(1, 48, 64)[0])).save("JPEGImages/a.jpg")
    box = "<xmin>8</xmin><ymin>8</ymin><xmax>20</xmax><ymax>20</ymax>"
    cell = f"<object><name>RBC</name><bndbox>{box}</bndbox></object>"
    Path("Annotations/a.xml").write_text(f"<annotation>{cell}</annotation>")
    for split in ("train", "test"):
        Path(f"ImageSets/Main/{split}.txt").write_text("a\n" * 4)
    printed = run_example("detector", ".", "--encoder", "encoder", "--epochs", "1")
    assert "is the model that was trained" in printed and Image.open("boxes.jpg").size == (512, 384)
