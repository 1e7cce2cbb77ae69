"""Spoken digits: kqat's whole and streamed files beside the converter's, and the time to train.

    python benchmarks/speech.py RECORDINGS --cache DIR [--only files|steps]

RECORDINGS is as for examples/spoken_digits.py, whose models these are. They and their files are
kept in DIR, so a second run only measures. It needs the extra `runtimes`.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import kqat
from kqat.core.tables import table
from kqat.formats.deployed.running import outputs_by_run
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.running import worker
from kqat.formats.litert.running.kernel_sets import runs_on

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import spoken_digits

NAMES = ("gru", "lstm", "causal")
CALIBRATION, TURNS, STEPS_A_TURN = 256, 7, 20


def convert(source, examples, path):
    """In a process of its own, as the converter can crash on a loop."""
    model = keras.saving.load_model(source)
    for layer in model.layers if "unrolled" in path.name else ():
        layer.unroll = True
    with tempfile.TemporaryDirectory() as folder:
        spec = tf.TensorSpec([1, *examples.shape[1:]])
        model.export(folder, input_signature=[spec], verbose=False)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x[None]] for x in examples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        path.write_bytes(converter.convert())


def write_files(name, training, cache):
    examples = training[0][:CALIBRATION]
    keras.utils.set_random_seed(0)
    model = spoken_digits.train(spoken_digits.build(name), training, 20, 5e-3)
    q = kqat.quantize_model(model, calibration_data=examples, target="micro")
    kqat.export(q, cache / f"{name} calibrated.tflite")
    spoken_digits.train(q, training, 1, 1e-4)
    kqat.export(q, cache / f"{name} whole.tflite")
    kqat.export(q, cache / f"{name} streamed.tflite", streaming=True)
    q.save(cache / f"{name} quantized.keras")
    model.save(cache / f"{name}.keras")


def write_converted(name, training, cache):
    """Returns the kinds of file that it tried."""
    kinds = ["converter"] + ["converter unrolled"] * (name != "causal")
    for path in (cache / f"{name} {kind}.tflite" for kind in kinds):
        if not path.exists() and not path.with_suffix(".failed").exists():
            arguments = (cache / f"{name}.keras", training[0][:CALIBRATION], path)
            process = multiprocessing.get_context("spawn").Process(target=convert, args=arguments)
            process.start()
            process.join()
            if process.exitcode:
                path.with_suffix(".failed").write_text(f"exit code {process.exitcode}")
    return kinds


def microseconds(run, file):
    inputs = [x.codes(np.zeros(x.shape)) for x in file.main.inputs]
    times = []
    for _ in range(200):
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def measured(path, clips, digits, expected):
    if not path.exists():
        return ["does not convert", *[""] * 6]
    (file, content), facts = flatbuffer.read(path), kqat.inspect(path)
    found = kqat.TFLiteModel(path).predict(clips).argmax(1)
    frames = file.main.inputs[0].shape[1]
    row = [f"{100 * np.mean(found == y):.1f}" for y in (digits, expected)]
    sizes = [f"{facts.bytes / 1000:.1f}", f"{(facts.arena_bytes or np.nan) / 1000:.1f}"]
    try:
        on_micro = runs_on("micro", path, file, content)
        runs = outputs_by_run(file, on_micro, [file.main.inputs[0].codes(clips)])
    except kqat.KqatError:
        return [*row, "fails", *sizes, f"{1000 * facts.latency_ms / frames:.1f}", ""]
    row.append(f"{100 * np.mean([y[0].argmax() for y in runs] == expected):.1f}")
    micro = microseconds(worker.on_micro(content, 1, 2 * facts.arena_bytes), file)
    return [*row, *sizes, *(f"{time / frames:.1f}" for time in (1000 * facts.latency_ms, micro))]


def files(training, test, cache):
    rows = []
    for name in NAMES:
        if not (cache / f"{name}.keras").exists():
            write_files(name, training, cache)
        expected = keras.saving.load_model(cache / f"{name}.keras").predict(test[0], verbose=0)
        expected = expected.argmax(1)
        rows.append([f"{name} float", f"{100 * np.mean(expected == test[1]):.1f}", *[""] * 6])
        for kind in (*write_converted(name, training, cache), "calibrated", "whole", "streamed"):
            rows.append(
                [f"{name} {kind}", *measured(cache / f"{name} {kind}.tflite", *test, expected)]
            )
    header = ["File", "Top-1", "Agreement", "On Micro", "Flash kB", "Arena kB"]
    print(table([*header, "LiteRT us a frame", "Micro us a frame"], rows))


def seconds_a_step(model, clips, digits):
    """Between the batches of one `fit`, whose start and end take far longer than a step."""
    ends = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    model.fit(clips, digits, 32, verbose=0, callbacks=[clock])
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def steps(training):
    """The contenders take turns. The first step includes `quantize_model` without calibration."""
    clips, digits = (x[: 32 * STEPS_A_TURN] for x in training)
    loss, rows = keras.losses.SparseCategoricalCrossentropy(from_logits=True), []
    for name in NAMES:
        pair = [spoken_digits.build(name)]
        pair.append(kqat.quantize_model(pair[0], calibration_data=clips[:32]))
        for model in pair:
            model.compile("adam", loss)
            seconds_a_step(model, clips, digits)
        turns = np.array([[seconds_a_step(x, clips, digits) for x in pair] for _ in range(TURNS)])
        ratios, firsts = turns[:, 1] / turns[:, 0], []
        for frames in (50, 400):
            model, start = spoken_digits.build(name, frames), time.perf_counter()
            q = kqat.quantize_model(model)
            q.compile("adam", loss)
            q.train_on_batch(np.resize(clips, (32, frames, clips.shape[-1])), digits[:32])
            firsts.append(f"{time.perf_counter() - start:.1f}")
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        rows.append([name, *(f"{1000 * x:.1f}" for x in np.median(turns, 0)), spread, *firsts])
    header = ["Model", "Float ms", "kqat ms", "Ratio"]
    print(table([*header, "First step s, 50 frames", "400 frames"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--only", choices=["files", "steps"])
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    training, test = spoken_digits.read(args.recordings)
    if args.only != "steps":
        files(training, test, args.cache)
    if args.only != "files":
        steps(training)


if __name__ == "__main__":
    main()
