"""Readers of labelled images. `open_data` chooses one by what it finds at a path.

- `splits.py`: `ImageData` and `Split`, which every reader returns.
- `folders.py`, `image_files.py`: a folder for each class, and one image in it.
- `npz.py`, `numpy_files.py`: images in an `.npz` file, and any NumPy file's arrays.
- `idx.py`, `cifar.py`: the file formats of MNIST and of CIFAR-10.
- `catalog.py`: the data sets of tensorflow-datasets.
- `limits.py`: the size limits that protect against damaged or hostile files.
"""

from collections.abc import Sequence
from pathlib import Path

from kqat.core import KqatError
from kqat.training.data import cifar, folders, idx, npz
from kqat.training.data.splits import ImageData, Split, split_named
from kqat.training.settings import SAMPLE

__all__ = ["SAMPLE_FOLDER", "ImageData", "Split", "open_data"]

# The bundled part of Fashion-MNIST, as IDX files.
SAMPLE_FOLDER = Path(__file__).parent.parent / "sample"


def open_data(
    dataset: str, data_dir: str | None = None, class_names: Sequence[str] | None = None
) -> ImageData:
    """Open a data set of labelled images.

    Args:
        dataset: "sample", the path of a folder or an `.npz` file, or a name of tensorflow-datasets.
        data_dir: Where tensorflow-datasets keeps its data. None is its own default.
        class_names: The names of the classes in a model's order. Data that names its classes is
            numbered to match. None keeps the data's own order.

    Returns:
        The data's splits and classes.

    Raises:
        KqatError: The data is missing, damaged, too large or ambiguous.
    """
    if dataset == SAMPLE:
        return idx.read_idx_folder(SAMPLE_FOLDER)
    path = Path(dataset)
    if path.is_dir():
        return _open_folder(path, class_names)
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return npz.read_npz(path, class_names)
        raise KqatError(
            f"'{path}' is not an .npz file. Unpack an archive first; for IDX files, CIFAR-10 "
            "batches or images, give their folder."
        )
    from kqat.training.data.catalog import read_tfds  # takes seconds to import

    data = read_tfds(dataset, data_dir)
    return data.renumbered(class_names) if class_names else data


def _open_folder(folder: Path, class_names: Sequence[str] | None) -> ImageData:
    """Choose a reader by the names in the folder. Class folders are the last resort."""
    entries = folders.visible_entries(folder)
    if any(map(idx.is_idx, entries)):
        return idx.read_idx_folder(folder)
    if batches := cifar.cifar_batches(folder):
        return cifar.read_cifar_folder(folder, batches)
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
    return folders.read_class_folders(folder, class_names)


def _is_wrapper(folder: Path) -> bool:
    """Whether a lone subfolder holds the data set, as unpacking leaves it, and is not a class."""
    nests = not split_named(folder.name)
    return any(
        (nests and entry.is_dir()) or idx.is_idx(entry) or entry.name.startswith("data_batch_")
        for entry in folders.visible_entries(folder)
    )
