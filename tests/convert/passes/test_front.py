"""Models for tables: no category or threshold is rounded, and the model may fill in NaN."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    as_layer,
    assert_verified,
    chain,
    forks_workers,
    noise,
    read,
    refused,
    slow_on_tf_keras,
    variation_kept,
)

import kqat

pytestmark = forks_workers
L = keras.layers
LIMITS = np.float32([-3.5, 0.1, 0.1001, 70_000])


def assert_keeps(model, x, path, least=25):
    q = kqat.quantize_model(model, calibration_data=x)
    assert_verified(q, path, x)
    expected = model.predict(x, verbose=0)
    assert variation_kept(expected, kqat.TFLiteModel(path).predict(x)) > least
    return q


def table(K, rows):
    return [K.layers.Embedding(rows, 4, "he_normal"), K.layers.Flatten()]


def test_values_beside_a_boundary_fall_into_their_own_buckets(K, path, tmp_path):
    x = np.stack([np.nextafter(LIMITS, -np.inf), LIMITS, np.nextafter(LIMITS, np.inf)], 1)
    model = chain(K, K.layers.Discretization(LIMITS.tolist()), shape=(3,))
    q = kqat.quantize_model(model, calibration_data=x)
    expected = np.searchsorted(LIMITS, x, "right")
    q.save(tmp_path / "q.keras")
    assert np.array_equal(K.models.load_model(tmp_path / "q.keras")(x), expected)
    for file, reader in ((path, kqat.TFLiteModel), (tmp_path / "q.onnx", kqat.ONNXModel)):
        kqat.export(q, file)
        assert np.array_equal(reader(file).predict(x), expected)


@slow_on_tf_keras
def test_buckets_of_integers_need_no_floats(K, path):
    x = np.int32(np.arange(-20, 20).reshape(-1, 2) * 50)
    buckets = K.layers.Discretization([-500.0, 0.0, 49.5, 900.0])
    assert_keeps(chain(K, buckets, *table(K, 5), shape=(2,), dtype="int32"), x, path)
    assert kqat.inspect(path).integer_only


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: tf.where(tf.math.is_nan(x), np.float32([0.5, -1, 2]), x),
        lambda x: tf.concat([keras.ops.nan_to_num(x), tf.cast(tf.not_equal(x, x), x.dtype)], -1),
    ],
)
def test_missing_values_are_filled_in(fill, path):
    x = np.where(np.arange(192).reshape(-1, 3) % 7 == 0, np.nan, noise(64, 3))
    q = assert_keeps(chain(keras, as_layer(fill), L.Dense(4), shape=(3,)), x, path)
    q.compile("sgd", "mse")
    assert np.isfinite(q.fit(x, noise(64, 4), verbose=0).history["loss"]).all()


def test_a_missing_value_that_nothing_fills_is_refused():
    x = noise(16, 3)
    x[3, 1] = np.nan
    with refused("NaN or infinite values.*Remove them"):
        kqat.quantize_model(chain(keras, L.Dense(2), shape=(3,)), calibration_data=x)


def test_an_id_may_be_computed_from_a_column_of_floats(path):
    x, row = np.float32(np.c_[np.arange(128) * 37.5, noise(128, 2)]), keras.Input((3,))
    hour = as_layer(lambda t: tf.cast(t[:, 0] / 60, "int32") % 24)(row)
    joined = L.Concatenate()([L.Embedding(24, 4, "he_normal")(hour), row[:, 1:]])
    assert_keeps(keras.Model(row, L.Dense(3)(joined)), x, path)
    assert ("int8", (24, 4)) in {(x.dtype, x.shape) for x in read(path).main.tensors()}


def test_a_feature_space(K, path):
    random = np.random.default_rng(0)
    columns = {"shop": random.choice([4, 81, 1700], 96), "hour": np.float32(random.random(96) * 24)}
    columns["price"] = 9e3 + 4e3 * noise(96)
    kinds = {
        "shop": "integer_categorical",
        "hour": "float_discretized",
        "price": "float_normalized",
    }
    space = K.utils.FeatureSpace(kinds, num_discretization_bins=5)
    space.adapt(tf.data.Dataset.from_tensors(columns))
    model = K.Model(space.get_inputs(), K.layers.Dense(3)(space.get_encoded_features()))
    columns["shop"][:5] = 82  # not in the vocabulary
    assert_keeps(model, {name: values[:, None] for name, values in columns.items()}, path)


@pytest.mark.parametrize("kind", ["strings", "hashes"])
def test_the_split_that_the_error_gives_works(K, kind, path):
    is_text, amount = kind == "strings", K.Input((1,), name="amount")
    key = K.Input((1,), dtype="string" if is_text else "int64", name="key")
    words = K.layers.StringLookup(vocabulary=["a", "b"], name="coded")
    coded = (words if is_text else K.layers.Hashing(3, name="coded"))(key)
    rows = K.layers.Flatten()(K.layers.Embedding(3, 4, "he_normal")(coded))
    model = K.Model([key, amount], K.layers.Dense(2)(K.layers.Concatenate()([rows, amount])))
    keys = tf.constant([["a"], ["b"], ["c"], ["a"]] * 8) if is_text else np.arange(32)[:, None]
    data = [keys, noise(32, 1)]
    with refused("'coded'") as raised:
        kqat.quantize_model(model, calibration_data=None if is_text else data)
    names = {"model": model, "data": data, "kqat": kqat, K.__name__: K}
    lines = str(raised.value).splitlines()
    exec("\n".join(line.strip() for line in lines if line.startswith("    ")), names)
    found = names["q"].predict(names["front"].predict(data))
    assert variation_kept(model.predict(data), found) > 25
