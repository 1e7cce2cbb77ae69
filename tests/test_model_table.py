"""Each small model goes the whole way: quantize, train, export, and run on the interpreter."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from model_table import MODELS
from support import data_for, decibels, disturbed, flat, operators, read, shapes_of

import kqat


@pytest.mark.parametrize("name", MODELS)
def test_the_file_is_the_model(K, name, tmp_path):
    build, expected, ignored = MODELS[name]
    model = disturbed(build(K))
    x, path = data_for(model), tmp_path / "model.tflite"
    exact = model(x, training=False)
    q = kqat.quantize_model(model, calibration_data=x)
    assert decibels(exact, q(x, training=False)) > 25
    np.testing.assert_allclose(flat(kqat.to_float(q)(x, training=False)), flat(exact), atol=1e-4)

    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in tf.nest.flatten(q(x, training=True)))
    gradients = tape.gradient(loss, q.trainable_weights)
    assert len(gradients) == len(model.trainable_weights)
    assert all(np.isfinite(tf.convert_to_tensor(gradient)).all() for gradient in gradients)

    kqat.export(q, path, input_shape=shapes_of(q, x))
    assert not any(tensor.is_float for tensor in read(path).main.tensors())
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    found = [kind for kind in operators(path) if kind not in ignored]
    assert Counter(found) == Counter(k for k in expected if k not in ignored), " ".join(found)
