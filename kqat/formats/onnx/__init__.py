"""Writing, running and verifying `.onnx` files.

The files are in QDQ form: each operator computes on floats between DequantizeLinear and
QuantizeLinear nodes, and the runtime fuses those into integer kernels.

`graphs.py` drives an export, which has two stages. `operators.py` has the tables for both.

1. Layers become operators that keep kqat's names and its channels-last layout. `lowerings.py` does
the quantized layers, and `float_layers.py` with `float_operators.py` those that are kept in float.
`builder.py` collects the result, and `tensorrt.py` checks it for that target.
2. Those operators become ONNX nodes, in `kernels.py`, `pointwise.py`, `reductions.py`,
`movements.py`, `dynamic.py` and `size_programs.py`. `writer.py` adds the rounding, and keeps track
of each tensor's layout.

`reading.py` reads any ONNX file. It serves `runtime.py` (`kqat.ONNXModel`), `inspection.py`,
`verification.py` and `output_parts.py`.

Importing this package raises a `KqatError` if the optional package `onnx` is missing.
"""

import importlib.util

from kqat.core import KqatError


def require(package: str) -> None:
    """Raise a `KqatError` that says how to install an optional package, if it is missing."""
    if importlib.util.find_spec(package) is None:
        raise KqatError(
            f"This needs the package {package}. Run: pip install {package}, or install kqat with "
            "its extra 'onnx'."
        )


require("onnx")
