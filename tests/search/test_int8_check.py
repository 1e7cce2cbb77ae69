"""`quantize_model` keeps the answers, changes only what it must, and stops if it cannot."""

import keras
import numpy as np
import pytest
from support import (
    chain,
    classifier,
    disturbed,
    images,
    lossy,
    noise,
    same,
    sensor,
    slow_on_tf_keras,
    state,
)

import kqat

L = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:No integer form", "error::kqat.AccuracyWarning")


def file_outputs(q, x, folder):
    kqat.export(q, folder / "q.tflite")
    return kqat.TFLiteModel(folder / "q.tflite").predict(x)


def worst_column(want, got):
    want, got = (np.float64(y).reshape(len(y), -1, y.shape[-1]) for y in (want, got))
    return np.min(10 * np.log10(want.var(0).mean(0) / np.mean((want - got) ** 2, (0, 1))))


def with_columns(sizes, layer, shape):
    keras.utils.set_random_seed(0)
    model = chain(keras, layer, shape=shape)
    layer.kernel.assign(layer.kernel * np.float32(sizes))
    return model, noise(128, *shape)


@slow_on_tf_keras
def test_a_model_that_plain_int8_keeps_is_left_so(K, capsys):
    model, x = classifier(K), images(64)
    q, bound = (kqat.quantize_model(model, calibration_data=x, **o) for o in ({}, {"bits": (8, 8)}))
    assert same(state(q), state(bound)) and kqat.summary(q) == kqat.summary(bound)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("sizes", "layer", "shape", "is_integer"),
    [
        ([300, 1], lambda: L.Dense(2), (8,), True),
        ([1e6, 1], lambda: L.Dense(2), (8,), False),
        ([200] * 4 + [1] * 2, lambda: L.Conv2D(6, 1), (4, 4, 8), True),
        ([200] * 36 + [1] * 9, lambda: L.Conv2D(45, 1), (2, 2, 8), True),
    ],
    ids=["price and share", "beyond 16 bits", "boxes and scores", "nine anchors"],
)
def test_a_small_column_is_kept(sizes, layer, shape, is_integer, tmp_path, capsys):
    model, x = with_columns(sizes, layer(), shape)
    verdict = kqat.compare(model, lossy(model, x), x).verdict
    assert verdict.startswith("FAILED") and "column" in verdict
    q = kqat.quantize_model(model, calibration_data=x)
    (line,) = capsys.readouterr().out.splitlines()
    assert worst_column(model(x), file_outputs(q, x, tmp_path)) > 20
    assert kqat.inspect(tmp_path / "q.tflite").integer_only == is_integer
    choice = "16 bits" if is_integer else "kept in float"
    assert choice in line and choice in kqat.summary(q)


def test_an_output_that_follows_its_input_keeps_its_difference_from_that(tmp_path):
    model, x = chain(keras, L.Dense(6), shape=(6,)), noise(256, 6)
    model.set_weights([np.eye(6), np.linspace(-0.01, 0.01, 6)])
    assert "difference from the input" in kqat.compare(model, lossy(model, x), x).verdict
    got = file_outputs(kqat.quantize_model(model, calibration_data=x), x, tmp_path)
    assert np.mean((got - x) ** 2) == pytest.approx(np.mean((model(x) - x) ** 2), rel=0.05)


@pytest.mark.parametrize(("income", "is_integer"), [(300, True), (60_000, False)])
@slow_on_tf_keras
def test_with_no_data_a_normalization_shows_what_its_input_needs(K, income, is_integer, tmp_path):
    x = np.float32(noise(256, 3) * [12, income / 2, 0.4] + [40, income, 0.5])
    norm = K.layers.Normalization(mean=x.mean(0), variance=x.var(0))
    model = chain(K, norm, K.layers.Dense(8, "relu"), K.layers.Dense(2), shape=(3,))
    q = kqat.quantize_model(model)
    kqat.calibrate(q, x)
    assert worst_column(model(x), file_outputs(q, x, tmp_path)) > 25
    assert kqat.inspect(tmp_path / "q.tflite").integer_only == is_integer


def test_an_untrained_network_is_changed_only_at_an_input_that_needs_it():
    def network(*first):
        blocks = (x for _ in range(9) for x in (L.Dense(4), L.BatchNormalization(), L.ReLU()))
        return chain(keras, *first, *blocks, L.Dense(3), shape=(3,))

    easy = kqat.quantize_model(network(), calibration_data=noise(64, 3) / 100 + 1)
    assert "Chosen" not in kqat.summary(easy)
    raw = kqat.quantize_model(
        network(L.BatchNormalization(name="bn")), calibration_data=sensor()[1]
    )
    assert kqat.summary(raw).endswith("Layers kept in float: bn")


def test_a_loss_that_a_rule_asks_for_is_reported_and_left():
    model, x = classifier(keras), images(64)
    with pytest.warns(kqat.AccuracyWarning, match="'head' costs most"):
        q = kqat.quantize_model(model, calibration_data=x, rules=[kqat.Rule("head", bits=(2, 8))])
    assert "Chosen" not in kqat.summary(q)


@pytest.mark.parametrize(
    "call", [kqat.auto_quantize, None], ids=["auto_quantize", "quantize_model"]
)
def test_where_no_file_keeps_the_answers_it_stops_with_a_remedy_that_works(call):
    model, x = with_columns([300, 1], L.Dense(2, name="both"), (8,))
    call = call or (lambda m, x, **options: kqat.quantize_model(m, calibration_data=x, **options))
    with pytest.raises(kqat.KqatError, match=r"no 16 bits.*column 1.*'both'.*bits=\(8, 8\)"):
        call(model, x, target="edgetpu")
    with pytest.warns(kqat.AccuracyWarning):
        assert kqat.is_quantized(call(model, x, target="edgetpu", bits=(8, 8)))


def test_examples_of_one_class_raise_no_alarm(tmp_path):
    model = chain(keras, L.Dense(3, "softmax"), shape=(3,))
    model.set_weights([8 * np.eye(3), np.zeros(3)])
    x = np.float32(np.eye(3)[np.arange(300) // 100] + 0.05 * noise(300, 3))
    q = kqat.quantize_model(model, calibration_data=x)
    for name in ("q.tflite", "q.onnx"):
        kqat.export(q, tmp_path / name)
        assert kqat.compare(model, tmp_path / name, x[:50]).ok
    assert kqat.verify(q, tmp_path / "q.tflite", x[:50]).verdict.startswith("OK")


def test_small_risks_that_all_round_alike_are_lost():
    model = chain(keras, L.Dense(1, "sigmoid"), shape=(2,))
    model.set_weights([np.float32([[0], [70]]), np.float32([-4])])
    assert not kqat.compare(model, lossy(model, x := noise(256, 2) * [100, 0.01]), x).ok


def test_verify_fails_a_file_at_chance_level_and_warns_of_a_loss_that_was_asked_for(tmp_path):
    model, x, path = classifier(keras), images(32), tmp_path / "q.tflite"
    kqat.export(q := kqat.quantize_model(model, calibration_data=3000 * x), path)
    report = kqat.verify(q, path, x)
    assert report.is_the_model and not report.ok and report.verdict.startswith("FAILED")
    with pytest.warns(kqat.AccuracyWarning):
        kqat.export(q := kqat.quantize_model(model, calibration_data=x, bits=(2, 8)), path)
    report = kqat.verify(q, path, x)
    assert report.ok and report.verdict.startswith("WARNING")


def test_an_output_that_only_scales_its_input_is_left_in_plain_int8():
    model = chain(keras, L.BatchNormalization(), shape=(4,))
    assert "Chosen" not in kqat.summary(kqat.quantize_model(model, calibration_data=noise(64, 4)))


def test_a_new_head_on_trained_normalizations_is_left_in_plain_int8():
    block = (L.Conv2D(4, 3, use_bias=False), L.BatchNormalization(), L.ReLU())
    body = disturbed(chain(keras, *block, L.Conv2D(4, 1, use_bias=False), shape=(48, 48, 3)))
    model = chain(keras, body, L.GlobalAveragePooling2D(), L.Dense(3), shape=(48, 48, 3))
    q = kqat.quantize_model(model, calibration_data=(x := images(32, (48, 48, 3))))
    assert "Chosen" not in kqat.summary(q) and not kqat.compare(model, q, x).ok
