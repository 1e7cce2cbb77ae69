"""Recurrent layers answer and learn as in float, and their files are what was trained."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from learning import assert_learns_alike, with_headroom
from runtimes import micro_runtime
from sequence_models import MODELS, data_of
from support import chain, decibels, disturbed, flat, noise, operators, read, same, shapes_of, state

import kqat
from kqat.backends.litert import flatbuffer

L = keras.layers
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def quantized(name, K=keras, **options):
    model = disturbed(MODELS[name](K))
    x = data_of(model)
    return model, kqat.quantize_model(model, calibration_data=x, **options), x


def checked(q, x, path, **options):
    kqat.export(q, path, input_shape=shapes_of(q, x), **options)
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    assert kqat.inspect(path).integer_only
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 35
    return report


@pytest.mark.parametrize("name", MODELS)
def test_it_answers_as_in_float(K, name, tmp_path):
    model, q, x = quantized(name, K, target="micro")
    assert decibels(model(x), q(x)) > 30
    np.testing.assert_allclose(flat(kqat.to_float(q)(x)), flat(model(x)), atol=1e-5)
    if K is keras:  # the file does not depend on the Keras
        checked(q, x, tmp_path / "q.tflite")


@pytest.mark.parametrize("name", ["masked gru", "encoder and decoder"])
def test_it_learns_as_in_float(name):
    model, q, x = quantized(name)
    assert_learns_alike(model, with_headroom(q), x, share=0.15)


def test_it_trains_saves_and_freezes(K, tmp_path):
    model, q, x = quantized("lstm sequences" if K is keras else "simple", K)
    gains = []
    for network in (model, q):
        network.compile(K.optimizers.Adam(0.02), "mse")
        losses = network.fit(x, np.full((16, 7, 4), 0.3), epochs=8, verbose=0).history["loss"]
        gains.append(losses[0] - losses[-1])
    assert gains[1] > 0.8 * gains[0] > 0
    q.save(tmp_path / "q.keras")
    again = K.models.load_model(tmp_path / "q.keras")
    assert np.array_equal(again(x), q(x))
    checked(again, x, tmp_path / "q.tflite")

    kqat.export(q, tmp_path / "q.pb", batch_size=None)
    graph = tf.compat.v1.GraphDef.FromString((tmp_path / "q.pb").read_bytes())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph, name="")
        frozen = session.run(f"{q.output_names[0]}:0", {"image:0": x})
    assert decibels(q(x), frozen) > 40


def test_frames_of_zeros_are_masked(K, tmp_path):
    def padded(value):
        return disturbed(chain(K, K.layers.Masking(value), K.layers.GRU(4), shape=(6, 3)))

    model, x = padded(0.0), noise(16, 6, 3)
    x[::2, 3:] = 0
    q = kqat.quantize_model(model, calibration_data=x, target="micro")
    assert decibels(model(x), q(x)) > 30
    checked(q, x, tmp_path / "q.tflite")
    with pytest.raises(kqat.KqatError, match="use mask_value=0"):
        kqat.quantize_model(padded(-1.0))


def test_the_state_is_rounded_inside_the_loop():
    """By an independent recurrence: h = round(h + x). Unrounded, the small steps would add up."""
    model = chain(keras, L.SimpleRNN(1, None, use_bias=False, name="sum"), shape=(40, 1))
    model.set_weights([np.ones((1, 1), "f")] * 2)
    large = np.float32(np.linspace(-1, 1, 16))[:, None, None] * np.ones((40, 1), "f")
    large[:, 1:] *= 0
    q = kqat.quantize_model(model, calibration_data=large, bits=(8, 16))
    small = np.full((1, 40, 1), 0.3 / 2**15, "f")
    assert float(model(small)[0, 0]) > 10 / 2**15
    assert float(q(small)[0, 0]) == float(q(small, training=True)[0, 0]) == 0


def test_dropout_draws_one_mask_for_all_of_an_example_s_steps(K):
    model = chain(K, K.layers.SimpleRNN(1, None, dropout=0.5, return_sequences=True), shape=(6, 1))
    model.set_weights([np.ones((1, 1), "f"), np.zeros((1, 1), "f"), np.zeros(1, "f")])
    x = np.ones((64, 6, 1), "f")
    q = kqat.quantize_model(model, calibration_data=2 * x)
    y = np.round(q(x, training=True))[..., 0]
    assert set(y[:, 0]) == {0, 2} and np.all(y == y[:, :1])
    np.testing.assert_allclose(q(x), x, atol=0.02)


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
    checked(q, x, path, batch_size=2)
    assert {FUSED, "WHILE"} <= set(operators(path))
    checked(q, x, path, batch_size=None)
    assert operators(path).count("WHILE") == 2
    checked(q, x, path, target="ethos-u")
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


def test_gates_beyond_the_fused_range_warn_and_16_bits_mend_that(tmp_path):
    """The two terms of each gate are large, and cancel."""
    keras.utils.set_random_seed(0)
    model = chain(keras, L.LSTM(4, name="memory"), shape=(8, 3))
    model.set_weights([30 * w for w in model.get_weights()[:2]] + [np.zeros(16, "f")])
    x = noise(64, 8, 3)
    with pytest.warns(kqat.AccuracyWarning, match="'memory'"):
        plain = kqat.quantize_model(model, calibration_data=x)
    wide = kqat.quantize_model(model, calibration_data=x, bits=(8, 16))
    assert decibels(model(x), wide(x)) > decibels(model(x), plain(x)) + 3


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


def test_auto_quantize_takes_a_recurrent_model(tmp_path):
    model = disturbed(chain(keras, L.Conv1D(4, 2), L.GRU(4), L.Dense(3), shape=(7, 3)))
    x = noise(64, 7, 3)
    q = kqat.auto_quantize(model, x, max_bytes=15_000, steps=2)
    assert kqat.compare(model, q, x).ok
    checked(q, x[:8], tmp_path / "q.tflite")


def stateful(K, batch):
    layers = [K.layers.LSTM(4, stateful=True, name="memory"), K.layers.Dense(3)]
    return disturbed(K.Sequential([K.Input((2, 3), batch), *layers]))


@pytest.mark.parametrize("batch", [1, 4])
def test_a_stateful_layer_goes_on_from_its_last_batch(K, batch, tmp_path):
    model, x, path = stateful(K, batch), noise(24, 2, 3), tmp_path / "q.tflite"
    layer = model.get_layer("memory")
    model(x[:batch])
    before = [np.array(s) for s in layer.states]
    q = kqat.quantize_model(model, calibration_data=x)
    assert kqat.compare(model, q, x).ok and same(before, layer.states)

    layer.reset_states()
    expected = model.predict(x, batch, verbose=0)
    assert decibels(expected, q.predict(x, batch, verbose=0)) > 25
    moved = state(q)
    q.get_layer("memory").reset_states()
    assert not same(moved, state(q))
    with pytest.raises(kqat.KqatError, match=r"'memory' is stateful.*streaming=True"):
        kqat.export(q, path)
    kqat.export(q, path, streaming=True)
    assert decibels(expected, kqat.TFLiteModel(path).predict(x)) > 25
    assert kqat.verify(q, path, x, reference=model).ok and kqat.compare(model, path, x).ok


def test_the_speech_example_runs(tmp_path):
    time = np.arange(3000) / 8000
    for digit, index in np.ndindex(2, 20):
        tone = np.float32(np.sin(2 * np.pi * (400 + 900 * digit + 5 * index) * time))[:, None] / 4
        (tmp_path / f"{digit}_tone_{index}.wav").write_bytes(
            tf.audio.encode_wav(tone, 8000).numpy()
        )
    script = Path(__file__).parents[1] / "examples/spoken_digits.py"
    printed = subprocess.check_output([sys.executable, script, "."], cwd=tmp_path, text=True)
    assert "OK:" in printed and "Streamed file: 100.0% right" in printed
