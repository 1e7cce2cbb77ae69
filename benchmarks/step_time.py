"""The time of a training step and of an evaluation step, for kqat, tfmot and float.

    python benchmarks/step_time.py [NETWORK ...]

The contenders take turns in one process, so that they meet the same machine.
"""

import argparse
import time

import numpy as np
from contenders import batch, compiled, convert, keras_of, network, repeated

from kqat.compat import Callback
from kqat.tables import table

SETTINGS = {  # input shape, batch size, steps a turn
    "MobileNetV2": ((96, 96, 3), 32, 3),
    "ResNet50": ((64, 64, 3), 16, 3),
    "LeNet5": ((32, 32, 1), 32, 200),
}
CONTENDERS = [
    "float/keras",
    "float/tf_keras",
    "tfmot/tf_keras",
    "live/keras",
    "live/tf_keras",
    "frozen/keras",
    "frozen/tf_keras",
    "switched/keras",
]


class Stopwatch(Callback):
    def __init__(self):
        super().__init__()
        self.times = []

    def on_train_batch_begin(self, batch, logs=None):
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        self.times.append(time.perf_counter() - self.start)

    on_test_batch_begin = on_train_batch_begin
    on_test_batch_end = on_train_batch_end


def timed(run, data):
    stopwatch = Stopwatch()
    run(data, callbacks=[stopwatch], verbose=0)
    return stopwatch.times


def measure(name, contenders, turns):
    shape, size, steps = SETTINGS[name]
    x, y = batch(shape, size)
    data = repeated(x, y, steps + 1)
    models, setup, training, evaluation = {}, {}, {}, {}
    for contender in contenders:
        K = keras_of(contender)
        original = network(name, K, shape)
        start = time.perf_counter()
        model = convert(contender, original, x)
        converted = time.perf_counter() - start
        models[contender] = compiled(model, K)
        start = time.perf_counter()
        model.fit(repeated(x, y, 1), verbose=0)
        setup[contender] = converted, time.perf_counter() - start
        model.fit(data, verbose=0)
        training[contender], evaluation[contender] = [], []
    for _ in range(turns):
        for contender, model in models.items():
            # The first step of a turn finds the caches cold.
            training[contender] += timed(model.fit, data)[1:]
            evaluation[contender] += timed(model.evaluate, data)[1:]

    medians = {contender: np.median(times) for contender, times in training.items()}
    rows = [
        [
            contender,
            "{1:.4g} ({0:.4g}-{2:.4g})".format(*1000 * np.percentile(times, [25, 50, 75])),
            *(
                f"{medians[contender] / medians.get(base, np.nan):.2f}"
                for base in ("tfmot/tf_keras", "float/keras")
            ),
            f"{1000 * np.median(evaluation[contender]):.4g}",
            *(f"{seconds:.1f}" for seconds in setup[contender]),
        ]
        for contender, times in training.items()
    ]
    header = [
        "",
        "Step, ms (quartiles)",
        "/ tfmot",
        "/ float",
        "Evaluate, ms",
        "Convert, s",
        "First step, s",
    ]
    print(f"\n{name}, {shape[0]}x{shape[1]}, batch {size}\n{table(header, rows)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=list(SETTINGS))
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.networks:
        measure(name, arguments.contenders, arguments.turns)
