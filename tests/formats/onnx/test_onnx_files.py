"""What an `.onnx` file holds, and the calls that read one."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from support import (
    accepts_loss,
    boxes_and_scores,
    calibrated,
    chain,
    classifier,
    data_for,
    decibels,
    disturbed,
    function_model,
    graph,
    images,
    lossy,
    noise,
    output_grid,
)

import kqat
from kqat.cli import main

L = keras.layers


@pytest.fixture
def path(tmp_path):
    return tmp_path / "q.onnx"


def constants(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


def residual(K):
    def body(x):
        x = K.layers.Conv2D(8, 3, activation="relu")(K.layers.ZeroPadding2D(1)(x))
        x = K.layers.MaxPool2D(3, 2)(K.layers.ZeroPadding2D(1)(x))
        y = K.layers.ReLU(6.0)(K.layers.DepthwiseConv2D(3, padding="same")(x))
        x = K.layers.Concatenate()([K.layers.Add()([x, y]), K.layers.Conv2D(4, 1)(x)])
        return K.layers.Dense(5)(K.layers.GlobalAveragePooling2D()(K.layers.Conv2D(4, 3)(x)))

    return disturbed(graph(K, body))


@pytest.mark.parametrize(
    ("bits", "opset", "dtype"),
    [(8, 13, "uint8"), (7, 13, "int8"), (4, 21, "int4"), (12, 21, "int16")],
)
def test_it_holds_the_trained_numbers_in_the_lowest_opset(bits, opset, dtype, path):
    q = calibrated(classifier(keras), bits=(bits, 8))
    kqat.export(q, path)
    stored, weights = constants(path), kqat.integer_weights(q)["conv"]
    assert onnx.load(path).opset_import[0].version == opset
    assert (stored["conv/kernel"].dtype.name, stored["conv/bias"].dtype.name) == (dtype, "int32")
    kernel = np.int16(stored["conv/kernel"]).transpose(2, 3, 1, 0)
    assert np.array_equal(kernel - np.int16(stored["conv/kernel_zero_point"]), weights.kernel)
    assert np.array_equal(stored["conv/kernel_scale"], weights.scale)
    assert np.array_equal(stored["conv/bias"], weights.bias)
    assert stored["conv/scale"] == output_grid(q, "conv")[0]


def test_the_runtime_runs_it_in_integer_kernels_with_no_needless_node(K, path):
    kqat.export(calibrated(residual(K)), path)
    facts = kqat.inspect(path)
    assert facts.operators["Transpose"] == 1 and "Pad" not in facts.operators
    assert facts.kernels["QLinearConv"] == 4 and facts.kernels["QGemm"] == 1
    assert not {"Conv", "Gemm", "Add", "Concat", "GlobalAveragePool"} & set(facts.kernels)
    assert facts.macs == 8 * 8 * 8 * 27 + 16 * 8 * 9 + 16 * 4 * 8 + 4 * 4 * 108 + 20
    assert facts.integer_only and facts.latency_ms > 0 and "opset 13" in str(facts)


def test_a_wide_dense_runs_exactly_in_two_integer_products(path):
    model, x = disturbed(chain(keras, L.Dense(128), shape=(3, 128))), noise(8, 3, 128)
    q = kqat.quantize_model(model, calibration_data=x, bits=(8, 16))
    kqat.export(q, path)
    assert kqat.inspect(path).kernels["QGemm"] == 2 and kqat.verify(q, path, 2 * x).ok


def test_padding_that_becomes_channels_is_kept(path):
    model = chain(keras, L.ZeroPadding2D(1), L.Permute((2, 3, 1)), L.Conv2D(2, 2))
    kqat.export(calibrated(model), path)
    assert decibels(model(images()), kqat.ONNXModel(path).predict(images())) > 30


def test_a_stateful_model_streams_from_batch_to_batch(path):
    model = keras.Sequential([keras.Input((3, 2), 2), L.GRU(4, stateful=True)])
    x = noise(6, 3, 2)
    kqat.export(kqat.quantize_model(model, calibration_data=x), path, streaming=True)
    expected = model.predict(x, 2, verbose=0)
    assert decibels(expected, kqat.ONNXModel(path).predict(x)) > 30


def test_a_channels_first_model_needs_no_transpose(path):
    first = {"data_format": "channels_first"}
    model = chain(
        keras,
        L.Conv2D(4, 3, **first),
        L.MaxPool2D(**first),
        L.Conv2D(2, 1, **first),
        shape=(3, 8, 8),
    )
    kqat.export(calibrated(model), path)
    assert "Transpose" not in kqat.inspect(path).operators


@pytest.mark.parametrize("io_dtype", ["int8", "uint8", "float32"])
def test_inputs_and_outputs_keep_their_names_order_and_layout(io_dtype, path):
    z, a = keras.Input((6, 6, 3), name="z"), keras.Input((4,), name="a")
    model = keras.Model([z, a], [L.Conv2D(2, 3, name="y")(z), L.Dense(3, name="b")(a)])
    q, x = calibrated(model), data_for(model, 5)
    kqat.export(q, path, batch_size=None, io_dtype=io_dtype)
    session, facts = onnxruntime.InferenceSession(path), kqat.inspect(path)
    ports = [(p.name, p.shape) for p in (*session.get_inputs(), *session.get_outputs())]
    assert ports == [
        ("z", ["batch", 6, 6, 3]),
        ("a", ["batch", 4]),
        ("y", ["batch", 4, 4, 2]),
        ("b", ["batch", 3]),
    ]
    fed = {
        p["name"]: (
            np.floor(array / p["scale"] + 0.5) + p["zero_point"] if p["scale"] else array
        ).astype(io_dtype)
        for p, array in zip(facts.inputs, x, strict=True)
    }
    for p, y, expected in zip(facts.outputs, session.run(None, fed), q(x), strict=True):
        assert y.dtype == io_dtype
        assert decibels(expected, (np.float32(y) - (p["zero_point"] or 0)) * (p["scale"] or 1)) > 45


@accepts_loss
def test_onnx_s_own_evaluator_gives_the_model_s_answers(path):
    q, x = calibrated(residual(keras), bits=(4, 16)), images(2)
    kqat.export(q, path, batch_size=2, io_dtype="float32")
    evaluator = ReferenceEvaluator(str(path))
    assert decibels(q(x), evaluator.run(None, {evaluator.input_names[0]: x})) > 70


@pytest.mark.parametrize(
    "scheme", [{"bits": (3, 4)}, {"symmetric": (False, False)}, {"narrow_range": (False, True)}]
)
@accepts_loss
def test_it_holds_the_schemes_that_tflite_lacks(scheme, path):
    q, x = calibrated(residual(keras), **scheme), 3 * images()
    kqat.export(q, path)
    report = kqat.verify(q, path, x)
    assert report.is_the_model and report.largest_difference_steps <= 2, str(report)


@pytest.mark.parametrize("name", ["conv/kernel", "conv/scale", "head/bias"])
def test_verify_names_the_layer_whose_number_changed(name, path):
    q = calibrated(classifier(keras))
    kqat.export(q, path)
    model = onnx.load(path)
    (x,) = (x for x in model.graph.initializer if x.name == name)
    x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x) * 2, name))
    onnx.save(model, path)
    report = kqat.verify(q, path, images())
    worst = report.failed[0]
    assert not report.ok and worst.name == name.split("/")[0] and worst.mismatches
    assert max(worst.steps.values()) > 1 or name.endswith("scale")  # that is off by just one


def test_compare_finds_the_lost_part_of_an_output(path):
    model, x = boxes_and_scores()
    kqat.export(lossy(model, x), path)
    assert not kqat.compare(model, path, x).ok
    kqat.export(kqat.auto_quantize(model, x, target="onnxruntime"), path)
    assert kqat.compare(model, path, x).ok


def test_what_has_no_form_is_refused_by_name(path):
    model = function_model(lambda x: tf.cumsum(x, 1), noise(4, 3))
    q = calibrated(model, rules=[kqat.Rule(model.layers[1].name, skip=True)])
    with pytest.raises(kqat.KqatError, match=f"'{model.layers[1].name}.*Cumsum.*tflite"):
        kqat.export(q, path, io_dtype="float32")
    assert not path.exists()


def test_a_target_and_a_format_must_agree(path):
    model = classifier(keras)
    q, for_gpu = calibrated(model), calibrated(model, target="tensorrt")
    with pytest.raises(kqat.KqatError, match="'conv' has a zero point"):
        kqat.export(q, path, target="tensorrt")
    with pytest.raises(kqat.KqatError, match=r"reads no \.onnx"):
        kqat.export(q, path, target="micro")
    with pytest.raises(kqat.KqatError, match="grids of TensorRT"):
        kqat.export(for_gpu, path.with_suffix(".tflite"))
    with pytest.raises(kqat.KqatError, match="takes and gives floats"):
        kqat.export(for_gpu, path, io_dtype="uint8")
    with pytest.raises(kqat.KqatError, match="asks for zero points"):
        calibrated(model, target="tensorrt", symmetric=(True, False))
    kqat.export(calibrated(model, target="micro"), path)


@pytest.mark.parametrize("content", [b"", b"not a model at all"])
def test_a_broken_file_is_named(content, path):
    path.write_bytes(content)
    with pytest.raises(kqat.KqatError, match=r"q\.onnx.*Export it again"):
        kqat.inspect(path)


def test_the_commands_write_and_read_it(path, capsys):
    model, data, saved = (path.with_name(x) for x in ("float.keras", "x.npy", "q.keras"))
    chain(keras, L.Dense(64, "relu"), L.Dense(5), shape=(64,)).save(model)
    np.save(data, noise(200, 64))
    main(
        list(
            map(str, ["quantize", model, data, "--out", path, "--save", saved, "--max-bytes", 6000])
        )
    )
    assert path.stat().st_size <= 6000
    assert main(list(map(str, ["verify", saved, path, "--inputs", data]))) == 0
    assert main(["inspect", str(path)]) == 0 and "Gemm" in capsys.readouterr().out
