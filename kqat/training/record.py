"""`run.json`: a run's settings, preprocessing and results, kept beside its models.

`kqat train` writes it and resumes from it. The other commands read it to feed a model as its run
did. Its keys are a saved format: a record that a release wrote must still open.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kqat.core import KqatError, atomic_path
from kqat.training.data import ImageData, open_data
from kqat.training.preprocessing import Preprocessing
from kqat.training.settings import Settings

FILE_NAME = "run.json"
_DATA_KEYS = ("training_examples", "split", "classes", "class_names")


@dataclass
class Record:
    """The content of `run.json`, and its path.

    Attributes:
        path: Where the file is. This is not stored in it.
        settings: The run's settings.
        preprocessing: How the run turned images into model inputs.
        data: The number of "training_examples", the name of the evaluation "split", the number of
            "classes", and the "class_names" or None.
        results: What is known so far: "training" by phase, "accuracy" by model, and "bytes" by
            file.
    """

    path: Path
    settings: Settings
    preprocessing: Preprocessing
    data: dict[str, Any]
    results: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The content of the file, ready for `json.dumps`."""
        return {name: value for name, value in asdict(self).items() if name != "path"}

    def write(self) -> None:
        with atomic_path(self.path) as temporary:
            temporary.write_text(json.dumps(self.to_dict(), indent=2) + "\n")


def read_record(path: Path) -> Record:
    """Read and check a run's record.

    Args:
        path: The `run.json`, in UTF-8, UTF-16 or UTF-32.

    Returns:
        The record.

    Raises:
        KqatError: The file is damaged, holds an invalid value, or is another program's.
    """
    try:
        stored = json.loads(path.read_bytes())
        preprocessing: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["preprocessing"].items()
        }
        settings = Settings(**stored["settings"])
        # Building a Settings runs the flags' checks on these values too.
        scaling = {name: preprocessing[name] for name in ("white", "mean", "std")}
        Settings(image_size=preprocessing["shape"][:2], **scaling)
        data = {name: stored["data"][name] for name in _DATA_KEYS}
        return Record(path, settings, Preprocessing(**preprocessing), data, {**stored["results"]})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KqatError(
            f"'{path}' is damaged, or was not written by this version of kqat train ({error}). "
            "Restore it, or move it away and give the settings as flags."
        ) from error


def find_record(model: Path) -> Record | None:
    """Read the record of the run whose folder holds a model.

    Args:
        model: The path of a model, an exported file or a checkpoint.

    Returns:
        The record, or None if there is no `run.json` beside the file or above its `checkpoints`.
    """
    folder = model.absolute().parent
    path = (folder.parent if folder.name == "checkpoints" else folder) / FILE_NAME
    return read_record(path) if path.is_file() else None


def open_data_like(record: Record | None, settings: Settings) -> tuple[ImageData, bool]:
    """Open a data set, and number its classes as a run's model does.

    Args:
        record: The record of that run, or None if there is none.
        settings: Give `--dataset` and `--data-dir`.

    Returns:
        The data, and whether the numbering is a guess. It is one if the data names its classes, and
        nothing says which number the model gave each name.
    """
    known = record.data["class_names"] if record else None
    data = open_data(settings.dataset, settings.data_dir, known)
    if known or not data.class_names:
        return data, False
    # Sorted as text, a folder named "10" would come before "2".
    numbers = [str(number) for number in range(record.data["classes"])] if record else []
    if set(data.class_names) <= set(numbers):
        return data.renumbered(numbers), False
    return data, True
