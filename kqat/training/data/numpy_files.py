"""Reading `.npy` and `.npz` files without pickle, and without trusting their headers.

`np.load` allocates whatever a header claims, so each header is checked first. Data sets, the
commands' inputs and the optimizer's state in a checkpoint are all read here.
"""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from kqat.core import KqatError
from kqat.training.data.limits import check_claim, open_archive

# NumPy parses a header as a Python literal; zipfile raises RuntimeError for an encrypted member.
_DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read all the arrays in a NumPy file.

    Args:
        path: An `.npy` file, or a zip archive of them such as `.npz`. An `.npy` file is
            memory-mapped, so its values are read only as they are needed.

    Returns:
        The arrays by name. The one array of an `.npy` file is named "arr_0".

    Raises:
        KqatError: The file is damaged, too large, or holds pickled objects.
    """
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                _check_header(path, file, path.stat().st_size)
            return {"arr_0": np.load(path, mmap_mode="r", allow_pickle=False)}
        arrays = {}
        with open_archive(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    with archive.open(member) as stream:
                        _check_header(path, stream, member.file_size)
                        stream.seek(0)
                        array = np.lib.format.read_array(stream, allow_pickle=False)
                        arrays[member.filename[:-4]] = array
        return arrays
    except (KqatError, FileNotFoundError, PermissionError):
        raise
    except _DAMAGE as error:
        raise KqatError(
            f"'{path}' is damaged, or is not a NumPy file ({error}). Save or copy it again."
        ) from error


def _check_header(path: Path, file: IO[bytes], size: int) -> None:
    """Refuse an array of objects, or one that claims more than the `size` bytes that it has."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise KqatError(
            f"'{path}' holds pickled Python objects, which could run code when read. Save arrays "
            "of numbers or strings; keep images of mixed sizes as a folder of class folders."
        )
    check_claim(path, math.prod(shape) * dtype.itemsize, size)
