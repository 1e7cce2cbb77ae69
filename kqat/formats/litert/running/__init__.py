"""Running a `.tflite` file.

- `runtime.py` has the public `TFLiteModel`, which takes and gives real values.
- `interpreter.py` runs LiteRT in this process, on the file's own integers.
- `isolation.py` runs LiteRT or TFLite Micro in a child process, whose script is `worker.py`.
- `kernel_sets.py` chooses between those for `kqat.verify`.
"""
