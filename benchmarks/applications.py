"""Thirteen families of `keras.applications` through quantize, a training step and export.

python benchmarks/applications.py [NAME ...] [--keras tf_keras]
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

from contenders import KERASES, batch, compiled, network

import kqat

SIZES = {
    **dict.fromkeys(("MobileNet", "MobileNetV2", "MobileNetV3Small", "ResNet50", "ResNet50V2"), 32),
    **dict.fromkeys(("DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "NASNetMobile"), 32),
    **{"InceptionV3": 75, "Xception": 71, "VGG16": 32, "ConvNeXtTiny": 32},
}


def run(name, K, path):
    shape = (SIZES[name], SIZES[name], 3)
    x, y = batch(shape, 4)
    q = compiled(kqat.quantize_model(network(name, K, shape)), K)
    loss = float(q.train_on_batch(x, y))
    kqat.export(q, path)
    file, report = kqat.inspect(path), kqat.verify(q, path, x[:1])
    passed = file.integer_only and report.ok and math.isfinite(loss)
    detail = f"{sum(file.operators.values())} operators, {file.bytes / 1e6:.1f} MB, loss {loss:.2f}"
    return passed, detail if report.ok else str(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--keras", choices=list(KERASES), default="keras")
    arguments = parser.parse_args()
    count = 0
    for name in arguments.names:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            try:
                passed, detail = run(name, KERASES[arguments.keras], Path(folder, "q.tflite"))
            except kqat.KqatError as error:
                passed, detail = False, str(error)
        count += passed
        seconds = time.perf_counter() - start
        print(f"{name:18}{'ok' if passed else 'FAILED':8}{detail}, {seconds:.0f} s", flush=True)
    print(f"{count} of {len(arguments.names)}")
    raise SystemExit(count != len(arguments.names))
