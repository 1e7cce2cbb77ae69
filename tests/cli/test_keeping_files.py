"""No command loses a file, and untidy data is read as its owner meant it."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from kqat.cli import main
from kqat.training.data import open_data
from kqat.training.run import _Run

QUICK = "--batch-size 4 --float-epochs 0 --steps 0 --formats tflite --no-evaluate"


def write_classes(root, names, pixels=lambda _: np.full((16, 16), 99, "uint8"), suffix="png"):
    for name in names:
        (root / name).mkdir(parents=True)
        for index in range(4):
            Image.fromarray(pixels(name)).save(root / name / f"{index}.{suffix}")
    return root


def train(data, out, *flags):
    return main(["train", "--dataset", str(data), "--out", str(out), *QUICK.split(), *flags])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def greatest_pixels(folder):
    split = open_data(str(folder)).splits["train"]
    (pixels,) = split.records.batch(split.count).map(lambda keys, _: split.decode(keys, (16, 16)))
    return np.max(pixels, (1, 2, 3))[::4].tolist()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert train(write_classes(folder / "data", "ab"), folder / "run") == 0
    return folder


def test_an_earlier_run_stays_until_its_replacement_is_whole(tmp_path, monkeypatch):
    out = tmp_path / "run"
    assert train(write_classes(tmp_path / "first", "ab"), out, "--formats", "tflite", "pb") == 0
    earlier, second = contents(out), write_classes(tmp_path / "second", "abc")

    def fail(_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(_Run, "deliver", fail)
        assert train(second, out, "--overwrite") == 1
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert main(["train", "--out", str(out), "--resume"]) == 0
    assert json.loads((out / "run.json").read_text())["data"]["classes"] == 3
    assert sorted(x.name for x in out.iterdir()) == [
        "checkpoints",
        "model.keras",
        "model.tflite",
        "run.json",
    ]


@pytest.mark.parametrize(
    "name", ["run/model.keras", "run/model.tflite", "run/run.json", "data/a/0.png"]
)
def test_the_report_overwrites_no_input(name, finished, capsys):
    before, run = contents(finished), finished / "run"
    command = ["verify", run / "model.keras", run / "model.tflite", "--html", finished / name]
    assert main(list(map(str, command))) == 1
    assert "would overwrite" in capsys.readouterr().err and contents(finished) == before


@pytest.mark.parametrize(
    "names", [("bus", "car", "train"), ("control", "test"), ("a", "test", "train")]
)
def test_a_class_may_have_the_name_of_a_split(names, tmp_path):
    assert open_data(str(write_classes(tmp_path, names))).class_names == names


@pytest.mark.parametrize(
    ("dtype", "suffix"), [("uint16", "png"), ("uint16", "tif"), ("int32", "tif")]
)
def test_deep_images_are_scaled_by_what_the_data_set_uses(dtype, suffix, tmp_path):
    for folder, values in (("bytes", {"a": 200, "b": 9}), ("full", {"a": 200, "b": 65535})):
        write_classes(
            tmp_path / folder, values, lambda x, v=values: np.full((16, 16), v[x], dtype), suffix
        )
    assert greatest_pixels(tmp_path / "bytes") == [200, 9]
    assert greatest_pixels(tmp_path / "full") == [0, 255]


@pytest.mark.parametrize(("value", "expected"), [(200, 200), (200 * 256, 200)])
def test_colour_in_16_bits(value, expected, tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = (b"\0" + np.full(48, value, ">u2").tobytes()) * 16
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    (tmp_path / "a").mkdir()
    body = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    (tmp_path / "a/0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    assert greatest_pixels(tmp_path) == [expected]


def test_labels_may_be_utf_8_bytes(tmp_path):
    names = np.char.encode(["bär", "猫"], "utf-8")
    np.savez(tmp_path / "data.npz", x=np.zeros((2, 4, 4), "uint8"), y=names)
    assert open_data(str(tmp_path / "data.npz")).class_names == ("bär", "猫")
