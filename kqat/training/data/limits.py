"""How much a file may ask kqat to hold in memory.

A header of a few bytes can claim terabytes. The readers of data and of models check each claim here
before they allocate anything.
"""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kqat.core import KqatError

MAX_BYTES = 4 * 2**30  # in one file, unpacked
MAX_PIXELS = 64_000_000  # in one image
MAX_CLASSES = 100_000  # the largest label sets the size of the model's last layer
# The most that deflate, in gzip and zip, can expand its input.
MAX_DEFLATE_RATIO = 1032


def check_claim(path: Path, claimed: int, available: int) -> None:
    """Refuse a header that claims more bytes than its file can hold, or than the limit."""
    if claimed > available:
        raise KqatError(
            f"'{path}' is truncated or damaged: its header claims {claimed:,} bytes, more than "
            "the file holds. Copy or download it again."
        )
    check_size(path, claimed)


def check_size(path: Path, size: int) -> None:
    """Refuse a file whose content, of `size` bytes, is past the limit."""
    if size > MAX_BYTES:
        raise KqatError(
            f"'{path}' unpacks to {size:,} bytes, past the limit of {MAX_BYTES // 2**30} GiB. "
            "Keep large data as a folder of class folders, which streams from disk."
        )


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a zip archive, such as .npz or .keras, whose members stay within the limits."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise KqatError(
            f"'{path}' is truncated, or is not a {path.suffix} file. Save or copy it again."
        ) from error
    with archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        check_claim(path, unpacked, path.stat().st_size * MAX_DEFLATE_RATIO)
        yield archive
