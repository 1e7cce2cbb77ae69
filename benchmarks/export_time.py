"""The time of a `.pb` export and of a `.tflite` export of 100 residual blocks, in turns.

python benchmarks/export_time.py
"""

import statistics
import tempfile
import time
from pathlib import Path

from contenders import batch, keras

import kqat

BLOCKS, SHAPE, TURNS = 100, (8, 8, 8), 3

x = inputs = keras.Input(SHAPE)
for _ in range(BLOCKS):
    norm = keras.layers.BatchNormalization(gamma_initializer=keras.initializers.Constant(0.05))
    branch = norm(keras.layers.Conv2D(8, 3, padding="same")(x))
    x = keras.layers.Add()([x, keras.layers.ReLU()(branch)])
q = kqat.quantize_model(keras.Model(inputs, x), calibration_data=batch(SHAPE, 4)[0])

times = {".tflite": [], ".pb": []}
with tempfile.TemporaryDirectory() as folder:
    for suffix in list(times) * TURNS:
        start = time.perf_counter()
        kqat.export(q, Path(folder, "model" + suffix))
        times[suffix].append(time.perf_counter() - start)
for suffix, found in times.items():
    median = statistics.median(found)
    ratio = median / statistics.median(times[".tflite"])
    print(f"{suffix:8}{median:5.1f} s ({min(found):.1f}-{max(found):.1f}) {ratio:5.2f}")
