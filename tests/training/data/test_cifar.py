import numpy as np
import pytest
from hypothesis import given
from training.datasets import PROPERTY, cifar_bytes, contents, damaged, pictures

from kqat.core.errors import KqatError
from kqat.training.data import open_data
from kqat.training.data.cifar import read_batch

IMAGES, LABELS = pictures(6, side=32)


@pytest.mark.parametrize(
    ("training", "test"),
    [
        (".", "."),
        ("cifar-10-batches-bin", "cifar-10-batches-bin"),
        ("cifar-10-batches-bin", "cifar-10-verify-bin"),
    ],
)
def test_every_layout_gives_the_same_data(tmp_path, training, test):
    parts = {
        f"{training}/data_batch_1.bin": slice(0, 2),
        f"{training}/data_batch_2.bin": slice(2, 4),
        f"{test}/test_batch.bin": slice(4, 6),
    }
    for name, part in parts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(cifar_bytes(IMAGES[part], LABELS[part]))
    data = open_data(str(tmp_path))
    assert data.classes == 10
    for name, part in (("train", slice(0, 4)), ("test", slice(4, 6))):
        images, labels = contents(data.splits[name])
        np.testing.assert_array_equal(images, IMAGES[part])
        np.testing.assert_array_equal(labels, LABELS[part])


def test_the_pickled_version_is_not_read(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    (tmp_path / "cifar-10-batches-py/data_batch_1").write_bytes(b"\x80\x02}.")
    with pytest.raises(KqatError, match=r"pickled.*binary version"):
        open_data(str(tmp_path))


def test_a_label_past_nine_names_its_record(tmp_path):
    (tmp_path / "test_batch.bin").write_bytes(cifar_bytes(IMAGES[:2], [3, 77]))
    with pytest.raises(KqatError, match=r"test_batch.bin.*record 1 has label 77"):
        open_data(str(tmp_path))


@PROPERTY
@given(data=damaged(cifar_bytes(IMAGES[:2], LABELS[:2])))
def test_damaged_bytes_are_read_as_they_stand_or_named(tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / "data_batch_1.bin"
    file.write_bytes(data)
    try:
        images, labels = read_batch(file)
    except KqatError as error:
        assert str(file) in str(error)
    else:
        assert labels.max() < 10
        assert cifar_bytes(images, labels) == data
