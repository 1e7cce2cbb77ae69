"""A rule or a config takes effect, or is refused."""

import keras
import numpy as np
import pytest
from support import accepts_loss, calibrated, chain, classifier, output_grid

import kqat
from kqat.core.compat import tfmot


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
