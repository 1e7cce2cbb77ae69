import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from training.datasets import PROPERTY, contents, damaged, pictures

from kqat.core.errors import KqatError
from kqat.training.data import open_data
from kqat.training.data.numpy_files import read_arrays

X, Y = pictures(6)
OPAQUE = np.concatenate([X, np.full_like(X[..., :1], 255)], axis=-1)

UNTIDY = {
    "clean": {"x": X, "y": Y},
    "one-hot labels": {"x": X, "y": np.eye(3, dtype=np.float32)[Y]},
    "column labels": {"x": X, "y": Y[:, None]},
    "float labels": {"x": X, "y": Y.astype(float)},
    "named labels": {"x": X, "y": np.array(["ant", "bee", "čáp"])[Y]},
    "pixels in 0..1": {"x": X / 255, "y": Y},
    "float pixels in 0..255": {"x": X.astype(np.float32), "y": Y},
    "channels first": {"x": X.transpose(0, 3, 1, 2), "y": Y},
    "alpha": {"x": OPAQUE, "y": Y},
    "Keras's names": {"x_train": X, "y_train": Y, "x_test": X[:2], "y_test": Y[:2]},
    "MedMNIST's names": {"train_images": X, "train_labels": Y[:, None]},
    "capitals": {"X_train": X, "trainY": Y, "notes": np.arange(3)},
}
AMBIGUOUS = {
    "Cannot tell images from labels": {"arr_0": X, "arr_1": Y},
    "both 'x' and 'images'": {"x": X, "images": X, "y": Y},
    "run from -1 to 1": {"x": X / 127.5 - 1, "y": Y},
    "run from nan": {"x": X * np.nan, "y": Y},
    "Scale them alike": {"x_train": X, "y_train": Y, "x_test": X / 255, "y_test": Y},
    r"images of shape \(6, 192\)": {"x": X.reshape(6, -1), "y": Y},
    "do not give one class": {"x": X, "y": np.ones((6, 3))},
    "5 labels": {"x": X, "y": Y[1:]},
    "run from -1 to 1. Number": {"x": X, "y": Y - 1},
    "pickled": {"x": X, "y": Y.astype(object)},
}


@pytest.mark.parametrize("case", UNTIDY)
def test_untidy_arrays_load_as_clean_ones(tmp_path, case):
    np.savez_compressed(tmp_path / "data.npz", **UNTIDY[case])
    data = open_data(str(tmp_path / "data.npz"))
    images, labels = contents(data.splits["train"])
    np.testing.assert_array_max_ulp(images, X.astype(np.float32), 1)
    np.testing.assert_array_equal(labels, Y)
    assert data.classes == 3


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_pixels_of_0_and_1_are_black_and_white(tmp_path, dtype):
    np.savez(tmp_path / "data.npz", x=(X > 127).astype(dtype), y=Y)
    images, _ = contents(open_data(str(tmp_path / "data.npz")).splits["train"])
    np.testing.assert_array_equal(images, 255 * (X > 127))


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_what_is_ambiguous_is_explained(tmp_path, message):
    np.savez(tmp_path / "data.npz", **AMBIGUOUS[message])
    with pytest.raises(KqatError, match=message) as caught:
        open_data(str(tmp_path / "data.npz"))
    assert "data.npz" in str(caught.value)


def test_labels_may_be_utf_8_bytes(tmp_path):
    names = np.char.encode(["bär", "猫"], "utf-8")
    np.savez(tmp_path / "data.npz", x=np.zeros((2, 4, 4), "uint8"), y=names)
    assert open_data(str(tmp_path / "data.npz")).class_names == ("bär", "猫")


def test_a_false_claim_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 1000, 1000)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(KqatError, match="claims 1,000,000,000,000 bytes"):
        open_data(str(tmp_path / "data.npz"))


def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("kqat.training.data.limits.MAX_BYTES", 10**5)
    np.savez_compressed(tmp_path / "data.npz", x=np.zeros((100, 32, 32)), y=np.zeros(100))
    with pytest.raises(KqatError, match="past the limit"):
        open_data(str(tmp_path / "data.npz"))


def archive_of(array):
    np.savez_compressed(buffer := io.BytesIO(), y=array)
    return buffer.getvalue()


@PROPERTY
@given(data=damaged(archive_of(Y)))
def test_a_damaged_archive_never_gives_other_values(tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / "damaged.npz"
    file.write_bytes(data)
    try:
        arrays = read_arrays(file)
    except KqatError as error:
        assert str(file) in str(error)
    else:
        assert [array.tolist() for array in arrays.values()] in ([], [Y.tolist()])
