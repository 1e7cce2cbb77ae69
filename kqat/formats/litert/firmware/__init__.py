"""A `.tflite` file as C source, for a microcontroller that has no file system.

- `c_array.py` writes the source.
- `self_test.py` works out the test input in it, and the outputs that a board should give.
"""
