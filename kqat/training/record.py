"""`run.json`: a run's settings, preprocessing and results, kept beside its models."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kqat.errors import KqatError
from kqat.files import atomic_path
from kqat.training.pipeline import Preprocessing
from kqat.training.settings import Settings

FILE_NAME = "run.json"
_DATA_FACTS = ("training_examples", "split", "classes", "class_names")


@dataclass
class Record:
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


def class_names_of(record: Record | None) -> list[str] | None:
    """The classes in the order of the model's outputs, if its data named them."""
    return record.data["class_names"] if record else None
