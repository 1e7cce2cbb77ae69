import socket
from typing import ClassVar

import numpy as np
import pytest
import tensorflow_datasets as tfds
from training.datasets import contents, pictures

from kqat.core.errors import KqatError
from kqat.training.data import open_data

X, Y = pictures(6)


class KqatInsects(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(shape=X.shape[1:]),
            "kind": tfds.features.ClassLabel(names=["ant", "bee", "fly"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("photo", "kind"),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager):
        labels = {"train": Y, "validation": Y[:2], "test": [-1]}
        return {name: self._generate_examples(labels[name]) for name in labels}

    def _generate_examples(self, labels):
        for index, label in enumerate(labels):
            yield index, {"photo": X[index], "kind": label}


class KqatRemote(KqatInsects):
    url_infos: ClassVar = {}


def test_a_data_set_is_prepared_and_then_read_from_its_files(tmp_path):
    first = open_data("kqat_insects", str(tmp_path))
    # Under another name, there is no code that could build it.
    (tmp_path / "kqat_insects").rename(tmp_path / "kqat_copy")
    for file in list(tmp_path.glob("kqat_copy/*/*")):
        if file.name == "dataset_info.json":
            file.write_text(file.read_text().replace("kqat_insects", "kqat_copy"))
        file.rename(file.with_name(file.name.replace("kqat_insects", "kqat_copy")))
    data = open_data("kqat_copy", str(tmp_path))
    assert first.class_names == data.class_names == ("ant", "bee", "fly")
    assert {name: split.count for name, split in data.splits.items()} == {"train": 6, "val": 2}
    images, labels = contents(data.splits["train"])
    np.testing.assert_array_equal(images, X)
    np.testing.assert_array_equal(labels, Y)

    reordered = open_data("kqat_copy", str(tmp_path), class_names=("fly", "bee", "ant"))
    np.testing.assert_array_equal(contents(reordered.splits["train"])[1], 2 - Y)
    with pytest.raises(KqatError, match="has the class 'fly'"):
        open_data("kqat_copy", str(tmp_path), class_names=("ant", "bee"))


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_a_failed_download_points_at_local_files(tmp_path, monkeypatch, listens):
    monkeypatch.setattr("kqat.training.data.catalog._CONNECT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}/data.tar"
        monkeypatch.setattr(KqatRemote, "url_infos", {url: None})
        with pytest.raises(KqatError, match=r"does not answer.*--data-dir.*local files"):
            open_data("kqat_remote", str(tmp_path))


@pytest.mark.parametrize("name", ["mnsit", "no/such folder"])
def test_an_unknown_name_is_refused(tmp_path, name):
    with pytest.raises(KqatError, match="neither a file, a folder nor a data set"):
        open_data(name, str(tmp_path))
