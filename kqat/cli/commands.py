"""What each command does. A command returns its results; `main` prints them."""

import re
from argparse import Namespace
from typing import Any

import numpy as np
import tensorflow as tf

import kqat
from kqat.api.verify import opened
from kqat.cli.examples import labelled_images, ready_inputs, settings_from_flags
from kqat.cli.outcome import Outcome
from kqat.cli.outputs import check_outputs
from kqat.cli.process import stop_at_once_on_signals
from kqat.cli.quantizing import quantize
from kqat.core.errors import KqatError
from kqat.core.files import is_same_file
from kqat.training import run as training_run
from kqat.training import run_folder
from kqat.training.evaluation import accuracy, keras_predictor, tflite_predictor
from kqat.training.model_files import load_model
from kqat.training.networks import input_shape_of
from kqat.training.recipes import RECIPES
from kqat.training.record import FILE_NAME, Record, find_record, read_record
from kqat.training.settings import Settings

_ROW_TITLES = {"float": "float", "qat": "QAT", "tflite": "interpreter"}


def run(args: Namespace) -> Outcome | None:
    commands = {
        command.__name__: command
        for command in (quantize, train, evaluate, export, verify, inspect)
    }
    try:
        return commands[args.command](args)
    except tf.errors.OpError as error:
        if message := _explained(error):
            raise KqatError(message) from error
        raise


def _explained(error: tf.errors.OpError) -> str | None:
    if match := re.search(r"KqatError: (.*)", error.message):  # a reader's, wrapped by tf.data
        return match[1]
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return "Out of memory. Lower --batch-size or --image-size, or add --accumulate."
    if isinstance(error, tf.errors.UnavailableError) and "Collective" in error.message:
        return "Another worker has stopped. Start all workers again, with --resume."
    return None


def train(args: Namespace) -> Outcome | None:
    recipe, flags = RECIPES.get(args.recipe, {}), settings_from_flags(args)
    settings = Settings(**recipe).updated(flags)
    folder = run_folder.to_resume(args.out, settings)
    if args.resume and run_folder.checkpoints_of(folder, settings).positions():
        changes = {name: getattr(settings, name) for name in (*recipe, *flags)}
        settings = read_record(folder / FILE_NAME).settings.resumed_with(changes)
    if settings.distribute == "multi-worker":
        stop_at_once_on_signals()
    record = training_run.train(settings, args.out, args.resume, args.overwrite)
    return Outcome(_summary(record), record.to_dict()) if record else None


def _summary(record: Record) -> str:
    lines, results = [""], record.results
    if scores := results.get("accuracy"):
        lines.append(f"{'':<14}{'top-1':>8}{'top-5':>9}")
        lines += [
            f"{title:<14}{scores[name]['top1']:>8.2%}{scores[name]['top5']:>9.2%}"
            for name, title in _ROW_TITLES.items()
            if name in scores
        ]
        lines.append("")
    for name, size in results["bytes"].items():
        lines.append(f"{size / 1000:>11,.1f} kB  {record.path.with_name(name)}")
    lines.append(f"Settings and results are in {record.path}")
    return "\n".join(lines)


def evaluate(args: Namespace) -> Outcome:
    model: Any
    if args.file.suffix in (".tflite", ".onnx"):
        model = opened(args.file, args.kernels)
        if len(model.input_shapes) != 1:
            raise KqatError(
                f"'{args.file}' takes several inputs. Use {type(model).__name__} in Python."
            )
        predict, shape = tflite_predictor(model), tuple(model.input_shapes[0][1:])
    elif args.file.suffix == ".keras":
        model = load_model(args.file)
        predict, shape = keras_predictor(model), input_shape_of(model)
    else:
        raise KqatError(f"Cannot evaluate '{args.file}'. Give a .keras, .tflite or .onnx file.")
    examples = labelled_images(args, args.file, model, shape)
    scores = accuracy(predict, examples.batches, examples.guessed_classes)
    return Outcome(
        f"top-1 {scores['top1']:.2%}  top-5 {scores['top5']:.2%}  on {scores['examples']:,} images",
        {"file": str(args.file), "dataset": examples.dataset, "split": examples.split, **scores},
    )


def export(args: Namespace) -> Outcome:
    if is_same_file(args.file, args.source):
        raise KqatError(f"'{args.file}' would overwrite the model. Choose a new name.")
    kqat.export(
        load_model(args.source),
        args.file,
        input_shape=args.input_shape and tuple(args.input_shape),
        batch_size=args.batch_size,
        io_dtype=args.io_dtype,
        target=args.target,
        streaming=args.streaming,
    )
    size = args.file.stat().st_size
    return Outcome(
        f"Wrote {args.file} ({size / 1000:,.1f} kB)", {"file": str(args.file), "bytes": size}
    )


def verify(args: Namespace) -> Outcome:
    record = read_record(args.run) if args.run else find_record(args.source) if args.html else None
    datasets = getattr(args, "dataset", None), record and record.settings.dataset
    sources = args.source, args.file, args.inputs, record and record.path, *datasets
    check_outputs({"--html": args.html}, sources)  # type: ignore[arg-type]
    model = load_model(args.source)
    if args.inputs:
        inputs = ready_inputs(args.inputs, model, args.examples)
    else:
        if len(getattr(model, "inputs", None) or ()) > 1:
            raise KqatError(f"'{args.source}' takes several inputs. Give them with --inputs.")
        shape = input_shape_of(model)
        if None in shape:  # the export has fixed what the model leaves open
            shape = tuple(opened(args.file, "reference").input_shapes[0][1:])
        examples = labelled_images(args, args.source, model, shape, args.examples)
        inputs = np.concatenate([images for images, _ in examples.batches])
    report = kqat.verify(model, args.file, inputs)
    if args.html:
        report.to_html(args.html)
    return Outcome(str(report), report.to_dict(), report.ok)


def inspect(args: Namespace) -> Outcome:
    facts = kqat.inspect(args.file)
    return Outcome(str(facts), facts.to_dict())
