"""Reading the binary version of CIFAR-10, for `open_data`.

A batch file is a sequence of records. Each is a label byte, then 32x32 red, green and blue planes.
"""

import re
from pathlib import Path

import numpy as np

from kqat.core import KqatError
from kqat.training.data.limits import check_size
from kqat.training.data.splits import ImageData, from_arrays

CLASSES = 10
RECORD_BYTES = 1 + 3 * 32 * 32
_FOLDERS = (".", "cifar-10-batches-bin", "cifar-10-verify-bin")
_NAME = re.compile(r"data_batch_\d+\.bin|test_batch\.bin", re.I)


def cifar_batches(folder: Path) -> list[Path]:
    """The batch files in `folder` and in its usual subfolders, each name once."""
    found = {
        path.name.lower(): path
        for name in _FOLDERS
        if (folder / name).is_dir()
        for path in (folder / name).iterdir()
        if _NAME.fullmatch(path.name)
    }
    return [found[name] for name in sorted(found)]


def read_cifar_folder(folder: Path, paths: list[Path]) -> ImageData:
    """Read the folder's `cifar_batches`: `data_batch` files to train on, `test_batch` to test."""
    check_size(folder, sum(path.stat().st_size for path in paths))
    arrays = {}
    for split, prefix in (("train", "data"), ("test", "test")):
        batches = [read_batch(path) for path in paths if path.name.lower().startswith(prefix)]
        if batches:
            images, labels = zip(*batches, strict=True)
            arrays[split] = np.concatenate(images), np.concatenate(labels)
    return from_arrays(folder, arrays, least_classes=CLASSES)


def read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read one batch file: uint8 images of shape (count, 32, 32, 3), and their labels."""
    size = path.stat().st_size
    if not size or size % RECORD_BYTES:
        raise KqatError(
            f"'{path}' is truncated, or is not a CIFAR-10 binary batch: {size:,} bytes are not "
            f"whole records of {RECORD_BYTES:,}. Copy or download it again."
        )
    records = np.fromfile(path, np.uint8).reshape(-1, RECORD_BYTES)
    labels = records[:, 0]
    if labels.max() >= CLASSES:
        raise KqatError(
            f"'{path}' is damaged, or is not a CIFAR-10 binary batch: record {labels.argmax()} "
            f"has label {labels.max()}. Copy or download it again."
        )
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels
