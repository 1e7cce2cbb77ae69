"""The file formats that a quantized model is written to, and the code that reads them back.

- `deployed/` describes the deployed model in terms that no format owns. The two back ends,
  `litert/` and `onnx/`, write their files from that description.
- `litert/` writes, reads and runs `.tflite` files, and their C arrays.
- `onnx/` writes, reads and runs `.onnx` files.
- `graphdef.py` writes a frozen TensorFlow graph, as a `.pb` file.
- `verification/` runs a file beside the quantized model, for `kqat.verify`.
- `backends.py` picks the back end for a path.

No format imports another.
"""
