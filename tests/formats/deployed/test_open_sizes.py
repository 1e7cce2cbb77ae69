"""One file is right at every image size or sequence length, or is refused."""

import keras
import language_models
import pytest
import tensorflow as tf
from support import as_layer, chain, decibels, disturbed, forks_workers, graph, noise, refused, slow

import kqat

pytestmark = forks_workers
L = keras.layers
IMAGES, SEQUENCES = (None, None, 3), (None, 4)


def u_net(x):
    down = L.MaxPool2D()(near := L.Conv2D(4, 3, padding="same", activation="relu")(x))
    return L.Conv2D(2, 1)(L.Concatenate()([near, L.Conv2DTranspose(4, 2, 2)(down)]))


def strided(x):
    x = L.ReLU()(L.BatchNormalization()(L.Conv2D(4, 3, 2, "same")(x)))
    x = L.DepthwiseConv2D(3, padding="same", dilation_rate=2)(L.ZeroPadding2D(1)(x))
    gate = L.Dense(4, "sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(x))
    return L.Dense(3)(L.GlobalMaxPooling2D()(x * gate))


def enlarged(x):
    x = L.UpSampling2D(interpolation="bilinear")(L.Conv2D(8, 3)(L.Cropping2D(1)(x)))
    return as_layer(lambda y: tf.nn.depth_to_space(y, 2))(x)


def attention(x, **options):
    x = x + L.MultiHeadAttention(2, 4)(x, x, **options)
    return L.Dense(3)(L.LayerNormalization()(x))


MODELS = {
    "u-net": (IMAGES, u_net),
    "strided": (IMAGES, strided),
    "enlarged": (IMAGES, enlarged),
    "resized": (IMAGES, lambda x: L.Dense(3)(L.Flatten()(L.Conv2D(2, 3)(L.Resizing(6, 6)(x))))),
    "causal": (SEQUENCES, lambda x: L.Dense(2)(L.Conv1D(4, 3, 1, "causal", dilation_rate=2)(x))),
    "pooled": (SEQUENCES, lambda x: L.GlobalAveragePooling1D()(L.MaxPool1D()(L.Conv1D(4, 3)(x)))),
    "attention": (SEQUENCES, attention),
    "causal attention": (SEQUENCES, lambda x: attention(x, use_causal_mask=True)),
    "lstm": (SEQUENCES, lambda x: L.Dense(2)(L.LSTM(4, return_sequences=True)(x))),
    "gru": (SEQUENCES, lambda x: L.Dense(2)(L.Bidirectional(L.GRU(3))(x))),
}
USUAL = ("u-net", "strided", "causal attention", "lstm")
READERS = {".tflite": kqat.TFLiteModel, ".onnx": kqat.ONNXModel}


def sized(shape, count, *sizes):
    return noise(count, *sizes[: shape.count(None)], shape[-1])


@pytest.mark.parametrize("target", [None, pytest.param("cpu", marks=slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in USUAL else slow) for x in MODELS]
)
def test_one_file_takes_every_size(name, target, tmp_path):
    shape, body = MODELS[name]
    model = disturbed(graph(keras, body, shape))
    q = kqat.quantize_model(model, calibration_data=sized(shape, 64, 12, 12), target=target)
    odd = 0 if name == "u-net" else 1
    batches = [sized(shape, 2, 8 + odd, 14), sized(shape, 1, 20, 10 + odd)]
    for suffix, reader in READERS.items():
        kqat.export(q, path := tmp_path / f"q{suffix}", input_shape=shape)
        file = reader(path)
        for x in batches:
            assert decibels(model(x), file.predict(x)) > 20
        assert (report := kqat.verify(q, path, iter(batches))).is_the_model, str(report)


def test_the_batch_may_be_open_too(path):
    model = disturbed(graph(keras, strided, IMAGES))
    q = kqat.quantize_model(model, calibration_data=noise(32, 12, 12, 3))
    kqat.export(q, path, input_shape=IMAGES, batch_size=None)
    assert decibels(model(x := noise(5, 7, 16, 3)), kqat.TFLiteModel(path).predict(x)) > 20


@pytest.mark.parametrize("suffix", READERS)
def test_a_table_of_positions_is_read_for_any_length(suffix, tmp_path):
    model, path = language_models.decoder(blocks=1), tmp_path / f"q{suffix}"
    q = kqat.quantize_model(model, calibration_data=language_models.texts(model), target="cpu")
    kqat.export(q, path, input_shape=(None,))
    for length in (1, 33, language_models.POSITIONS):
        ids = language_models.texts(model, 1, length)
        assert decibels(model(ids), READERS[suffix](path).predict(ids)) > 30


def test_a_size_must_be_asked_for_and_a_target_must_resize(path):
    model = chain(keras, L.Conv2D(2, 3), shape=IMAGES)
    q = kqat.quantize_model(model, calibration_data=noise(8, 6, 6, 3))
    with refused("Pass input_shape"):
        kqat.export(q, path)
    with refused("needs static shapes"):
        kqat.export(q, path, input_shape=IMAGES, target="micro")
    assert not path.exists()


@pytest.mark.parametrize("suffix", READERS)
def test_a_range_that_follows_the_size_is_refused(suffix, tmp_path):
    by_length = as_layer(lambda x: x / tf.cast(tf.shape(x)[1], "float32"), "shared_out")
    model = chain(keras, by_length, L.Dense(2), shape=SEQUENCES)
    q = kqat.quantize_model(model, calibration_data=noise(8, 6, 4))
    with refused("'shared_out.*input_shape"):
        kqat.export(q, tmp_path / f"q{suffix}", input_shape=SEQUENCES)
