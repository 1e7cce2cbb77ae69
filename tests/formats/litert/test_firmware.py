"""What `inspect` and the C export tell firmware."""

import re
import subprocess

import keras
import numpy as np
import pytest
from model_table import MODELS
from runtimes import micro_runtime, on_micro
from support import accepts_loss, calibrated, chain, classifier, data_for, disturbed, images

import kqat

L = keras.layers


@accepts_loss
def test_work_and_bytes_are_counted_by_layer(tmp_path):
    layers = [
        L.Conv2D(6, 3, name="conv"),
        L.DepthwiseConv2D(3, name="depthwise"),
        L.Conv2DTranspose(2, 2, 2, name="up"),
        L.Flatten(),
        L.Dense(5, name="head"),
    ]
    q = calibrated(disturbed(chain(keras, *layers)), rules=[kqat.Rule("head", bits=(4, 8))])
    kqat.export(q, tmp_path / "q.tflite")
    facts = kqat.inspect(tmp_path / "q.tflite")
    found = {x["name"]: (x["weights"], x["bytes"], x["macs"]) for x in facts.layers if x["macs"]}
    assert found == {
        "conv": ("int8", 162 + 6 * 12, 6 * 6 * 162),
        "depthwise": ("int8", 54 + 6 * 12, 4 * 4 * 54),
        "up": ("int8", 48 + 2 * 12 + 16, 4 * 4 * 48),
        "head": ("int4", 640 // 2 + 5 * 12, 640),
    }
    assert facts.macs == 5832 + 864 + 768 + 640 and "8,104 multiply-accumulates" in str(facts)


def loads_on_micro(path, arena):
    try:
        micro_runtime().Interpreter.from_file(str(path), arena_size=arena)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize(
    ("name", "bits", "target"),
    [
        ("separable_and_transposed", (8, 8), "micro"),
        ("separable_and_transposed", (8, 16), "micro"),
        ("separable_and_transposed", (3, 8), "micro-compressed"),
        ("split_and_join", (8, 8), "micro"),
        ("attention", (8, 8), "micro"),
        ("embedding", (8, 8), "micro"),
    ],
    ids=str,
)
@accepts_loss
def test_the_arena_is_enough_and_not_much_more(name, bits, target, tmp_path):
    path = tmp_path / "q.tflite"
    kqat.export(calibrated(disturbed(MODELS[name][0](keras)), bits=bits), path, target=target)
    arena = kqat.inspect(path).arena_bytes
    assert loads_on_micro(path, arena) and not loads_on_micro(path, int(arena / 1.15))


@pytest.mark.parametrize(
    "layer",
    [L.Conv2D(600, 1), L.Lambda(lambda x: keras.ops.concatenate([x] * 10, -1))],
    ids=["convolution", "concatenation"],
)
def test_the_arena_holds_what_an_operator_borrows_to_prepare(layer, tmp_path):
    path = tmp_path / "q.tflite"
    kqat.export(calibrated(chain(keras, layer, shape=(1, 1, 4))), path, target="micro")
    assert loads_on_micro(path, kqat.inspect(path).arena_bytes)


def test_what_micro_lacks_is_only_for_litert(tmp_path):
    q = calibrated(chain(keras, L.Lambda(lambda x: keras.ops.top_k(x, 2).indices)))
    kqat.export(q, tmp_path / "q.tflite")
    assert kqat.inspect(tmp_path / "q.tflite").arena_bytes is None
    with pytest.raises(kqat.KqatError, match=r"(?s)needs the operator TOPK_V2.*target='litert'"):
        kqat.export(q, tmp_path / "q.h")
    kqat.export(q, tmp_path / "q.h", target="litert")
    assert "resolver" not in (tmp_path / "q.h").read_text()


def array_in(path):
    """The model of a C file, and the arena that it states."""
    text = path.read_text()
    content = bytes.fromhex("".join(re.findall(r"0x(\w\w),", text)))
    return content, int(re.search(r"arena_size = (\d+)", text)[1])


def test_a_c_file_runs_in_its_arena_or_is_refused_with_a_remedy(tmp_path):
    model, path = chain(keras, L.Dense(4, "softplus", name="soft"), shape=(6,)), tmp_path / "q.h"
    with pytest.raises(kqat.KqatError, match=r"(?s)'soft.*looks up int16.*target='micro'"):
        kqat.export(calibrated(model, bits=(8, 16)), path)
    assert not path.exists()
    kqat.export(calibrated(model, bits=(8, 16), target="micro"), path)
    content, arena = array_in(path)
    micro_runtime().Interpreter.from_bytes(content, arena_size=arena).invoke()


@pytest.mark.filterwarnings("ignore::kqat.AccuracyWarning")
def test_a_c_file_is_no_larger_than_the_file_that_the_model_was_made_for(tmp_path):
    q = calibrated(chain(keras, L.Dense(32), shape=(32,)), bits=(2, 8), target="litert")
    with pytest.raises(kqat.KqatError, match=r"made for LiteRT.*target='micro'"):
        kqat.export(q, tmp_path / "q.h")
    kqat.export(q, tmp_path / "q.h", target="micro")
    micro_runtime().Interpreter.from_bytes(array_in(tmp_path / "q.h")[0]).invoke()


@pytest.mark.parametrize(("compiler", "suffix"), [("gcc", ".h"), ("g++", ".h"), ("g++", ".cc")])
def test_the_source_holds_the_grids_and_a_true_example(compiler, suffix, tmp_path):
    model, x, path = classifier(keras), images(3, seed=4), tmp_path / "q.tflite"
    q = calibrated(keras.Model({"a\\\n#error": model.inputs[0]}, model.outputs[0]))
    kqat.export(q, path)
    kqat.export(q, tmp_path / f"net{suffix}", example=x)
    (tmp_path / "main.c").write_text(
        f'#include "net{suffix}"\n#include <stdio.h>\nint main(void) {{\n'
        'printf("%d %.9g %d", g_net_arena_size, g_net_input_0_scale, g_net_input_0_zero_point);\n'
        'for (int i = 0; i < 5; ++i) printf(" %d", g_net_test_output_0[i]);\n'
        'for (int i = 0; i < 192; ++i) printf(" %d", g_net_test_input_0[i]);\n}\n'
    )
    subprocess.run([compiler, "-Wall", "-Werror", "main.c", "-o", "main"], cwd=tmp_path, check=True)
    arena, scale, zero, *codes = np.float32(subprocess.check_output(tmp_path / "main").split())
    facts = kqat.inspect(path)
    assert (arena, scale, zero) == (
        facts.arena_bytes,
        facts.inputs[0]["scale"],
        facts.inputs[0]["zero_point"],
    )
    assert np.abs((np.array(codes[5:]) - zero) * scale - x[0].ravel()).max() < scale
    (on_board,) = on_micro(path, [np.int8(codes[5:]).reshape(1, 8, 8, 3)], arena=int(arena))
    assert np.abs(on_board[0] - codes[:5]).max() <= 1
    adders = re.findall(r"resolver\.(\w+)\(\);", (tmp_path / f"net{suffix}").read_text())
    assert adders == ["AddConv2D", "AddFullyConnected", "AddReshape"]


def test_an_example_needs_a_c_file_and_the_model_s_shape(tmp_path):
    q = calibrated(classifier(keras))
    with pytest.raises(kqat.KqatError, match="Leave out example"):
        kqat.export(q, tmp_path / "q.tflite", example=data_for(q))
    with pytest.raises(kqat.KqatError, match="The example has batches of shape"):
        kqat.export(q, tmp_path / "q.h", example=images(2, (4, 4, 3)))
    assert not list(tmp_path.iterdir())
