import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image
from training.datasets import contents, pictures, write_class_folders

from kqat.core.errors import KqatError
from kqat.training.data import open_data
from kqat.training.data.image_files import read_header, read_image

X, Y = pictures(30)


def assert_holds_the_pictures(split):
    images, labels = contents(split)
    np.testing.assert_array_equal(images, X)
    np.testing.assert_array_equal(labels, Y)


def test_clutter_and_odd_names_change_nothing(tmp_path):
    names = ("a b", "café", "猫")
    root = write_class_folders(tmp_path / "mes images é", X, Y, names)
    for clutter in (
        ".DS_Store",
        "a b/Thumbs.db",
        "a b/._0000.png",
        "__MACOSX/x/y.png",
        "a b/x.txt",
    ):
        (root / clutter).parent.mkdir(parents=True, exist_ok=True)
        (root / clutter).write_text("not an image")
    data = open_data(str(root))
    assert_holds_the_pictures(data.splits["train"])
    assert data.class_names == names
    assert "Skipped 1 " in data.notes[0]


@pytest.mark.parametrize(
    ("folder", "split"),
    [("val", "val"), ("valid", "val"), ("Validation", "val"), ("test/test", "test")],
)
def test_split_folders(tmp_path, folder, split):
    write_class_folders(tmp_path / "unpacked/train", X, Y, ("a", "b", "é"))
    decomposed = unicodedata.normalize("NFD", "é")
    write_class_folders(tmp_path / "unpacked" / folder, X[-2:], Y[-2:], ("a", "b", decomposed))
    training, held_back, name = open_data(str(tmp_path)).for_training()
    assert_holds_the_pictures(training)
    assert name == split
    assert contents(held_back)[1].tolist() == [2, 2]


def test_unsplit_data_always_holds_out_the_same_tenth(tmp_path):
    write_class_folders(tmp_path, X, Y)
    training, held_back, name = open_data(str(tmp_path)).for_training()
    again, _ = open_data(str(tmp_path)).for_evaluation(name)
    trained, held, later = (
        {x.tobytes() for x in contents(s)[0]} for s in (training, held_back, again)
    )
    assert (len(trained), len(held), len(trained | held)) == (27, 3, 30)
    assert held == later


def test_images_of_every_kind_and_size_load_together(tmp_path):
    colour = (200, 100, 50)
    palette = Image.new("P", (5, 9))
    palette.putpalette(colour)
    kinds = {
        "a.JPG": (Image.new("RGB", (16, 8), colour), colour),
        "b.jpeg": (Image.new("L", (8, 24), 90), (90,) * 3),
        "c.png": (Image.new("RGBA", (7, 7), (*colour, 255)), colour),
        "d.png": (Image.new("RGBA", (7, 7), (*colour, 0)), (255,) * 3),
        "e.PNG": (palette, colour),
        "f.gif": (palette, colour),
        "g.png": (Image.new("I;16", (3, 3), 90 * 257), (90,) * 3),
        "h.jpg": (Image.new("RGB", (8, 8), colour).convert("CMYK"), colour),
        "i.bmp": (Image.new("1", (8, 8), 1), (255,) * 3),
    }
    (tmp_path / "class").mkdir()
    for name, (image, _) in kinds.items():
        image.save(tmp_path / "class" / name, quality=100)
    images, _ = contents(open_data(str(tmp_path)).splits["train"], (6, 6))
    expected = np.array([pixel for _, pixel in kinds.values()])[:, None, None]
    # JPEG stores whole numbers in another colour space, which costs one level.
    assert np.abs(images.round() - expected).max() <= 1


def test_a_wrong_suffix_does_no_harm(tmp_path):
    Image.fromarray(X[0]).save(tmp_path / "a.jpg", "PNG")
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg", 3), X[0])


def write_16_bit_colour(path, value):
    """Pillow cannot write such a PNG."""

    def chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    rows = (b"\0" + np.full(12, value, ">u2").tobytes()) * 4
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0))
    body = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def grey_writer(dtype, format):
    return lambda path, value: Image.fromarray(np.full((4, 4), value, dtype)).save(path, format)


DEEP = {
    "grey PNG": grey_writer("uint16", "PNG"),
    "grey TIFF": grey_writer("uint16", "TIFF"),
    "32-bit TIFF": grey_writer("int32", "TIFF"),
    "colour PNG": write_16_bit_colour,
}


@pytest.mark.parametrize("kind", DEEP)
def test_images_of_over_8_bits_are_scaled_unless_all_would_be_black(tmp_path, kind):
    (tmp_path / "class").mkdir()
    DEEP[kind](tmp_path / "class/a.png", 200)
    with pytest.raises(KqatError, match=r"a\.png' and all images like it.*Save them with 8 bits"):
        open_data(str(tmp_path))
    DEEP[kind](tmp_path / "class/b.png", 200 * 257)
    images, _ = contents(open_data(str(tmp_path)).splits["train"])
    assert images.max((1, 2, 3)).tolist() == [0, 200]


@pytest.mark.parametrize(
    "names", [("bus", "car", "train"), ("control", "test"), ("a", "test", "train")]
)
def test_a_class_may_have_the_name_of_a_split(tmp_path, names):
    write_class_folders(tmp_path, *pictures(6, classes=len(names)), names)
    assert open_data(str(tmp_path)).class_names == names


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(X[0, :4]).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", 3), np.rot90(X[0, :4], -1))
    assert read_header(tmp_path / "a.png") == ((8, 4), 3)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("train", "val", "valid"), "both 'val' and 'valid'"),
        ((".", "test"), "'test' looks like a split and 'ant' like a class"),
    ],
)
def test_an_ambiguous_layout_is_explained(tmp_path, folders, message):
    for folder in folders:
        write_class_folders(tmp_path / folder, X[:1], Y[:1])
    with pytest.raises(KqatError, match=message):
        open_data(str(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/dog").mkdir(), "dog' has no images"),
        (lambda root: (root / "train/ant/x.jpg").write_text("<html>"), r"x\.jpg.*not an image"),
        (lambda root: (root / "train/ant/up").symlink_to(root), "link to a folder above"),
        (lambda root: write_class_folders(root / "val", X[:1], [0], ["Ant"]), "Ant' is not one of"),
        (
            lambda root: (root / "train/ant/x.ppm").write_bytes(b"P6 9000 9000 255 "),
            r"x\.ppm' is past the limit of 64,000,000 pixels",
        ),
    ],
)
def test_a_bad_entry_is_named(tmp_path, spoil, message):
    write_class_folders(tmp_path / "train", X[:2], Y[:2])
    spoil(tmp_path)
    with pytest.raises(KqatError, match=message):
        open_data(str(tmp_path))
