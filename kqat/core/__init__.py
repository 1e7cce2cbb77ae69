"""The foundation that every other package imports. It imports none of them.

    errors.py         The exceptions and the warning that users see.
    files.py          Users' paths, and atomic writes.
    tables.py         Text tables for reports.
    pages.py          Self-contained HTML pages for reports.
    registration.py   Lets Keras open saved kqat models after a plain `import kqat`.
    targets.py        The devices that a model can be quantized for.
    tensor_format.py  The record of how a tensor is held.
    quantizers.py     The weight and activation quantizers.
    numerics/         Quantization arithmetic in TensorFlow and NumPy, with no Keras.
    data/             Reading the user's data as checked batches, and sampling it.
    compat/           The differences between Keras 3 and `tf_keras`, and all private names.

`import kqat` and `kqat --help` must not load TensorFlow, so this file imports nothing.
"""

# What other packages use.
# ruff: noqa: F401
from kqat.core.errors import AccuracyWarning, KqatError, NoIntegerForm
from kqat.core.files import PathLike, atomic_path, expanded, is_same_file
