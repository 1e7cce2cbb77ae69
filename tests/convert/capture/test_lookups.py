"""`IntegerLookup` and `CategoryEncoding` give exactly the float layers' results."""

import numpy as np
import pytest
from support import chain, file_predictions, forks_workers, slow_on_tf_keras

import kqat

pytestmark = forks_workers


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_token": 0},
        {"num_oov_indices": 3},
        {"output_mode": "multi_hot"},
        {"output_mode": "count", "mask_token": 0},
    ],
    ids=str,
)
def test_a_lookup_gives_the_layer_s_indices(K, options, tmp_path):
    vocabulary = [900, -4, 7, 2**40, 3, 12]
    x = np.random.default_rng(0).choice([*vocabulary, 0, 5, -99, 2**41], (16, 5))
    model = chain(
        K, K.layers.IntegerLookup(vocabulary=vocabulary, **options), shape=(5,), dtype="int64"
    )
    q = kqat.quantize_model(model, calibration_data=x)
    assert np.array_equal(np.round(file_predictions(q, x, tmp_path)), model(x))


@pytest.mark.parametrize(
    ("mode", "width", "dtype"),
    [("one_hot", 1, "float32"), ("multi_hot", 3, "int32"), ("count", 3, "int64")],
)
@slow_on_tf_keras
def test_categories_are_encoded_exactly(K, mode, width, dtype, tmp_path):
    x = np.random.default_rng(0).integers(0, 300, (40, width)).astype(dtype)
    x[0] = 299
    model = chain(K, K.layers.CategoryEncoding(300, mode), shape=(width,), dtype=dtype)
    q, path = kqat.quantize_model(model, calibration_data=x), tmp_path / "q.tflite"
    kqat.export(q, path)
    assert kqat.inspect(path).integer_only
    for found in (q(x), kqat.TFLiteModel(path).predict(x)):
        np.testing.assert_allclose(found, model(x), atol=width / 255)
