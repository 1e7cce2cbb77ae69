"""Reading a data set that has a folder of images for each class, for `open_data`.

The class folders may lie under `train`, `val` and `test` folders. Only names and headers are read
here. The pixels stream from disk as batches need them.
"""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from kqat.core import KqatError
from kqat.training.data.image_files import SUFFIXES, check_bit_depth, read_header, read_image
from kqat.training.data.splits import ImageData, Split, decode_each, split_named

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


def visible_entries(folder: Path) -> list[Path]:
    """What is in `folder`, sorted, without what file managers leave behind."""
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
    )


def read_class_folders(root: Path, known_names: Sequence[str] | None = None) -> ImageData:
    """Open the images under `root`.

    Classes are numbered as in `known_names`, or else in the sorted order of their folders' names.
    """
    skipped: list[Path] = []
    folders = _split_folders(root, skipped)
    found = {name: _images_by_class(folder, skipped) for name, folder in folders.items()}
    names = tuple(known_names or sorted(found.get("train") or next(iter(found.values()))))
    for split, by_class in found.items():
        for name in sorted(set(by_class) - set(names)):
            shown = [*names[:10], "..."] if len(names) > 10 else names
            raise KqatError(
                f"'{folders[split] / name}' is not one of the training classes "
                f"({', '.join(shown)}). Rename or remove it."
            )
    notes: tuple[str, ...] = ()
    if skipped:
        notes = (f"Skipped {len(skipped)} other files or folders, such as '{skipped[0]}'.",)
    check_bit_depth(x for by_class in found.values() for paths in by_class.values() for x in paths)
    splits = {name: _split(by_class, names) for name, by_class in found.items()}
    return ImageData(str(root), splits, len(names), names, notes)


def _are_classes(folders: Sequence[Path]) -> bool:
    """Whether these sibling folders are classes, and not splits.

    A class may be called "train" or "test" too. It then stands beside other classes, and holds
    images.
    """

    def holds_classes(folder: Path) -> bool:
        entries = visible_entries(folder)
        images = sum(entry.suffix.lower() in SUFFIXES for entry in entries)
        return sum(map(Path.is_dir, entries)) > images

    named = [folder for folder in folders if split_named(folder.name)]
    return not named or (len(named) < len(folders) and not any(map(holds_classes, named)))


def _split_folders(root: Path, skipped: list[Path]) -> dict[str, Path]:
    """The folder of each split, which is `root` itself for data that is not split.

    Entries that are of no use are appended to `skipped`.
    """
    entries = visible_entries(root)
    if _are_classes([entry for entry in entries if entry.is_dir()]):
        return {"train": root}
    splits: dict[str, Path] = {}
    for entry in entries:
        name = split_named(entry.name) if entry.is_dir() else None
        if name and splits.setdefault(name, entry) != entry:
            raise KqatError(
                f"'{root}' holds both '{splits[name].name}' and '{entry.name}'. Keep one of them."
            )
    others = [entry for entry in entries if entry not in splits.values()]
    if "train" not in splits and (folder := next(filter(Path.is_dir, others), None)):
        raise KqatError(
            f"In '{root}', '{next(iter(splits.values())).name}' looks like a split and "
            f"'{folder.name}' like a class. Move the training classes into a folder 'train'."
        )
    skipped += others
    for name, folder in splits.items():
        # Unpacking train.zip into a folder of its own name gives train/train.
        if visible_entries(folder) == [folder / folder.name]:
            splits[name] = folder / folder.name
    # Competitions ship a test folder without labels, which is of no use here.
    test = splits.get("test")
    if test and len(splits) > 1 and not any(map(Path.is_dir, visible_entries(test))):
        skipped.insert(0, splits.pop("test"))
    return splits


def _images_by_class(folder: Path, skipped: list[Path]) -> dict[str, list[Path]]:
    """The image files of one split, by class name. Other files are appended to `skipped`."""
    by_class: dict[str, list[Path]] = {}
    for entry in visible_entries(folder):
        if not entry.is_dir():
            skipped.append(entry)
            continue
        images = images_under(entry, skipped)
        if not images:
            raise KqatError(
                f"The class folder '{entry}' has no images ({', '.join(sorted(SUFFIXES))}). "
                "Fill or remove it."
            )
        # macOS spells accented names with combining characters.
        by_class.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(images)
    if not by_class:
        raise KqatError(
            f"'{folder}' holds no class folders, IDX files or CIFAR-10 binary batches. Put each "
            "class's images in a folder of its own."
        )
    return by_class


def images_under(folder: Path, skipped: list[Path]) -> list[Path]:
    """List the image files in a folder, at any depth, going by their suffixes.

    Args:
        folder: The folder to search.
        skipped: Other files are appended to this list. Hidden files are ignored.

    Returns:
        The paths in sorted order.

    Raises:
        KqatError: A link leads to a folder above it, so the search would never end.
    """
    images = []
    for entry in visible_entries(folder):
        if entry.is_dir():
            if any(entry.samefile(above) for above in entry.parents):
                raise KqatError(f"'{entry}' is a link to a folder above it. Remove the link.")
            images += images_under(entry, skipped)
        else:
            (images if entry.suffix.lower() in SUFFIXES else skipped).append(entry)
    return images


def _split(by_class: dict[str, list[Path]], names: Sequence[str]) -> Split:
    """Make a split whose keys are paths. It is RGB if any of its images is."""
    labelled = [
        (path, label) for label, name in enumerate(names) for path in by_class.get(name, ())
    ]
    paths, labels = zip(*labelled, strict=True)
    # Reading every header now finds a foreign file before hours of training, not after.
    headers = set(map(read_header, paths))
    sizes = {size for size, _ in headers}
    size = sizes.pop() if len(sizes) == 1 else None
    channels = max(count for _, count in headers)

    @tf.numpy_function(Tout=tf.uint8, stateful=False)
    def decode_one(path: bytes) -> np.ndarray:
        return read_image(Path(os.fsdecode(path)), channels)

    keys = tf.constant([os.fsencode(path) for path in paths])
    records = tf.data.Dataset.from_tensor_slices((keys, np.array(labels, np.int64)))
    decode = decode_each(decode_one, size, channels)
    return Split(len(paths), size, channels, records, decode, len(paths))
