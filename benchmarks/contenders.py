"""The networks and the tools that the speed and memory benchmarks compare."""

import os
import warnings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import kqat
from kqat.core.compat import tfmot

warnings.filterwarnings("ignore", "`shuffle=True`")
tf.get_logger().setLevel("ERROR")
CLASSES = 10
KERASES = {"keras": keras, "tf_keras": tf_keras}
SETTINGS = {  # input shape, batch size, steps a turn
    "MobileNetV2": ((96, 96, 3), 32, 3),
    "ResNet50": ((64, 64, 3), 16, 3),
    "LeNet5": ((32, 32, 1), 32, 200),
    "Transformer": ((64, 128), 32, 8),
}


def lenet5(K, shape):
    L = K.layers
    stem = [L.Conv2D(6, 5), L.BatchNormalization(), L.ReLU(), L.MaxPool2D()]
    middle = [L.Conv2D(16, 5, activation="relu"), L.MaxPool2D(), L.Flatten()]
    head = [L.Dense(120, activation="relu"), L.Dense(84, activation="relu"), L.Dense(CLASSES)]
    return K.Sequential([K.Input(shape), *stem, *middle, *head])


def transformer(K, shape):
    """An encoder of four blocks with four heads."""
    L, width = K.layers, shape[-1]
    x = inputs = K.Input(shape)
    for _ in range(4):
        x = L.LayerNormalization()(x + L.MultiHeadAttention(4, width // 4)(x, x))
        x = L.LayerNormalization()(x + L.Dense(width)(L.Dense(4 * width, activation="gelu")(x)))
    return K.Model(inputs, L.Dense(CLASSES)(L.GlobalAveragePooling1D()(x)))


def network(name, K, shape):
    if own := {"LeNet5": lenet5, "Transformer": transformer}.get(name):
        return own(K, shape)
    build = getattr(K.applications, name)
    return build(input_shape=shape, weights=None, classes=CLASSES, classifier_activation=None)


def convert(contender, model, x):
    """A contender is "float", "tfmot" or one of the schemes below, then "/" and its Keras."""
    tool = contender.split("/")[0]
    if tool == "float":
        return model
    if tool == "tfmot":
        return tfmot.quantization.keras.quantize_model(model)
    schemes = {
        "live": {},
        "dynamic": {"dynamic": True},
        "frozen": {"freeze_bn": 0},
        "switched": {"freeze_bn": 2},
        "still": {"freeze_bn": 0, "freeze_ranges": 0, "calibration_data": x[:2]},
        "stilled": {"freeze_bn": 2, "freeze_ranges": 2},
    }
    return kqat.quantize_model(model, **schemes[tool])


def keras_of(contender):
    return KERASES[contender.split("/")[1]]


def compiled(model, K):
    loss = K.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(K.optimizers.SGD(1e-4, momentum=0.9), loss)
    return model


def batch(shape, size):
    random = np.random.default_rng(0)
    return np.float32(random.uniform(-1, 1, (size, *shape))), random.integers(0, CLASSES, size)


def repeated(x, y, steps):
    return tf.data.Dataset.from_tensors((x, y)).repeat(steps)
