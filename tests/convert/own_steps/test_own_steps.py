"""A model's own `train_step`, `test_step` and `compute_loss` keep working."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import chain, decibels, images, same, state

import kqat
from kqat.layers.replay import Replay

X = images(64, (6,))


def apply(model, tape, loss):
    weights = model.trainable_weights
    model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def history(model, K, *data, **options):
    model.compile(K.optimizers.SGD(0.05), **options)
    logs = model.fit(*data, epochs=4, shuffle=False, validation_split=0.5, verbose=0).history
    return {name: values[-1] for name, values in logs.items()}


def assert_trains_alike(model, q, K, *data, **options):
    before = state(model)
    actual = history(q, K, *data, **options)
    assert same(before, state(model))
    assert actual == pytest.approx(history(model, K, *data, **options), rel=0.03)


def autoencoder_class(K):
    class Autoencoder(K.Model):
        """Its steps call its two halves, and keep a metric of their own."""

        def __init__(self, pull=0.1, **kwargs):
            super().__init__(**kwargs)
            self.encoder = chain(
                K, K.layers.Dense(8, "tanh", name="hidden"), K.layers.Dense(3), shape=(6,)
            )
            self.decoder = K.layers.Dense(6, name="decoder")
            self.pull, self.tracker = pull, K.metrics.Mean(name="total")

        def call(self, x):
            return self.decoder(self.encoder(x))

        def objective(self, x, training):
            code = self.encoder(x, training=training)
            error = self.decoder(code, training=training) - x
            loss = tf.reduce_mean(error**2) + self.pull * tf.reduce_mean(code**2)
            self.tracker.update_state(loss)
            return loss

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = self.objective(x, True)
            apply(self, tape, loss)
            return {"total": self.tracker.result()}

        def test_step(self, x):
            self.objective(x, False)
            return {"total": self.tracker.result()}

    return Autoencoder


def test_steps_that_call_the_model_s_parts(K, tmp_path):
    model = autoencoder_class(K)(pull=0.7)
    q = kqat.quantize_model(model, calibration_data=X, rules=[kqat.Rule("hidden", bits=(7, 8))])
    assert isinstance(q, type(model)) and "int7" in kqat.summary(q.encoder)
    assert_trains_alike(model, q, K, X)
    for ours, theirs in ((q, model), (q.encoder, model.encoder)):
        kqat.export(ours, tmp_path / "q.tflite")
        assert kqat.verify(ours, tmp_path / "q.tflite", X).ok
        assert decibels(theirs(X), kqat.TFLiteModel(tmp_path / "q.tflite").predict(X)) > 22


def test_a_saved_model_has_its_steps_where_its_class_is_known(K, tmp_path):
    cls, path = autoencoder_class(K), tmp_path / "q.keras"
    q = kqat.quantize_model(cls(pull=0.7), calibration_data=X)
    history(q, K, X)
    q.save(path)
    with pytest.warns(UserWarning, match="'Autoencoder' is not registered"):
        plain = K.models.load_model(path)
    np.testing.assert_array_equal(plain(X), q(X))
    with pytest.raises(kqat.KqatError, match="load_weights"):
        history(plain, K, X)
    loaded = K.models.load_model(path, {"Autoencoder": cls})
    blank = kqat.quantize_model(cls(pull=0.7), input_shape=(6,))
    blank.load_weights(path)
    expected = history(q, K, X)
    assert history(loaded, K, X) == expected and history(blank, K, X) == expected


@pytest.mark.parametrize("kind", ["functional", "sequential"])
def test_compute_loss_with_super_weights_and_helpers(K, kind):
    class Weighted(K.Model if kind == "functional" else K.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            loss = super().compute_loss(x, y, y_pred, sample_weight)
            extra = tf.reduce_mean(self.critic(y_pred) ** 2) + tf.reduce_sum(self.first.kernel**2)
            return loss + tf.exp(self.log_weight) * extra

    x, first, last = K.Input((6,)), K.layers.Dense(8, "relu"), K.layers.Dense(6)
    model = Weighted(x, last(first(x))) if kind == "functional" else Weighted([x, first, last])
    if kind == "sequential" and kqat.core.compat.is_keras3(K):
        model._tracker.unlock()
    model.first, model.log_weight = (
        first,
        model.add_weight(name="log_weight", shape=(), initializer="zeros"),
    )
    vars(model)["critic"] = chain(K, K.layers.Dense(1), shape=(6,))
    model.critic.trainable = False
    q = kqat.quantize_model(model, calibration_data=X)
    assert q.first.kernel is q.get_layer(first.name).kernel and q.critic is not model.critic
    assert_trains_alike(model, q, K, X, X, loss="mse")
    assert float(q.log_weight.numpy()) == pytest.approx(float(model.log_weight.numpy()), rel=0.02)
    assert decibels(model.first(X), q.first(X)) > 25


def test_a_step_that_was_bound_to_one_model(K):
    model = chain(K, K.layers.Dense(2), shape=(6,))
    model.test_step = types.MethodType(lambda self, x: {"mean": tf.reduce_mean(self(x))}, model)
    q = kqat.quantize_model(model, calibration_data=X)
    q.get_layer(model.layers[0].name).bias.assign([0.3, 0.3])
    q.compile()
    expected = pytest.approx(np.mean(q(X)), abs=1e-6)
    assert q.evaluate(X, batch_size=64, verbose=0, return_dict=True)["mean"] == expected


def test_a_model_that_only_trains_others_is_told_what_to_do(K):
    class Trainer(K.Model):
        def train_step(self, x):
            return {}

    with pytest.raises(kqat.KqatError, match=r"has no call\(\).*Quantize each"):
        kqat.quantize_model(Trainer(), input_shape=(6,))


def test_a_called_layer_with_a_tied_weight_is_not_taken_apart(K):
    class Counting(K.metrics.Mean):
        def __init__(self, unsaved):
            super().__init__(name="count")

    class Tied(K.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.count = K.layers.Dense(3), Counting(1)

        def call(self, x):
            return tf.matmul(self.encoder(x), self.encoder.kernel, transpose_b=True)

        def train_step(self, x):
            return {"count": self.count(self.encoder(x))}

    model = Tied()
    q = kqat.quantize_model(model, calibration_data=X)
    assert len(q.trainable_weights) == 2 and decibels(model(X), q(X)) > 30
    assert float(q.train_step(X)["count"]) == pytest.approx(np.mean(model.encoder(X)), abs=2e-3)
    assert model.count.result() == 0


def through_a_function(model, x):
    return getattr(model, "de" + "coder")(model.encode(x), training=True)


def over_the_layers(model, x):
    for layer in model.layers[:2]:
        x = layer(x, **{"training": True})
    return x


def tree_of_attributes(model):
    values = [model.count, *model.variables, *model.own_optimizer.variables]
    return [np.array(x) for x in values] + [model.log[:], model.options.steps]


@pytest.mark.parametrize(
    ("K", "way"),
    [(keras, through_a_function), (keras, over_the_layers), (tf_keras, through_a_function)],
    indirect=["K"],
    ids=lambda value: value.__name__,
)
def test_a_step_may_call_its_layers_in_any_way(K, way):
    """The range of the sum is in no layer that the step calls, and has to follow all the same."""

    class Residual(K.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = K.layers.Dense(8), K.layers.Dense(6)
            self.encode, self.noise = lambda x: self.encoder(x), K.layers.GaussianNoise(1e-3)
            self.own_optimizer, self.count = K.optimizers.Adam(0.02), tf.Variable(0, False)
            self.log, self.options = [], types.SimpleNamespace(steps=0)

        def call(self, x):
            return self.decoder(self.encoder(x)) + x

        def compile(self, distance):
            super().compile()
            self.distance = distance

        def train_step(self, data):
            x, y = data
            self.count.assign_add(1)
            self.log.append(1)
            self.options.steps += 1
            with tf.GradientTape() as tape:
                loss = self.distance(y, way(self, self.noise(x, training=True)) + x)
            weights = self.trainable_weights
            gradients = tape.gradient(loss, weights)
            self.own_optimizer.apply_gradients(zip(gradients, weights, strict=True))
            return {"error": loss}

    model = Residual()
    model(X)
    before = tree_of_attributes(model)
    q = kqat.quantize_model(model, input_shape=(6,))
    assert kqat.is_quantized(q.encoder) and q.encoder.units == 8
    q.compile(K.losses.MeanSquaredError())
    q.fit(np.tile(X, (10, 1)), np.tile(4 * X, (10, 1)), epochs=15, verbose=0)
    Replay(q).check_deployable()
    assert decibels(4 * X, q(X)) > 25 and q.count.numpy() == 300
    assert same(before, tree_of_attributes(model))


def test_a_layer_that_cannot_stand_alone_runs_on_the_quantized_weights(K):
    """Its loss, its mask and its rounded kernel all count."""

    class Tagger(K.Model):
        def __init__(self):
            super().__init__()
            self.table = K.layers.Embedding(5, 4, "glorot_normal", mask_zero=True)
            self.head = K.layers.Dense(2, activity_regularizer="l2", name="head")

        def call(self, ids):
            return self.head(self.table(ids))

        def test_step(self, data):
            ids, y = data
            return {"total": self.compute_loss(ids, y, self.head(self.table(ids)))}

    ids, model = np.int32(np.arange(24).reshape(4, 6) % 5), Tagger()
    y = np.float32(ids == 0)[..., None].repeat(2, -1)
    q = kqat.quantize_model(model, calibration_data=ids, rules=[kqat.Rule("head", bits=(3, 8))])
    codes = next(x for x in kqat.integer_weights(q).values() if x.bits == 3)
    model.head.kernel.assign(codes.kernel * codes.scale)
    found = []
    for network in (model, q):
        network.compile("sgd", "mse")
        found.append(float(network.test_step((tf.constant(ids), tf.constant(y)))["total"]))
    assert found[1] == pytest.approx(found[0], rel=0.02)


ELSEWHERE = {}


@pytest.mark.parametrize("place", ["closure", "global"])
def test_a_step_never_trains_a_float_layer_that_it_holds_itself(K, place):
    norm = ELSEWHERE["norm"] = K.layers.BatchNormalization(momentum=0.0)
    model = chain(K, norm, K.layers.Dense(2), shape=(6,))
    steps = {
        "closure": lambda x: {"mean": tf.reduce_mean(norm(x, training=True))},
        "global": lambda x: {"mean": tf.reduce_mean(ELSEWHERE["norm"](x, training=True))},
    }
    model.train_step, before = steps[place], state(model)
    q = kqat.quantize_model(model, calibration_data=X)
    q.compile()
    if place == "global":
        with pytest.raises(kqat.KqatError, match="through `self`"):
            q.fit(X + 3, batch_size=64, verbose=0)
    else:
        q.fit(X + 3, batch_size=64, verbose=0)
        mean = next(x for x in q.weights if "moving_mean" in x.name)
        assert mean.numpy().min() > 0.9  # the batch is clipped to the calibrated range
    assert same(before, state(model))


def test_a_step_calls_layers_whose_weights_were_rescaled_to_keep_the_answers():
    class Stepwise(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.Dense(6, "relu"), keras.layers.Dense(2)

        def call(self, x):
            return self.second(self.first(x))

        def predict_step(self, x):
            hidden = self.first(x)
            return hidden, self.second(hidden)

    keras.utils.set_random_seed(0)
    model, scales = Stepwise(), np.float32(10.0 ** np.arange(6))
    model(X)
    model.first.kernel.assign(model.first.kernel * scales)
    model.second.kernel.assign(model.second.kernel / scales[:, None])
    q = kqat.quantize_model(model, calibration_data=X)
    assert "equalized" in kqat.summary(q) and decibels(model(X), q(X)) > 20
    (hidden, y), expected = q.predict(X, verbose=0), model.predict(X, verbose=0)
    assert decibels(expected[0] / scales, hidden / scales) > 30 and decibels(q(X), y) > 35
