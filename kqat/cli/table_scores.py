"""`kqat evaluate` on a CSV file: the accuracy on its labels, or the error if those are reals."""

from argparse import Namespace
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.cli.arguments import given_settings
from kqat.cli.outputs import Outcome
from kqat.cli.tables import Table
from kqat.cli.unlabelled_data import table_inputs
from kqat.core import KqatError, compat, expanded
from kqat.formats.backends import open_file
from kqat.training import evaluation
from kqat.training.model_files import load_model
from kqat.training.settings import flag


def evaluate_on_table(args: Namespace) -> Outcome:
    """Score the model or the file `args.file` on the table `args.dataset`."""
    given = given_settings(args)
    unused = [flag(name) for name in given.keys() - {"dataset", "eval_examples"}]
    if unused or args.run:
        raise KqatError(f"{[*unused, '--run'][0]} is for images, not a .csv file. Leave it out.")
    is_keras = args.file.suffix == ".keras"
    model: Any = load_model(args.file) if is_keras else open_file(args.file, args.kernels)
    table, rows = Table(expanded(args.dataset)), slice(given.get("eval_examples"))
    labels = table.labels(args.label)[rows]
    arrays = [array[rows] for array in table_inputs(table, model, args.label)]
    if is_keras:
        ends = compat.graph_io(model)
        inputs = tf.nest.pack_sequence_as(ends.inputs, arrays) if ends else arrays[0]
        outputs = tf.nest.flatten(model.predict(inputs, verbose=0))
    else:
        outputs = tf.nest.flatten(model.predict(arrays))
    if len(outputs) > 1:
        raise KqatError(f"'{args.file}' has {len(outputs)} outputs. Evaluate it in Python.")
    text, scores = _scores(np.reshape(outputs[0], (len(labels), -1)), labels)
    data = {"file": str(args.file), "dataset": args.dataset, "examples": len(labels), **scores}
    return Outcome(f"{text}  on {len(labels):,} rows", data)


def _scores(outputs: np.ndarray, labels: np.ndarray) -> tuple[str, dict[str, Any]]:
    """Give the figures in words and by name. One output with labels of 0 and 1 is a yes or a no."""
    if np.isnan(outputs).any():
        raise KqatError("The model's outputs are NaN. Fill in the table's missing values.")
    if outputs.shape[1] == 1 and not np.isin(labels, (0, 1)).all():
        error = float(np.sqrt(np.mean(np.square(outputs[:, 0] - labels))))
        return f"root mean squared error {error:.4g}", {"rmse": error}
    if outputs.shape[1] == 1:
        is_probability = outputs.min() >= 0 and outputs.max() <= 1
        outputs = np.c_[np.full_like(outputs, 0.5 * is_probability), outputs]
    if np.any(labels % 1) or labels.min() < 0:
        raise KqatError("The model scores classes, so its labels must be 0, 1, 2 and so on.")
    batches = tf.data.Dataset.from_tensors((outputs, labels.astype(int)))
    scores = evaluation.accuracy(lambda found: found, batches)
    return f"top-1 {scores['top1']:.2%}", scores
