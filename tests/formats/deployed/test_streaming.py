"""A streaming file gives, a frame at a time, what its model gives for the whole clip."""

import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from runtimes import micro_runtime
from sequence_models import CAUSAL, SEQUENCES, STREAMS, data_of, stack
from support import calibrated, chain, decibels, disturbed, graph, noise, slow

import kqat

L = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=slow) if x.startswith("stacked") else x for x in STREAMS]
)
def test_the_stream_is_the_clip(name, tmp_path):
    (build, frames), path = STREAMS[name], tmp_path / "q.tflite"
    model = disturbed(build(keras))
    x = data_of(model, 8)
    q = kqat.quantize_model(model, calibration_data=x)
    kqat.export(q, path, streaming=True, target="micro")
    facts = kqat.inspect(path)
    assert facts.integer_only and facts.inputs[0]["shape"][:2] == [1, frames]
    states = facts.inputs[len(model.inputs) :], facts.outputs[len(model.outputs) :]
    for before, after in zip(*states, strict=True):
        assert {**before, "name": ""} == {**after, "name": ""}
    assert decibels(q(x), kqat.TFLiteModel(path).predict(x)) > 35
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    micro_runtime().Interpreter.from_file(str(path), arena_size=facts.arena_bytes)


@pytest.mark.parametrize("io_dtype", ["int8", "float32"])
def test_by_hand_on_a_stream_that_is_longer_than_a_clip(io_dtype, tmp_path):
    rows = ("Conv1D", 4, 3, {**CAUSAL, "dilation_rate": 2}), ("GRU", 3, SEQUENCES)
    short, long = (stack(*rows, shape=(frames, 3))(keras) for frames in (8, 30))
    long.set_weights(disturbed(short).get_weights())
    x, path = noise(1, 30, 3).clip(-2, 2), tmp_path / "q.tflite"
    q = kqat.quantize_model(short, calibration_data=noise(256, 8, 3))
    kqat.export(q, path, streaming=True, io_dtype=io_dtype)

    lite, found = Interpreter(str(path)), []
    lite.allocate_tensors()
    (source, *before), (sink, *after) = lite.get_input_details(), lite.get_output_details()
    states = [np.full(d["shape"], d["quantization"][1], d["dtype"]) for d in before]
    (scale, zero), (out_scale, out_zero) = source["quantization"], sink["quantization"]
    for frame in (np.round(x[0] / scale) + zero if scale else x[0]).astype(io_dtype):
        for detail, value in zip([source, *before], [frame[None, None], *states], strict=True):
            lite.set_tensor(detail["index"], value)
        lite.invoke()
        states = [lite.get_tensor(d["index"]) for d in after]
        found.append((np.float32(lite.get_tensor(sink["index"])) - out_zero) * (out_scale or 1))
    assert decibels(long(x), found) > 25
    assert decibels(found, kqat.TFLiteModel(path).predict(x)) > 80
    assert kqat.compare(short, path, noise(64, 8, 3)).ok


def rescaled_by_its_mean():
    def body(x):
        return x * L.GlobalAveragePooling1D(keepdims=True, name="odd")(x)

    return graph(keras, body, (6, 3))


def with_positions():
    ramp = np.float32(np.arange(6))[:, None]
    return chain(keras, L.Lambda(lambda x: x + ramp, name="odd"), shape=(6, 3))


def of(*layers):
    return lambda: chain(keras, *layers, shape=(6, 3))


NOT_CAUSAL = {
    "same": (of(L.Conv1D(2, 3, padding="same", name="odd")), "padding='causal'"),
    "valid": (of(L.Conv1D(2, 3, name="odd"), L.Dense(2)), "padding='causal'"),
    "valid into a state": (of(L.Conv1D(2, 3, name="odd"), L.GRU(2)), "from the future"),
    "padded end": (of(L.ZeroPadding1D(1, name="odd")), "pads the clip's end"),
    "both ways": (of(L.Bidirectional(L.SimpleRNN(2), name="odd")), "from the future"),
    "softmax over time": (of(L.Softmax(1, name="odd")), "from the future|mixes time"),
    "attention": (
        lambda: graph(keras, lambda x: L.Attention(name="odd")([x, x]), (6, 3)),
        "from the future",
    ),
    "a summary used earlier": (rescaled_by_its_mean, "needs the whole clip"),
    "positions": (with_positions, "for each position"),
    "overlap": (of(L.Conv1DTranspose(2, 3, 2, "same", name="odd")), "over its neighbours"),
}


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_what_needs_the_future_is_refused_by_name(name, tmp_path):
    build, reason = NOT_CAUSAL[name]
    with pytest.raises(kqat.KqatError, match=f"Layer 'odd' cannot run one frame.*({reason})"):
        kqat.export(calibrated(build()), tmp_path / "q.tflite", streaming=True)
    assert not list(tmp_path.iterdir())


def test_bad_arguments_and_clips(tmp_path):
    path = tmp_path / "q.tflite"
    q = calibrated(stack(("MaxPooling1D", 2), ("GlobalMaxPooling1D",), shape=(None, 3))(keras))
    for name, options in (("q.pb", {}), ("q.tflite", {"batch_size": 2})):
        with pytest.raises(kqat.KqatError, match="for one stream"):
            kqat.export(q, tmp_path / name, streaming=True, **options)
    with pytest.raises(kqat.KqatError, match="Pass input_shape"):
        kqat.export(q, path, streaming=True)
    kqat.export(q, path, streaming=True, input_shape=(8, 3))
    with pytest.raises(kqat.KqatError, match="takes 2 frames a call, and the clips have 5"):
        kqat.TFLiteModel(path).predict(noise(2, 5, 3))


def test_a_float_layer_streams_too(tmp_path):
    odd = L.Lambda(tf.sin, name="odd")
    model = chain(keras, L.Conv1D(3, 2, **CAUSAL), odd, L.Conv1D(2, 2, **CAUSAL), shape=(6, 3))
    q, x = calibrated(model, rules=[kqat.Rule("odd", skip=True)]), data_of(model)
    kqat.export(q, tmp_path / "q.tflite", streaming=True)
    assert kqat.verify(q, tmp_path / "q.tflite", x).ok
    assert decibels(q(x), kqat.TFLiteModel(tmp_path / "q.tflite").predict(x)) > 35


FAKE_MICRO = """
#pragma once
enum { kTfLiteOk };
namespace tflite {
struct MicroOpResolver {};
template <int N> struct MicroMutableOpResolver : MicroOpResolver {
  int GetRegistrationLength() { return N; }
  void AddConcatenation() {} void AddConv2D() {} void AddReshape() {} void AddSlice() {}
};
struct Port { signed char bytes[6]; struct { void* data; } data{bytes}; };
struct MicroInterpreter {  // it adds 1 to each byte of the state, and spoils its input
  Port in[2], out[2];
  Port* input(int i) { return in + i; }
  Port* output(int i) { return out + i; }
  int Invoke() {
    for (int i = 0; i < 6; ++i) out[1].bytes[i] = in[1].bytes[i] + 1, in[1].bytes[i] = 99;
    return kTfLiteOk;
  }
};
}
"""


def test_the_c_file_resets_and_carries_the_states(tmp_path):
    model = stack(("Conv1D", 2, 3, CAUSAL))(keras)
    x = np.abs(noise(8, 12, 3))
    kqat.export(
        kqat.quantize_model(model, calibration_data=x), tmp_path / "q.h", streaming=True, example=x
    )
    headers = tmp_path / "tensorflow/lite/micro"
    headers.mkdir(parents=True)
    (headers / "micro_interpreter.h").write_text(FAKE_MICRO)
    (headers / "micro_mutable_op_resolver.h").touch()
    (tmp_path / "main.cc").write_text(
        '#include "q.h"\n#include <cstdio>\n'
        "int main() { unsigned char state[g_q_state_size]; tflite::MicroInterpreter micro;"
        "g_q_reset(state); g_q_step(micro, state); g_q_step(micro, state);"
        "fwrite(state, 1, sizeof state, stdout); }"
    )
    subprocess.run(["g++", "-I.", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    # Two frames of three values, whose zero point is the lowest code.
    assert subprocess.check_output(tmp_path / "main") == np.full(6, -128 + 2, np.int8).tobytes()
