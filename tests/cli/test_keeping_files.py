"""No command loses a file that the user still needs."""

import json
import shutil

import pytest
from training.datasets import pictures, write_class_folders

from kqat.cli import main
from kqat.training.run import _Run

QUICK = "--batch-size 4 --float-epochs 0 --steps 0 --formats tflite --no-evaluate"


def write_classes(root, names):
    return write_class_folders(root, *pictures(4 * len(names), 16, 1, len(names)), names)


def train(data, out, *flags):
    return main(["train", "--dataset", str(data), "--out", str(out), *QUICK.split(), *flags])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    data = write_classes(folder / "data", "ab")
    assert train(data, folder / "run", "--formats", "tflite", "pb") == 0
    return folder


def test_an_earlier_run_stays_until_its_replacement_is_whole(finished, tmp_path, monkeypatch):
    out = shutil.copytree(finished / "run", tmp_path / "run")
    earlier, second = contents(out), write_classes(tmp_path / "second", "abc")

    def fail(_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(_Run, "export_and_evaluate", fail)
        assert train(second, out, "--overwrite") == 1
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert main(["train", "--out", str(out), "--resume"]) == 0
    assert json.loads((out / "run.json").read_text())["data"]["classes"] == 3
    assert sorted(x.name for x in out.iterdir()) == [
        "checkpoints",
        "model.keras",
        "model.tflite",
        "run.json",
    ]


@pytest.mark.parametrize(
    "name", ["run/model.keras", "run/model.tflite", "run/run.json", "data/a/0000.png"]
)
def test_the_report_overwrites_no_input(name, finished, capsys):
    before, run = contents(finished), finished / "run"
    command = ["verify", run / "model.keras", run / "model.tflite", "--html", finished / name]
    assert main(list(map(str, command))) == 1
    assert "would overwrite" in capsys.readouterr().err and contents(finished) == before
