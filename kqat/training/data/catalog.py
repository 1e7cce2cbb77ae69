"""Reading a data set of tensorflow-datasets by name, and downloading it if need be.

`open_data` imports this module only for a `--dataset` that is no path.
"""

import re
import threading
from typing import Any

import requests
import tensorflow as tf
import tensorflow_datasets as tfds

from kqat.core import KqatError
from kqat.training.data.splits import ImageData, Split, decode_each, split_named

_CONNECT_SECONDS = 5
# Records are shuffled while still encoded; this many photographs take about a gigabyte.
_SHUFFLE_BUFFER = 10_000
_LOCAL_FILES = (
    "Give --data-dir a folder where it is already prepared, or give --dataset the path of local "
    "files: IDX, CIFAR-10 binary batches, .npz or class folders."
)


def read_tfds(name: str, data_dir: str | None) -> ImageData:
    """Open a data set of 8-bit grey or RGB images with one class label each.

    The images stay encoded until a batch needs them. Only the train, validation and test splits are
    read.
    """
    builder = _prepared_builder(name, data_dir)
    features, keys = builder.info.features, builder.info.supervised_keys
    image_key, label_key = keys if keys and len(keys) == 2 else ("image", "label")
    image, label = map(dict(features.items()).get, (image_key, label_key))
    if not (
        isinstance(image, tfds.features.Image)
        and image.tf_dtype == tf.uint8
        and image.shape[-1] in (1, 3)
        and isinstance(label, tfds.features.ClassLabel)
    ):
        raise KqatError(
            f"The data set '{name}' is not grey or RGB images with one class label each, which "
            "is what kqat train takes. Train on it from Python."
        )

    height, width, channels = image.shape
    size = (height, width) if height and width else None
    splits = {}
    for stored_name, info in builder.info.splits.items():
        if split := split_named(stored_name):
            examples = builder.as_dataset(
                split=stored_name, decoders={image_key: tfds.decode.SkipDecoding()}
            )
            records = examples.map(lambda example: (example[image_key], example[label_key]))
            if next(iter(records))[1] >= 0:  # a split whose labels are secret has -1 for them
                decode = decode_each(image.decode_example, size, channels)
                splits[split] = Split(
                    info.num_examples, size, channels, records, decode, _SHUFFLE_BUFFER
                )
    if not splits:
        raise KqatError(f"The data set '{name}' has no labelled train, validation or test split.")
    return ImageData(name, splits, label.num_classes, tuple(label.names))


def _prepared_builder(name: str, data_dir: str | None) -> Any:
    """The builder of "NAME[/CONFIG][:VERSION]", with its files ready to read.

    A name that tensorflow-datasets does not know must be already prepared in `data_dir`.
    """
    unknown = KqatError(
        f"'{name}' is neither a file, a folder nor a data set of tensorflow-datasets. Check its "
        "spelling, and --data-dir for a data set that you prepared yourself."
    )
    match = re.fullmatch(r"([a-z]\w*)(/[\w.-]+)?(:[\d.*]+)?", name, re.ASCII)
    if not match:
        raise unknown
    # Given an unknown name, `tfds.builder` would search an index on the network.
    if match[1] not in tfds.list_builders(with_community_datasets=False):
        try:
            return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
        except tfds.core.DatasetNotFoundError as error:
            raise unknown from error

    builder = tfds.builder(name, data_dir=data_dir)
    if not builder.is_prepared():
        _check_reachable(name, next(iter(builder.url_infos or ()), None))
        try:
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        except (OSError, AssertionError, tfds.download.DownloadError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise KqatError(f"Cannot prepare '{name}' ({cause}). {_LOCAL_FILES}") from error
    return builder


def _check_reachable(name: str, url: str | None) -> None:
    """Fail at once without a network, where tensorflow-datasets would retry for minutes."""
    if url is None:
        return
    answered = threading.Event()

    def ask() -> None:
        try:
            requests.head(url, timeout=_CONNECT_SECONDS)
        except requests.RequestException:
            return
        answered.set()

    # The timeout of `requests` does not cover looking up the host's name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_CONNECT_SECONDS)
    if not answered.is_set():
        raise KqatError(f"Cannot download '{name}': {url} does not answer. {_LOCAL_FILES}")
