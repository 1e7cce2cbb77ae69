"""Each example runs at a small size, and shows what it says."""

import runpy
import sys
from pathlib import Path

import pytest
from support import accepts_loss

import kqat

FOLDER = Path(__file__).parents[1] / "examples"
SAYS = {
    "first_model": "is the model that was trained",
    "microcontroller": "an arena of",
    "transformer": "integer only",
    "pruned": "Zeros in the file: 80%",
    "accuracy_dropped": "Trained, as file",
}


@pytest.mark.parametrize("name", SAYS)
@accepts_loss
def test_it_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [name, "--examples", "64", "--epochs", "1"])
    runpy.run_path(str(FOLDER / f"{name}.py"))
    assert SAYS[name] in capsys.readouterr().out
    assert kqat.inspect("model.tflite").integer_only
