"""Small models, trained at random on data that is hard for one 8-bit grid."""

from typing import NamedTuple

import keras
import numpy as np

L = keras.layers
FRAMES = 6


class Case(NamedTuple):
    model: keras.Model
    x: np.ndarray
    head: str
    traits: list[str]


def awkward_case(seed):
    """A trained model, its data, the kind of its output, and what makes the data awkward."""
    random = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    body = random.choice(["dense", "dense", "dense", "convolution", "recurrent"])
    head = random.choice(["regression", "regression", "events", "classes", "copy"])
    traits = [x for x in ("scales", "offsets", "tails", "rare", "padding") if random.random() < 0.4]
    traits = [x for x in traits if x != "padding" or body != "dense"]
    head = "regression" if head == "copy" and body != "dense" else head
    count, columns = int(random.choice([600, 2000, 4000])), int(random.integers(2, 7))
    shape = (count, columns) if body == "dense" else (count, FRAMES, columns)

    plain = random.normal(size=shape)
    if "tails" in traits:
        plain[..., 0] = random.lognormal(0, random.uniform(0.8, 1.5), shape[:-1])
    is_event = np.zeros(count, bool)
    if "rare" in traits or head == "events":
        is_event[random.choice(count, max(count // 400, 4), replace=False)] = True
        plain[is_event, ..., -1] += random.uniform(8, 25)
    scales = 10 ** random.uniform(-2, 4, columns) if "scales" in traits else np.ones(columns)
    offsets = random.uniform(-60, 60, columns) if "offsets" in traits else np.zeros(columns)
    x = np.float32((plain + offsets) * scales)
    mean, variance = (f(x.reshape(-1, columns), 0) for f in (np.mean, np.var))
    if "padding" in traits:
        is_real = np.arange(FRAMES) < random.integers(2, FRAMES + 1, (count, 1))
        x, plain = x * is_real[..., None], plain * is_real[..., None]

    inputs = h = keras.Input(shape[1:])
    if "padding" in traits and body == "recurrent":
        h = L.Masking()(h)
    if "scales" in traits or "offsets" in traits or random.random() < 0.3:
        is_learned = random.random() < 0.3 and h is inputs  # kqat refuses a masked BN
        learned = L.BatchNormalization(momentum=0.7, epsilon=1e-9)
        h = (learned if is_learned else L.Normalization(mean=mean, variance=variance))(h)
    h = _body(random, body, h)
    features = plain if body == "dense" else plain[:, :2].mean(1)
    mixed = features @ random.normal(size=(columns, int(random.integers(2, 5))))

    if head == "events":
        outputs = trained = L.Dense(1, "sigmoid")(h)
        y, loss = is_event, "binary_crossentropy"
    elif head == "classes":
        outputs = trained = L.Dense(mixed.shape[1], "softmax")(h)
        y, loss = mixed.argmax(1), "sparse_categorical_crossentropy"
    elif head == "copy":
        trained, y, loss = L.Dense(columns)(h), (x - mean) / variance**0.5, "mse"
        outputs = L.Normalization(mean=mean, variance=variance, invert=True)(trained)
    else:
        outputs = trained = L.Dense(mixed.shape[1])(h)
        y, loss = mixed + np.sin(mixed), "huber"
        if random.random() < 0.6:
            sizes = 10 ** random.uniform(-2, 3, mixed.shape[1])
            levels = sizes * random.choice([0, 5, 100], len(sizes))
            outputs = L.Normalization(mean=levels, variance=sizes**2, invert=True)(trained)
    learner = keras.Model(inputs, trained)
    learner.compile(keras.optimizers.Adam(0.02), loss, jit_compile=False)
    learner.fit(x, np.float32(y), batch_size=count // 4, epochs=25, verbose=0)
    return Case(keras.Model(inputs, outputs), x, head, [body, *traits])


def _body(random, kind, h):
    def activation():
        return str(random.choice(["relu", "relu", "tanh", "gelu"]))

    if kind == "recurrent":
        return (L.GRU if random.random() < 0.5 else L.LSTM)(8)(h)
    if kind == "convolution":
        h = L.Conv1D(8, 3, activation=activation())(h)
        h = (L.Flatten if random.random() < 0.5 else L.GlobalAveragePooling1D)()(h)
    for _ in range(random.integers(1, 3)):
        h = L.Dense(int(random.choice([8, 16, 32])), activation())(h)
    return h
