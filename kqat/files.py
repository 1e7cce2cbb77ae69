"""Writing a file so that a failure leaves the earlier one whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kqat.errors import KqatError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise KqatError(f"Cannot write '{path}': it is a folder. Give the name of a file.")
    # Keras chooses a format by suffixes such as ".weights.h5", so the name goes last.
    temporary = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise KqatError(
            f"Cannot write '{path}': {error.strerror}. Choose a folder that you can write to."
        ) from error
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Also through links, and where the file system ignores case."""
    a, b = Path(first), Path(second)
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
