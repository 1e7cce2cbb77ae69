import signal
from pathlib import Path

import keras
import pytest
from training.datasets import pictures, write_class_folders
from training.launch import command, python_process, read_until, refusal, sample

from kqat.core.errors import KqatError

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(
    ("arguments", "usage"),
    [
        (("-m", "kqat"), "kqat [-h]"),
        (("-m", "kqat", "verify"), "kqat verify"),
        ((SCRIPTS / "train.py",), "kqat train"),
        ((SCRIPTS / "export_tflite.py",), "kqat export"),
    ],
)
def test_help_imports_no_tensorflow(arguments, usage):
    with python_process(*arguments, "--help", PYTHONPROFILEIMPORTTIME="1") as process:
        out, imports = process.communicate()
    assert process.returncode == 0
    assert out.startswith(f"usage: {usage}")
    assert "kqat.cli" in imports
    assert "tensorflow" not in imports


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 1", "unrecognized arguments: --epoch"),
        ("--batch-size 0", "--batch-size must be above 0"),
        ("--learning-rate nan", "--learning-rate must be above 0"),
        ("--epochs 1 --steps 1", "both give the length"),
        ("--per-channel true true", "per-channel activations"),
        ("--model vgg", "--model 'vgg' is not a file"),
        ("--classes 3", "labels for 10 class(es)"),
        ("--batch-size 7000", "more than the 6000 training images"),
        ("--batch-size 9 --accumulate 2", "a multiple of 2"),
        ("--mean 0 0 0", "--mean has 3 values"),
        ("--split val", "no split 'val'"),
        ("--distribute multi-worker", "needs TF_CONFIG"),
        ("--float-only --freeze-bn 0", "quantizes nothing"),
        ("--skip cnov1", "cnov1"),
        ("--symmetric false false", "needs --formats pb"),
    ],
)
def test_a_bad_flag_gets_one_line_and_writes_nothing(tmp_path, flags, message):
    assert message in refusal("train", "--out", tmp_path / "run", *flags.split())
    assert not list(tmp_path.iterdir())


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write" in refusal("train", "--out", tmp_path / "file/run", "--float-only")


@pytest.mark.parametrize(
    "words",
    [
        "inspect bad.tflite",
        "evaluate bad.tflite",
        "evaluate bad.keras",
        "evaluate bad.h5",
        "export bad.keras model.tflite",
        "verify bad.keras model.tflite",
        "train --dataset bad.npz --out run",
    ],
)
@pytest.mark.parametrize("exists", [True, False], ids=["foreign", "missing"])
def test_a_bad_file_is_named(tmp_path, monkeypatch, words, exists):
    monkeypatch.chdir(tmp_path)
    name = next(word for word in words.split() if word.startswith("bad."))
    if exists:
        Path(name).write_text("<html>Not found</html>")
    line = refusal(*words.split())
    assert name in line
    assert "--traceback" not in line


def test_an_image_that_breaks_off_is_named(tmp_path, float_file):
    root = write_class_folders(tmp_path, *pictures(10, side=28, classes=10), names="0123456789")
    image = root / "3/0003.png"
    image.write_bytes(image.read_bytes()[:200])
    assert f"Cannot read '{image}'" in refusal("evaluate", float_file, "--dataset", root)


def test_a_traceback_is_given_when_asked_for():
    with pytest.raises(KqatError, match="Cannot evaluate"):
        command("evaluate", "model.txt", "--traceback")


def test_ctrl_c_is_clean_and_the_libraries_are_quiet(tmp_path, float_file):
    data = write_class_folders(tmp_path / "data", *sample(64), names="0123456789")
    flags = ("--dataset", data, "--model", float_file, "--float-only", "--steps", 10**6)
    with python_process("-m", "kqat", "train", "--out", tmp_path / "run", *flags) as process:
        read_until(process, "epoch 2/")
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert process.returncode == 130
    assert err == "kqat: interrupted. Add --resume to go on from the last checkpoint.\n"
    assert not list((tmp_path / "run").rglob(".*"))
    assert keras.models.load_model(max((tmp_path / "run/checkpoints").iterdir())).built
