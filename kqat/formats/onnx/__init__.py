"""Writing, running and verifying `.onnx` files, in QuantizeLinear and DequantizeLinear form."""

import importlib.util

from kqat.core.errors import KqatError


def require(package: str) -> None:
    """Refuse to go on without one of the optional packages."""
    if importlib.util.find_spec(package) is None:
        raise KqatError(
            f"This needs the package {package}. Run: pip install {package}, or install kqat with "
            "its extra 'onnx'."
        )


require("onnx")
