"""Rules and annotations choose how single layers are quantized."""

import re
import warnings

import numpy as np
import pytest
import tf_keras
from support import (
    accepts_loss,
    calibrated,
    chain,
    classifier,
    images,
    output_grid,
    slow_on_tf_keras,
)

import kqat
from kqat.core.compat import tfmot


def widths(q):
    return {name: weights.bits for name, weights in kqat.integer_weights(q).items()}


@accepts_loss
@slow_on_tf_keras
def test_an_annotation_comes_first_then_the_first_rule(K):
    L = K.layers
    marked = kqat.annotate_layer(L.Dense(4, name="a1"), kqat.QuantizeConfig(bits=(3, 8)))
    inner = K.Sequential([L.Dense(4, name="c"), L.Dense(4, name="d")], name="inner")
    model = chain(K, marked, L.Dense(4, name="a2"), inner, L.Dense(4, name="e"), shape=(4,))
    rules = [
        kqat.Rule("a?", bits=(4, 8)),
        kqat.Rule("inner/d", bits=(5, 8)),
        kqat.Rule(re.compile("inner|a2"), bits=(6, 8)),
    ]
    q = calibrated(model, rules=rules, bits=(7, 8))
    assert widths(q) == {"a1": 3, "a2": 4, "c": 6, "d": 5, "e": 7}


@accepts_loss
@slow_on_tf_keras
def test_a_pinned_range_stays(K):
    q = calibrated(classifier(K), rules=[kqat.Rule("image", range=(0, 1))])
    q(images() * 5, training=True)
    np.testing.assert_allclose(output_grid(q, "image_quantize"), [1 / 255, 0, 1], rtol=1e-6)


@slow_on_tf_keras
def test_an_annotated_float_model_saves(K, tmp_path):
    layer = kqat.annotate_layer(
        K.layers.Dense(4, name="a"), kqat.QuantizeConfig(["kernel"], bits=(4, 8))
    )
    chain(K, layer, shape=(4,)).save(tmp_path / "float.keras")
    assert widths(calibrated(K.models.load_model(tmp_path / "float.keras"))) == {"a": 4}


def test_a_partly_annotated_model_warns_until_a_rule_speaks_for_the_rest():
    first = tfmot.quantization.keras.quantize_annotate_layer(tf_keras.layers.Dense(3))
    model = chain(tf_keras, first, tf_keras.layers.Dense(2, name="plain"), shape=(4,))
    with pytest.warns(UserWarning, match=r'Rule\("plain", skip=True\)'):
        kqat.quantize_model(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        kqat.quantize_model(model, rules=[kqat.Rule("plain", skip=True)])
