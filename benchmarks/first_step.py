"""The wait from `quantize_model` to the end of the first training step, beside tfmot's.

    python benchmarks/first_step.py [NETWORK]

Each run has a new process, which has compiled nothing yet. The contenders take turns.
"""

import argparse
import statistics
import subprocess
import sys
import time

CONTENDERS = ["tfmot/tf_keras", "live/keras"]


def seconds(name, contender):
    from contenders import SETTINGS, batch, compiled, convert, keras_of, network, repeated

    (shape, size, _), K = SETTINGS[name], keras_of(contender)
    original, (x, y) = network(name, K, shape), batch(shape, size)
    start = time.perf_counter()
    compiled(convert(contender, original, x), K).fit(repeated(x, y, 1), verbose=0)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", nargs="?", default="MobileNetV2")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--here", metavar="CONTENDER", help="measure one, in this process")
    arguments = parser.parse_args()
    if arguments.here:
        print(seconds(arguments.network, arguments.here))
        sys.exit()
    times = {contender: [] for contender in CONTENDERS}
    for contender in CONTENDERS * arguments.turns:
        command = [sys.executable, __file__, arguments.network, "--here", contender]
        times[contender].append(float(subprocess.check_output(command)))
    for contender, found in times.items():
        median = statistics.median(found)
        ratio = median / statistics.median(times[CONTENDERS[0]])
        print(f"{contender:16}{median:5.1f} s ({min(found):.1f}-{max(found):.1f}) {ratio:5.2f}")
