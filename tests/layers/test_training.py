"""Ranges, switches and `fit`."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike
from support import (
    calibrated,
    chain,
    classifier,
    compiled,
    decibels,
    images,
    labels,
    output_grid,
    same,
    state,
)
from tensorflow.python.framework import config as tf_config

import kqat


def train(q, steps=1, x=None):
    for _ in range(steps):
        y = q(images() if x is None else x, training=True)
    return y.numpy()


def is_on_grid(y, scale):
    return np.allclose(y / scale, np.round(y / scale), atol=1e-3)


def test_quantizing_changes_neither_the_model_nor_its_answers(K):
    model = classifier(K)
    before, x = state(model), images()
    assert decibels(model(x), kqat.quantize_model(model)(x)) > 38
    q = compiled(calibrated(model))
    assert type(q).__name__ == "Functional" and kqat.core.compat.keras_of(q) is K
    assert decibels(model(x), q(x)) > 30
    q.fit(x, labels(), verbose=0)
    assert same(before, state(model))


def test_evaluate_and_predict_change_no_state(K):
    q = compiled(calibrated(classifier(K), freeze_bn=5, quant_delay=(2, 2)))
    before = state(q)
    q.evaluate(images() * 9, labels(), verbose=0)
    q.predict(images() * 9, verbose=0)
    assert same(before, state(q))


def test_the_first_batch_sets_the_range_and_later_ones_average(K):
    q = kqat.quantize_model(chain(K, K.layers.ReLU(), shape=(2,)))
    train(q, x=np.float32([[0, 100]]))
    assert output_grid(q, "image_quantize")[2] == pytest.approx(100)
    train(q, x=np.float32([[0, 50]]))
    assert output_grid(q, "image_quantize")[2] == pytest.approx(75)


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_training_keeps_a_calibrated_range(K, method):
    q = kqat.quantize_model(classifier(K), freeze_bn=0, bits=(8, 4))
    statistics = state(q.get_layer("conv").norm)
    kqat.calibrate(q, images(), method, percentile=95)
    assert same(statistics, state(q.get_layer("conv").norm))
    before = output_grid(q, "conv")
    train(q, 20)
    np.testing.assert_allclose(output_grid(q, "conv"), before, rtol=0.03)


def test_no_range_is_spent_on_what_a_relu_will_discard(K):
    a, b = K.Input((1,), name="a"), K.Input((1,), name="b")
    x = [np.float32([[-500], [1], [3]]), np.float32([[2], [-1], [1]])]
    model = K.Model([a, b], K.layers.ReLU()(a + b))
    q = kqat.quantize_model(model, calibration_data=x)
    np.testing.assert_allclose(output_grid(q, "a_quantize")[1:], [-2, 3], atol=0.02)
    np.testing.assert_allclose(q(x), [[0], [0], [4]], atol=0.02)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_batch_breaks_no_range(K, bad):
    q = calibrated(classifier(K))
    x, before = images(), q(images())
    x[0, 0, 0, 0] = bad
    train(q, x=x)
    assert all(np.isfinite(values).all() for values in state(q))
    assert decibels(before, q(images())) > 20


def test_a_shared_grid_moves_once_a_step(K):
    a, b = K.Input((1,), name="a"), K.Input((1,), name="b")
    q = kqat.quantize_model(K.Model([a, b], K.layers.Concatenate(name="both")([a, b])))
    for low, high in ((-20, 40), (-40, 80)):
        train(q, x=[np.float32([[low]]), np.float32([[high]])])
    np.testing.assert_allclose(output_grid(q, "both")[1:], [-30, 60], rtol=1e-5)


def test_quant_delay_puts_off_rounding_in_training_only(K):
    model = classifier(K)
    q = calibrated(model, quant_delay=(2, 2), freeze_bn=0, freeze_ranges=0)
    scale = output_grid(q, "head")[0]
    assert is_on_grid(q(images()), scale)
    for _ in range(2):
        np.testing.assert_allclose(train(q), model(images()), atol=1e-5)
    np.testing.assert_allclose(train(q), q(images()), atol=1.01 * scale)
    assert is_on_grid(train(q), scale)


def test_bn_and_ranges_freeze_at_their_steps(K):
    q = compiled(calibrated(classifier(K), freeze_bn=2, freeze_ranges=3))
    history = []
    for step in range(5):
        history.append((q.get_layer("conv").norm.moving_mean.numpy(), output_grid(q, "head")))
        q.train_on_batch(images(seed=step) * 2, labels())
    moved = [
        [not same([a], [b]) for a, b in zip(*pair, strict=True)]
        for pair in itertools.pairwise(history)
    ]
    assert moved == [[True, True], [True, True], [False, True], [False, False]]
    assert decibels(q(images()), train(q)) > 45


def test_a_backbone_called_for_inference_stays_frozen(K):
    backbone, x = classifier(K), K.Input((8, 8, 3))
    backbone.trainable = False
    q = compiled(calibrated(K.Model(x, K.layers.Dense(5)(backbone(x, training=False)))))
    conv = q.get_layer("conv")
    before = [conv.kernel.numpy(), *state(conv.norm)]
    q.fit(images(), labels(), verbose=0)
    assert len(q.trainable_weights) == 2
    assert same(before, [conv.kernel.numpy(), *state(conv.norm)])


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("frozen", ["conv", "bn", "head", "all"])
def test_what_was_frozen_can_be_thawed(K, frozen, reloaded, tmp_path):
    model = classifier(K)
    (model if frozen == "all" else model.get_layer(frozen)).trainable = False
    q = calibrated(model, quant_delay=(1, 1))
    if reloaded:
        q.save(tmp_path / "q.keras")
        q = K.models.load_model(tmp_path / "q.keras")
    assert len(q.trainable_weights) == len(model.trainable_weights) < 6
    assert q.get_layer("head").trainable == model.get_layer("head").trainable
    for layer in [q] if frozen == "all" else q.layers:
        layer.trainable = True
    model.trainable = False
    model.trainable = True
    assert_learns_alike(model, q, images(), share=1e-3)


def test_losses_and_constraints_carry_over(K):
    class Penalty(K.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.exp(x)))
            return x

    dense = K.layers.Dense(
        5,
        name="dense",
        kernel_regularizer=K.regularizers.L2(0.5),
        activity_regularizer=K.regularizers.L1(0.3),
        kernel_constraint=K.constraints.NonNeg(),
    )
    model, x = compiled(chain(K, dense, Penalty(), shape=(4,))), images(shape=(4,))
    q = compiled(calibrated(model))
    expected = model.evaluate(x, labels(), verbose=0)
    assert q.evaluate(x, labels(), verbose=0) == pytest.approx(expected, rel=2e-3)
    q.fit(x, labels(), verbose=0)
    assert q.get_layer("dense").kernel.numpy().min() == 0


def test_the_standard_callbacks(K, tmp_path):
    C, x, y = K.callbacks, images(), labels()
    q = compiled(kqat.quantize_model(classifier(K)), "adam", metrics=["accuracy"])
    callbacks = [
        kqat.callbacks.TFLiteMetrics((x, y)),
        C.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
        C.EarlyStopping("tflite_loss", mode="max", patience=2, restore_best_weights=True),
        C.ReduceLROnPlateau("loss", mode="max", patience=1),
        C.BackupAndRestore(str(tmp_path / "backup")),
        C.CSVLogger(str(tmp_path / "log.csv")),
        C.TensorBoard(str(tmp_path / "board"), histogram_freq=1),
    ]
    logs = q.fit(x, y, validation_data=(x, y), epochs=9, callbacks=callbacks, verbose=0).history
    assert len(logs["loss"]) == 3 and logs["loss"][-1] < logs["loss"][0]
    np.testing.assert_allclose(logs["tflite_loss"], logs["val_loss"], atol=2e-3)
    assert "tflite_accuracy" in (tmp_path / "log.csv").read_text()
    assert same(state(q), state(K.models.load_model(tmp_path / "1.keras")))


def test_an_interrupted_fit_resumes_with_its_step_counters(K, tmp_path):
    class Interrupt(K.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise KeyboardInterrupt

    def fit(*callbacks):
        q = compiled(kqat.quantize_model(model, freeze_bn=3, quant_delay=(1, 3)))
        q.fit(images(), labels(), epochs=4, shuffle=False, callbacks=list(callbacks), verbose=0)
        return state(q)

    model, folder = classifier(K), str(tmp_path / "backup")
    with pytest.raises(KeyboardInterrupt):
        fit(K.callbacks.BackupAndRestore(folder), Interrupt())
    assert same(fit(K.callbacks.BackupAndRestore(folder)), fit())


def test_learned_ranges_reach_the_file_and_survive_weight_decay(K, tmp_path):
    q = calibrated(classifier(K), learned_ranges=True, bits=(4, 8))
    before = output_grid(q, "conv")[0]
    compiled(q, K.optimizers.Adam(0.02)).fit(images(), labels(), epochs=3, verbose=0)
    assert output_grid(q, "conv")[0] != before
    kqat.export(q, tmp_path / "q.tflite")
    assert kqat.verify(q, tmp_path / "q.tflite", images()).ok

    for variable in q.trainable_weights:
        if "stretch" in variable.name:
            assert np.any(variable.numpy())
            variable.assign(variable * 0)  # where weight decay leads in the end
    assert output_grid(q, "conv")[0] == before


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_inference_is_float32_under_mixed_precision(K, policy):
    plain = classifier(K)
    K.mixed_precision.set_global_policy(policy)
    mixed = classifier(K)
    mixed.set_weights(plain.get_weights())
    q = calibrated(mixed)
    assert q.dtype_policy.name == q.get_layer("conv").dtype_policy.name == policy
    np.testing.assert_array_equal(q(images()), calibrated(plain)(images()))
    assert np.isfinite(compiled(q).fit(images(), labels(), verbose=0).history["loss"]).all()


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_distillation_needs_no_labels(K, activation):
    teacher = chain(K, classifier(K), K.layers.Activation(activation))
    q, x, before = calibrated(teacher, freeze_bn=0), images(16), state(teacher)
    q.get_layer("head").kernel.assign(q.get_layer("head").kernel * 0.5)
    assert decibels(teacher(x), q(x)) < 12
    lesson = kqat.distill(q, teacher)
    lesson.compile(K.optimizers.Adam(3e-3))
    lesson.fit(x, epochs=60, verbose=0)
    assert decibels(teacher(x), q(x)) > 22
    assert same(before, state(teacher))


@pytest.mark.parametrize("temperature", [None, 2.0])
def test_what_distillation_minimizes(K, temperature):
    dense = K.layers.Dense(40, kernel_regularizer=K.regularizers.L2(1.0), name="dense")
    logits = chain(K, dense, K.layers.Rescaling(8.0), shape=(6,))
    teacher, x, y = chain(K, logits, K.layers.Softmax(), shape=(6,)), images(16, (6,)), labels()
    q = calibrated(teacher, freeze_ranges=0)
    shifts = np.float32(np.linspace(-0.1, 0, 40))
    q.get_layer("dense").bias.assign(shifts)
    t = temperature or 4.0
    theirs, ours = (tf.nn.softmax((logits(x) + s) / t).numpy() for s in (0, 8 * shifts))
    expected = t**2 * np.mean(np.sum(theirs * np.log(theirs / ours), -1))
    lesson = kqat.distill(q, teacher, temperature=temperature, weight=3.0)
    lesson.compile("sgd")
    assert lesson.evaluate(x, verbose=0) == pytest.approx(3 * expected, rel=0.1)

    for model in (lesson, q):
        model.compile("sgd", "sparse_categorical_crossentropy")
    with_labels = lesson.evaluate(x, y, verbose=0) - q.evaluate(x, y, verbose=0)
    assert with_labels == pytest.approx(3 * expected, rel=0.1)


def test_reestimated_statistics_are_those_of_the_data(K):
    model, x = classifier(K), images(100)
    q = calibrated(model)
    kqat.reestimate_bn(q, x)
    z, norm = model.get_layer("conv")(x).numpy(), q.get_layer("conv").norm
    np.testing.assert_allclose(norm.moving_mean.numpy(), z.mean((0, 1, 2)), atol=2e-3)
    np.testing.assert_allclose(norm.moving_variance.numpy(), z.var((0, 1, 2)), rtol=0.01)


@pytest.mark.parametrize("function", [tf.sqrt, tf.math.log], ids=["sqrt", "log"])
def test_a_value_that_rounds_onto_a_pole_poisons_nothing(function):
    q = kqat.quantize_model(chain(tf.keras, tf.keras.layers.Lambda(function), shape=(3,)))
    x = tf.constant([[1e-4, 0.5, 1.0]])
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = q(x, training=True)
        assert np.isfinite(y).all() and np.isfinite(tape.gradient(y, x)).all()


def test_fit_under_xla_and_with_deterministic_operators(K):
    def trained(jit):
        q = compiled(calibrated(model, freeze_bn=1), jit_compile=jit)
        q.fit(images(), labels(), epochs=2, shuffle=False, verbose=0)
        return q.predict(images(), verbose=0), output_grid(q, "head")[0]

    model = classifier(K)
    tf.config.experimental.enable_op_determinism()
    try:
        (plain, step), (compiled_whole, _) = trained(False), trained(True)
    finally:
        tf_config.disable_op_determinism()
    np.testing.assert_allclose(compiled_whole, plain, atol=1.1 * step)
    assert np.mean(np.abs(compiled_whole - plain) < step / 10) > 0.9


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
