"""A layer that is kept in float is copied, whatever its constructor takes."""

from support import chain, decibels, file_predictions, images, noise, same, slow_on_tf_keras, state

import kqat


def test_a_skipped_layer_needs_no_kwargs(K, tmp_path):
    class Gain(K.layers.Layer):
        def __init__(self, start):
            super().__init__(name="odd")
            self.gain = self.add_weight(
                name="gain", shape=(), initializer=K.initializers.Constant(start)
            )

        def call(self, x):
            return x * self.gain

    model, x = chain(K, K.layers.Dense(3), Gain(2.0), K.layers.Dense(2), shape=(4,)), noise(16, 4)
    q = kqat.quantize_model(model, calibration_data=x, rules=[kqat.Rule("odd", skip=True)])
    assert decibels(model(x), file_predictions(q, x, tmp_path)) > 28


@slow_on_tf_keras
def test_a_skipped_layer_shares_nothing_that_its_constructor_takes_as_it_is(K):
    inner = K.layers.Dense(6)

    class Holder(K.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    model, x = chain(K, Holder(name="kept"), K.layers.Dense(6), shape=(6,)), images(16, (6,))
    q, before = kqat.quantize_model(model, rules=[kqat.Rule("kept", skip=True)]), state(model)
    q.compile("sgd", "mse")
    q.train_on_batch(x, x)
    assert same(before, state(model))
    assert not same(before[:2], state(q.get_layer("kept").layer))


def test_a_skipped_layer_gets_its_other_arguments_by_name(K, tmp_path):
    class Shift(K.layers.Layer):
        def call(self, x, by=0.0):
            return x + by

    inputs = K.Input((4,))
    hidden = Shift(name="odd")(K.layers.Dense(3)(inputs), by=2.0)
    model, x = K.Model(inputs, K.layers.Dense(2)(hidden)), noise(16, 4)
    q = kqat.quantize_model(model, calibration_data=x, rules=[kqat.Rule("odd", skip=True)])
    assert decibels(model(x), file_predictions(q, x, tmp_path)) > 28
