"""Judging, tuning and training a language model."""

import keras
import numpy as np
import pytest
from encoder_models import encoder, sentences
from language_models import FAMILIES, decoder, texts
from scipy.special import log_softmax
from support import accepts_loss, forks_workers, noise, refused, same, state
from training.launch import command

import kqat
from kqat.tuning import fine_tuning, rounding

pytestmark = forks_workers
BLOCKS = {"target": "cpu", "bits": (4, 8), "block_size": 32}


def test_compare_gives_the_divergence_and_both_perplexities_without_the_padding():
    model = decoder(mask_zero=True)
    q, x = kqat.quantize_model(model, **BLOCKS), texts(model, 6, 12)
    x[:3, 8:] = 0
    theirs, ours = (log_softmax(np.float64(m(x)), -1) for m in (model, q))
    result, is_text = kqat.compare(model, q, x), x > 0
    divergence = (np.exp(theirs) * (theirs - ours)).sum(-1)[is_text].mean()
    np.testing.assert_allclose(result.kl_divergence, divergence, rtol=1e-3)
    for found, scores in ((result.perplexity, ours), (result.float_perplexity, theirs)):
        right = np.take_along_axis(scores[:, :-1], x[:, 1:, None], -1)[is_text[:, 1:]]
        np.testing.assert_allclose(found, np.exp(-right.mean()), rtol=1e-4)
    assert result.top1_agreement == np.mean((ours.argmax(-1) == theirs.argmax(-1))[is_text])
    assert "a KL divergence of" in result.verdict and result.layers


def test_a_model_that_looks_ahead_has_no_perplexity():
    model = encoder(keras, tied=True)
    assert (
        kqat.compare(model, kqat.quantize_model(model, dynamic=True), sentences()).perplexity
        is None
    )


@accepts_loss
def test_max_bytes_bounds_the_file_with_its_cache(path):
    model = decoder()
    kqat.export(kqat.quantize_model(model, target="cpu"), path, context=100)
    limit = path.stat().st_size - 4000
    q = kqat.auto_quantize(model, texts(model, 32, 16), max_bytes=limit, context=100)
    kqat.export(q, path, context=100)
    assert limit - 4000 < path.stat().st_size <= limit


@accepts_loss
def test_training_lowers_the_divergence_and_resumes_where_it_was_interrupted(tmp_path, monkeypatch):
    model = decoder(length=16, blocks=1)
    x, unseen, steps, interrupted = texts(model, 512, 16), texts(model, 64, 16, seed=1), [], []
    options = {"steps": 60, "checkpoints": tmp_path / "run", **BLOCKS}
    stage = fine_tuning.Progress.stage

    def counting(self, items, title, total=None):
        for item in stage(self, items, title, total):
            if title.startswith("Training") and item == 30 and not interrupted:
                interrupted.append(item)
                raise KeyboardInterrupt
            steps.extend([item] if title.startswith("Training") else [])
            yield item

    whole = kqat.auto_quantize(model, x, steps=60, **BLOCKS)
    monkeypatch.setattr(fine_tuning.Progress, "stage", counting)
    with pytest.raises(KeyboardInterrupt):
        kqat.auto_quantize(model, x, **options)
    resumed = kqat.auto_quantize(model, x, **options)
    assert steps == list(range(1, 61)) and same(state(resumed), state(whole))
    rounded = kqat.auto_quantize(model, x, **BLOCKS)
    before, after = (kqat.compare(model, q, unseen).kl_divergence for q in (rounded, resumed))
    assert after < 0.9 * before
    with refused("Give steps"):
        kqat.auto_quantize(model, x, checkpoints=tmp_path)


@accepts_loss
def test_with_many_tokens_the_kernels_make_up_for_the_skip_connections_errors(monkeypatch):
    L, ids = keras.layers, keras.Input((16,), dtype="int32")
    x = L.Dense(32, use_bias=False)(L.Embedding(96, 32, "he_normal")(ids))
    x = x + L.Dropout(0.1)(L.Dense(32, use_bias=False, name="late")(L.Dense(128, "gelu")(x)))
    model = keras.Model(ids, L.Dense(96, kernel_initializer=keras.initializers.Orthogonal(5))(x))
    rules = [kqat.Rule(model.layers[2].name, bits=(4, 8))]
    x, unseen = texts(model, 512, 16), texts(model, 64, 16, seed=1)
    monkeypatch.setattr(fine_tuning.ScaledAdam, "apply", lambda *_: None)  # only rounding may help
    monkeypatch.setattr(rounding, "_MOST_TOKENS", 1024)

    def divergence(steps):
        q = kqat.auto_quantize(model, x, target="cpu", dynamic=True, rules=rules, steps=steps)
        return kqat.compare(model, q, unseen).kl_divergence

    assert divergence(steps=20) < 0.2 * divergence(steps=0)


@accepts_loss
def test_too_few_examples_for_optimized_rounding_are_named():
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(8)])
    with pytest.warns(UserWarning, match="Optimized rounding did not help on 6 examples"):
        kqat.auto_quantize(model, noise(6, 64), bits=(4, 8))


@pytest.mark.hub
@pytest.mark.parametrize("rank", [None, 4])
def test_fit_learns_a_text_with_or_without_adapters(rank, path):
    model = FAMILIES["llama"]()
    if rank:
        model.backbone.enable_lora(rank)
    q, x = kqat.quantize_model(model, **BLOCKS), texts(model, 8, 12)
    assert len(q.trainable_weights) == len(model.trainable_weights)
    q.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(True))
    losses = q.fit(x, np.roll(x["token_ids"], -1, 1), epochs=45, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    kqat.export(q, path, context=16)
    assert kqat.verify(q, path, x).is_the_model


def test_the_command(tmp_path):
    L, ids = keras.layers, keras.Input((None,), dtype="int32")
    x = L.Embedding(96, 32, "he_normal")(ids)
    model = keras.Model(
        ids, L.Dense(96)(x + L.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    )
    model.save(tmp_path / "m.keras")
    np.save(tmp_path / "x.npy", texts(model, 40, 20))
    files = (tmp_path / "m.keras", tmp_path / "x.npy", "--out", tmp_path / "m.tflite")
    status, printed, _ = command("quantize", *files, "--context", 16, "--traceback")
    assert status == 0 and printed.count("\nOK: ") == 2 and "KL divergence" in printed
    assert len(kqat.TFLiteModel(tmp_path / "m.tflite").generate([1, 2], 99)) == 16
