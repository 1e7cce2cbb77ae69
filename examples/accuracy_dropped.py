"""Find where 2-bit weights lose a classifier's accuracy, and win it back without labels.

python examples/accuracy_dropped.py
"""

import fashion
import keras

import kqat

args = fashion.arguments(__doc__)
(x, y), (x_test, y_test) = (fashion.read(split, args.examples) for split in ("train", "t10k"))
model = fashion.train(fashion.convolutional(), x, y, args.epochs)
print("Float:           ", fashion.accuracy(model(x_test), y_test))

q = kqat.quantize_model(model, calibration_data=x[:256], bits=(2, 8), freeze_bn=0, freeze_ranges=0)
print(kqat.compare(model, q, x_test[:256]))
print("Calibrated:      ", fashion.accuracy(q(x_test), y_test))

kqat.optimize_rounding(q, x[:512])
print("Better rounding: ", fashion.accuracy(q(x_test), y_test))

steps = args.epochs * -(-len(x) // 32)
lesson = kqat.distill(q, teacher=model, temperature=4)
lesson.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps)))
lesson.fit(x, epochs=args.epochs, verbose=0)
kqat.export(q, "model.tflite")
print(
    "Trained, as file:", fashion.accuracy(kqat.TFLiteModel("model.tflite").predict(x_test), y_test)
)
