import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from model_table import MODELS
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    compiled,
    data_for,
    decibels,
    disturbed,
    images,
    labels,
    operators,
    output_grid,
    read,
)

import kqat


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def exported_and_verified(q, path, **options):
    kqat.export(q, path, **options)
    report = kqat.verify(q, path, data_for(q))
    assert report.ok, str(report)
    return read(path).main


@pytest.mark.parametrize("io_dtype", ["int8", "uint8", "float32"])
def test_the_ends_have_the_chosen_type(K, path, io_dtype):
    q, x = calibrated(classifier(K)), images(5)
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


def test_a_free_batch_may_be_read_from_a_float_input(path):
    q = calibrated(chain(tf.keras, tf.keras.layers.Conv2DTranspose(2, 2, 2)))
    exported_and_verified(q, path, io_dtype="float32", batch_size=None)
    assert "SHAPE" in operators(path)


def test_the_interpreter_reads_the_trained_numbers(K, path):
    q = calibrated(classifier(K))
    kqat.export(q, path)
    interpreter, trained = Interpreter(str(path)), kqat.integer_weights(q)["conv"]
    tensors = {detail["name"]: detail for detail in interpreter.get_tensor_details()}
    kernel, bias = (
        interpreter.get_tensor(tensors[f"conv/{n}"]["index"]) for n in ("kernel", "bias")
    )
    np.testing.assert_array_equal(kernel, trained.kernel.transpose(3, 0, 1, 2))
    np.testing.assert_array_equal(bias, trained.bias)
    scales = tensors["conv/kernel"]["quantization_parameters"]["scales"]
    np.testing.assert_array_equal(scales, trained.scale)
    assert tensors["conv"]["quantization"] == (output_grid(q, "conv")[0], -128)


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


@pytest.mark.parametrize("name", ["one_dimension", "attention", "separable_and_transposed"])
@pytest.mark.parametrize("options", [{"bits": (4, 8)}, {"bits": (8, 16)}], ids=str)
@accepts_loss
def test_other_widths_with_a_free_batch(name, options, path):
    model = disturbed(MODELS[name][0](tf.keras))
    exported_and_verified(calibrated(model, **options), path, batch_size=None)


@pytest.mark.parametrize(("bits", "dtype"), [(2, "int2"), (4, "int4"), (6, "int8")])
@accepts_loss
def test_narrow_weights_keep_their_grid(K, path, bits, dtype):
    q = calibrated(classifier(K), rules=[kqat.Rule("head", bits=(bits, 8))])
    kernels = {t.name: t for t in exported_and_verified(q, path).tensors() if "kernel" in t.name}
    assert (kernels["conv/kernel"].dtype, kernels["head/kernel"].dtype) == ("int8", dtype)
    assert np.abs(kernels["head/kernel"].array()).max() == 2 ** (bits - 1) - 1
    assert len(kernels["head/kernel"].data) == 144 * 5 * int(dtype[3:]) // 8


def test_16_bit_activations(K, path):
    model = disturbed(MODELS["convolutions"][0](K))
    main = exported_and_verified(calibrated(model, bits=(8, 16)), path)
    assert {tensor.dtype for tensor in main.tensors()} == {"int8", "int16", "int64"}
    assert decibels(model(images()), kqat.TFLiteModel(path).predict(images())) > 40


def test_per_tensor_weights_and_unfolded_bn(K, path):
    q = calibrated(classifier(K), per_channel=[False, False], bn_fold=False)
    main = exported_and_verified(q, path)
    assert operators(path) == ["CONV_2D", "DEPTHWISE_CONV_2D", "RESHAPE", "FULLY_CONNECTED"]
    assert len(main.operators[0].inputs[1].scale) == 1


@pytest.mark.parametrize(
    "damage",
    [
        {0: 0.0},  # an all-zero kernel
        {0: 0.0, 1: 0.0, 3: -1.0, 4: 0.0},  # all-zero activations
        {2: 0.0, 3: 1.0},  # constant activations
        {2: 1e-9},  # a dead gamma
        {5: 0.0},  # zero variance
        {1: 1e7, 7: 1e9},  # huge biases
    ],
    ids=str,
)
def test_degenerate_weights_give_a_valid_file(damage, path):
    model = classifier(tf.keras)
    weights = model.get_weights()
    model.set_weights(
        [np.full_like(w, damage[i]) if i in damage else w for i, w in enumerate(weights)]
    )
    exported_and_verified(calibrated(model), path)
    assert decibels(model(images()), kqat.TFLiteModel(path).predict(images())) > 28


def test_a_skipped_layer_is_the_only_float_island(K, path):
    L = K.layers
    model = chain(
        K, L.Dense(4, name="a"), L.LSTM(3, name="lstm"), L.Dense(2, name="b"), shape=(5, 3)
    )
    q = calibrated(model, rules=[kqat.Rule("lstm", skip=True)])
    first, second, *island, last_but_one, last = exported_and_verified(q, path).operators
    kinds = [op.kind for op in (first, second, last_but_one, last)]
    assert kinds == ["FULLY_CONNECTED", "DEQUANTIZE", "QUANTIZE", "FULLY_CONNECTED"]
    assert island and not any(t.is_float for op in (first, last) for t in op.tensors)
    x = data_for(model)
    assert decibels(model(x), kqat.TFLiteModel(path).predict(x)) > 28
    assert compiled(q).fit(x, labels() % 2, verbose=0).history["loss"][0] > 0
    assert "kept in float: lstm" in kqat.summary(q)


RUN_GRAPH = """
import sys, numpy as np, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
tf.import_graph_def(tf.GraphDef.FromString(open(sys.argv[1], "rb").read()), name="")
np.save(sys.argv[3], tf.Session().run("head:0", {"image:0": np.load(sys.argv[2])}))
assert "kqat" not in sys.modules
"""


def test_a_frozen_graph_runs_without_kqat(tmp_path):
    q, files = calibrated(classifier(tf.keras)), [tmp_path / n for n in ("q.pb", "x.npy", "y.npy")]
    kqat.export(q, files[0], batch_size=None)
    np.save(files[1], images())
    subprocess.run([sys.executable, "-c", RUN_GRAPH, *files], check=True)
    np.testing.assert_allclose(np.load(files[2]), q(images()), atol=1e-5)


@pytest.mark.parametrize(
    "scheme",
    [
        {"freeze_bn": 3},
        {"symmetric": (False, False)},
        {"narrow_range": (False, True)},
        {"bits": (8, 6)},
    ],
    ids=str,
)
def test_a_frozen_graph_holds_any_scheme(K, scheme, tmp_path, path):
    q = calibrated(classifier(K), **scheme)
    q(images(), training=True)
    kqat.export(q, tmp_path / "q.pb", batch_size=16)
    definition = tf.compat.v1.GraphDef.FromString((tmp_path / "q.pb").read_bytes())
    kinds = {node.op for node in definition.node if not node.op.startswith("FakeQuant")}
    assert kinds <= {
        "Placeholder",
        "Const",
        "Identity",
        "Conv2D",
        "BiasAdd",
        "Relu",
        "Reshape",
        "MatMul",
    }
    assert sum(node.op.startswith("FakeQuant") for node in definition.node) >= 4
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        outputs = session.run("head:0", {"image:0": images()})
    np.testing.assert_allclose(outputs, q(images()), atol=1e-5)
    if "freeze_bn" not in scheme:
        with pytest.raises(kqat.KqatError, match=r"Export to \.pb"):
            kqat.export(q, path)


def test_the_stock_converter_and_savedmodel_work(K, path, tmp_path):
    depthwise = K.layers.DepthwiseConv2D(3, padding="same")
    q, x = calibrated(chain(K, depthwise, classifier(K))), images()
    converter = tf.lite.TFLiteConverter.from_keras_model(q)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
    assert kqat.inspect(path).integer_only
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 40
    q.export(str(tmp_path / "saved"))
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(x), q(x), atol=1e-5)


@pytest.mark.parametrize("suffix", [".h", ".cc"])
def test_a_c_array_compiles_to_the_same_bytes(suffix, path, tmp_path):
    q = calibrated(classifier(tf.keras))
    kqat.export(q, path, target="micro")
    kqat.export(q, tmp_path / f"my-model{suffix}")
    (tmp_path / "main.cc").write_text(
        f'#include "my-model{suffix}"\n#include <cstdio>\n'
        "int main() { fwrite(g_my_model, 1, g_my_model_len, stdout);"
        "return size_t(g_my_model) % 16; }"
    )
    subprocess.run(["g++", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main") == path.read_bytes()


@pytest.mark.parametrize("suffix", [".tflite", ".pb", ".h"])
def test_an_export_that_breaks_off_leaves_the_earlier_file(suffix, tmp_path):
    """The disk fills up halfway through the write."""
    resource = pytest.importorskip("resource")
    q, path = calibrated(classifier(tf.keras)), tmp_path / f"model{suffix}"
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
