"""`distill` trains a quantized model toward its teacher, with or without labels."""

import numpy as np
import pytest
import tensorflow as tf
from support import (
    calibrated,
    chain,
    classifier,
    decibels,
    images,
    labels,
    same,
    slow_on_tf_keras,
    state,
)

import kqat


@pytest.mark.parametrize("activation", [None, "softmax"])
@slow_on_tf_keras
def test_distillation_needs_no_labels(K, activation):
    teacher = chain(K, classifier(K), K.layers.Activation(activation))
    q, x, before = calibrated(teacher, freeze_bn=0), images(16), state(teacher)
    q.get_layer("head").kernel.assign(q.get_layer("head").kernel * 0.5)
    assert decibels(teacher(x), q(x)) < 12
    lesson = kqat.distill(q, teacher)
    lesson.compile(K.optimizers.Adam(3e-3))
    lesson.fit(x, epochs=60, verbose=0)
    assert decibels(teacher(x), q(x)) > 22
    assert same(before, state(teacher))


@pytest.mark.parametrize("temperature", [None, 2.0])
@slow_on_tf_keras
def test_what_distillation_minimizes(K, temperature):
    dense = K.layers.Dense(40, kernel_regularizer=K.regularizers.L2(1.0), name="dense")
    logits = chain(K, dense, K.layers.Rescaling(8.0), shape=(6,))
    teacher, x, y = chain(K, logits, K.layers.Softmax(), shape=(6,)), images(16, (6,)), labels()
    q = calibrated(teacher, freeze_ranges=0)
    shifts = np.float32(np.linspace(-0.1, 0, 40))
    q.get_layer("dense").bias.assign(shifts)
    t = temperature or 4.0
    theirs, ours = (tf.nn.softmax((logits(x) + s) / t).numpy() for s in (0, 8 * shifts))
    expected = t**2 * np.mean(np.sum(theirs * np.log(theirs / ours), -1))
    lesson = kqat.distill(q, teacher, temperature=temperature, weight=3.0)
    lesson.compile("sgd")
    assert lesson.evaluate(x, verbose=0) == pytest.approx(3 * expected, rel=0.1)

    for model in (lesson, q):
        model.compile("sgd", "sparse_categorical_crossentropy")
    with_labels = lesson.evaluate(x, y, verbose=0) - q.evaluate(x, y, verbose=0)
    assert with_labels == pytest.approx(3 * expected, rel=0.1)
