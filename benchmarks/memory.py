"""The peak memory of training at 224x224 and batch 16, in a process for each contender.

python benchmarks/memory.py [NETWORK ...]
"""

import argparse
import resource
import subprocess
import sys

CONTENDERS = ["float/keras", "live/keras", "frozen/keras"]
SHAPE, BATCH, STEPS = (224, 224, 3), 16, 3


def peak_megabytes(name, contender):
    from contenders import batch, compiled, convert, keras_of, network, repeated

    (x, y), K = batch(SHAPE, BATCH), keras_of(contender)
    model = compiled(convert(contender, network(name, K, SHAPE), x), K)
    model.fit(repeated(x, y, STEPS), verbose=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=["MobileNetV2", "ResNet50"])
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS)
    parser.add_argument("--here", action="store_true", help="measure one, in this process")
    arguments = parser.parse_args()
    if arguments.here:
        print(peak_megabytes(arguments.networks[0], arguments.contenders[0]))
        sys.exit()
    for name in arguments.networks:
        first = None
        for contender in arguments.contenders:
            command = [sys.executable, __file__, name, "--here", "--contenders", contender]
            peak = float(subprocess.check_output(command))
            first = first or peak
            print(f"{name:12}{contender:16}{peak:6.0f} MiB {peak / first:5.2f}", flush=True)
