"""The labelled images that `kqat evaluate` and `kqat verify` run a saved model on.

The data set, its split and its preprocessing come from the flags, or else from the `run.json` of
the run that made the model. With neither, the scale of the pixels is inferred from the model.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.cli.arguments import given_settings
from kqat.core import KqatError
from kqat.training import pixel_scale
from kqat.training.pipeline import plain_batches
from kqat.training.preprocessing import Preprocessing, Shape
from kqat.training.record import find_record, open_data_like, read_record
from kqat.training.settings import Settings


class Examples(NamedTuple):
    """Labelled images, and where they came from.

    Attributes:
        batches: Pairs of preprocessed images and their class numbers.
        dataset: The data set's name or path.
        split: The split's name.
        guessed_classes: The number of classes, if they were numbered by sorting their names
            because no run gives the true order. Otherwise None.
    """

    batches: tf.data.Dataset
    dataset: str
    split: str
    guessed_classes: int | None


def labelled_images(
    args: Namespace, path: Path, model: Any, input_shape: Shape, limit: int | None = None
) -> Examples:
    """Open the evaluation data for a model, and print which data it is.

    Args:
        args: The command's arguments.
        path: The model's file. Its run's record is looked for beside it.
        model: The Keras model in that file, or the `FileModel` that runs it.
        input_shape: The model's input without the batch axis. None marks an open size.
        limit: The most images to take. None leaves that to `--eval-examples`.
    """
    record = read_record(args.run) if args.run else find_record(path)
    given = given_settings(args)
    inherited: dict[str, Any] = {}
    if record:
        run = record.settings
        inherited = {"dataset": run.dataset, "data_dir": run.data_dir}
        is_path = Path(run.dataset).is_absolute()
        if "dataset" not in given and is_path and not Path(run.dataset).exists():
            raise KqatError(
                f"The run's data, '{run.dataset}', is no longer there. Give its new place with "
                f"--dataset, and --split {record.data['split']}."
            )
        if given.get("dataset", run.dataset) == run.dataset:
            inherited |= {"split": record.data["split"], "eval_examples": run.eval_examples}
    elif "dataset" not in given:
        other = ", or --inputs" if hasattr(args, "inputs") else ""
        raise KqatError(
            f"There is no run.json beside '{path}' to say what data it takes. Give --run, or "
            f"--dataset{other}."
        )
    settings = Settings(**inherited | given)

    data, is_guess = open_data_like(record, settings)
    split, name = data.for_evaluation(settings.split)
    known = record.preprocessing if record else None
    preprocessing = Preprocessing.for_model(input_shape, known, settings, split)
    source = f" (from {record.path})" if record else ""
    if not record and not settings.scales_pixels:
        inferred = pixel_scale.infer_scale(model, preprocessing.shape, split)
        if inferred is None:
            raise KqatError(f"'{path}' {pixel_scale.SCALE_UNKNOWN}")
        preprocessing, source = inferred.preprocessing, f" ({inferred.reason})"
    print(f"Data: {settings.dataset} ({name}); {preprocessing}{source}", *data.notes, sep="\n")
    if name == "train" and not settings.split:
        print("There is no val or test split: all images count, even any that were trained on.")
    batches = plain_batches(split, preprocessing, limit or settings.eval_examples)
    return Examples(batches, settings.dataset, name, data.classes if is_guess else None)
