"""Users' paths, and atomic writes: a failed export or save leaves the earlier file whole."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kqat.core.errors import KqatError

PathLike = str | os.PathLike[str]
_PRIVATE, _ORDINARY = 0o600, 0o666  # modes, before the umask


def expanded(path: PathLike) -> Path:
    """Return the path with a leading `~` as the home folder. A name like `~draft.h` is kept."""
    return Path(os.path.expanduser(path))


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it if the block succeeds.

    A file that is replaced keeps its permissions. Until then, only the writer can read the new one.

    Args:
        path: The file to write. Missing folders are made, and a symbolic link is followed.

    Raises:
        KqatError: If `path` is a folder, or its folder cannot be written to.
    """
    target = expanded(path).resolve()
    if target.is_dir():
        raise KqatError(f"Cannot write '{path}': it is a folder. Give the name of a file.")
    # Keras chooses a format by suffixes such as ".weights.h5", so the name goes last.
    temporary = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(_PRIVATE if target.exists() else _ORDINARY)
    except OSError as error:
        raise KqatError(
            f"Cannot write '{path}': {error.strerror}. Choose a folder that you can write to."
        ) from error
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, the group, the mode and any access list of `old`, where allowed."""
    before = old.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(new, owner, group)
    with suppress(OSError):  # some file systems have no modes
        if new.stat().st_gid == before.st_gid:
            shutil.copystat(old, new)
            os.utime(new)
        else:  # what the old group might do is not for another
            new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Tell whether two paths name one file, even through links or by ignoring case.

    The files need not exist. In that case their resolved paths are compared.
    """
    a, b = expanded(first), expanded(second)
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
