"""Capture finds every weight, and leaves the process and the model as they were."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from support import chain, classifier, decibels, images, mark_kerases, quick, refused

import kqat
from kqat.core import compat

pytestmark = mark_kerases(keras=quick)


def test_a_weight_that_is_not_recognized_is_an_error_and_no_constant(K, monkeypatch):
    monkeypatch.setattr(compat, "handles", lambda variable: [tf.Variable(0.0).handle])
    with pytest.raises(kqat.KqatError, match=r"weight 'kernel' of layer 'dense'.*never train"):
        kqat.quantize_model(chain(K, K.layers.Dense(2, name="dense"), shape=(3,)))


def test_an_unused_weight_beside_a_variable_of_no_model_is_no_error(K):
    outside = tf.Variable([1.0, 2.0, 3.0])

    class Odd(K.layers.Layer):
        def build(self, shape):
            self.unused = self.add_weight(name="unused", shape=(3,))

        def call(self, x):
            return x * outside

    model, x = chain(K, Odd(), shape=(3,)), images(8, (3,))
    assert decibels(model(x), kqat.quantize_model(model)(x)) > 60


def test_threads_leave_no_switch_changed_and_no_hook_behind(K):
    class Slow(K.layers.Layer):
        def call(self, x):
            time.sleep(0.05 if threading.current_thread().name.endswith("0") else 0.15)
            return x

    shared = chain(K, classifier(K), Slow())
    models = [shared, shared, chain(K, classifier(K), Slow())]
    before = [set(vars(part)) for part in compat.layer_tree(shared)]
    limit = sys.getrecursionlimit()
    with ThreadPoolExecutor(len(models)) as pool:
        results = list(pool.map(kqat.quantize_model, models))
    assert not tf.config.functions_run_eagerly() and sys.getrecursionlimit() == limit
    hooks = {"call", "add_loss", "add_metric"}
    assert [set(vars(part)) & hooks for part in compat.layer_tree(shared)] == [
        b & hooks for b in before
    ]
    for model, q in zip(models, results, strict=True):
        assert decibels(model(images()), q(images())) > 35


def test_a_failed_capture_leaves_no_switch_changed(K):
    class Fails(K.Model):
        def call(self, x):
            return x * float(x.numpy().sum())

    with pytest.raises(kqat.KqatError, match="cannot be captured"):
        kqat.quantize_model(Fails(), input_shape=(3,))
    assert not tf.config.functions_run_eagerly()


def test_a_model_that_branches_on_training_is_refused(K):
    class Branching(K.Model):
        def call(self, x, training=False):
            return x * 2 if training else x

    with refused("branches on `training`"):
        kqat.quantize_model(Branching(), input_shape=(3,))


def test_a_model_that_hides_from_the_trace_is_refused(K):
    class Shifty(K.Model):
        def call(self, x):
            return x * (2.0 if tf.executing_eagerly() else 3.0)

    with refused("gives other outputs"):
        kqat.quantize_model(Shifty(), input_shape=(3,))
