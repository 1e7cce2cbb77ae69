"""Quantize a trained classifier, train it on, export it, and check the file.

python examples/first_model.py
"""

import fashion

import kqat

args = fashion.arguments(__doc__)
(x, y), (x_test, y_test) = (fashion.read(split, args.examples) for split in ("train", "t10k"))
model = fashion.train(fashion.convolutional(), x, y, args.epochs)

q = kqat.quantize_model(model, calibration_data=x[:256])
fashion.train(q, x, y, epochs=1, rate=1e-4)
kqat.export(q, "model.tflite")

print(kqat.summary(q))
print(kqat.verify(q, "model.tflite", x_test[:64]))
print("Float:", fashion.accuracy(model(x_test), y_test))
print("int8: ", fashion.accuracy(kqat.TFLiteModel("model.tflite").predict(x_test), y_test))
