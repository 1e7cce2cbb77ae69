import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from training.datasets import PROPERTY, contents, damaged, pictures

from kqat.core.errors import KqatError
from kqat.training.data import open_data
from kqat.training.data.idx import read_idx

IMAGES, LABELS = pictures(6, channels=1)


def header(*shape):
    return b"\0\0\x08" + struct.pack(f">B{len(shape)}I", len(shape), *shape)


def idx(array):
    return header(*array.shape) + array.astype(np.uint8).tobytes()


def write_pair(folder, name="train-{}-idx{}-ubyte", pack=bytes, labels=LABELS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name.format("images", 3)).write_bytes(pack(idx(IMAGES[..., 0])))
    (folder / name.format("labels", 1)).write_bytes(pack(idx(labels)))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("idx") / "train-images-idx3-ubyte"


@pytest.mark.parametrize(
    ("name", "pack", "split"),
    [
        ("train-{}-idx{}-ubyte", bytes, "train"),
        ("train-{}.idx{}-ubyte", bytes, "train"),
        ("t10k-{}-idx{}-ubyte.gz", gzip.compress, "test"),
        ("t10k-{}.idx{}-ubyte.gz", gzip.compress, "test"),
        ("train-{}-idx{}-ubyte.gz", bytes, "train"),
        ("train-{}-idx{}-ubyte", gzip.compress, "train"),
        ("emnist-digits-test-{}-idx{}-ubyte.gz", gzip.compress, "test"),
    ],
)
def test_every_spelling_gives_the_same_data(tmp_path, name, pack, split):
    write_pair(tmp_path / "mes données" / "raw", name, pack)
    images, labels = contents(open_data(str(tmp_path / "mes données")).splits[split])
    np.testing.assert_array_equal(images, IMAGES)
    np.testing.assert_array_equal(labels, LABELS)


def test_a_file_beside_its_own_gzip_counts_once(tmp_path):
    write_pair(tmp_path)
    write_pair(tmp_path, "train-{}-idx{}-ubyte.gz", gzip.compress)
    assert open_data(str(tmp_path)).splits["train"].count == len(LABELS)


def test_two_data_sets_in_one_folder_are_ambiguous(tmp_path):
    write_pair(tmp_path, "digits-train-{}-idx{}-ubyte")
    write_pair(tmp_path, "letters-train-{}-idx{}-ubyte")
    with pytest.raises(KqatError, match=r"both 'digits-train.*and 'letters-train"):
        open_data(str(tmp_path))


def test_labels_must_be_there_and_match(tmp_path):
    write_pair(tmp_path, labels=LABELS[1:])
    with pytest.raises(KqatError, match="one label for each"):
        open_data(str(tmp_path))
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(KqatError, match="has no labels file"):
        open_data(str(tmp_path))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_false_claim_is_refused_without_allocating_it(file, pack):
    file.write_bytes(pack(header(1_000_000, 28, 28) + bytes(784)))
    tracemalloc.start()
    try:
        with pytest.raises(KqatError, match="claims 784,000,000 bytes"):
            read_idx(file)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_file_past_the_limit_is_refused(file):
    with file.open("wb") as sparse:
        sparse.write(header(5, 2**15, 2**15))
        sparse.truncate(16 + 5 * 2**30)
    with pytest.raises(KqatError, match="limit of 4 GiB"):
        read_idx(file)
    file.unlink()


@PROPERTY
@given(arrays(np.uint8, array_shapes(max_dims=4)), st.sampled_from([bytes, gzip.compress]))
def test_any_array_is_read_back(file, array, pack):
    file.write_bytes(pack(idx(array)))
    np.testing.assert_array_equal(read_idx(file), array, strict=True)


@PROPERTY
@given(damaged(idx(IMAGES[:2, :3, :3, 0])))
def test_damaged_bytes_are_read_as_they_stand_or_named(file, data):
    file.write_bytes(data)
    try:
        array = read_idx(file)
    except KqatError as error:
        assert str(file) in str(error)
    else:
        assert idx(array) == data


@PROPERTY
@given(damaged(gzip.compress(idx(LABELS), mtime=0)))
def test_a_damaged_gzip_never_gives_other_values(file, data):
    file.write_bytes(data)
    try:
        array = read_idx(file)
    except KqatError as error:
        assert str(file) in str(error)
    else:
        np.testing.assert_array_equal(array, LABELS)


def test_the_sample_is_balanced():
    data = open_data("sample")
    for name, each in (("train", 600), ("test", 200)):
        images, labels = contents(data.splits[name])
        assert images.shape[1:] == (28, 28, 1)
        assert np.bincount(labels).tolist() == [each] * 10
