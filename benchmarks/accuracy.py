"""The accuracy of `.tflite` files, from one float checkpoint: kqat, tfmot and post-training int8.

    python benchmarks/accuracy.py cifar10 DATA --cache DIR [CONTENDER ...] [--split validation]
    python benchmarks/accuracy.py resnet50 DATA --cache DIR
    python benchmarks/accuracy.py plot accuracy.png --cache DIR

Each result is kept in DIR with its file, and is not measured again.
"""

import argparse
import json
from pathlib import Path

import float_models  # first: it chooses tf_keras, which tfmot needs
import numpy as np
import pretrained_resnet
import tensorflow as tf
import tf_keras as keras
from converter import converted

import kqat
from kqat.compat import tfmot
from kqat.tables import table

CALIBRATION_IMAGES = 512
STEPS = {"mnist": 1000, "fashion_mnist": 1000, "cifar10": 400}
RATE = 1e-4
SCHEMES = {
    "kqat": {},
    "kqat per-tensor": {"per_channel": (False, False)},
    "kqat 4-bit": {"bits": (4, 8)},
}
CONTENDERS = ["float", "float, trained on", "post-training", "tfmot", *SCHEMES]


def fine_tune(model, task, seed, steps, rate=RATE):
    schedule = keras.optimizers.schedules.CosineDecay(rate, steps)
    float_models.compile_for_labels(model, keras.optimizers.legacy.Adam(schedule))
    model.fit(task.batches(seed + 1), steps_per_epoch=steps, verbose=0)
    return model


def ends_in_8_bits(model):
    with_kernels = [layer.name for layer in model.layers if layer.weights]
    return [kqat.Rule(name, bits=(8, 8)) for name in (with_kernels[0], with_kernels[-1])]


def quantized(model, examples, contender):
    rules = ends_in_8_bits(model) if task_is_large(model) else []
    q = kqat.quantize_model(model, calibration_data=examples, rules=rules, **SCHEMES[contender])
    kqat.optimize_rounding(q, examples)
    return q


def task_is_large(model):
    return model.input_shape[-1] == 3


def write_file(contender, task, cache, seed, path):
    model, steps = float_models.trained_float_model(task, cache), STEPS[task.name]
    keras.utils.set_random_seed(seed)
    picks = np.random.default_rng(seed).permutation(len(task.train[1]))[:CALIBRATION_IMAGES]
    examples = task.prepare(task.train[0][picks]).numpy()
    if contender in SCHEMES:
        q = fine_tune(quantized(model, examples, contender), task, seed, steps)
        q.save(path.with_suffix(".keras"))
        kqat.export(q, path)
    elif contender == "tfmot":
        q = fine_tune(tfmot.quantization.keras.quantize_model(model), task, seed, steps)
        path.write_bytes(converted(q, int8=True))
    elif contender == "post-training":
        path.write_bytes(converted(model, int8=True, examples=examples))
    else:
        trained = model if contender == "float" else fine_tune(model, task, seed, steps)
        path.write_bytes(converted(trained, int8=False))


def measure(arguments):
    task = float_models.load_task(arguments.task, arguments.data)
    x, y = task.arrays(getattr(task, arguments.split))
    rows = []
    for contender in arguments.contenders or CONTENDERS:
        scores = []
        for seed in range(1 if contender == "float" else arguments.seeds):
            path = arguments.cache / f"{task.name} {contender} {seed}.tflite"
            record = path.with_suffix(f".{arguments.split}.json")
            if not path.exists():
                write_file(contender, task, arguments.cache, seed, path)
                keras.backend.clear_session()
            if not record.exists():
                top1 = 100 * np.mean(kqat.TFLiteModel(path).predict(x).argmax(-1) == y)
                result = {"task": task.name, "contender": contender, "top1": top1}
                record.write_text(json.dumps({**result, "bytes": path.stat().st_size}))
            scores.append(json.loads(record.read_text())["top1"])
        spread = f"{min(scores):.2f} to {max(scores):.2f}"
        rows.append([contender, f"{np.mean(scores):.2f}", spread, f"{path.stat().st_size:,}"])
    print(table([task.name, "Top-1, %", "Over seeds", "Bytes"], rows))


def plot(cache, path):
    from matplotlib.figure import Figure

    results = [json.loads(file.read_text()) for file in sorted(cache.glob("*.test.json"))]
    tasks = list(dict.fromkeys(result["task"] for result in results))
    styles = dict(zip(CONTENDERS, ["kx", "k+", "C1s", "C3^", "C0o", "C9D", "C2v"], strict=True))
    figure, legend = Figure((3 * len(tasks), 3.4), layout="constrained"), {}
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        for contender, style in styles.items():
            found = [r for r in results if (r["task"], r["contender"]) == (task, contender)]
            points = [r["bytes"] / 1e6 for r in found], [r["top1"] for r in found]
            (legend[contender],) = axes.plot(*points, style, fillstyle="none")
        axes.set(title=task, xlabel="File size, MB", xlim=0)
    figure.supylabel("Top-1, %")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=[*STEPS, "resnet50", "plot"])
    parser.add_argument("data", type=Path)
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    tf.get_logger().setLevel("ERROR")
    if arguments.task == "plot":
        plot(arguments.cache, arguments.data)
    elif arguments.task == "resnet50":
        pretrained_resnet.measure(arguments.data, arguments.cache, arguments.contenders)
    else:
        measure(arguments)
