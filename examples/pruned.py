"""Train a pruned model with quantization, and see that it keeps its zeros.

python examples/pruned.py
"""

import fashion
import numpy as np

import kqat

args = fashion.arguments(__doc__)
(x, y), (x_test, y_test) = (fashion.read(split, args.examples) for split in ("train", "t10k"))
model = fashion.train(fashion.convolutional(), x, y, args.epochs)
kernel = model.get_layer("hidden").kernel
kernel.assign(np.where(np.abs(kernel) > np.quantile(np.abs(kernel), 0.8), kernel, 0))

q = kqat.quantize_model(model, calibration_data=x[:256])
fashion.train(q, x, y, epochs=1, rate=5e-4)
kqat.export(q, "model.tflite")

print(f"Zeros in the file: {np.mean(kqat.integer_weights(q)['hidden'].kernel == 0):.0%}")
print("Pruned float:", fashion.accuracy(model(x_test), y_test))
print("Trained int8:", fashion.accuracy(kqat.TFLiteModel("model.tflite").predict(x_test), y_test))
