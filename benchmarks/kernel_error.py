"""How many steps each of LiteRT's approximate kernels is from exact arithmetic, at worst.

    python benchmarks/kernel_error.py

`verify` allows them the tolerances in `kqat.formats.litert.operators`.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

import kqat
from kqat.core.tables import table

L = keras.layers
SPANS = (0.02, 0.3, 2.0, 6.0, 20.0, 200.0)
LAYERS = {
    "softmax, 2 classes": (lambda: L.Softmax(), 2),
    "softmax, 100 classes": (lambda: L.Softmax(), 100),
    "log-softmax": (lambda: L.Activation("log_softmax"), 10),
    **{
        name: (lambda name=name: L.Activation(name), 8)
        for name in ("sigmoid", "tanh", "hard_swish", "gelu", "elu", "leaky_relu")
    },
    "PReLU": (lambda: L.PReLU("random_normal", shared_axes=[1, 2]), 8),
    "L2 normalization": (lambda: L.UnitNormalization(), 8),
    "layer normalization": (lambda: L.LayerNormalization(), 8),
    "bilinear resize": (lambda: L.Resizing(27, 21), 8),
    "average pool": (lambda: L.AveragePooling2D(3, 1, "same"), 8),
    "mean": (lambda: L.GlobalAvgPool2D(), 8),
}


def worst_steps(make, channels, bits, path):
    model = keras.Sequential([keras.Input((16, 16, channels)), make()])
    q, worst = kqat.quantize_model(model, bits=(8, bits)), {}
    for span in SPANS:
        x = np.random.default_rng(0).uniform(-span, span * 0.8, (16, 16, 16, channels))
        kqat.calibrate(q, x, "minmax")
        kqat.export(q, path)
        for layer in kqat.verify(q, path, x).layers:
            for kernels, steps in layer.steps.items():
                worst[kernels] = max(worst.get(kernels, 0), steps)
    return f"{worst['xnnpack']} / {worst['reference']}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "q.tflite")
        rows = [[n, *(worst_steps(*x, b, path) for b in (8, 16))] for n, x in LAYERS.items()]
    print(table(["XNNPACK / reference", "8 bits", "16 bits"], rows))
