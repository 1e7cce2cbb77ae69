"""A function for each command, named as the command is.

Each takes the parsed arguments and returns an `Outcome`, which `main` prints.
"""

import re
from argparse import Namespace
from typing import Any

import numpy as np
import tensorflow as tf

import kqat
from kqat.cli import arguments, process, unlabelled_data
from kqat.cli.labelled_data import labelled_images
from kqat.cli.outputs import Outcome, check_outputs
from kqat.cli.quantize import quantize
from kqat.cli.table_scores import evaluate_on_table
from kqat.convert.tasks import as_predicted
from kqat.core import KqatError, expanded, is_same_file
from kqat.formats.backends import open_file
from kqat.training import evaluation, run_folder
from kqat.training import run as training_run
from kqat.training.model_files import load_model
from kqat.training.preprocessing import input_shape_of
from kqat.training.record import FILE_NAME, Record, find_record, read_record
from kqat.training.settings import Settings

_ROW_TITLES = {"float": "float", "qat": "QAT", "tflite": "interpreter"}


def run(args: Namespace) -> Outcome | None:
    """Run the command that `args` names, and turn TensorFlow's known errors into a KqatError."""
    commands = (quantize, train, evaluate, export, verify, inspect)
    command = next(function for function in commands if function.__name__ == args.command)
    try:
        return command(args)
    except tf.errors.OpError as error:
        if message := _user_message(error):
            raise KqatError(message) from error
        raise


def _user_message(error: tf.errors.OpError) -> str | None:
    """The cause and the remedy of an error of TensorFlow's, or None if kqat knows none."""
    if match := re.search(r"KqatError: (.*)", error.message):  # a reader's, wrapped by tf.data
        return match[1]
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return "Out of memory. Lower --batch-size or --image-size, or add --accumulate."
    if isinstance(error, tf.errors.UnavailableError) and "Collective" in error.message:
        return "Another worker has stopped. Start all workers again, with --resume."
    return None


def train(args: Namespace) -> Outcome | None:
    """Start or resume a training run. Of several workers, only the chief gets an outcome."""
    recipe = arguments.recipe_settings(args.recipe) if args.recipe else {}
    flags = arguments.given_settings(args)
    settings = Settings(**recipe).updated(flags)
    folder = run_folder.latest_run(args.out)
    if args.resume and run_folder.Checkpoints(folder).positions():
        changes = {name: getattr(settings, name) for name in (*recipe, *flags)}
        settings = read_record(folder / FILE_NAME).settings.resumed_with(changes)
    if settings.distribute == "multi-worker":
        process.stop_at_once_on_signals()
    record = training_run.train(settings, args.out, args.resume, args.overwrite)
    return Outcome(_summary(record), record.to_dict()) if record else None


def _summary(record: Record) -> str:
    """The table of accuracies and file sizes that ends a run."""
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
    """Measure the top-1 and top-5 accuracy of a Keras model or an exported file."""
    if unlabelled_data.is_table(getattr(args, "dataset", "")):
        return evaluate_on_table(args)
    if args.label:
        raise KqatError("--label is for a .csv file. Give one with --dataset, or leave it out.")
    model: Any
    if args.file.suffix in (".tflite", ".onnx"):
        model = open_file(args.file, args.kernels)
        if len(model.input_shapes) != 1:
            raise KqatError(
                f"'{args.file}' takes several inputs. Use {type(model).__name__} in Python."
            )
        predict, shape = model.predict, tuple(model.input_shapes[0][1:])
    elif args.file.suffix == ".keras":
        model = load_model(args.file)
        model = model if kqat.is_quantized(model) else as_predicted(model)
        predict, shape = evaluation.keras_predictor(model), input_shape_of(model)
    else:
        raise KqatError(f"Cannot evaluate '{args.file}'. Give a .keras, .tflite or .onnx file.")
    examples = labelled_images(args, args.file, model, shape)
    scores = evaluation.accuracy(predict, examples.batches, examples.guessed_classes)
    return Outcome(
        f"top-1 {scores['top1']:.2%}  top-5 {scores['top5']:.2%}  on {scores['examples']:,} images",
        {"file": str(args.file), "dataset": examples.dataset, "split": examples.split, **scores},
    )


def export(args: Namespace) -> Outcome:
    """Call `kqat.export` on a saved quantized model."""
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
        context=args.context,
    )
    size = args.file.stat().st_size
    return Outcome(
        f"Wrote {args.file} ({size / 1000:,.1f} kB)", {"file": str(args.file), "bytes": size}
    )


def verify(args: Namespace) -> Outcome:
    """Call `kqat.verify` on a saved model and its file, with ready inputs or a run's images."""
    record = read_record(args.run) if args.run else None
    if args.html and not record:  # the page must not overwrite the run's record or its data
        record = find_record(args.source)
    datasets = getattr(args, "dataset", None), record and record.settings.dataset
    sources = args.source, args.file, args.inputs, record and record.path, *datasets
    check_outputs({"--html": args.html}, sources)  # type: ignore[arg-type]
    model = load_model(args.source)
    dataset = getattr(args, "dataset", "")
    if path := args.inputs or (unlabelled_data.is_table(dataset) and expanded(dataset)):
        inputs = unlabelled_data.first_examples(path, model, args.examples, args.label)
    elif args.label:
        raise KqatError("--label is for a .csv file. Give one with --inputs, or leave it out.")
    else:
        if len(getattr(model, "inputs", None) or ()) > 1:
            raise KqatError(f"'{args.source}' takes several inputs. Give them with --inputs.")
        shape = input_shape_of(model)
        if None in shape:  # the export may have fixed what the model leaves open
            shape = tuple(open_file(args.file, "reference").input_shapes[0][1:])
        examples = labelled_images(args, args.source, model, shape, args.examples)
        inputs = np.concatenate([images for images, _ in examples.batches])
    report = kqat.verify(model, args.file, inputs)
    if args.html:
        report.to_html(args.html)
    return Outcome(str(report), report.to_dict(), report.ok)


def inspect(args: Namespace) -> Outcome:
    """Call `kqat.inspect` on an exported file."""
    inspection = kqat.inspect(args.file)
    return Outcome(str(inspection), inspection.to_dict())
