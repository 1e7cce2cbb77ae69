"""Running a `.tflite` file.

- `interpreter.py` runs LiteRT in this process, and has the public `TFLiteModel`.
- `text.py` calls the signatures of a language model's file.
- `isolation.py` runs LiteRT or TFLite Micro in a child process, whose script is `worker.py`.
- `kernel_sets.py` chooses between those for `kqat.verify`.
"""
