"""The time of `quantize_model` on a chain of 150 layers and on one of 1,500.

python benchmarks/depth.py
"""

import sys
import time

from contenders import KERASES

import kqat


def chain(K, length):
    x = inputs = K.Input((8,))
    for _ in range(length // 3):
        x = K.layers.ReLU()(K.layers.BatchNormalization()(K.layers.Dense(8)(x)))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(20_000)  # Keras itself needs it, to build the float model
    model = K.Model(inputs, x)
    sys.setrecursionlimit(limit)
    return model


for name, K in KERASES.items():
    kqat.quantize_model(chain(K, 3))
    for length in (150, 1500):
        model, start = chain(K, length), time.perf_counter()
        kqat.quantize_model(model)
        print(f"{name:10}{length:5} layers {time.perf_counter() - start:6.2f} s", flush=True)
