"""Train a tiny language model on the bytes of a text, and generate from its 4-bit file.

python examples/language_model.py [TEXT_FILE]

docs/language-models.md does the same with a pretrained model from keras-hub.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers

import kqat

CONTEXT, WIDTH = 64, 64


class WithPositions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, x):
        return x + self.table


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", nargs="?", type=Path, default=Path(__file__), help="(this script)")
parser.add_argument("--epochs", type=int, default=12, help="of training in float")
args = parser.parse_args()
keras.utils.set_random_seed(0)
text = np.frombuffer(args.text.read_bytes(), np.uint8).astype("int32")
windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[:4096]

ids = keras.Input((CONTEXT,), dtype="int32")
x = WithPositions()(layers.Embedding(256, WIDTH)(ids))
for _ in range(2):
    y = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(4, WIDTH // 4)(y, y, use_causal_mask=True)
    x = x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
model = keras.Model(ids, layers.Dense(256)(layers.LayerNormalization()(x)))
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(4e-3), loss)
model.fit(windows[:, :-1], windows[:, 1:], epochs=args.epochs, verbose=0)

q = kqat.auto_quantize(model, windows[:, :-1], target="cpu", bits=(4, 8), block_size=32)
kqat.export(q, "model.tflite", context=CONTEXT)

print(kqat.compare(model, "model.tflite", windows[::100, :-1]).verdict)
generated = kqat.TFLiteModel("model.tflite").generate(text[:20], max_length=CONTEXT)
print("Generated:", bytes(generated.tolist()).decode(errors="replace"))
