"""Running the `kqat` command, in this process or another, on inputs that are quick to train."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple

import numpy as np

from kqat.cli import main
from kqat.training.data import SAMPLE_FOLDER
from kqat.training.data.idx import read_idx
from kqat.training.model_files import load_model


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Finished(status, out.getvalue(), err.getvalue())


def as_json(*arguments):
    status, out, err = command(*arguments, "--json", "--traceback")
    assert status == 0, out + err
    return json.loads(out)


def train(out, *arguments):
    return as_json("train", "--out", out, *arguments)["results"]


def refusal(*arguments):
    """The one line with which the command must fail."""
    status, _, err = command(*arguments)
    assert status != 0
    (line,) = err.splitlines()
    assert line.startswith("kqat: error: ")
    return line


@contextmanager
def python_process(*arguments, **environment):
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, text):
    assert any(text in line for line in process.stdout), process.stderr.read()


def sample(count):
    images, labels = (
        read_idx(SAMPLE_FOLDER / f"train-{name}-ubyte.gz")
        for name in ("images-idx3", "labels-idx1")
    )
    return images[:count, ..., None], labels[:count]


def saved_model(keras, path, channels=1, side=28):
    """One convolution with batch normalization, and a head."""
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((side, side, channels)),
        keras.layers.Conv2D(4, 5, 3, use_bias=False, name="conv"),
        keras.layers.BatchNormalization(momentum=0.5, name="bn"),
        keras.layers.ReLU(name="relu"),
        keras.layers.Flatten(name="flatten"),
        keras.layers.Dense(10, name="head"),
    ]
    keras.Sequential(layers).save(str(path))
    return path


def weights_in(path):
    return np.concatenate([np.ravel(weight) for weight in load_model(path).get_weights()])
