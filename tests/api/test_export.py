"""`export` checks its arguments, gives a file the chosen ends, and replaces it in one piece."""

from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import calibrated, classifier, images, output_grid, quick, refused

import kqat


@pytest.fixture(scope="module")
def q():
    keras.utils.set_random_seed(0)
    return calibrated(classifier(keras))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("q.mlmodel", {}, "End it in one of .tflite"),
        ("q.tflite", {"io_dtype": "int4"}, "Choose from int8"),
        ("q.tflite", {"target": "gpu"}, "Choose from cpu, micro"),
        ("q.tflite", {"batch_size": 0}, "Give 1 or more"),
        ("q.pb", {"target": "micro"}, "Leave out target"),
    ],
)
@quick
def test_bad_arguments_of_export(q, tmp_path, name, options, message):
    with refused(message):
        kqat.export(q, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@quick
def test_a_folder_that_cannot_be_written(q, tmp_path):
    (tmp_path / "file").touch()
    with refused("Cannot write.*q.tflite"):
        kqat.export(q, tmp_path / "file" / "q.tflite")


@pytest.mark.parametrize("io_dtype", ["int8", "uint8", "float32"])
def test_the_ends_have_the_chosen_type(q, path, io_dtype):
    x = images(5)
    kqat.export(q, path, io_dtype=io_dtype, batch_size=None)
    interpreter = Interpreter(str(path))
    ends = interpreter.get_input_details() + interpreter.get_output_details()
    assert [(end["name"], end["dtype"].__name__) for end in ends] == [
        ("image", io_dtype),
        ("head", io_dtype),
    ]
    assert all(end["shape_signature"][0] == -1 for end in ends)
    step = output_grid(q, "head")[0]
    np.testing.assert_allclose(kqat.TFLiteModel(path).predict(x), q(x), atol=1.01 * step)


def test_inputs_and_outputs_keep_their_order_and_names(K, path):
    z, a = K.Input((3,), name="z"), K.Input((2,), name="a")
    heads = [K.layers.Dense(4, name="y")(z), K.layers.Dense(5, name="b")(a)]
    kqat.export(calibrated(K.Model([z, a], heads)), path)
    interpreter = Interpreter(str(path))
    ends = interpreter.get_input_details() + interpreter.get_output_details()
    assert [(end["name"], end["shape"][1]) for end in ends] == [
        ("z", 3),
        ("a", 2),
        ("y", 4),
        ("b", 5),
    ]
    results = interpreter.get_signature_runner()(a=np.int8([[1, 2]]), z=np.int8([[1, 2, 3]]))
    assert results["b"].shape == (1, 5)


@pytest.mark.parametrize("suffix", [".tflite", ".pb", ".h"])
def test_an_export_that_breaks_off_leaves_the_earlier_file(q, suffix, tmp_path):
    """The disk fills up halfway through the write."""
    resource = pytest.importorskip("resource")
    path = tmp_path / f"model{suffix}"
    kqat.export(q, path)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # The limit is this whole process's, so it holds only while the file is being written.
    write_bytes, written = Path.write_bytes, []

    def on_a_full_disk(file, content):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
        try:
            return write_bytes(file, content)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            written.append(file.stat().st_size)

    with mock.patch.object(Path, "write_bytes", on_a_full_disk), pytest.raises(OSError):
        kqat.export(q, path)
    assert written == [len(earlier) // 2]
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]
