"""Quantization-aware training for TensorFlow and Keras.

`quantize_model` makes a Keras model that rounds, `export` writes its file, and `verify` checks that
file in the real runtime. `__init__.pyi` lists all the public names.
"""

import importlib
import sys

import lazy_loader

from kqat.core.registration import register_stand_ins

__version__ = "0.1.0"
# Each name is imported on first use, so that `kqat --help` does not wait for TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_stand_ins()
if "keras" in sys.modules:
    # TensorFlow is loaded, so settle what `tf.keras` is, before an import of tfmot can change it.
    importlib.import_module("kqat.layers")
