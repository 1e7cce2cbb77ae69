"""`auto_quantize` with a size, a target, or training steps."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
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
    same,
    state,
    variation_kept,
)

import kqat
from kqat.convert.conversion import convert
from kqat.convert.original import Original
from kqat.convert.passes.choices import Annotator
from kqat.core.data import feeding
from kqat.core.data.sampling import Sample
from kqat.core.numerics.gptq import error_after_feedback, factorize, round_with_feedback
from kqat.core.targets import DEVICES
from kqat.scheme import Scheme
from kqat.search.flow import Flow
from kqat.search.formats import Menu
from kqat.tuning.recipe import descent
from kqat.tuning.recipe.lessons import lessons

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
    with pytest.raises(kqat.KqatError, match=f"has {least} bytes"):
        kqat.auto_quantize(model, X, max_bytes=least - 1, target=target)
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


def test_the_noise_model_gives_the_error_that_rounding_leaves():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(200, 12)) @ random.normal(size=(12, 12))
    gram, kernel, own = (
        (inputs.T @ inputs)[None],
        random.normal(size=(1, 12, 3)),
        np.zeros((1, 12, 3)),
    )

    def round_row(values, rows):
        own[0, rows[0]] = values - np.round(values)
        return np.round(values)

    rounded = round_with_feedback(kernel, factorize(gram), round_row)
    np.testing.assert_allclose(
        error_after_feedback(own, factorize(gram)), kernel - rounded, atol=1e-4
    )


def with_dropout_and_norm(K, head=None):
    K.utils.set_random_seed(0)
    L = K.layers
    hidden = [L.Dense(48), L.BatchNormalization(name="bn"), L.ReLU(), L.Dropout(0.5)]
    return disturbed(chain(K, *hidden, L.Dense(4, head), shape=(64,)))


@pytest.mark.parametrize("head", [None, "softmax"])
@accepts_loss
def test_training_gains_on_unseen_data_and_leaves_an_ordinary_model(K, head):
    model, x = (
        with_dropout_and_norm(K, head),
        np.float32(np.random.default_rng(5).normal(size=(3000, 64))),
    )
    before = state(model)
    rounded, trained = (kqat.auto_quantize(model, x, bits=(2, 8), steps=n) for n in (0, 600))
    kept = [variation_kept(model(UNSEEN), q(UNSEEN)) for q in (rounded, trained)]
    assert kept[1] > kept[0] + 1 and same(before, state(model))
    assert all(np.abs(x.kernel).max() == 1 for x in kqat.integer_weights(trained).values())
    norm = next(layer.norm for layer in trained.layers if getattr(layer, "norm", None))
    variance = model.get_layer("bn").moving_variance.numpy()
    np.testing.assert_array_equal(norm.moving_variance.numpy(), variance)
    assert norm.trainable


def test_training_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(descent, "_KERNEL_RATE", 30.0)
    model = with_dropout_and_norm(keras)
    rounded, trained = (kqat.auto_quantize(model, X[:200], bits=(4, 8), steps=n) for n in (0, 8))
    assert same(state(rounded), state(trained))


def test_training_keeps_a_pruned_kernel_s_zeros_and_reaches_behind_a_choice():
    choice = L.Lambda(lambda scores: tf.argmax(scores, -1), output_shape=())
    model = chain(keras, L.Dense(16, name="pruned"), choice, shape=(64,))
    kernel = model.get_layer("pruned").kernel
    kernel.assign(kernel * (np.arange(64) % 2)[:, None].astype("f"))
    q = kqat.auto_quantize(model, (batch for batch in np.split(X, 10)), bits=(4, 8), steps=30)
    assert not kqat.integer_weights(q)["pruned"].kernel[::2].any()


@pytest.mark.parametrize(
    ("wrap", "size"),
    [
        (lambda x: x, 32),
        (lambda x: tf.data.Dataset.from_tensor_slices(x).shuffle(100, 0).batch(20), 20),
    ],
    ids=["arrays", "data set"],
)
def test_training_sees_all_the_data_but_the_held_out(wrap, size):
    x, held_out = np.arange(100, dtype=np.float32)[:, None], Sample(10)
    held_out.add([x[::10]])
    batches = lessons(wrap(x), [feeding.Port("x", (None, 1), "float32")], held_out)
    seen = np.array([next(batches)[0].ravel() for _ in range(10)])
    assert seen.shape == (10, size) and set(seen.ravel()) == set(range(100)) - set(
        range(0, 100, 10)
    )


@pytest.mark.parametrize("name", ["attention", "shared_tower"])
def test_the_smallest_size_holds_where_the_file_depends_on_the_ranges(name, tmp_path):
    model = disturbed(MODELS[name][0](keras))
    x = data_for(model, 24)
    with pytest.raises(kqat.KqatError, match="does not fit") as caught:
        kqat.auto_quantize(model, x, max_bytes=10)
    least = int(re.search(r"has (\d+) bytes", str(caught.value))[1])
    assert size_of(kqat.auto_quantize(model, x, max_bytes=least), tmp_path) <= least


def test_a_head_with_few_examples_keeps_its_greatest_weights():
    model = chain(keras, L.Dense(4, use_bias=False, name="head"), shape=(64,))
    kernel = np.float32(np.random.default_rng(0).standard_t(3, (64, 4)))
    model.set_weights([kernel])
    q = kqat.quantize_model(model, calibration_data=X[:20], bits=(4, 8))
    kqat.optimize_rounding(q, X[:20])
    assert np.all(7 * kqat.integer_weights(q)["head"].scale > 0.9 * np.abs(kernel).max(0))


def test_a_format_that_only_16_bit_activations_need_has_a_cost():
    """Micro reads int4 only at 8 bits, so a widened layer's choice has formats of its own."""
    model = chain(keras, L.Dense(10, name="head"), shape=(64,))
    conversion = convert(Original(model, X, None), [], Annotator(Scheme(), []))
    device = DEVICES["micro-compressed"]
    flow = Flow(conversion, device)
    narrow, wide = Menu(flow, device), Menu(flow, device, flow.calls)
    ((layer, form),) = wide.smallest.items()
    assert form != narrow.smallest[layer] and form in narrow.formats(layer)
