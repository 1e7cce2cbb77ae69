"""A recurrent layer becomes a fused LSTM, a WHILE loop or unrolled steps, as its target needs."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from runtimes import micro_runtime
from sequence_models import FUSED, assert_exports_as_trained, quantized
from support import chain, forks_workers, noise, operators, read

import kqat
from kqat.formats.litert import flatbuffer

pytestmark = forks_workers

L = keras.layers


@pytest.mark.parametrize("kind", [L.LSTM, L.GRU])
def test_the_size_does_not_grow_with_the_steps(kind, tmp_path):
    model = chain(keras, kind(8, return_sequences=True), shape=(None, 3))
    q, sizes, macs = kqat.quantize_model(model, calibration_data=noise(8, 9, 3)), [], []
    for steps in (10, 300):
        kqat.export(q, tmp_path / "q.tflite", input_shape=(steps, 3), target="micro")
        facts = kqat.inspect(tmp_path / "q.tflite")
        sizes.append(facts.bytes), macs.append(facts.macs)
        micro_runtime().Interpreter.from_file(
            str(tmp_path / "q.tflite"), arena_size=facts.arena_bytes
        )
    assert abs(sizes[1] - sizes[0]) < 64
    assert macs == [steps * (4 if kind is L.LSTM else 3) * 8 * (8 + 3) for steps in (10, 300)]


def test_each_target_gets_the_form_that_it_runs(tmp_path):
    path = tmp_path / "q.tflite"
    _, q, x = quantized("stacked")
    assert_exports_as_trained(q, x, path, batch_size=2)
    assert {FUSED, "WHILE"} <= set(operators(path))
    assert_exports_as_trained(q, x, path, batch_size=None)
    assert operators(path).count("WHILE") == 2
    assert_exports_as_trained(q, x, path, target="ethos-u")
    assert FUSED in operators(path) and len(read(path).subgraphs) == 1
    with pytest.raises(kqat.KqatError, match="will not run on the Edge TPU"):
        quantized("gru", target="edgetpu")


def test_a_fused_lstm_starts_each_run_at_zero(tmp_path):
    (_, q, x), path = quantized("lstm sequences"), tmp_path / "q.tflite"
    kqat.export(q, path)
    main = read(path).main
    codes, expected = main.inputs[0].codes(x[:1]), main.outputs[0].codes(q(x[:1]).numpy())
    micro = micro_runtime().Interpreter.from_file(str(path))
    kernels = OpResolverType.AUTO, OpResolverType.BUILTIN_REF
    others = [Interpreter(str(path), experimental_op_resolver_type=each) for each in kernels]
    for lite in others:
        lite.allocate_tensors()
    for _ in range(2):
        micro.set_input(codes, 0)
        micro.invoke()
        found = [micro.get_output(0)]
        for lite in others:
            lite.set_tensor(lite.get_input_details()[0]["index"], codes)
            lite.invoke()
            found.append(lite.get_tensor(lite.get_output_details()[0]["index"]))
        assert np.abs(np.int32(found) - expected).max() <= 2


@pytest.mark.parametrize(("name", "tensor"), [("lstm", "forget_kernel"), ("gru", "input/kernel")])
def test_verify_finds_a_changed_weight_in_a_loop(name, tensor, tmp_path):
    (_, q, x), path = quantized(name), tmp_path / "q.tflite"
    kqat.export(q, path)
    file = read(path)
    kernel = next(t for t in file.tensors() if t.name.endswith(tensor))
    kernel.data = (kernel.array() // 2).tobytes()
    path.write_bytes(flatbuffer.encode(file))
    (layer,) = kqat.verify(q, path, x).failed
    assert layer.mismatches and layer.steps["reference"] > layer.allowed_steps
