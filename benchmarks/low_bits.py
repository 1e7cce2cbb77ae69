"""What training adds at 8, 4 and 2 bits: MLPerf Tiny's ResNet-8, and its file's agreement with it.

    python benchmarks/low_bits.py resnet8.h5 DATA [--bits 4 2] [--trials live-bn ...] [--seed N]

DATA holds the binary CIFAR-10 batches. Trials each change one thing in the guide's recipe, and are
scored on held-out training images only. The recipe itself is also scored on the test images.
"""

import argparse
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import float_models
import keras
import numpy as np
import tensorflow as tf

import kqat

STEPS, BATCH, CALIBRATION_IMAGES = 2000, 32, 512
RATES = {8: 1e-4, 4: 3e-4, 2: 1e-3}


@dataclass(frozen=True)
class Recipe:
    scheme: dict = field(default_factory=dict)
    temperature: float | None = None
    regularized: bool = False
    reestimate: bool = False


TRIALS = {
    "recipe": Recipe(),
    "regularizers": Recipe(regularized=True),
    "temperature-1": Recipe(temperature=1.0),
    "moving-ranges": Recipe({"freeze_ranges": None}),
    "learned-ranges": Recipe({"freeze_ranges": None, "learned_ranges": True}),
    "live-bn": Recipe({"freeze_ranges": None, "freeze_bn": None}, reestimate=True),
}


def stages(model, images, bits, recipe, seed):
    """The quantized model after each stage of the recipe."""
    keras.utils.set_random_seed(seed)
    sample = np.random.default_rng(seed).permutation(images)[:CALIBRATION_IMAGES]
    scheme = {"bits": (bits, 8), "freeze_bn": 0, "freeze_ranges": 0, **recipe.scheme}
    q = kqat.quantize_model(model, calibration_data=np.float32(sample), **scheme)
    yield "nearest", q
    kqat.optimize_rounding(q, np.float32(sample))
    yield "optimize_rounding", q

    lesson = kqat.distill(q, model, temperature=recipe.temperature)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(RATES[bits], STEPS))
    batches = tf.data.Dataset.from_tensor_slices(images).shuffle(len(images), seed).repeat()
    batches = batches.batch(BATCH).map(lambda x: tf.cast(x, tf.float32))
    if recipe.regularized:  # any loss on labels brings the model's regularizers in
        lesson.compile(optimizer, lambda _, y: 0 * tf.reduce_sum(y, -1))
        batches = batches.map(lambda x: (x, tf.zeros(tf.shape(x)[:1])))
    else:
        lesson.compile(optimizer)
    lesson.fit(batches, steps_per_epoch=STEPS, shuffle=False, verbose=0)
    yield "distill", q
    if recipe.reestimate:
        kqat.reestimate_bn(q, np.float32(images[:2048]))
        yield "reestimate_bn", q


def scores(q, splits):
    with tempfile.TemporaryDirectory() as folder:
        kqat.export(q, f"{folder}/q.tflite")
        file = kqat.TFLiteModel(f"{folder}/q.tflite")
    for name, (images, labels, answers) in splits.items():
        classes = file.predict(images).argmax(-1)
        yield f"{name} {np.mean(classes == answers):.2%} (top-1 {np.mean(classes == labels):.2%})"


def main(arguments):
    model = keras.models.load_model(arguments.model, compile=False)
    task = float_models.load_task("cifar10", arguments.data)
    splits = {}
    for name in ("validation", "test"):
        images, labels = getattr(task, name)
        answers = model.predict(np.float32(images), 250, verbose=0).argmax(-1)
        splits[name] = (np.float32(images), labels, answers)
        print(f"float, {name}: top-1 {np.mean(answers == labels):.2%}")
    for trial in arguments.trials:
        used = splits if trial == "recipe" else {"validation": splits["validation"]}
        for bits in arguments.bits:
            for stage, q in stages(model, task.train[0], bits, TRIALS[trial], arguments.seed):
                print(f"{trial}, {bits} bits, {stage}:", *scores(q, used), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--bits", type=int, nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--trials", nargs="+", choices=list(TRIALS), default=["recipe"])
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
