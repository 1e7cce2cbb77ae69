"""A file in the sessions that its users open: the default one, and the one for precise sums."""

from functools import partial

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import chain, data_for, decibels, disturbed, graph, noise

import kqat
from kqat.formats.onnx.reading import graphs_in

L = keras.layers
# Each of ONNX Runtime's integer products, with the places of its two operands.
PRODUCTS = {
    "QLinearConv": (0, 3),
    "QLinearMatMul": (0, 3),
    "QGemm": (0, 3),
    "MatMulInteger": (0, 1),
    "MatMulIntegerToFloat": (0, 1),
}


def run(path, x, is_precise):
    """The result, and the graph that the runtime made of the file."""
    options, optimized = onnxruntime.SessionOptions(), path.with_name("optimized.onnx")
    options.optimized_model_filepath, options.log_severity_level = str(optimized), 3
    if is_precise:
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: x}), onnx.load(optimized).graph


def greatest_pairs(main):
    """For each product of uint8 and int8 codes, the most that two of its terms can add up to."""
    nodes = [node for each in graphs_in(main) for node in each.node]
    values = {x.name: numpy_helper.to_array(x) for y in graphs_in(main) for x in y.initializer}
    for node in (node for node in nodes if node.op_type in PRODUCTS):
        right = PRODUCTS[node.op_type][1]
        zeros = (2, 3) if node.op_type == "MatMulInteger" else (4, 5) if right == 1 else (2, 5)
        if [values[node.input[i]].dtype.name for i in zeros] == ["uint8", "int8"]:
            yield 2 * 255 * np.abs(np.int32(values.get(node.input[right], -128))).max()


def every_product():
    def body(x):
        twice, dense = L.Conv2D(8, 3, padding="same", activation="relu"), L.Dense(8, "relu")
        x = twice(twice(L.Conv2DTranspose(8, 2, 2, activation="relu")(x)))
        x = L.Reshape((9, 8))(L.DepthwiseConv2D(2)(x))
        x = dense(dense(L.MultiHeadAttention(2, 4)(x, x)))
        return L.GRU(8)(x + L.Dot(1)([x, x])[:, :1])

    return disturbed(graph(keras, body, (2, 2, 3)))


@pytest.mark.filterwarnings("ignore::kqat.AccuracyWarning")  # the file is set beside q, not float
@pytest.mark.parametrize(
    "options",
    [
        {"bits": (8, 8)},
        {"bits": (7, 8)},
        {"bits": (4, 8)},
        {"bits": (8, 16)},
        {"bits": (8, 8), "target": "tensorrt"},
    ],
    ids=str,
)
def test_no_product_can_saturate_on_any_processor(options, tmp_path):
    keras.utils.set_random_seed(0)
    model, path = every_product(), tmp_path / "q.onnx"
    x = data_for(model)
    q = kqat.quantize_model(model, calibration_data=x, **options)
    kqat.export(q, path, batch_size=None, io_dtype="float32")
    for is_precise in (False, True):
        y, optimized = run(path, x, is_precise)
        assert max(greatest_pairs(optimized), default=0) < 2**15
        assert decibels(q(x), y) > 35


def test_a_file_for_vnni_has_the_same_weights_as_signed_codes(tmp_path):
    model, x = chain(keras, L.Dense(8, name="dense"), shape=(16,)), noise(32, 16)
    q, path = kqat.quantize_model(model, calibration_data=x), tmp_path / "q.onnx"
    kqat.export(q, path, batch_size=None, io_dtype="float32", target="onnxruntime-vnni")
    stored = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    (kernel,) = (array for array in stored if array.size == 16 * 8)
    assert kernel.dtype == np.int8
    assert sorted(kernel.ravel()) == sorted(kqat.integer_weights(q)["dense"].kernel.ravel())
    assert kqat.verify(q, path, x, kernels=["reference"]).ok
    assert decibels(q(x), run(path, x, is_precise=True)[0][0]) > 35


@pytest.mark.parametrize(
    "make", [L.Dense, partial(L.Conv1D, kernel_size=1), partial(L.Conv1DTranspose, kernel_size=1)]
)
def test_a_skipped_layer_keeps_its_float_weights(make, tmp_path):
    """One row of its kernel is huge and meets only zeros, so one grid would lose all the others."""
    kept, path = make(8, activation="relu", name="kept"), tmp_path / "q.onnx"
    shape = (4,) if make is L.Dense else (3, 4)
    model, x = chain(keras, L.Dense(8), kept, L.Dense(4), shape=shape), noise(32, *shape)
    model.layers[0].kernel.assign(model.layers[0].kernel * (np.arange(8) > 0))
    first = np.arange(8) == 0
    kept.kernel.assign(
        kept.kernel + 300.0 * (first if "Transpose" in str(make) else first[:, None])
    )
    q = kqat.quantize_model(model, calibration_data=x, rules=[kqat.Rule("kept", skip=True)])
    kqat.export(q, path, batch_size=None, io_dtype="float32")
    for is_precise in (False, True):
        assert decibels(model(x), run(path, x, is_precise)[0]) > 28
