"""Verification runs the model in full float32, also on a GPU."""

import keras
import tensorflow as tf
from support import assert_verified, calibrated, classifier, data_for

from kqat.formats.verification import verifier


def test_verify_turns_tf32_off_and_on_again(monkeypatch, path):
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    monkeypatch.setattr(verifier, "_measure_noise", lambda *_: seen.append(is_on()))
    q = calibrated(classifier(keras))
    assert_verified(q, path, data_for(q))
    assert seen and not any(seen) and is_on()
