"""Random graphs of supported layers export integer-only, pass `verify`, and learn as in float.

For a longer search: KQAT_GRAPHS=300 pytest tests/test_random_graphs.py
"""

import os
import random

import numpy as np
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from learning import assert_learns_alike, is_random, ranged_by
from support import data_for, decibels, disturbed, read

import kqat
from kqat import compat

GRAPHS = int(os.environ.get("KQAT_GRAPHS", 10))
ACTIVATIONS = [None, "relu", "swish", "gelu", "tanh", "sigmoid", "elu", "hard_sigmoid", "softplus"]
SCHEMES = [
    {},
    {"freeze_bn": 0},
    {"per_channel": (False, False)},
    {"bn_fold": False},
    {"bits": (4, 8)},
    {"bits": (8, 16)},
    {"symmetric": (True, True)},
    {"learned_ranges": True},
]


def one_layer(K, pick, x):
    L, (_, height, width, channels) = K.layers, x.shape
    size, stride, filters = pick([1, 2, 3]), pick([1, 1, 2]), pick([1, 3, 4, 8])
    window = {"padding": "same" if min(height, width) < 5 else pick(["same", "valid"])}
    window |= pick([{"strides": stride}, {"dilation_rate": 2}])
    kernel = {"use_bias": pick([True, False]), "activation": pick([None, pick(ACTIVATIONS)])}
    makers = [
        lambda: L.Conv2D(filters, size, **window, **kernel),
        lambda: L.Conv2D(4, size, groups=2 - channels % 2, **window, **kernel),
        lambda: L.DepthwiseConv2D(size, depth_multiplier=pick([1, 2]), **window, **kernel),
        lambda: L.SeparableConv2D(filters, size, **window, **kernel),
        lambda: L.Conv2DTranspose(filters, size, stride, window["padding"], **kernel),
        lambda: L.Dense(filters, **kernel),
        *[lambda: L.BatchNormalization(scale=pick([True, False]), center=pick([True, False]))] * 3,
        lambda: L.ReLU(pick([None, 6.0, 1.5])),
        lambda: L.Activation(pick(ACTIVATIONS)),
        lambda: L.LeakyReLU(pick([0.01, 0.3])),
        lambda: L.PReLU(shared_axes=pick([None, [1, 2]])),
        lambda: L.Softmax(pick([-1, 1])),
        lambda: pick([L.MaxPool2D, L.AveragePooling2D])(size, stride, window["padding"]),
        lambda: pick([L.GlobalMaxPool2D, L.GlobalAvgPool2D])(keepdims=True),
        lambda: L.UpSampling2D(interpolation=pick(["nearest", "bilinear"])),
        lambda: L.ZeroPadding2D(((0, 1), (1, 0))),
        lambda: L.Cropping2D(((height // 3, 0), (0, width // 3))),
        lambda: L.Permute(pick([(2, 1, 3), (3, 1, 2)])),
        lambda: L.Reshape((1, height * width, channels)),
        lambda: L.Rescaling(pick([0.01, -2.0, 255.0]), pick([0.0, 1.0])),
        lambda: L.Dropout(0.2),
        lambda: L.LayerNormalization() if channels > 3 else L.Identity(),
        lambda: L.UnitNormalization() if channels > 3 else L.Identity(),
    ]
    return pick(makers)()


def random_model(K, pick):
    L = K.layers
    tensors = [K.Input((pick([5, 8]), pick([5, 8]), pick([1, 3, 4])))]
    merges = [L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate]
    for _ in range(pick(range(2, 9))):
        x = tensors[-1]
        if pick(range(4)):
            tensors.append(one_layer(K, pick, x)(x))
        else:
            other = pick([y for y in tensors if y.shape[1:] == x.shape[1:]])
            tensors.append(pick(merges)()([x, other]))
    outputs = pick([tensors[-1], [tensors[-1], pick(tensors[1:-1])]])
    return disturbed(K.Model(tensors[0], outputs))


@settings(
    max_examples=GRAPHS,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 15 * GRAPHS))
def test_a_random_graph(tmp_path_factory, seed):
    pick, path = random.Random(seed).choice, tmp_path_factory.mktemp("graph") / "q.tflite"
    K, scheme = pick(compat.KERASES), pick([{}, pick(SCHEMES)])
    K.utils.set_random_seed(seed)
    model = random_model(K, pick)
    x = data_for(model, 8)
    q = kqat.quantize_model(model, calibration_data=x, **scheme)
    note(f"{scheme}\n{kqat.summary(q)}")
    # Far below what any one layer loses: it catches a wrong graph, not an unlucky one.
    assert decibels(model(x, training=False), q(x, training=False)) > 6
    if pick([True, False]):
        assert all(np.isfinite(y).all() for y in tf.nest.flatten(q(x, training=True)))
    kqat.export(q, path, batch_size=pick([1, 2, None]))
    assert not any(tensor.is_float for tensor in read(path).main.tensors())
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)

    # 16 bits, as the noise of 8 can grow without bound in such a graph.
    training = not is_random(model) and "freeze_bn" not in scheme
    fine = ranged_by(x, model, **{**scheme, "bits": (16, 16)})
    assert_learns_alike(model, fine, x, training=training, xla=pick([True, False]))
