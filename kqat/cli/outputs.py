"""Checking, before any work, the files that a command will write."""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from kqat.api.export import C_SUFFIXES
from kqat.core.errors import KqatError
from kqat.core.files import PathLike, is_same_file

_RESULTS = (".tflite", ".onnx", ".html", *C_SUFFIXES)  # which no folder of inputs is read for


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuse an output that is an input, or that cannot be written. Their keys are their flags."""
    if outputs.get("--html") and importlib.util.find_spec("matplotlib") is None:
        raise KqatError("The page needs matplotlib. Install it, or leave out --html.")
    taken = [Path(path) for path in inputs if path]
    for flag, path in outputs.items():
        if path is None:
            continue
        if any(_is_within(path, other) for other in taken):
            raise KqatError(
                f"{flag} '{path}' would overwrite another of the files. Choose a new name."
            )
        if path.is_dir():
            raise KqatError(f"{flag} '{path}' is a folder. Give a file's name.")
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise KqatError(f"Cannot write {flag} '{path}'. Choose a folder that you can write to.")
        taken.append(path)


def _is_within(path: Path, other: Path) -> bool:
    """Whether it is the other, or a file that a folder of inputs holds already."""
    may_be_read = path.exists() and path.suffix.lower() not in _RESULTS
    return is_same_file(path, other) or (may_be_read and other.resolve() in path.resolve().parents)
