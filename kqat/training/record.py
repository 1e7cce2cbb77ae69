"""`run.json`: a run's settings, preprocessing and results, kept beside its models."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kqat.core.errors import KqatError
from kqat.core.files import atomic_path
from kqat.training.data import ImageData, open_data
from kqat.training.pipeline import Preprocessing
from kqat.training.settings import Settings

FILE_NAME = "run.json"
_DATA_FACTS = ("training_examples", "split", "classes", "class_names")


@dataclass
class Record:
    """The content of `run.json`, and its path."""

    path: Path
    settings: Settings
    preprocessing: Preprocessing
    data: dict[str, Any]
    results: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "path"}

    def write(self) -> None:
        with atomic_path(self.path) as temporary:
            temporary.write_text(json.dumps(self.to_dict(), indent=2) + "\n")


def read_record(path: Path) -> Record:
    try:
        stored = json.loads(path.read_bytes())
        preprocessing: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in stored["preprocessing"].items()
        }
        settings = Settings(**stored["settings"])
        # The flags have the checks that these values need.
        scaling = {name: preprocessing[name] for name in ("white", "mean", "std")}
        Settings(image_size=preprocessing["shape"][:2], **scaling)
        data = {name: stored["data"][name] for name in _DATA_FACTS}
        return Record(path, settings, Preprocessing(**preprocessing), data, {**stored["results"]})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KqatError(
            f"'{path}' is damaged, or was not written by this version of kqat train ({error}). "
            "Restore it, or move it away and give the settings as flags."
        ) from error


def find_record(model: Path) -> Record | None:
    """The record of the run whose folder holds this model or checkpoint."""
    folder = model.absolute().parent
    path = (folder.parent if folder.name == "checkpoints" else folder) / FILE_NAME
    return read_record(path) if path.is_file() else None


def open_data_like(
    record: Record | None, dataset: str, data_dir: str | None
) -> tuple[ImageData, bool]:
    """The data, with its classes in the order of that run's model; and whether that is a guess."""
    known = record.data["class_names"] if record else None
    data = open_data(dataset, data_dir, known)
    if known or not data.class_names:
        return data, False
    # Sorted as text, a folder named "10" would come before "2".
    numbers = [str(number) for number in range(record.data["classes"])] if record else []
    if set(data.class_names) <= set(numbers):
        return data.renumbered(numbers), False
    return data, True
