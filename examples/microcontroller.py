"""Fit a classifier into 32 kB of a microcontroller's flash, and write it as C source.

python examples/microcontroller.py
"""

import fashion

import kqat

args = fashion.arguments(__doc__)
(x, y), (x_test, y_test) = (fashion.read(split, args.examples) for split in ("train", "t10k"))
model = fashion.train(fashion.convolutional(), x, y, args.epochs)

q = kqat.auto_quantize(model, x, target="micro", max_bytes=32_000)
kqat.export(q, "model.tflite")
kqat.export(q, "model.h", example=x_test)

print(kqat.summary(q))
print(kqat.inspect("model.tflite").headline)
print("Float:", fashion.accuracy(model(x_test), y_test))
print("File: ", fashion.accuracy(kqat.TFLiteModel("model.tflite").predict(x_test), y_test))
