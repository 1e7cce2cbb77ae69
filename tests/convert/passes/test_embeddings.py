"""An embedding table that is also the kernel of the model's head."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import accepts_loss, chain, variation_kept

import kqat

ROWS, WIDTH = 600, 128
IDS = np.random.default_rng(0).integers(0, ROWS, (16, 4), "int32")


def language_model():
    class Tied(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(ROWS, WIDTH)

        def call(self, ids):
            hidden = tf.tanh(8 * self.table(ids))
            return tf.einsum("btd,vd->btv", hidden, self.table.embeddings)

    return chain(keras, Tied(), shape=(4,), dtype="int32")


def assert_stored_once(model, q, bits, least_db, folder):
    for name, opened in (("q.tflite", kqat.TFLiteModel), ("q.onnx", kqat.ONNXModel)):
        path = folder / name
        kqat.export(q, path)
        assert path.stat().st_size < 1.5 * ROWS * WIDTH * bits / 8
        assert kqat.verify(q, path, IDS[:2]).ok
        assert variation_kept(model(IDS), opened(path).predict(IDS)) > least_db


@pytest.mark.parametrize(("bits", "least_db"), [((8, 8), 22), ((4, 16), 17)], ids=str)
def test_it_is_stored_once_after_training_and_saving(bits, least_db, tmp_path):
    keras.utils.set_random_seed(0)
    model = language_model()
    q = kqat.quantize_model(model, calibration_data=IDS, bits=bits)
    q.compile(keras.optimizers.Adam(1e-4), "mse")
    q.train_on_batch(IDS, model(IDS))
    q.save(tmp_path / "q.keras")
    loaded = keras.models.load_model(tmp_path / "q.keras")
    assert_stored_once(model, loaded, bits[0], least_db, tmp_path)


@accepts_loss
@pytest.mark.parametrize(
    ("options", "bits", "least_db"),
    [({}, 8, 22), ({"target": "cpu", "max_bytes": ROWS * WIDTH * 3 // 4}, 4, 17)],
    ids=["static", "dynamic in a size"],
)
def test_the_search_keeps_a_reversible_embedding_tied(options, bits, least_db, tmp_path):
    keras.utils.set_random_seed(0)
    ids, table = keras.Input((4,), dtype="int32"), keras.layers.ReversibleEmbedding(ROWS, WIDTH)
    model = keras.Model(ids, table(keras.layers.LayerNormalization()(table(ids)), reverse=True))
    assert_stored_once(model, kqat.auto_quantize(model, IDS, **options), bits, least_db, tmp_path)


def test_a_value_between_two_codes_gets_the_same_one_in_both(tmp_path):
    model = language_model()
    (table,), random = model.get_weights(), np.random.default_rng(0)
    multiples = random.integers(100, 255, (ROWS, 1))
    table = (random.integers(-126, 126, table.shape) + 0.5) * multiples
    table[:, :1], table[0, 0] = 126.9 * multiples, 127 * 255
    model.set_weights([table * 1e-6])
    q = kqat.quantize_model(model, calibration_data=IDS, bits=(8, 8))
    assert_stored_once(model, q, 8, 22, tmp_path)
