"""Lost answers are never silent, the right layer is blamed, and the remedy works."""

import json
import warnings

import keras
import numpy as np
import pytest
from support import boxes_and_scores, calibrated, chain, classifier, images, lossy, noise, sensor

import kqat
from kqat.analysis.judging.answers import Answers
from kqat.analysis.judging.output_parts import Layout

L = keras.layers


def test_a_healthy_model_gets_no_warning_and_another_model_fails(K):
    model, x = classifier(K), images(64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", kqat.AccuracyWarning)
        q = kqat.quantize_model(model, calibration_data=x)
    result, exact, rounded = kqat.compare(model, q, x), np.array(model(x)), np.array(q(x))
    ratio = exact.var(0, ddof=1).mean() / np.mean((exact - rounded) ** 2)
    assert result.outputs[0].decibels == pytest.approx(10 * np.log10(ratio), abs=0.01)
    assert result.top1_agreement == np.mean(exact.argmax(1) == rounded.argmax(1))
    assert result.ok and str(result).startswith("OK") and json.dumps(result.to_dict())
    other = kqat.compare(K.models.clone_model(model), q, x)
    assert not other and "even with nothing rounded" in other.advice


def test_an_output_that_hardly_varies_is_judged_by_what_does():
    model = chain(keras, L.Dense(3, bias_initializer=keras.initializers.Constant(300)), shape=(4,))
    assert not kqat.compare(model, lossy(model, noise(32, 4) / 3), noise(32, 4) / 3).ok


@pytest.mark.parametrize("build", [sensor, boxes_and_scores])
def test_the_warning_s_rules_work(build, tmp_path):
    model, x = build()
    batches = (x[i : i + 16] for i in range(0, len(x), 16))
    with pytest.warns(kqat.AccuracyWarning, match=r"Layer '\w+' costs most") as said:
        kqat.quantize_model(model, calibration_data=batches, bits=(8, 8))
    rules = eval("[" + str(said[0].message).partition("rules=: [")[2].rpartition("]")[0] + "]")
    q = kqat.quantize_model(model, calibration_data=x, rules=rules)
    kqat.export(q, tmp_path / "q.tflite", io_dtype="float32")
    assert rules and kqat.compare(model, tmp_path / "q.tflite", x).ok


def test_the_blame_goes_to_the_layer_that_costs_the_outputs_most():
    x = keras.Input((16,), name="x")
    # The worst figure of its own is that of "minor", which hardly reaches the output.
    y = L.Dense(8, name="major")(x) + L.Dense(8, name="minor")(x) * 0.01
    model = keras.Model(x, y)
    q = calibrated(model, rules=[kqat.Rule("minor", bits=(2, 8)), kqat.Rule("major", bits=(4, 8))])
    first = kqat.compare(model, q, noise(64, 16) / 3).layers[0]
    assert (first.name, first.cause) == ("major", "rounded weights") and first.share > 0.8


def test_each_part_of_an_output_counts_in_the_model_the_file_and_verify(tmp_path):
    (model, x), path = boxes_and_scores(), tmp_path / "<q>.tflite"
    q = lossy(model, x)
    kqat.export(q, path)
    for other in (q, path):
        assert [part.ok for part in kqat.compare(model, other, x).outputs] == [True, False]
    alone, against = kqat.verify(q, path, x), kqat.verify(q, path, x, reference=model)
    assert not alone.ok and alone.verdict.startswith("FAILED") and "'scores'" in alone.verdict
    assert not against.ok and against.is_the_model and json.dumps(against.to_dict())
    against.to_html(tmp_path / "verify.html")
    kqat.compare(model, path, x).to_html(tmp_path / "compare.html")
    page = (tmp_path / "verify.html").read_text()
    assert '<h1 class="ok">' not in page and page.index('<h1 class="failed">') < page.index("<p>")
    assert "<q>" not in page + (tmp_path / "compare.html").read_text()


def test_swapped_arguments_are_refused():
    model = classifier(keras)
    with pytest.raises(kqat.KqatError, match="stands where the float model belongs"):
        kqat.compare(calibrated(model), model, images())


@pytest.mark.parametrize(
    ("lead", "winners", "noise_level", "ok"),
    [(15, 40, 0.4, True), (15, 40, 3.0, False), (0, 40, 0.4, False), (15, 1, 0.4, False)],
    ids=["clear choices", "lost choices", "an embedding", "always one class"],
)
def test_many_classes_are_judged_by_the_leading_scores(lead, winners, noise_level, ok):
    random, answers = np.random.default_rng(0), Answers()
    scores = random.normal(size=(40, 1000)) + lead * np.eye(1000)[np.arange(40) % winners]
    rounded = scores + noise_level * random.normal(size=scores.shape)
    answers.add([Layout("scores", {}, has_classes=True)], [np.zeros((40, 1))], [scores], [rounded])
    assert answers.ok == ok
