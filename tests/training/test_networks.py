import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import slow, slow_on_tf_keras
from training.launch import refusal, saved_model, train, weights_in

from kqat.training.model_files import load_model
from kqat.training.networks import policies_of


@pytest.mark.parametrize("policy", [pytest.param("mixed_float16", marks=slow), "mixed_bfloat16"])
@slow_on_tf_keras
def test_a_mixed_run_learns_and_exports_integers_only(tmp_path, K, policy):
    out, model = tmp_path / "run", saved_model(K, tmp_path / "start.keras")
    flags = ("--model", model, "--steps", 40, "--learning-rate", 0.01, "--eval-examples", 200)
    # This scale overflows float16, so that the first steps must be skipped without harm.
    results = train(out, *flags, "--precision", policy, "--loss-scale", 2**24)
    assert results["accuracy"]["tflite"]["top1"] > 0.5

    q = load_model(out / "model.keras")
    assert policy in policies_of(q)
    assert {weight.dtype.name for weight in q.get_weights()} == {"float32"}
    assert np.isfinite(weights_in(out / "model.keras")).all()
    tensors = Interpreter(str(out / "model.tflite")).get_tensor_details()
    assert {tensor["dtype"] for tensor in tensors} == {np.int8, np.int32}
    changed = ("--model", out / "model.keras", "--precision", "float32")
    assert "cannot change a quantized" in refusal("train", "--out", tmp_path / "other", *changed)


@slow_on_tf_keras
def test_resuming_keeps_the_loss_scale(tmp_path, K):
    model = saved_model(K, tmp_path / "start.keras")
    flags = ("--model", model, "--float-only", "--steps", 16, "--no-evaluate")
    flags += ("--precision", "mixed_float16", "--loss-scale", 2**24)
    train(tmp_path / "whole", *flags)
    train(tmp_path / "parts", *flags, "--max-steps", 8)
    train(tmp_path / "parts", "--resume", "--max-steps", 16)
    whole, parts = (weights_in(tmp_path / name / "model.keras") for name in ("whole", "parts"))
    np.testing.assert_array_equal(whole, parts)
    assert (whole != weights_in(model)).mean() > 0.5
