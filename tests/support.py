"""Small models, data and measures that many tests need."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kqat
from kqat.core import compat
from kqat.core.data import feeding
from kqat.formats.litert import flatbuffer
from kqat.layers.base import Mode
from kqat.layers.replay import Replay

IMAGE = (8, 8, 3)
VOCABULARY = 11
# For a test that asks for few bits or a tiny size, and is not about what that loses.
accepts_loss = pytest.mark.filterwarnings("ignore::kqat.AccuracyWarning")
# For a test that exports, and is not about how the process that tries out the file starts.
forks_workers = pytest.mark.usefixtures("forked_workers")
quick, slow = pytest.mark.quick, pytest.mark.slow


def mark_kerases(**marks):
    """A decorator that marks a test's variant for one Keras, as in `mark_kerases(keras=quick)`.

    The keywords are `keras` and `tf_keras`. The test or one of its fixtures must take `K`.
    """
    assert set(marks) <= {"keras", "tf_keras"}, marks
    variants = [
        pytest.param(module, id=module.__name__, marks=marks.get(module.__name__, ()))
        for module in compat.KERASES
    ]
    return pytest.mark.parametrize("K", variants, indirect=True)


slow_on_tf_keras = mark_kerases(tf_keras=slow)


def chain(K, *layers, shape=IMAGE, dtype=None):
    return K.Sequential([K.Input(shape, dtype=dtype, name="image"), *layers])


def graph(K, body, *shapes):
    inputs = [K.Input(shape) for shape in shapes or [IMAGE]]
    return K.Model(inputs if len(inputs) > 1 else inputs[0], body(*inputs))


def classifier(K):
    L = K.layers
    stem = [L.Conv2D(4, 3, name="conv"), L.BatchNormalization(name="bn"), L.ReLU(name="relu")]
    return disturbed(chain(K, *stem, L.Flatten(name="flat"), L.Dense(5, name="head")))


def disturbed(model, seed=0):
    """Move biases, gains and statistics off their neutral starts, which would hide mistakes."""
    random = np.random.default_rng(seed)
    for facts in compat.describe_weights(model):
        shape = tuple(facts.variable.shape)
        if facts.name in ("bias", "beta", "moving_mean", "alpha"):
            facts.variable.assign(np.float32(random.normal(0, 0.3, shape)))
        elif facts.name in ("gamma", "moving_variance"):
            facts.variable.assign(np.float32(random.uniform(0.5, 1.5, shape)))
    return model


def images(count=16, shape=IMAGE, seed=0):
    return np.float32(np.random.default_rng(seed).uniform(-1, 1, (count, *shape)))


def labels(count=16):
    return np.arange(count) % 5


def data_for(model, count=16):
    random = np.random.default_rng(0)

    def sample(x):
        shape = (count, *(size or 8 for size in x.shape[1:]))
        if tf.as_dtype(x.dtype).is_floating:
            return np.float32(random.uniform(-1, 1, shape))
        return random.integers(0, VOCABULARY, shape).astype(tf.as_dtype(x.dtype).name)

    return tf.nest.map_structure(sample, compat.graph_io(model).inputs)


def calibrated(model, **options):
    return kqat.quantize_model(model, calibration_data=data_for(model), **options)


def lossy(model, x):
    """Plain int8 of a model whose answers that loses."""
    with pytest.warns(kqat.AccuracyWarning):
        return kqat.quantize_model(model, calibration_data=x, bits=(8, 8))


def compiled(model, optimizer="sgd", **options):
    loss = compat.keras_of(model).losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **options)
    return model


def flat(outputs):
    return np.concatenate([np.float64(y).ravel() for y in tf.nest.flatten(outputs)])


def decibels(reference, other):
    reference, other = flat(reference), flat(other)
    return 10 * np.log10(
        (np.sum(reference**2) + 1e-10) / (np.sum((reference - other) ** 2) + 1e-20)
    )


def read(path):
    return flatbuffer.read(path)[0]


def operators(path):
    return [operator.kind for operator in read(path).main.operators]


def state(model):
    return [np.array(variable) for variable in model.get_weights()]


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def output_grid(q, name):
    """The scale, least and greatest value of a layer's output."""
    walk = Replay(q).sample_walk(Mode.DEPLOYED)
    return next(results[0].grid.numpy()[:3] for call, _, results in walk if call.name == name)


def shapes_of(model, data):
    arrays = feeding.in_order(data, feeding.model_ports(model)[0], "data")
    return [array.shape[1:] for array in arrays]


def noise(*shape):
    return np.float32(np.random.default_rng(len(shape)).normal(size=shape))


def variation_kept(reference, other):
    """In decibels: what varies between the examples, over the error."""
    reference, other = np.array(reference), np.array(other)
    return 10 * np.log10(reference.var(0).mean() / np.mean((reference - other) ** 2))


def as_layer(function, name=None):
    class Function(keras.layers.Layer):
        def call(self, *inputs):
            return function(*inputs)

    return Function(name=name)


def function_model(function, *examples):
    return graph(keras, as_layer(function), *(x.shape[1:] for x in examples))


def refused(message):
    return pytest.raises(kqat.KqatError, match=message)


def assert_verified(q, path, x=None, **options):
    """Export `q`, verify the file on `x` or on random data, and return the file's main graph."""
    kqat.export(q, path, **options)
    report = kqat.verify(q, path, data_for(q) if x is None else x)
    assert report.ok, str(report)
    return read(path).main


def file_predictions(q, x, folder, **options):
    kqat.export(q, folder / "q.tflite", **options)
    return kqat.TFLiteModel(folder / "q.tflite").predict(x)


def assert_file_keeps(model, x, least, folder, **options):
    q, path = kqat.quantize_model(model, calibration_data=x, **options), folder / "q.tflite"
    assert_verified(q, path, x, io_dtype="float32")
    assert variation_kept(model(x), kqat.TFLiteModel(path).predict(x)) > least
    return q


def sensor():
    """A model on features of very unlike scales, and its data."""
    keras.utils.set_random_seed(0)
    x, L = np.float32(noise(256, 3) * [2, 0.01, 900] + [15, 0.3, 98_000]), keras.layers
    norm = L.Normalization(mean=x.mean(0), variance=x.var(0), name="norm")
    return chain(keras, norm, L.Dense(8, "relu"), L.Dense(1, name="head"), shape=(3,)), x


def boxes_and_scores():
    """A model whose one output joins values in pixels and probabilities, and its data."""
    keras.utils.set_random_seed(0)
    L = keras.layers

    def body(x):
        boxes = L.Rescaling(500.0, name="boxes")(L.Dense(4, "sigmoid")(x))
        return L.Concatenate(name="both")([boxes, L.Dense(2, "sigmoid", name="scores")(x)])

    return graph(keras, body, (5,)), noise(64, 5)
