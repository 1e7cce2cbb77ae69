import json

import numpy as np
import pytest
from training.datasets import contents, pictures, write_class_folders

from kqat.core.errors import KqatError
from kqat.training.preprocessing import Preprocessing
from kqat.training.record import Record, open_data_like, read_record
from kqat.training.settings import Settings


@pytest.fixture
def record(tmp_path):
    summary = {"training_examples": 12, "split": "test", "classes": 12, "class_names": None}
    return Record(tmp_path / "run.json", Settings(mean=(0.5,)), Preprocessing((8, 8, 3)), summary)


def test_folders_named_by_number_keep_the_numbers_that_a_model_learned(tmp_path, record):
    images, labels = pictures(12, classes=12)
    write_class_folders(tmp_path, images, labels, names=list(map(str, labels)))
    data, is_guess = open_data_like(record, Settings(dataset=str(tmp_path)))
    found, numbers = contents(data.splits["train"])
    np.testing.assert_array_equal(found, images[numbers])
    assert not is_guess
    assert open_data_like(None, Settings(dataset=str(tmp_path)))[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_reads_back_however_an_editor_saved_it(record, encoding):
    record.write()
    record.path.write_text(record.path.read_text(), encoding, newline="\r\n")
    assert read_record(record.path) == record


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("settings", {"optimizer": "lion"}),
        ("settings", {"batch_size": "32"}),
        ("settings", {"flip": "false"}),
        ("preprocessing", {"std": [0]}),
        ("preprocessing", {"mean": ["0,5"]}),
        ("preprocessing", {"shape": [8, 8]}),
    ],
)
def test_a_wrongly_edited_record_is_named(record, part, change):
    stored = record.to_dict()
    stored[part] |= change
    record.path.write_text(json.dumps(stored))
    with pytest.raises(KqatError, match=r"run\.json' is damaged"):
        read_record(record.path)
