"""The data that `evaluate` and `verify` run a saved model on."""

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kqat.cli.arguments import given_settings
from kqat.cli.inputs import arrays_for, nested_for
from kqat.core.errors import KqatError
from kqat.formats.deployed.content import File
from kqat.formats.deployed.running import FileModel
from kqat.training.data import Split
from kqat.training.networks import preprocessing_for, scale_for
from kqat.training.pipeline import plain_batches
from kqat.training.pixel_scale import ASK_FOR_WHITE, Stated, scale_of_range
from kqat.training.record import find_record, open_data_like, read_record
from kqat.training.settings import SAMPLE, Settings


@dataclass(frozen=True)
class Examples:
    """Labelled batches, and where they came from."""

    batches: tf.data.Dataset
    dataset: str
    split: str
    # How many classes were numbered by sorting their names, with no run to say the true order.
    guessed_classes: int | None


def settings_from_flags(args: Namespace) -> dict[str, Any]:
    """Paths are made absolute, so that a record of them holds from any folder."""
    given = given_settings(args)
    for name in given.keys() & {"dataset", "data_dir", "model", "weights"}:
        given[name] = os.path.expanduser(given[name])
    if given.get("dataset", SAMPLE) != SAMPLE and Path(given["dataset"]).exists():
        given["dataset"] = str(Path(given["dataset"]).resolve())
    for name in ("model", "weights"):
        if name in given and Path(given[name]).is_file():
            given[name] = str(Path(given[name]).absolute())
    if "data_dir" in given and "://" not in given["data_dir"]:
        given["data_dir"] = str(Path(given["data_dir"]).resolve())
    return given


def labelled_images(
    args: Namespace,
    model: Path,
    opened: Any,
    input_shape: tuple[int | None, ...],
    limit: int | None = None,
) -> Examples:
    """The evaluation data of the run that made `model`, unless flags say otherwise.

    `opened` is the Keras model in that file, or the `FileModel`.
    """
    record = read_record(args.run) if args.run else find_record(model)
    given = settings_from_flags(args)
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
            f"There is no run.json beside '{model}' to say what data it takes. Give --run, or "
            f"--dataset{other}."
        )
    settings = Settings(**inherited | given)

    data, is_guess = open_data_like(record, settings.dataset, settings.data_dir)
    split, name = data.for_evaluation(settings.split)
    known = record.preprocessing if record else None
    preprocessing = preprocessing_for(input_shape, known, settings, split)
    source = f" (from {record.path})" if record else ""
    if not record and not settings.scales_pixels:
        preprocessing, reason, _ = _stated_by(opened, model, preprocessing.shape, split)
        source = f" ({reason})"
    print(f"Data: {settings.dataset} ({name}); {preprocessing}{source}", *data.notes, sep="\n")
    if name == "train" and not settings.split:
        print("There is no val or test split: all images count, even any that were trained on.")
    batches = plain_batches(split, preprocessing, limit or settings.eval_examples)
    return Examples(batches, settings.dataset, name, data.classes if is_guess else None)


def _stated_by(opened: Any, path: Path, shape: tuple[int, int, int], images: Split) -> Stated:
    if isinstance(opened, FileModel):
        stated = _scale_of_file(opened.file, shape)
    else:
        stated = scale_for(opened, shape, images)
    if stated is None:
        raise KqatError(f"'{path}' does not show how its pixels are scaled. {ASK_FOR_WHITE}")
    return stated


def _scale_of_file(file: File, shape: tuple[int, int, int]) -> Stated | None:
    """By the 8-bit grid of its input, or of the operator that rounds a float one."""
    port = file.main.inputs[0]
    rounded = (op.outputs[0] for op in file.main.operators if port in op.inputs and port.is_float)
    for x in (port, *rounded):
        if x.scale is not None and x.dtype in ("int8", "uint8"):
            codes = np.iinfo(x.dtype)
            return scale_of_range(shape, *x.real(np.array([codes.min, codes.max])))
    return None


def ready_inputs(path: Path, model: Any, limit: int) -> Any:
    """The first examples in a NumPy file, nested as the model wants them."""
    return nested_for(model, [array[:limit] for array in arrays_for(path, model).values()])
