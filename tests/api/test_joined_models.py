"""Models that were quantized apart, and then joined."""

import numpy as np
import pytest
from support import (
    chain,
    decibels,
    disturbed,
    forks_workers,
    graph,
    images,
    operators,
    same,
    slow_on_tf_keras,
    state,
)

import kqat

pytestmark = [forks_workers, slow_on_tf_keras]

X = images(32, (6,))


@pytest.fixture
def parts(K):
    """A backbone and a head, in float and quantized. Their layers have the same names."""
    L = K.layers
    stem = [L.Dense(8, name="dense"), L.BatchNormalization(), L.ReLU()]
    floats = [chain(K, *stem, shape=(6,)), chain(K, L.Dense(3, name="dense"), shape=(8,))]
    data = [X, disturbed(floats[0])(X)]
    return *floats, *(
        kqat.quantize_model(m, calibration_data=x) for m, x in zip(floats, data, strict=True)
    )


def assert_exports(q, expected, x, path):
    kqat.export(q, path)
    report = kqat.verify(q, path, x)
    assert report.ok and kqat.inspect(path).integer_only, str(report)
    assert decibels(expected, kqat.TFLiteModel(path).predict(x)) > 25


@pytest.mark.parametrize("way", ["functional", "sequential"])
def test_joined_parts_train_save_and_export(K, parts, way, tmp_path):
    a, b, qa, qb = parts
    joined = graph(K, lambda x: qb(qa(x)), (6,)) if way == "functional" else K.Sequential([qa, qb])
    assert_exports(joined, b(a(X)), X, tmp_path / "q.tflite")
    assert decibels(b(a(X)), kqat.to_float(joined)(X)) > 80
    assert set(kqat.integer_weights(joined)) == {f"{a.name}/dense", f"{b.name}/dense"}

    kqat.optimize_rounding(joined, X)
    joined.compile(K.optimizers.Adam(0.02), "mse")
    losses = joined.fit(X, X[:, :3], epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert_exports(qa, qa(X), X, tmp_path / "a.tflite")
    joined.save(tmp_path / "q.keras")
    assert_exports(K.models.load_model(tmp_path / "q.keras"), joined(X), X, tmp_path / "q.tflite")
    kqat.export(joined, tmp_path / "q.pb")


def test_a_part_that_is_called_twice(K, parts, tmp_path):
    a, _, qa, _ = parts
    joined, x = graph(K, lambda x, y: [qa(x), qa(y)], (6,), (6,)), [X, X[::-1].copy()]
    before = state(qa)
    kqat.optimize_rounding(joined, x)
    assert same(before, state(qa))
    assert_exports(joined, [a(part) for part in x], x, tmp_path / "q.tflite")


def test_two_parts_on_one_input_need_one_grid(K, parts, tmp_path):
    a, _, qa, _ = parts
    other = chain(K, K.layers.Dense(2), shape=(6,))
    narrow = kqat.quantize_model(other, calibration_data=X / 2)
    joined = graph(K, lambda x: [qa(x), narrow(x)], (6,))
    with pytest.raises(kqat.KqatError, match=r"another grid.*float32.*kqat.calibrate"):
        kqat.export(joined, tmp_path / "q.tflite")
    kqat.export(joined, tmp_path / "q.tflite", io_dtype="float32")
    assert decibels(joined(X), kqat.TFLiteModel(tmp_path / "q.tflite").predict(X)) > 45
    kqat.calibrate(joined, X)
    assert_exports(joined, [a(X), other(X)], X, tmp_path / "q.tflite")
    assert "QUANTIZE" not in operators(tmp_path / "q.tflite")


@pytest.mark.parametrize("way", ["functional", "subclassed"])
def test_float_layers_around_parts_are_quantized_and_the_parts_kept(K, parts, way, tmp_path):
    _, _, qa, qb = parts
    middle = K.layers.Dense(8, "relu", name="middle")

    class Joined(K.Model):
        def __init__(self):
            super().__init__()
            self.first, self.middle, self.last = qa, middle, qb

        def call(self, x):
            return self.last(0.3 * self.middle(self.first(x)))

    joined = Joined() if way == "subclassed" else graph(K, lambda x: qb(0.3 * middle(qa(x))), (6,))
    with pytest.raises(kqat.KqatError, match=r"Quantize the rest with kqat.quantize_model"):
        kqat.export(joined, tmp_path / "q.tflite")
    with pytest.raises(kqat.KqatError, match=r"matches no layer.*still in float"):
        kqat.quantize_model(joined, calibration_data=X, rules=[kqat.Rule("dense", bits=(4, 8))])
    q = kqat.quantize_model(joined, calibration_data=X[:31])
    assert same(state(q.get_layer(qa.name).layer), state(qa))
    assert_exports(q, joined(X), X, tmp_path / "q.tflite")

    before = state(qa)
    q.compile("sgd", "mse")
    q.fit(X, X[:, :3], verbose=0)
    ours, theirs = (part.get_layer("dense") for part in (q.get_layer(qa.name).layer, qa))
    assert same(before, state(qa))
    assert not np.array_equal(ours.kernel.numpy(), theirs.kernel.numpy())
    assert not np.array_equal(ours.norm.moving_mean.numpy(), theirs.norm.moving_mean.numpy())
    q.save(tmp_path / "q.keras")
    assert_exports(K.models.load_model(tmp_path / "q.keras"), q(X), X, tmp_path / "q.tflite")
