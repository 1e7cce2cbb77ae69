"""keras-hub's tasks take what their `predict` takes, from the first call to the file."""

import hub_tasks
import keras
import numpy as np
import pytest
import tensorflow as tf
from hub_tasks import photos, sentences
from PIL import Image
from support import decibels, forks_workers, refused, slow, variation_kept
from training.launch import as_json, command

import kqat

pytestmark = [pytest.mark.hub, forks_workers]
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.parametrize(
    "resizing",
    [
        {"interpolation": "bicubic"},
        pytest.param({"crop_to_aspect_ratio": False, "antialias": True}, marks=slow),
        pytest.param({"crop_to_aspect_ratio": False, "pad_to_aspect_ratio": True}, marks=slow),
    ],
    ids=str,
)
def test_scaling_and_resizing_are_in_the_model_and_its_file(resizing, path):
    model, x = hub_tasks.image_classifier(**resizing), photos(seed=1)
    q, expected = kqat.quantize_model(model, calibration_data=photos(64)), model.predict(x)
    kqat.export(q, path)
    assert variation_kept(expected, q.predict(x)) > 20
    assert variation_kept(expected, kqat.TFLiteModel(path).predict(x)) > 20
    assert kqat.compare(model, q, x).ok and kqat.verify(q, path, x, reference=model).ok
    pupil = kqat.distill(q, model)
    pupil.compile("sgd")
    assert pupil.evaluate(x) < 0.01 * expected.var(0).mean()


def test_a_segmenter_goes_from_photos_through_fit_to_a_verified_file(path, tmp_path):
    model, x = hub_tasks.segmenter(), photos(8)
    y = np.int32(x.argmax(-1))[..., None]
    q = kqat.quantize_model(model, calibration_data=x)
    assert decibels(model.predict(x), q.predict(x)) > 20
    q.compile(keras.optimizers.Adam(1e-3), CROSS_ENTROPY)
    losses = q.fit(x, y, batch_size=8, epochs=6).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    kqat.export(q, path, input_shape=x.shape[1:])
    assert kqat.verify(q, path, x[:2]).ok
    assert kqat.TFLiteModel(path).predict(x).shape == (8, *hub_tasks.SIZE, 3)


def test_a_text_classifier_goes_from_text_through_fit_to_a_verified_file(path, tmp_path):
    model, texts = hub_tasks.text_classifier(), sentences()
    y = np.int32(["sea" in text for text in texts])
    q = kqat.quantize_model(model, calibration_data=texts, target="cpu")
    assert variation_kept(model.predict(texts), q.predict(texts)) > 20
    assert kqat.compare(model, q, tf.data.Dataset.from_tensor_slices((texts, y)).batch(8)).ok
    pupil = kqat.distill(q, model)
    pupil.compile("sgd")
    assert pupil.evaluate(tf.data.Dataset.from_tensors(texts)) < 1e-3

    q.compile(keras.optimizers.Adam(1e-2), CROSS_ENTROPY, metrics=["accuracy"])
    q.fit(texts, y, batch_size=32, epochs=29, verbose=0)
    logs = q.fit(texts, y, callbacks=[kqat.callbacks.TFLiteMetrics(texts, y)]).history
    assert logs["tflite_accuracy"] == [1.0]

    q.save(tmp_path / "q.keras")
    again = keras.models.load_model(tmp_path / "q.keras")
    np.testing.assert_allclose(again.predict(texts), q.predict(texts), atol=1e-5)
    kqat.export(again, path)
    assert kqat.verify(again, path, texts).ok
    assert np.array_equal(kqat.TFLiteModel(path).predict(model.preprocessor(texts)).argmax(1), y)
    assert "BertTokenizer" in str(kqat.inspect(path))


def test_the_command_takes_a_saved_task_and_its_lines_of_text(path, tmp_path):
    model, texts = hub_tasks.text_classifier(), sentences()
    model.save(tmp_path / "m.keras")
    (tmp_path / "x.txt").write_text("\r\n".join([*texts, "", ""]), "utf-16")
    flags = ("--out", path, "--target", "cpu", "--traceback")
    status, printed, errors = command("quantize", tmp_path / "m.keras", tmp_path / "x.txt", *flags)
    assert status == 0 and "32 examples" in printed, printed + errors
    found = kqat.TFLiteModel(path).predict(model.preprocessor(texts))
    assert variation_kept(model.predict(texts), found) > 20


def test_a_step_that_expects_preprocessed_images_is_refused():
    model = hub_tasks.image_classifier()
    model.train_step = lambda data: {}
    with refused("its own train_step.*preprocessor = None"):
        kqat.quantize_model(model, calibration_data=photos())


@slow
def test_the_commands_take_a_folder_of_photos_for_a_saved_classifier(path, tmp_path):
    model, x = hub_tasks.image_classifier(), np.uint8(photos(32))
    head = model.output_dense
    head.bias.assign_sub(model.predict(x).mean(0))  # so that it tells the photos apart
    model.save(source := tmp_path / "m.keras")
    for kind in range(5):
        (tmp_path / f"photos/{kind}").mkdir(parents=True)
    for index, (photo, kind) in enumerate(zip(x, model.predict(x).argmax(1), strict=True)):
        Image.fromarray(photo).save(tmp_path / f"photos/{kind}/{index}.png")
    assert as_json("quantize", source, tmp_path / "photos", "--out", path)["ok"]
    assert as_json("evaluate", source, "--dataset", tmp_path / "photos")["top1"] == 1
    assert as_json("evaluate", path, "--dataset", tmp_path / "photos")["top1"] > 0.9


@slow
def test_a_language_model_takes_text(path):
    models, letters = hub_tasks.hub().models, sorted(set("".join(hub_tasks.WORDS[5:])))
    vocabulary = {word: i for i, word in enumerate(["!", "<|endoftext|>", "Ġ", "is", *letters])}
    preprocessor = models.GPT2CausalLMPreprocessor(models.GPT2Tokenizer(vocabulary, ["i s"]), 24)
    backbone = models.GPT2Backbone(len(vocabulary), 1, 2, 32, 32, max_sequence_length=24)
    model, texts = models.GPT2CausalLM(backbone, preprocessor), sentences()
    q = kqat.auto_quantize(model, texts, target="cpu")
    assert kqat.compare(model, q, texts).kl_divergence < 1e-3
    q.compile(keras.optimizers.Adam(1e-2), CROSS_ENTROPY)
    losses = q.fit(texts, epochs=8).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    kqat.export(q, path, context=24)
    assert kqat.verify(q, path, texts[:2]).is_the_model
    with refused("Export it with context"):
        q.generate("red")
