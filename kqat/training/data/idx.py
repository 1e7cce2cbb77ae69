"""Reading IDX files, the format of MNIST and of the bundled sample, plain or gzipped.

A file holds one array: two zero bytes, a byte for the type, a byte for the rank, each size as a
big-endian 32-bit number, and then the values.
"""

import gzip
import math
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from kqat.core import KqatError
from kqat.training.data.limits import MAX_DEFLATE_RATIO, check_claim
from kqat.training.data.splits import ImageData, from_arrays, split_named

# As in "emnist-train-images-idx3-ubyte.gz". The groups are the split, the content and the ".gz".
_NAME = re.compile(r"(?:[^.]*[-_])?([a-z0-9]+)[-_](images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.I)
_UNSIGNED_BYTES = b"\0\0\x08"
_CHUNK = 2**20


def is_idx(path: Path) -> bool:
    """Whether the file is named as an IDX file of images or labels."""
    return _NAME.fullmatch(path.name) is not None


def read_idx_folder(folder: Path) -> ImageData:
    """Read a folder that has a file of images and a file of labels for each split."""
    found: dict[str, dict[str, Path]] = {}
    # A plain file sorts before the gzipped one that it was unpacked from, and is the one read.
    for path in sorted(folder.iterdir()):
        if not (match := _NAME.fullmatch(path.name)):
            continue
        if path.is_dir():  # archivers unpack "name.gz" to a folder "name" that holds the file
            path = next((inner for inner in sorted(path.iterdir()) if is_idx(inner)), path)
        pair = found.setdefault(split_named(match[1]) or "train", {})
        first = pair.setdefault(match[2].lower(), path)
        if _canonical_name(first) != _canonical_name(path):
            raise KqatError(
                f"'{folder}' holds both '{first.name}' and '{path.name}'. Keep one data set in "
                "each folder."
            )

    arrays = {}
    for split, pair in found.items():
        for kind in {"images", "labels"} - set(pair):
            (other,) = pair.values()
            raise KqatError(f"'{other}' has no {kind} file beside it. Put both in one folder.")
        images, labels = read_idx(pair["images"]), read_idx(pair["labels"])
        images = images[..., None] if images.ndim == 3 else images
        if images.ndim != 4 or images.shape[3] not in (1, 3) or labels.shape != images.shape[:1]:
            raise KqatError(
                f"'{pair['images']}' has shape {images.shape} and '{pair['labels'].name}' has "
                f"{labels.shape}. They must hold grey or RGB images, and one label for each."
            )
        arrays[split] = images, labels
    return from_arrays(folder, arrays)


def _canonical_name(path: Path) -> str:
    """A file's name without its case, its separators and any ".gz"."""
    return re.sub(r"[-._]", "", path.name.lower().removesuffix(".gz"))


def read_idx(path: Path) -> np.ndarray:
    """Read one IDX file of unsigned bytes.

    Args:
        path: The file, plain or gzipped whatever its suffix.

    Returns:
        A uint8 array: (count, height, width) for MNIST's images, and (count,) for its labels.

    Raises:
        KqatError: The file is damaged, too large, or of another format.
    """
    with path.open("rb") as file:
        # Browsers unpack a download and keep its ".gz", so the name proves nothing.
        if file.peek(2)[:2] != b"\x1f\x8b":
            return _read_array(path, file, path.stat().st_size)
        try:
            with gzip.open(file) as unpacked:
                return _read_array(path, unpacked, path.stat().st_size * MAX_DEFLATE_RATIO)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise KqatError(
                f"'{path}' is truncated or damaged ({error}). Copy or download it again."
            ) from error


def _read_array(path: Path, file: BufferedIOBase, capacity: int) -> np.ndarray:
    """Read the header and the values. `capacity` is the most bytes that the file could hold."""
    magic = file.read(4)
    rank = magic[3] if len(magic) == 4 and magic[:3] == _UNSIGNED_BYTES else 0
    sizes = file.read(4 * rank)
    if not 1 <= rank <= 4 or len(sizes) != 4 * rank:
        raise KqatError(f"'{path}' is not an IDX file of unsigned bytes. Check where it came from.")
    shape = struct.unpack(f">{rank}I", sizes)
    claimed = math.prod(shape)
    if not claimed:
        raise KqatError(f"'{path}' is empty: its shape is {shape}. Copy or download it again.")
    check_claim(path, claimed, capacity)

    # Memory grows with the bytes that are there, not with the header's claim.
    data = bytearray()
    while len(data) <= claimed and (chunk := file.read(_CHUNK)):
        data += chunk
    check_claim(path, claimed, len(data))
    if len(data) > claimed:
        raise KqatError(
            f"'{path}' is damaged: it holds more than the {claimed:,} bytes that its header "
            "states. Copy or download it again."
        )
    return np.frombuffer(data, np.uint8).reshape(shape)
