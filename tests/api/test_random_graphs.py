"""Random graphs, with random schemes, targets and skipped layers, keep every link or are refused.

The links are the float model to `q`, `q` to the file, and the file to TFLite Micro. For a longer
search: KQAT_GRAPHS=1000 pytest -n 2 tests/api/test_random_graphs.py
"""

import os
import random
import warnings

import numpy as np
import pytest
import tensorflow as tf
from learning import assert_learns_alike, is_random, ranged_by
from support import data_for, decibels, disturbed, forks_workers, read, slow

import kqat
from kqat.core import compat
from kqat.formats.litert.running.isolation import has_micro

pytestmark = forks_workers

GRAPHS = int(os.environ.get("KQAT_GRAPHS", 12))
TARGETS = [None, None, "litert", *["micro"] * 4, "micro-compressed", "ethos-u", "edgetpu"]
ACTIVATIONS = [None, "relu", "swish", "gelu", "tanh", "sigmoid", "elu", "hard_sigmoid", "softplus"]
SCHEMES = [
    {},
    {"freeze_bn": 0},
    {"per_channel": (False, False)},
    {"bn_fold": False},
    {"bits": (4, 8)},
    {"bits": (2, 8)},
    {"bits": (8, 16)},
    {"bits": (4, 16)},
    {"symmetric": (True, True)},
    {"learned_ranges": True},
]


def one_layer(K, pick, x):
    L, (_, height, width, channels) = K.layers, x.shape
    size, stride, filters = pick([1, 2, 3, 4]), pick([1, 1, 2]), pick([1, 3, 4, 8])
    window = {"padding": "same" if min(height, width) < 2 * size else pick(["same", "valid"])}
    window |= pick([{"strides": stride}, {"dilation_rate": 2}])
    kernel = {"use_bias": pick([True, False]), "activation": pick([None, pick(ACTIVATIONS)])}
    makers = [
        lambda: L.Conv2D(filters, size, **window, **kernel),
        lambda: L.Conv2D(4, size, groups=2 - channels % 2, **window, **kernel),
        lambda: L.Conv2D(channels, size, groups=channels, **window, **kernel),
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


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph(seed, tmp_path, record_property):
    pick, path = random.Random(seed).choice, tmp_path / "q.tflite"
    K, scheme, target = (
        pick(compat.KERASES),
        pick([{}, pick(SCHEMES), pick(SCHEMES)]),
        pick(TARGETS),
    )
    K.utils.set_random_seed(seed)
    model = random_model(K, pick)
    x = data_for(model, 8)
    skipped = {pick(model.layers[1:]).name for _ in range(pick([0, 0, 1, 2]))}
    rules = [kqat.Rule(name, skip=True) for name in sorted(skipped)]
    record_property("options", f"{target} {scheme} {len(skipped)}")
    options = {"calibration_data": x, "rules": rules, **scheme}
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            q = kqat.quantize_model(model, target=target, **options)
        except kqat.KqatError as error:
            assert target not in (None, "litert") and "will not run on" in str(error), error
            record_property("refused", str(error))
            target, q = None, kqat.quantize_model(model, **options)
    print(target, scheme, skipped, kqat.summary(q), sep="\n")
    # Rounding may cost such a graph anything, but not unsaid. At 16 bits it may cost little.
    has_warned = any(warning.category is kqat.AccuracyWarning for warning in said)
    assert has_warned or decibels(model(x, training=False), q(x, training=False)) > 10
    fine = kqat.quantize_model(model, **{**options, "bits": (16, 16)})
    assert decibels(model(x, training=False), fine(x, training=False)) > 25
    if pick([True, False]):
        assert all(np.isfinite(y).all() for y in tf.nest.flatten(q(x, training=True)))
    batch_size = pick([1, 2, None]) if target in (None, "litert") else 1
    kqat.export(q, path, batch_size=batch_size, io_dtype="int8")
    assert skipped or not any(tensor.is_float for tensor in read(path).main.tensors())
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    if has_micro() and str(target).startswith("micro"):
        assert any("micro" in layer.steps for layer in report.layers)


@slow
@pytest.mark.parametrize("seed", range(8))
def test_a_random_graph_learns_as_in_float(seed):
    pick = random.Random(seed).choice
    K, scheme = pick(compat.KERASES), pick([{}, pick(SCHEMES)])
    K.utils.set_random_seed(seed)
    model = random_model(K, pick)
    x = data_for(model, 8)
    # 16 bits, as the noise of 8 can grow without bound in such a graph.
    training = not is_random(model) and "freeze_bn" not in scheme
    fine = ranged_by(x, model, **{**scheme, "bits": (16, 16)})
    assert_learns_alike(model, fine, x, training=training, xla=pick([True, False]))
