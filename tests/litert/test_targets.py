import subprocess
import sys

import keras
import numpy as np
import pytest
from model_table import MODELS
from runtimes import installed, on_micro
from support import calibrated, chain, classifier, data_for, disturbed, read

import kqat
from kqat.backends.litert.interpreter import Runner

L = keras.layers


@pytest.mark.parametrize(
    ("target", "layer", "reason"),
    [
        ("micro", L.Activation("gelu", name="odd"), "needs the operator GELU"),
        ("ethos-u", L.DepthwiseConv2D(4, 4, name="odd"), "has a stride above 3"),
        ("edgetpu", L.LeakyReLU(name="odd"), "needs the operator LEAKY_RELU"),
    ],
)
def test_a_target_names_what_will_not_run(target, layer, reason, tmp_path):
    q = calibrated(chain(keras, L.Conv2D(4, 1), layer))
    with pytest.raises(kqat.KqatError, match=f"'odd' {reason}"):
        kqat.export(q, tmp_path / "q.tflite", target=target)
    with pytest.raises(kqat.KqatError, match="static shapes"):
        kqat.export(q, tmp_path / "q.tflite", target=target, batch_size=None)
    assert not list(tmp_path.iterdir())


def test_the_edge_tpu_needs_a_per_tensor_dense(tmp_path):
    with pytest.raises(kqat.KqatError, match="'head' is a per-channel Dense"):
        kqat.export(calibrated(classifier(keras)), tmp_path / "q.tflite", target="edgetpu")
    q = calibrated(classifier(keras), rules=[kqat.Rule("head", per_channel=(False, False))])
    kqat.export(q, tmp_path / "q.tflite", target="edgetpu")


@pytest.mark.parametrize("bits", [(8, 8), (4, 8), (8, 16)], ids=str)
def test_tflite_micro_computes_what_litert_does(bits, tmp_path):
    rules = [kqat.Rule("head", per_channel=(bits[0] == 8, False))]
    q, path = calibrated(classifier(keras), bits=bits, rules=rules), tmp_path / "q.tflite"
    kqat.export(q, path, target="micro")
    codes = read(path).main.inputs[0].codes(data_for(q, 1))
    (expected,) = Runner(path.read_bytes(), "reference")([codes])
    assert np.abs(np.int32(on_micro(path, [codes])[0]) - expected).max() <= 1


def test_vela_places_every_operator_on_the_npu(tmp_path):
    installed("ethos-u-vela", "ethosu.vela")
    q = calibrated(disturbed(MODELS["separable_and_transposed"][0](keras)))
    kqat.export(q, tmp_path / "q.tflite", target="ethos-u")
    command = [sys.executable, "-m", "ethosu.vela", "q.tflite"]
    assert "CPU operators = 0 " in subprocess.check_output(command, cwd=tmp_path, text=True)
