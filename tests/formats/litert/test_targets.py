"""A target gets the forms that run there, and refuses the rest before any training."""

import keras
import pytest
import tensorflow as tf
from runtimes import micro_runtime
from support import calibrated, chain, classifier, data_for, disturbed, operators, read, same, state

import kqat
from kqat.formats.litert import flatbuffer

L = keras.layers
pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("target", "layer", "reason"),
    [
        ("micro", L.Lambda(lambda x: tf.math.top_k(x, 2)[0], name="odd"), "the operator TOPK_V2"),
        ("ethos-u", L.DepthwiseConv2D(4, 4, name="odd"), "has a stride above 3"),
        ("edgetpu", L.LeakyReLU(name="odd"), "needs the operator LEAKY_RELU"),
    ],
)
def test_a_target_names_what_will_not_run(target, layer, reason, tmp_path):
    model = chain(keras, L.Conv2D(4, 1), layer)
    with pytest.raises(kqat.KqatError, match=f"'odd.*{reason}"):
        kqat.quantize_model(model, target=target)
    q = calibrated(model)
    with pytest.raises(kqat.KqatError, match=f"'odd.*{reason}"):
        kqat.export(q, tmp_path / "q.tflite", target=target)
    with pytest.raises(kqat.KqatError, match="static shapes"):
        kqat.export(q, tmp_path / "q.tflite", target=target, batch_size=None)
    assert not list(tmp_path.iterdir())


def test_a_scheme_that_the_target_cannot_hold_is_refused_at_once():
    with pytest.raises(kqat.KqatError, match="holds int16"):
        kqat.quantize_model(classifier(keras), target="edgetpu", bits=(8, 16))
    with pytest.raises(kqat.KqatError, match="symmetric with a narrow range"):
        kqat.quantize_model(classifier(keras), target="litert", symmetric=(False, False))
    with pytest.raises(kqat.KqatError, match="Choose from cpu, micro"):
        kqat.quantize_model(classifier(keras), target="gpu")


def test_the_trial_export_leaves_no_trace_and_the_model_remembers_its_target(K, tmp_path):
    model = classifier(K)
    q = kqat.quantize_model(model, target="micro")
    assert same(state(q), state(kqat.quantize_model(model)))
    kqat.calibrate(q, data_for(model))
    q.save(tmp_path / "q.keras")
    kqat.export(K.models.load_model(tmp_path / "q.keras"), tmp_path / "q.tflite")
    assert kqat.inspect(tmp_path / "q.tflite").target == "micro"


def test_the_edge_tpu_gets_a_per_tensor_dense(tmp_path):
    model, path = classifier(keras), tmp_path / "q.tflite"
    with pytest.raises(kqat.KqatError, match="'head' is a per-channel Dense"):
        kqat.export(calibrated(model), path, target="edgetpu")
    with pytest.raises(kqat.KqatError, match="'head' is a per-channel Dense"):
        kqat.quantize_model(model, target="edgetpu", per_channel=(True, False))
    weights = kqat.integer_weights(calibrated(model, target="edgetpu"))
    assert (len(weights["conv"].scale), len(weights["head"].scale)) == (4, 1)


def test_the_edge_tpu_gets_only_versions_that_its_compiler_parses(tmp_path):
    layers = L.Conv2D(4, 1), L.Conv2D(4, 3, groups=2), L.Conv2DTranspose(2, 2, activation="relu")
    kqat.export(calibrated(chain(keras, *layers), target="edgetpu"), tmp_path / "q.tflite")
    found = {(op.kind, op.version) for op in read(tmp_path / "q.tflite").operators()}
    assert found == {("CONV_2D", 3), ("SLICE", 2), ("CONCATENATION", 2), ("TRANSPOSE_CONV", 3)}


# CMSIS-NN has no wheel, so these hold the lowerings that a build of it was seen to get right.
FOR_CMSIS_NN = {
    "16-bit dense": (lambda: L.Dense(4), (6,), (8, 16), "RESHAPE CONV_2D RESHAPE"),
    "4-bit dense": (lambda: L.Dense(4), (6,), (4, 8), "RESHAPE CONV_2D RESHAPE"),
    "8-bit groups": (lambda: L.Conv2D(4, 2, groups=2), (3, 3, 4), (8, 8), "CONV_2D"),
    **{
        f"groups at {bits}": (
            lambda: L.Conv2D(4, 2, groups=2),
            (3, 3, 4),
            bits,
            "SLICE CONV_2D SLICE CONV_2D CONCATENATION",
        )
        for bits in [(4, 8), (8, 16)]
    },
    "one channel": (lambda: L.DepthwiseConv2D(2, depth_multiplier=3), (3, 3, 1), (4, 8), "CONV_2D"),
    "padded by half a stride": (
        lambda: L.Conv2DTranspose(2, 4, 2, "same"),
        (3, 3, 4),
        (8, 8),
        "TRANSPOSE_CONV SLICE",
    ),
    "not padded": (lambda: L.Conv2DTranspose(2, 3, 2, "same"), (3, 3, 4), (8, 8), "TRANSPOSE_CONV"),
    "five axes": (
        lambda: L.Permute((2, 1, 3, 4)),
        (2, 3, 4, 5),
        (8, 8),
        "RESHAPE TRANSPOSE RESHAPE",
    ),
}


@pytest.mark.parametrize("name", FOR_CMSIS_NN)
def test_micro_avoids_what_cmsis_nn_gets_wrong(name, tmp_path):
    layer, shape, bits, expected = FOR_CMSIS_NN[name]
    q = calibrated(disturbed(chain(keras, layer(), shape=shape)), bits=bits)
    path = tmp_path / "q.tflite"
    kqat.export(q, path, target="micro")
    assert operators(path) == expected.split()
    computing = [op for op in read(path).operators() if op.kind != "RESHAPE"]
    assert all(len(x.shape) <= 4 for op in computing for x in op.tensors)


def test_a_transposed_convolution_fuses_no_relu(tmp_path):
    model = chain(keras, L.Conv2DTranspose(2, 2, activation="relu"))
    kqat.export(calibrated(model, symmetric=(True, True)), tmp_path / "q.tflite")
    transposed, clamp = read(tmp_path / "q.tflite").operators()
    assert not transposed.options.fusedActivationFunction and clamp.kind == "MAXIMUM"


def test_verify_runs_micro_and_finds_what_only_that_gets_wrong(tmp_path):
    micro_runtime()
    model = chain(keras, L.Rescaling(9.0), L.MaxPool2D(), L.ReLU(6.0, name="relu"))
    path = tmp_path / "q.tflite"
    q, x = calibrated(model, target="micro"), data_for(model)
    kqat.export(q, path)
    report = kqat.verify(q, path, x)
    assert report.ok and set(report.layers[-1].steps) == {"xnnpack", "reference", "micro"}

    file = read(path)
    file.main.operators[-1].kind = "RELU6"
    path.write_bytes(flatbuffer.encode(file))
    steps = kqat.verify(q, path, x).layers[-1].steps
    assert steps["reference"] <= 1 and steps["micro"] > 20


def test_verify_says_when_micro_cannot_load_a_file(tmp_path):
    micro_runtime()
    q = calibrated(chain(keras, L.Activation("gelu")))
    kqat.export(q, tmp_path / "q.tflite")
    with pytest.raises(kqat.KqatError, match=r"Micro cannot run.*GELU.*target='micro'"):
        kqat.verify(q, tmp_path / "q.tflite", data_for(q), kernels="micro")
    with pytest.raises(kqat.KqatError, match="Choose from xnnpack, reference, micro"):
        kqat.verify(q, tmp_path / "q.tflite", data_for(q), kernels=["gpu"])


def test_micro_takes_a_float_loop_but_no_growing_sequence():
    skip = [kqat.Rule("gru", skip=True)]
    last, every = (
        chain(keras, L.GRU(2, return_sequences=flag, name="gru"), shape=(3, 2))
        for flag in (False, True)
    )
    assert kqat.is_quantized(kqat.quantize_model(last, rules=skip, target="micro"))
    with pytest.raises(kqat.KqatError, match="sizes that change"):
        kqat.quantize_model(every, rules=skip, target="micro")
