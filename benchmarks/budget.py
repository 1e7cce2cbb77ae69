"""MLPerf Tiny's ResNet-8 through `auto_quantize`: uniform widths beside the search at their sizes.

    python benchmarks/budget.py resnet8.h5 DATA --cache DIR [--plot FILE] [RUN ...]

DATA is CIFAR-10, as for `accuracy.py`. A run is TARGET:BITS:STEPS for a uniform width, or
TARGET:=BITS:STEPS for the search within the size of that width's file. Results are kept in DIR.
"""

import argparse
import json
from pathlib import Path

import float_models
import keras
import numpy as np

import kqat
from kqat.core.tables import table

STEPS, UNTRAINED_IMAGES = 2000, 512
WIDTHS = {"litert": (4, 8), "micro-compressed": (2, 3, 4, 6)}
RUNS = [f"{t}:{way}{bits}:0" for t in WIDTHS for bits in WIDTHS[t] for way in ("", "=")]
RUNS += [f"micro-compressed:{width}:{STEPS}" for width in ("=2", "=3")]


def result_of(run, model, task, cache):
    saved = cache / f"resnet8 {run.replace(':', ' ')}.json"
    if not saved.exists():
        target, width, steps = run.split(":")
        options = {"bits": (int(width.lstrip("=")), 8)}
        if width.startswith("="):
            options = {
                "max_bytes": result_of(f"{target}:{width[1:]}:0", model, task, cache)["bytes"]
            }
        images = np.random.default_rng(0).permutation(task.train[0])
        images = images if int(steps) else images[:UNTRAINED_IMAGES]
        path, (x, labels) = saved.with_suffix(".tflite"), task.test
        kqat.export(
            kqat.auto_quantize(model, images, target=target, steps=int(steps), **options), path
        )
        classes = kqat.TFLiteModel(path).predict(x).argmax(-1)
        if not (answers := cache / "resnet8 float.npy").exists():
            np.save(answers, model.predict(np.float32(x), 250, verbose=0).argmax(-1))
        shares = {
            "top1": np.mean(classes == labels),
            "agreement": np.mean(classes == np.load(answers)),
        }
        saved.write_text(json.dumps({"run": run, "bytes": path.stat().st_size, **shares}))
    return json.loads(saved.read_text())


def plot(results, float_top1, path):
    from matplotlib.figure import Figure

    curves = {  # by whether it searched and whether it trained
        (False, False): ("one width", "C1s--"),
        (True, False): ("max_bytes", "C0o-"),
        (True, True): (f"max_bytes and {STEPS:,} steps", "C2^-"),
    }
    figure = Figure((8, 3.4), layout="constrained")
    titles = {"agreement": "Agreement with float, %", "top1": "Top-1, %"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for kind, (label, style) in curves.items():
            points = sorted(
                (x["bytes"] / 1000, 100 * x[key])
                for x in results
                if x["run"].startswith("micro")
                and kind == ("=" in x["run"], not x["run"].endswith(":0"))
            )
            axes.plot(*np.transpose(points), style, label=label, fillstyle="none")
        axes.set(xlabel="File size, kB", ylabel=title)
    axes.axhline(100 * float_top1, color="k", linewidth=0.8, label="float")
    axes.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_intermixed_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    model, task = (
        keras.models.load_model(args.model, compile=False),
        float_models.load_task("cifar10", args.data),
    )
    results = [result_of(run, model, task, args.cache) for run in args.runs]
    rows = [
        [x["run"], f"{x['bytes']:,}", f"{x['agreement']:.2%}", f"{x['top1']:.2%}"] for x in results
    ]
    print(table(["Run", "Bytes", "Agreement", "Top-1"], rows))
    if args.plot:
        plot(results, np.mean(np.load(args.cache / "resnet8 float.npy") == task.test[1]), args.plot)


if __name__ == "__main__":
    main()
