"""The time of a training step and of an evaluation step, for kqat, tfmot, float and PyTorch.

    python benchmarks/step_time.py [NETWORK ...] [--torch PYTHON]

The contenders take turns, so that they meet the same machine. It uses a GPU if there is one.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import keras
import numpy as np
from contenders import SETTINGS, batch, compiled, convert, keras_of, network, repeated

from kqat.core.compat import Callback
from kqat.core.tables import table

CONTENDERS = ["float/keras", "tfmot/tf_keras", "live/keras", "live/tf_keras", "frozen/keras"]
TORCH = "float/PyTorch"


class Stopwatch(Callback):
    def __init__(self):
        super().__init__()
        self.times = []

    def on_train_batch_begin(self, batch, logs=None):
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        float(logs["loss"])  # which waits for a GPU
        self.times.append(time.perf_counter() - self.start)

    on_test_batch_begin = on_train_batch_begin
    on_test_batch_end = on_train_batch_end


def timed(run, data):
    stopwatch = Stopwatch()
    run(data, callbacks=[stopwatch], verbose=0)
    return stopwatch.times


def torch_trainer(python, model, shape):
    """A function from a number of steps to their times. PyTorch gets a process of its own."""
    places = {id(layer.output): place for place, layer in enumerate(model.layers)}
    layers = [
        {
            "kind": type(layer).__name__,
            "options": layer.get_config(),
            "sources": [places[id(x)] for x in keras.tree.flatten(layer.input)],
            "channels": keras.tree.flatten(layer.input)[0].shape[-1],
        }
        for layer in model.layers[1:]
    ]
    command = [python, Path(__file__).with_name("torch_worker.py")]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print(json.dumps({"layers": layers, "shape": shape}), file=worker.stdin)

    def train(steps):
        print(steps, file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    return train


def measure(name, contenders, turns, torch_python):
    shape, size, steps = SETTINGS[name]
    x, y = batch(shape, size)
    data, models, in_torch = repeated(x, y, steps + 1), {}, None
    for contender in contenders:
        if name == "Transformer" and contender.startswith("tfmot"):
            continue  # it refuses attention
        K = keras_of(contender)
        models[contender] = compiled(convert(contender, network(name, K, shape), x), K)
        models[contender].fit(data, verbose=0)
    if torch_python and name in ("MobileNetV2", "ResNet50"):
        in_torch = torch_trainer(torch_python, network(name, keras, shape), x.shape)
        in_torch(steps)
    training, evaluation = {}, {}
    for _ in range(turns):
        # The first step of a turn finds the caches cold.
        for contender, model in models.items():
            training.setdefault(contender, []).extend(timed(model.fit, data)[1:])
            evaluation.setdefault(contender, []).extend(timed(model.evaluate, data)[1:])
        if in_torch:
            training.setdefault(TORCH, []).extend(in_torch(steps + 1)[1:])

    print(f"\n{name}, {shape[0]}x{shape[1]}, batch {size}")
    for title, times in (("Training", training), ("Evaluation", evaluation)):
        bases = [base for base in ("tfmot/tf_keras", "float/keras", TORCH) if base in times]
        rows = [
            [
                contender,
                "{1:.4g} ({0:.4g}-{2:.4g})".format(*1000 * np.percentile(found, [25, 50, 75])),
                *(f"{np.median(found) / np.median(times[base]):.2f}" for base in bases),
            ]
            for contender, found in times.items()
        ]
        print(table([title, "ms (quartiles)", *(f"/ {base}" for base in bases)], rows), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=list(SETTINGS))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    arguments = parser.parse_args()
    for name in arguments.networks:
        measure(name, arguments.contenders, arguments.turns, arguments.torch)
