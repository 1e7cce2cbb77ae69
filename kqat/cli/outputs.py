"""What a command produces: the result that it prints, and the files that it writes.

The files are checked before any work, so that a long search does not end in a failed write.
"""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kqat.api.export import C_SUFFIXES
from kqat.core import KqatError, PathLike, is_same_file

# No command reads such files from a folder of inputs, so they may be replaced inside one.
_RESULTS = (".tflite", ".onnx", ".html", *C_SUFFIXES)


class Outcome(NamedTuple):
    """What a command returns for `main` to print.

    Attributes:
        text: The result for a person to read.
        data: The result that `--json` prints instead.
        ok: False makes the exit status 1.
    """

    text: str
    data: dict[str, Any]
    ok: bool = True


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuse an output that would overwrite an input or another output, or cannot be written.

    Args:
        outputs: The path of each output by its flag, such as "--html". None if it was not given.
        inputs: The files and folders that the command reads. None is skipped.
    """
    if outputs.get("--html") and importlib.util.find_spec("matplotlib") is None:
        raise KqatError("The page needs matplotlib. Install it, or leave out --html.")
    taken = [Path(path) for path in inputs if path]
    for flag, path in outputs.items():
        if path is None:
            continue
        if any(_would_overwrite(path, other) for other in taken):
            raise KqatError(
                f"{flag} '{path}' would overwrite another of the files. Choose a new name."
            )
        if path.is_dir():
            raise KqatError(f"{flag} '{path}' is a folder. Give a file's name.")
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise KqatError(f"Cannot write {flag} '{path}'. Choose a folder that you can write to.")
        taken.append(path)


def _would_overwrite(path: Path, other: Path) -> bool:
    """Whether `path` is the file `other`, or an existing input file inside the folder `other`."""
    may_be_read = path.exists() and path.suffix.lower() not in _RESULTS
    return is_same_file(path, other) or (may_be_read and other.resolve() in path.resolve().parents)
