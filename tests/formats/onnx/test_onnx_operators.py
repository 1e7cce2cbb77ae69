"""Every operator, and every form of it, in ONNX Runtime beside the quantized model."""

import keras
import onnx
import pytest
import sequence_models
from formats.conformance.samples import ON_REALS, SAMPLES, model_of
from sequence_models import STREAMS
from support import accepts_loss, decibels, disturbed, noise, slow

import kqat
from kqat.formats.deployed.lowering import PASS_THROUGH_OPS
from kqat.formats.onnx.operators import LOWERINGS
from kqat.formats.onnx.reading import graphs_in
from kqat.ir.ops import OPS


def assert_is_the_model(q, x, path, **options):
    kqat.export(q, path, **options)
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    unmeasured = [x.name for x in report.layers if x.operators and not x.steps]
    assert len(unmeasured) <= sum(hasattr(layer, "wiring") for layer in q.layers), unmeasured
    assert decibels(q(x), kqat.ONNXModel(path).predict(x)) > 30


def test_each_deployable_operator_has_one_lowering():
    assert sorted([*PASS_THROUGH_OPS, *LOWERINGS]) == sorted(x for x in OPS if OPS[x].is_deployable)


@pytest.mark.parametrize("name", SAMPLES)
def test_in_int8_with_a_free_batch(name, tmp_path):
    steps, x, _, per_channel = SAMPLES[name]
    q = kqat.quantize_model(
        model_of(steps, x), calibration_data=x, per_channel=(per_channel, False)
    )
    assert_is_the_model(q, x, tmp_path / "q.onnx", batch_size=None)


WIDE = ["dense_on_sequence", "conv_grouped", "transposed", "embedding", "attention"]
WIDE += ["Table", "Mask"]


def cases(names, usual):
    """Parameters for all the names, of which only the `usual` ones run by default."""
    return [name if name in usual else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("name", cases(dict.fromkeys([*WIDE, *ON_REALS]), WIDE))
@accepts_loss
def test_in_4_and_16_bits(name, tmp_path):
    steps, x, *_ = SAMPLES[name]
    q = kqat.quantize_model(model_of(steps, x), calibration_data=x, bits=(4, 16))
    assert_is_the_model(q, x, tmp_path / "q.onnx", batch_size=2, io_dtype="float32")


@pytest.mark.parametrize(
    "name", [*WIDE, "Sigmoid", "layer_norm", "add_constant", "gru", "from_uint8"]
)
def test_for_tensorrt(name, tmp_path):
    steps, x, *_ = SAMPLES[name]
    model, path = model_of(steps, x), tmp_path / "q.onnx"
    q = kqat.quantize_model(model, calibration_data=x, target="tensorrt")
    assert_is_the_model(q, x, path)
    assert decibels(model(x), kqat.ONNXModel(path).predict(x)) > 25
    graph = onnx.load(path).graph
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    zero_points = [constants[n.input[2]] for n in graph.node if n.op_type.endswith("izeLinear")]
    assert zero_points and all(z.dtype == "int8" and not z.any() for z in zero_points)


def test_a_loop_for_tensorrt_has_no_codes_and_carries_only_floats(tmp_path):
    model, path = disturbed(sequence_models.MODELS["masked lstm"](keras)), tmp_path / "q.onnx"
    x = sequence_models.data_of(model, 4)
    assert_is_the_model(kqat.quantize_model(model, calibration_data=x, target="tensorrt"), x, path)
    _, body = graphs_in(onnx.load(path).graph)
    types = {port.type.tensor_type.elem_type for port in (*body.input, *body.output)}
    assert types == {onnx.TensorProto.FLOAT}
    assert not [node.name for node in body.node if node.op_type.endswith("izeLinear")]


def test_a_model_of_one_frame_streams_a_longer_clip(tmp_path):
    frame = keras.Input((1, 3), batch_size=1)
    layer = keras.layers.GRU(4, return_sequences=True, return_state=True, stateful=True)
    model, x = keras.Model(frame, layer(frame)), noise(24, 1, 3)
    q = kqat.quantize_model(model, calibration_data=x)
    steps, states = model.predict(x, 1, verbose=0)
    for name, opened in (("q.onnx", kqat.ONNXModel), ("q.tflite", kqat.TFLiteModel)):
        kqat.export(q, tmp_path / name, streaming=True)
        found = opened(tmp_path / name).predict(x.reshape(1, 24, 3))
        assert decibels([steps, states[-1]], found) > 30


USUAL_STREAMS = ("causal", "temporal", "strided", "steered", "spectro")


@pytest.mark.parametrize(
    "name", cases(STREAMS, [name for name in STREAMS if name.startswith(USUAL_STREAMS)])
)
def test_streams(name, tmp_path):
    make, frames = STREAMS[name]
    model, path = disturbed(make(keras)), tmp_path / "q.onnx"
    x = sequence_models.data_of(model, 3)
    assert_is_the_model(kqat.quantize_model(model, calibration_data=x), x, path, streaming=True)
    assert kqat.inspect(path).inputs[0]["shape"][:2] == [1, frames]


@pytest.mark.parametrize("name", ["masked bidirectional", "encoder and decoder", "called twice"])
def test_loops(name, tmp_path):
    model = disturbed(sequence_models.MODELS[name](keras))
    x = sequence_models.data_of(model, 4)
    q = kqat.quantize_model(model, calibration_data=x)
    assert_is_the_model(q, x, tmp_path / "q.onnx", batch_size=None)


IN_FLOAT = [
    *("conv_1d_causal", "conv_dilated", "conv_grouped", "depthwise_multiplied", "transposed_1d"),
    *("transposed", "conv_3d", "dense_on_sequence", "scale", "embedding", "attention"),
    *("layer_norm", "group_norm", "swish", "Gelu", "Prelu", "MaxPool", "ResizeBilinear"),
    *("StridedSlice", "MirrorPad", "ConcatV2", "Tile", "Mean"),
]


@pytest.mark.parametrize("name", IN_FLOAT)
def test_a_layer_that_is_kept_in_float(name, tmp_path):
    steps, x, *_ = SAMPLES[name]
    model, path = model_of(steps, x), tmp_path / "q.onnx"
    rules = [kqat.Rule(getattr(steps, "inner", model.layers[0]).name, skip=True)]
    q = kqat.quantize_model(model, calibration_data=x, rules=rules)
    assert_is_the_model(q, x, path, batch_size=None, io_dtype="float32")
    assert decibels(model(x), kqat.ONNXModel(path).predict(x)) > 90
