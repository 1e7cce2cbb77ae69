"""A program for `test_distribution`: logical devices must be made before TensorFlow starts.

It runs the `kqat` commands in its argument, and then prints what `kqat.training.fit` leaves on each
replica, for either Keras.
"""

import json
import sys

import numpy as np
import tensorflow as tf

import kqat
import kqat.cli
import kqat.training
from kqat.core import compat
from kqat.training.distribution import make_strategy


def fitted(keras, strategy, policy, quantized):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(32, 6)).astype(np.float32), random.integers(0, 3, 32)
    layers = keras.layers
    with strategy.scope():
        body = [layers.Dense(4), layers.BatchNormalization(momentum=0.5), layers.Dense(3)]
        model = keras.Sequential([keras.Input((6,)), *body])
        q = kqat.quantize_model(model, calibration_data=x, freeze_bn=2) if quantized else model
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        q.compile("sgd", loss, metrics=["accuracy"])
    before = q.get_weights()
    batches = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(8)
    history = kqat.training.fit(q, batches, steps_per_epoch=4).history
    copies = [getattr(weight, "_value", weight)._values for weight in q.weights]
    return {
        "logged": sorted(history),
        "moved": sum((a != b).any().item() for a, b in zip(before, q.get_weights(), strict=True)),
        "apart": [a.name for a, b in copies if not np.array_equal(a.numpy(), b.numpy())],
    }


if __name__ == "__main__":
    strategy = make_strategy("mirrored", 2)
    for command in json.loads(sys.argv[1]):
        assert kqat.cli.main(command) == 0
    results = [fitted(keras, strategy, "mixed_float16", True) for keras in compat.KERASES]
    print(json.dumps([*results, fitted(compat.KERASES[0], strategy, "float32", False)]))
