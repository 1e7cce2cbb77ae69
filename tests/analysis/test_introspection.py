"""`summary` and `integer_weights` show what a quantized model holds."""

import re

import pytest
from support import calibrated, chain, classifier, slow_on_tf_keras

import kqat


@slow_on_tf_keras
def test_the_summary_says_what_is_quantized(K):
    row = next(
        line for line in kqat.summary(calibrated(classifier(K))).splitlines() if "BN" in line
    )
    assert re.match(
        r"conv +conv \+ BN \+ ReLU +conv, bn, relu +int8 per channel +int8 free +0 to", row
    )


def test_a_layer_s_own_name_finds_its_kernel(K):
    model = chain(K, K.layers.Dense(3, "softmax", name="head"), shape=(4,))
    weights = kqat.integer_weights(calibrated(model))
    (listed,) = weights
    assert listed != "head" and "head" in weights and "other" not in weights
    assert weights["head"] is weights.get("head") is weights[listed]
    with pytest.raises(KeyError):
        weights["other"]
