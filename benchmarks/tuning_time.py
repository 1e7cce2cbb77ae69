"""The time and peak memory of the calls that need no labels, on pretrained ResNet50.

    python benchmarks/tuning_time.py DATA [--images N] [--calls NAME ...]

DATA holds 224x224 ImageNet images, in a folder a class. Each call has a process to itself.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

CALLS = ["calibrate", "optimize_rounding", "auto_quantize"]
TESTED = 32


def measure(name, folder, count):
    import numpy as np
    from pretrained_resnet import read_images

    import kqat

    files = sorted(folder.glob("*/*.jpg"))
    np.random.default_rng(0).shuffle(files)
    images, tested = read_images(files[:count]), read_images(files[-TESTED:])
    model = kqat.applications.ResNet50(weights="imagenet")
    q = model if name == "auto_quantize" else kqat.quantize_model(model)
    if name == "optimize_rounding":
        kqat.calibrate(q, images[:32])
    start = time.perf_counter()
    q = getattr(kqat, name)(q, images, verbose=False) or q
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    ours, exact = (np.asarray(network(tested)) for network in (q, model))
    signal = 10 * np.log10(exact.var(0).mean() / np.mean((ours - exact) ** 2))
    print(f"{name:18}{seconds:6.1f} s {peak:6.0f} MiB, logits at {signal:.1f} dB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    arguments = parser.parse_args()
    if len(arguments.calls) == 1:
        measure(arguments.calls[0], arguments.data, arguments.images)
    else:
        for call in arguments.calls:
            subprocess.run([sys.executable, *sys.argv, "--calls", call], check=True)
