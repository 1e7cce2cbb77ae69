"""Reading .npy and .npz files without pickle, and without trusting their headers."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from kqat.errors import KqatError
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
    """The arrays of an .npz file by name, or that of an .npy file under the name "arr_0"."""
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return {"arr_0": _read_array(path, file, path.stat().st_size)}
        arrays = {}
        with open_archive(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    with archive.open(member) as stream:
                        arrays[member.filename[:-4]] = _read_array(path, stream, member.file_size)
        return arrays
    except (KqatError, FileNotFoundError, PermissionError):
        raise
    except _DAMAGE as error:
        raise KqatError(
            f"'{path}' is damaged, or is not a NumPy file ({error}). Save or copy it again."
        ) from error


def _read_array(path: Path, file: IO[bytes], size: int) -> np.ndarray:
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
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)
