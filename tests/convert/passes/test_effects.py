"""A rule or a config takes effect, or is refused."""

import keras
import numpy as np
import pytest
from support import (
    accepts_loss,
    assert_file_keeps,
    calibrated,
    chain,
    classifier,
    noise,
    output_grid,
    sensor,
)

import kqat
from kqat.core.compat import tfmot

L = keras.layers


def test_a_skipped_first_and_last_layer_work_on_floats(tmp_path):
    (model, x), path = sensor(), tmp_path / "q.tflite"
    rules = [kqat.Rule("norm", skip=True), kqat.Rule("head", skip=True)]
    q = assert_file_keeps(model, x, 28, tmp_path, rules=rules)
    assert len(np.unique(kqat.TFLiteModel(path).predict(x))) > 200
    expected = kqat.TFLiteModel(path).predict(x)
    kqat.export(q, path)
    assert np.array_equal(kqat.TFLiteModel(path).predict(x), expected)
    kqat.export(q, path, io_dtype="int8")
    facts = kqat.inspect(path)
    assert facts.inputs[0]["dtype"] == facts.outputs[0]["dtype"] == "int8"
    report = kqat.verify(q, path, x)
    assert report.is_the_model and not report.ok  # those ports lose the small features


def test_a_skipped_embedding_gets_its_ids_whole(tmp_path):
    model = chain(keras, L.Embedding(1000, 4, name="words"), L.Dense(3), shape=(5,))
    ids = np.float32(np.random.default_rng(0).integers(0, 1000, (16, 5)))
    assert_file_keeps(model, ids, 28, tmp_path, rules=[kqat.Rule("words", skip=True)])


@accepts_loss
def test_a_range_on_a_layer_that_computes_nothing(K):
    model = chain(K, K.layers.Dense(3), K.layers.Activation("linear", name="state"), shape=(4,))
    q = calibrated(model, rules=[kqat.Rule("state", range=(0, 51))])
    np.testing.assert_allclose(output_grid(q, "state"), [0.2, 0, 51], rtol=1e-6)


def test_a_range_on_a_fused_layer_beside_another_rule():
    rules = [kqat.Rule("conv", bits=(4, 8)), kqat.Rule("relu", range=(0, 51))]
    assert output_grid(calibrated(classifier(keras), rules=rules), "conv")[2] == pytest.approx(51)


class OnTheBias(kqat.QuantizeConfig):
    def get_weights_and_quantizers(self, layer):
        quantizer = tfmot.quantization.keras.quantizers.LastValueQuantizer(8, False, True, True)
        return [(layer.kernel, quantizer), (layer.bias, quantizer)]


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        (kqat.Rule("image", skip=True), "is an input"),
        (kqat.Rule("flat", bits=(4, 8)), "no kernel or grid"),
        (kqat.Rule("head", config=OnTheBias()), "'bias' of 'head' is no kernel"),
    ],
)
def test_one_that_cannot_take_effect_is_an_error(rule, fault):
    with pytest.raises(kqat.KqatError, match=f"cannot take effect: .*{fault}"):
        kqat.quantize_model(classifier(keras), rules=[rule])


def test_one_that_never_comes_first_gives_a_warning():
    rules = [kqat.Rule("*", bits=(4, 8)), kqat.Rule("head", bits=(8, 8))]
    with pytest.warns(UserWarning, match=r"Rule\('head'\) decides for no layer"):
        kqat.quantize_model(classifier(keras), rules=rules)


def test_calibration_clips_rare_values_only_where_that_pays_or_is_asked_for():
    x = noise(4, 50_000, 2)
    x[0, 0, 0] = 500
    q = kqat.quantize_model(chain(keras, L.Dense(1), shape=x.shape[1:]), bits=(8, 16))
    kqat.calibrate(q, x)
    assert output_grid(q, "image_quantize")[2] == pytest.approx(500, rel=0.01)
    kqat.calibrate(q, x, percentile=99.999)
    assert output_grid(q, "image_quantize")[2] < 6
