"""Whether a trained model's file is that model, on LiteRT, TFLite Micro and Arm's compiler.

    python benchmarks/fidelity.py TASK DATA --cache DIR [--latency]

It reads the models that `accuracy.py` left in DIR. It needs `tflite-micro` and `ethos-u-vela`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import float_models
import numpy as np
import pretrained_resnet
import tensorflow as tf
from tflite_micro.python.tflite_micro import runtime

import kqat
from kqat.core import compat
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.running.interpreter import Runner

KERNEL_OPERATORS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}


def by_operator(q, path, x):
    report = kqat.verify(q, path, x)
    print(report.verdict, report.overall)
    for kernels in ("xnnpack", "reference"):
        print(f"{kernels}: at most {max(x.steps.get(kernels, 0) for x in report.layers)} steps")
    linear = [layer for layer in report.layers if KERNEL_OPERATORS.intersection(layer.operators)]
    share = sum(x.identical["xnnpack"] for x in linear) / sum(x.values for x in linear)
    print(f"Identical conv and Dense outputs on XNNPACK: {share:.4%}")


def against_the_converter(path, other):
    runners = [Runner(file.read_bytes(), "xnnpack", threads=1) for file in (path, other)]
    times, start = [], time.perf_counter()
    while len(times) < 50 or time.perf_counter() - start < 3:
        marks = [time.perf_counter()]
        for runner in runners:
            runner.interpreter.invoke()
            marks.append(time.perf_counter())
        times.append(np.diff(marks))
    ours, theirs = 1000 * np.median(times, 0)
    counts = [len(flatbuffer.read(file)[0].main.operators) for file in (path, other)]
    print(f"kqat: {counts[0]} operators, {ours:.4g} ms; converter: {counts[1]}, {theirs:.4g} ms")


def with_tensorflow_s_tools(q, path, x):
    with tempfile.TemporaryDirectory() as folder:
        converter = tf.lite.TFLiteConverter.from_keras_model(q)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        stock = Path(folder, "stock.tflite")
        stock.write_bytes(converter.convert())
        floats = sum(tensor.is_float for tensor in flatbuffer.read(stock)[0].main.tensors())
        ours, theirs = (kqat.TFLiteModel(file).predict(x) for file in (path, stock))
        print(
            f"Stock converter: {floats} float tensors, {np.abs(ours - theirs).max():.3g} from kqat"
        )
        q.export(f"{folder}/saved")
        saved = tf.saved_model.load(f"{folder}/saved")
        print(f"SavedModel: {np.abs(saved.serve(x) - q(x)).max():.3g} from q")


def on_devices(path, x):
    micro, litert = runtime.Interpreter.from_file(str(path)), Runner(path.read_bytes(), "reference")
    distance = 0
    for codes in flatbuffer.read(path)[0].main.inputs[0].codes(x[:, None]):
        micro.set_input(codes, 0)
        micro.invoke()
        distance = max(distance, np.abs(np.int32(micro.get_output(0)) - litert([codes])[0]).max())
    print(f"TFLite Micro is at most {distance} steps from LiteRT's reference kernels")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", path.resolve()]
        log = subprocess.check_output(command, cwd=folder, text=True)
    print("Vela:", ", ".join(re.findall(r"[CN]PU operators = .*", log)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=[*float_models.EPOCHS, "resnet50"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--latency", action="store_true", help="only time the two files")
    arguments = parser.parse_args()
    is_pretrained = arguments.task == "resnet50"
    path, other = (
        arguments.cache / f"{arguments.task} {contender}{'' if is_pretrained else ' 0'}.tflite"
        for contender in ("kqat", "post-training")
    )
    if arguments.latency:
        against_the_converter(path, other)
        sys.exit()
    q = compat.load_model(path.with_suffix(".keras"))
    if is_pretrained:
        x = pretrained_resnet.load_images(arguments.data)[1]
        by_operator(q, path, x[:3])
    else:
        task = float_models.load_task(arguments.task, arguments.data)
        x, y = task.arrays(task.test)
        by_operator(q, path, x[:64])
        float_models.compile_for_labels(q, "sgd")
        ours = q.evaluate(x, y, batch_size=100, verbose=0)[1]
        theirs = kqat.TFLiteModel(path).evaluate(x, y)["accuracy"]
        print(f"On {len(x):,} images: q.evaluate {ours:.2%}, the file {theirs:.2%}")
        on_devices(path, x[:100])
    with_tensorflow_s_tools(q, path, x[:3])
