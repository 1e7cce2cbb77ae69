"""Readers of labelled images. `open_data` chooses one by what it finds."""

from collections.abc import Sequence
from pathlib import Path

from kqat.core.errors import KqatError
from kqat.training.data.cifar import cifar_batches, read_cifar_folder
from kqat.training.data.folders import read_class_folders, visible_entries
from kqat.training.data.idx import is_idx, read_idx_folder
from kqat.training.data.npz import read_npz
from kqat.training.data.splits import ImageData, Split, split_named
from kqat.training.settings import SAMPLE

__all__ = ["SAMPLE_FOLDER", "ImageData", "Split", "open_data"]

SAMPLE_FOLDER = Path(__file__).parent.parent / "sample"


def open_data(
    dataset: str, data_dir: str | None = None, class_names: Sequence[str] | None = None
) -> ImageData:
    """Open "sample", a path, or a name of tensorflow-datasets.

    Data that names its classes gets them numbered as in `class_names`, if that is given.
    """
    if dataset == SAMPLE:
        return read_idx_folder(SAMPLE_FOLDER)
    path = Path(dataset)
    if path.is_dir():
        return _open_folder(path, class_names)
    if path.is_file():
        return _open_file(path, class_names)
    from kqat.training.data.catalog import read_tfds  # takes seconds to import

    data = read_tfds(dataset, data_dir)
    is_as_known = not class_names or tuple(class_names) == data.class_names
    return data if is_as_known else data.renumbered(class_names or ())


def _open_file(path: Path, class_names: Sequence[str] | None) -> ImageData:
    if path.suffix.lower() == ".npz":
        return read_npz(path, class_names)
    raise KqatError(
        f"'{path}' is not an .npz file. Unpack an archive first; for IDX files, CIFAR-10 batches "
        "or images, give their folder."
    )


def _open_folder(folder: Path, class_names: Sequence[str] | None) -> ImageData:
    entries = visible_entries(folder)
    if any(map(is_idx, entries)):
        return read_idx_folder(folder)
    if cifar_batches(folder):
        return read_cifar_folder(folder)
    if (folder / "data_batch_1").is_file():
        raise KqatError(
            f"'{folder}' holds CIFAR-10's Python version, which is pickled and could run code "
            "when read. Download the binary version."
        )
    subfolders = [entry for entry in entries if entry.is_dir()]
    if len(subfolders) == 1 and _is_wrapper(subfolders[0]):
        return _open_folder(subfolders[0], class_names)
    if not subfolders and (archives := [e for e in entries if e.suffix.lower() == ".npz"]):
        raise KqatError(f"'{folder}' is a folder. Name the file in it, as in '{archives[0]}'.")
    return read_class_folders(folder, class_names)


def _is_wrapper(folder: Path) -> bool:
    """Whether a lone subfolder holds the data set, as unpacking leaves it, and is not a class."""
    nests = not split_named(folder.name)
    return any(
        (nests and entry.is_dir()) or is_idx(entry) or entry.name.startswith("data_batch_")
        for entry in visible_entries(folder)
    )
