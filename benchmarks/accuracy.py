"""The accuracy of `.tflite` files, from one float checkpoint: kqat, tfmot and post-training int8.

    python benchmarks/accuracy.py cifar10 DATA --cache DIR [CONTENDER ...] [--split validation]
    python benchmarks/accuracy.py resnet50 DATA --cache DIR

Each result is kept in DIR with its file, and is not measured again.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import float_models  # first: it chooses tf_keras, which tfmot needs
import numpy as np
import pretrained_resnet
import tensorflow as tf
import tf_keras as keras
from converter import converted

import kqat
from kqat.core.compat import tfmot
from kqat.core.tables import table
from kqat.tuning.calibration import METHODS

CALIBRATION_IMAGES = 512
STEPS = {"mnist": 1000, "fashion_mnist": 1000, "cifar10": 400}
RATE = 1e-4


@dataclass(frozen=True)
class Recipe:
    scheme: dict
    method: str = "percentile"
    rounding: bool = True
    training: str | None = "labels"  # or "teacher"
    rate: float = RATE
    reestimate: bool = False


FROZEN, FOUR = {"freeze_bn": 0}, {"bits": (4, 8)}
RECIPES = {
    "kqat": Recipe({}, rounding=False),
    "kqat per-tensor": Recipe({"per_channel": (False, False)}, rounding=False),
    "kqat 4-bit": Recipe(FOUR),
}
# What each technique adds. Run these on the validation split.
TRIALS = {
    **{method: Recipe({}, method, False, None) for method in METHODS},
    "4-nearest": Recipe(FOUR, rounding=False, training=None),
    "4-nearest-live": Recipe(FOUR, rounding=False),
    "4-nearest-live-reestimated": Recipe(FOUR, rounding=False, reestimate=True),
    "4-nearest-frozen": Recipe(FOUR | FROZEN, rounding=False),
    "4-nearest-frozen-teacher": Recipe(FOUR | FROZEN, rounding=False, training="teacher"),
    "4-nearest-frozen-learned": Recipe(FOUR | FROZEN | {"learned_ranges": True}, rounding=False),
    "4-optimized": Recipe(FOUR, training=None),
    "4-optimized-live": Recipe(FOUR),
    "4-optimized-frozen-teacher": Recipe(FOUR | FROZEN, training="teacher", rate=RATE / 10),
}
CONTENDERS = ["float", "float, trained on", "post-training", "tfmot", *RECIPES]


def fine_tune(model, task, seed, rate=RATE, labels=True):
    steps, batches = STEPS[task.name], task.batches(seed + 1)
    optimizer = keras.optimizers.legacy.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    if labels:
        float_models.compile_for_labels(model, optimizer)
    else:
        model.compile(optimizer)
    model.fit(batches if labels else batches.map(lambda x, _: x), steps_per_epoch=steps, verbose=0)
    return model


def quantized(model, recipe, task, seed, examples):
    with_kernels = [layer.name for layer in model.layers if layer.weights]
    ends = (with_kernels[0], with_kernels[-1]) if task.name == "cifar10" else ()
    q = kqat.quantize_model(model, rules=[kqat.Rule(n, bits=(8, 8)) for n in ends], **recipe.scheme)
    kqat.calibrate(q, examples, recipe.method)
    if recipe.rounding:
        kqat.optimize_rounding(q, examples)
    if recipe.training == "labels":
        fine_tune(q, task, seed, recipe.rate)
    elif recipe.training == "teacher":
        fine_tune(kqat.distill(q, model, temperature=1), task, seed, recipe.rate, labels=False)
    if recipe.reestimate:
        kqat.reestimate_bn(q, task.batches(seed).take(30))
    return q


def write_file(contender, task, cache, seed, path):
    model = float_models.trained_float_model(task, cache)
    keras.utils.set_random_seed(seed)
    picks = np.random.default_rng(seed).permutation(len(task.train[1]))[:CALIBRATION_IMAGES]
    examples = task.prepare(task.train[0][picks]).numpy()
    if recipe := (RECIPES | TRIALS).get(contender):
        q = quantized(model, recipe, task, seed, examples)
        q.save(path.with_suffix(".keras"))
        kqat.export(q, path)
    elif contender == "tfmot":
        q = fine_tune(tfmot.quantization.keras.quantize_model(model), task, seed)
        path.write_bytes(converted(q, int8=True))
    elif contender == "post-training":
        path.write_bytes(converted(model, int8=True, examples=examples))
    else:
        trained = model if contender == "float" else fine_tune(model, task, seed)
        path.write_bytes(converted(trained, int8=False))
    keras.backend.clear_session()


def measure(arguments):
    task = float_models.load_task(arguments.task, arguments.data)
    x, y = task.arrays(getattr(task, arguments.split))
    exact = None
    rows = []
    for contender in dict.fromkeys(["float", *(arguments.contenders or CONTENDERS)]):
        scores, divergences = [], []
        for seed in range(1 if contender == "float" else arguments.seeds):
            path = arguments.cache / f"{task.name} {contender} {seed}.tflite"
            outputs = path.with_suffix(f".{arguments.split}.npy")
            if not path.exists():
                write_file(contender, task, arguments.cache, seed, path)
            if not outputs.exists():
                np.save(outputs, kqat.TFLiteModel(path).predict(x))
            logs = tf.nn.log_softmax(np.load(outputs)).numpy()
            exact = logs if exact is None else exact
            scores.append(100 * np.mean(logs.argmax(-1) == y))
            divergences.append(np.mean(np.sum(np.exp(exact) * (exact - logs), -1)))
            result = {"task": task.name, "contender": contender, "bytes": path.stat().st_size}
            outputs.with_suffix(".json").write_text(json.dumps({**result, "top1": scores[-1]}))
        figures = f"{np.mean(scores):.2f} ({min(scores):.2f}-{max(scores):.2f})"
        rows.append([contender, figures, f"{np.mean(divergences):.4f}", f"{result['bytes']:,}"])
    print(table([task.name, "Top-1, % (over seeds)", "KL from float", "Bytes"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=[*STEPS, "resnet50"])
    parser.add_argument("data", type=Path)
    parser.add_argument("contenders", nargs="*")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.contenders) - {*CONTENDERS, *TRIALS}:
        parser.error(f"Unknown: {unknown}. Choose from {[*CONTENDERS, *TRIALS]}.")
    tf.get_logger().setLevel("ERROR")
    if arguments.task == "resnet50":
        pretrained_resnet.measure(arguments.data, arguments.cache, arguments.contenders)
    else:
        measure(arguments)
