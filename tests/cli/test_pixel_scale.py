"""The scale of the data comes from the model or from the user, and data that is off is refused."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import chain, noise
from training.launch import command, refusal, sample

import kqat
from kqat.cli.scale_check import check_scale
from kqat.training.pixel_scale import scale_of_float_model

PIXELS, LABELS = sample(80)
BYTES = np.float32(PIXELS)
SCALED = {
    "--white 1": BYTES / 255,
    "--white 255": BYTES,
    "--white 1 --mean 0.5 --std 0.5": BYTES / 127.5 - 1,
}


def digits_model(K, *stem):
    L = K.layers
    return chain(K, *stem, L.Conv2D(4, 5, 3), L.Flatten(), L.Dense(10), shape=(28, 28, 1))


def with_batch_norm(K, x, momentum=0.0, steps=1):
    norm = K.layers.BatchNormalization(momentum=momentum, name="bn")
    model = digits_model(K, K.layers.Conv2D(6, 3), norm)
    for _ in range(steps):
        model(x, training=True)
    return model


def with_normalization(K, x):
    norm = K.layers.Normalization(name="norm")
    norm.adapt(x)
    return chain(K, norm, K.layers.Flatten(), K.layers.Dense(2), shape=x.shape[1:])


def flags_for(model):
    inferred = scale_of_float_model(model, tf.constant(BYTES[40:]))
    return inferred and inferred.preprocessing.flags


@pytest.mark.parametrize("make", [with_batch_norm, with_normalization])
def test_statistics_settle_the_scale_and_oppose_any_other(K, make):
    for flags, x in SCALED.items():
        model = make(K, x[:40])
        assert flags_for(model) == flags
        check_scale(model, x[40:], True)
        for wrong in (SCALED[other] for other in ("--white 1", "--white 255") if other != flags):
            with pytest.raises(kqat.KqatError, match=f"not scaled.* Give {flags}\\. "):
                check_scale(model, wrong[40:], True)
    assert flags_for(make(K, BYTES[:40] / 16)) is None


def test_a_model_that_rescales_states_its_scale(K):
    L = K.layers
    assert flags_for(digits_model(K, L.RandomFlip(), L.Rescaling(1 / 127.5, -1))) == "--white 255"
    assert flags_for(digits_model(K, L.Rescaling(2, -1))) == "--white 1"
    assert flags_for(digits_model(K, L.BatchNormalization())) is None
    dividing = digits_model(K, L.Lambda(lambda x: x / 255))
    assert flags_for(dividing) == "--white 255"
    with pytest.raises(kqat.KqatError, match=r"rescales pixels in 0\.\.255, and gets 0\.\.1\."):
        check_scale(dividing, BYTES / 255, False)


def test_statistics_that_have_barely_left_their_start_raise_no_alarm():
    for x in (BYTES, BYTES / 255, BYTES / 10_000):
        check_scale(with_batch_norm(keras, x, 0.99, steps=4), x, True)


def test_a_table_is_refused_for_other_units_but_not_for_its_tails():
    x = noise(4000, 4) * np.float32([12, 20_000, 1, 1]) + np.float32([40, 60_000, 0, 0])
    x[:, 2] = np.exp(2.5 * x[:, 2])
    x[:, 3] = x[:, 3] > 3
    model = with_normalization(keras, x)
    for usual in (x, x[:30], x[x[:, 0] > 60], x[:1]):
        check_scale(model, usual, False)
    for factor in (1e-3, 100):
        with pytest.raises(kqat.KqatError, match=r"layer 'norm' .* column 1"):
            check_scale(model, x * np.float32([1, factor, 1, 1]), False)
    with pytest.raises(kqat.KqatError, match="not scaled"):
        check_scale(model, (x - x.mean(0)) / x.std(0), False)


@pytest.fixture
def folder(tmp_path):
    for index, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / "images" / str(label) / f"{index}.png")
    return tmp_path / "images"


def input_scale(*arguments):
    return json.loads(command("quantize", *arguments, "--json").out)["inspect"]["inputs"][0][
        "scale"
    ]


def test_the_commands_ask_unless_the_model_tells(folder, tmp_path):
    path, out = tmp_path / "m.keras", tmp_path / "m.tflite"
    digits_model(keras).save(path)
    assert "--white" in refusal("quantize", path, folder, "--out", out) and not out.exists()
    assert "--white" in refusal("evaluate", path, "--dataset", folder)
    assert input_scale(path, folder, "--out", out, "--white", 7) == pytest.approx(7 / 255, 0.05)
    assert "--white" in refusal("evaluate", out, "--dataset", folder)
    with_batch_norm(keras, BYTES).save(path)
    assert input_scale(path, folder, "--out", out) == pytest.approx(1, 0.05)
    for file in (path, out):
        assert "pixels in 0..255" in command("evaluate", file, "--dataset", folder).out


def test_an_array_of_bytes_is_refused_until_it_is_scaled(tmp_path):
    with_batch_norm(keras, BYTES / 255).save(tmp_path / "m.keras")
    np.savez(tmp_path / "x.npz", x_train=PIXELS[..., 0], y_train=LABELS)
    flags = (tmp_path / "m.keras", tmp_path / "x.npz", "--out", tmp_path / "m.tflite")
    assert "Give --white 1. " in refusal("quantize", *flags)
    assert input_scale(*flags, "--white", 1) == pytest.approx(1 / 255, 0.05)
    assert input_scale(*flags, "--trust-data") == pytest.approx(1, 0.05)
