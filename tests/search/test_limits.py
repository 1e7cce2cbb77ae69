"""`auto_quantize` under a size limit or for a target, and what 16 bits cost on each target."""

import re

import keras
import numpy as np
import pytest
from model_table import MODELS
from runtimes import on_micro
from support import (
    accepts_loss,
    chain,
    data_for,
    disturbed,
    graph,
    noise,
    read,
    slow,
    slow_on_tf_keras,
    variation_kept,
)

import kqat
from kqat.convert.conversion import convert
from kqat.convert.original import Original
from kqat.convert.passes.choices import Annotator
from kqat.core.targets import TARGETS
from kqat.layers.base import Mode
from kqat.layers.replay import Replay
from kqat.scheme import Scheme
from kqat.search.costs import call_times
from kqat.search.dataflow import Dataflow
from kqat.search.weight_formats import FormatOptions

L = keras.layers
X, UNSEEN = np.split(noise(600, 64), [400])


def loud_and_quiet(K=keras):
    """Two branches of one size, of which one matters a hundred times as much."""
    K.utils.set_random_seed(0)
    L = K.layers

    def body(x):
        quiet = L.Rescaling(0.1)(L.Dense(64, "relu", name="quiet")(x))
        return L.Add()([quiet, L.Dense(64, "relu", name="loud")(x)])

    return disturbed(graph(K, body, (64,)))


def size_of(q, tmp_path):
    kqat.export(q, tmp_path / "q.tflite")
    return (tmp_path / "q.tflite").stat().st_size


def widths(q):
    return {
        name: x.bits for name, x in kqat.integer_weights(q).items() if name in ("quiet", "loud")
    }


@slow_on_tf_keras
def test_the_bits_go_where_the_outputs_need_them(K, tmp_path):
    model = loud_and_quiet(K)
    budget = size_of(kqat.quantize_model(model, calibration_data=X), tmp_path) - 1900
    q = kqat.auto_quantize(model, X, max_bytes=budget)
    assert size_of(q, tmp_path) <= budget and widths(q) == {"quiet": 4, "loud": 8}
    assert kqat.verify(q, tmp_path / "q.tflite", X[:8]).ok and "4-bit weights" in kqat.summary(q)
    assert variation_kept(model(UNSEEN), q(UNSEEN)) > 30


@pytest.mark.parametrize("target", [None, "micro", "micro-compressed", "ethos-u"])
@accepts_loss
def test_the_error_gives_the_smallest_size_that_works(target, tmp_path):
    model = loud_and_quiet()
    with pytest.raises(kqat.KqatError, match="does not fit in 100 bytes") as caught:
        kqat.auto_quantize(model, X, max_bytes=100, target=target)
    least = int(re.search(r"has (\d+) bytes", str(caught.value))[1])
    assert size_of(kqat.auto_quantize(model, X, max_bytes=least, target=target), tmp_path) == least
    if target is None:
        with pytest.raises(kqat.KqatError, match=f"has {least} bytes"):
            kqat.auto_quantize(model, X, max_bytes=least - 1)
    if target in ("micro", "micro-compressed"):
        file, path = kqat.TFLiteModel(tmp_path / "q.tflite"), tmp_path / "q.tflite"
        main = read(path).main
        got = main.outputs[0].real(on_micro(path, [main.inputs[0].codes(X[:1])])[0])
        assert np.abs(got - file.predict(X[:1])).max() <= 2.01 * main.outputs[0].scale[0]


def test_rules_and_the_scheme_bind_the_search(tmp_path):
    model, rules = loud_and_quiet(), [kqat.Rule("quiet", bits=(8, 8))]
    budget = size_of(kqat.quantize_model(model, calibration_data=X), tmp_path) - 1900
    q = kqat.auto_quantize(model, X, max_bytes=budget, rules=rules, per_channel=(True, False))
    assert widths(q) == {"quiet": 8, "loud": 4}
    assert all(kqat.integer_weights(q)[name].scale.size == 64 for name in ("quiet", "loud"))
    with pytest.raises(kqat.KqatError, match="does not fit"):
        kqat.auto_quantize(model, X, max_bytes=budget, bits=(8, 8))


def test_an_embedding_can_give_up_bits(tmp_path):
    model = chain(keras, L.Embedding(400, 32, name="words"), L.Dense(4), shape=(5,), dtype="int32")
    ids = np.random.default_rng(0).integers(0, 400, (64, 5))
    q = kqat.auto_quantize(model, ids, max_bytes=11_000)
    assert size_of(q, tmp_path) <= 11_000 and kqat.integer_weights(q)["words"].bits == 4
    assert kqat.verify(q, tmp_path / "q.tflite", ids[:4]).ok


def test_a_target_is_met_remembered_and_checked_first(tmp_path):
    model = chain(keras, L.Dense(8, name="head"), shape=(64,))
    kqat.auto_quantize(model, X, target="edgetpu").save(tmp_path / "q.keras")
    q = keras.models.load_model(tmp_path / "q.keras")
    assert kqat.integer_weights(q)["head"].scale.size == 1
    with pytest.raises(kqat.KqatError, match="'edgetpu' needs static shapes"):
        kqat.export(q, tmp_path / "q.tflite", batch_size=None)
    kqat.export(q, tmp_path / "q.tflite", batch_size=None, target="litert")
    kqat.export(q, tmp_path / "q.pb")
    model = chain(keras, L.Dense(8, "log_softmax"), shape=(64,))
    with pytest.raises(kqat.KqatError, match="needs the operator LOG_SOFTMAX"):
        kqat.auto_quantize(model, X, target="ethos-u")


@pytest.mark.parametrize(
    "options",
    [{"steps": -1}, {"steps": 1.5}, {"max_bytes": "65kB"}, {"max_bytes": True}, {"target": "gpu"}],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(kqat.KqatError, match=f"{next(iter(options))}=.* is not valid"):
        kqat.auto_quantize(loud_and_quiet(), X, **options)


@pytest.mark.parametrize("name", [pytest.param("attention", marks=slow), "shared_tower"])
def test_the_smallest_size_holds_where_the_file_depends_on_the_ranges(name, tmp_path):
    model = disturbed(MODELS[name][0](keras))
    x = data_for(model, 24)
    with pytest.raises(kqat.KqatError, match="does not fit") as caught:
        kqat.auto_quantize(model, x, max_bytes=10)
    least = int(re.search(r"has (\d+) bytes", str(caught.value))[1])
    assert size_of(kqat.auto_quantize(model, x, max_bytes=least), tmp_path) <= least


def test_a_format_that_only_16_bit_activations_need_has_a_cost():
    """Micro reads int4 only at 8 bits, so a widened layer's choice has formats of its own."""
    model = chain(keras, L.Dense(10, name="head"), shape=(64,))
    conversion = convert(Original(model, X, None), [], Annotator(Scheme(), []))
    flow = Dataflow(conversion, TARGETS["micro-compressed"])
    narrow, wide = FormatOptions(flow), FormatOptions(flow, flow.calls)
    ((layer, form),) = wide.smallest.items()
    assert form != narrow.smallest[layer] and form in narrow.formats(layer)


def test_each_target_prices_16_bits_by_how_it_runs_them():
    q = kqat.quantize_model(chain(keras, L.Conv2D(64, 3), shape=(16, 16, 32)))
    call, signals, results = Replay(q).sample_walk(Mode.FLOAT)[-1]
    times = {name: call_times(x.costs, call, signals, results[0]) for name, x in TARGETS.items()}
    slowdown = {name: x.int16 / x.int8 for name, x in times.items()}
    assert slowdown["litert"] > 20 and 1.9 < slowdown["micro"] == slowdown["ethos-u"] <= 2
    assert times["onnxruntime"].baseline < times["onnxruntime"].int16 < times["litert"].int16 / 10
