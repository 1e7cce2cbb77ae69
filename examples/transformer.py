"""Put a small vision transformer into a file for a phone's or a server's CPU.

python examples/transformer.py
"""

import fashion
import keras
from keras import layers

import kqat

args = fashion.arguments(__doc__)
(x, y), (x_test, y_test) = (fashion.read(split, args.examples) for split in ("train", "t10k"))

image = keras.Input((28, 28, 1), name="image")
tokens = layers.Reshape((16, 32))(layers.Conv2D(32, 7, strides=7)(image))
attended = layers.MultiHeadAttention(2, 16)(tokens, tokens)
tokens = layers.LayerNormalization()(tokens + attended)
mixed = layers.Dense(32)(layers.Dense(64, "gelu")(tokens))
tokens = layers.LayerNormalization()(tokens + mixed)
model = keras.Model(image, layers.Dense(10)(layers.Flatten()(tokens)))
fashion.train(model, x, y, args.epochs)

q = kqat.auto_quantize(model, x[:256], target="cpu")
kqat.export(q, "model.tflite")

print(kqat.inspect("model.tflite").headline)
print(kqat.compare(model, "model.tflite", x_test[:256]).verdict)
print("Float:", fashion.accuracy(model(x_test), y_test))
print("File: ", fashion.accuracy(kqat.TFLiteModel("model.tflite").predict(x_test), y_test))
