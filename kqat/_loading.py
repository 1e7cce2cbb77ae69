"""Imports on first use, so that `kqat --help` does not wait for TensorFlow."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

_MODULES = ("applications", "callbacks", "layers")
_HOMES = {
    "KqatError": "errors",
    "QuantizeConfig": "configs",
    "Rule": "annotate",
    "TFLiteModel": "litert.runtime",
    "annotate_layer": "annotate",
    "calibrate": "calibration",
    "distill": "distillation",
    "export": "exporting",
    "inspect": "litert.inspection",
    "integer_weights": "introspection",
    "is_quantized": "graph.replay",
    "optimize_rounding": "rounding",
    "quantize_model": "quantize",
    "reestimate_bn": "reestimation",
    "summary": "introspection",
    "to_float": "unquantize",
    "verify": "litert.verification",
}


def public(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"kqat.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'kqat' has no attribute '{name}'")
    return getattr(import_module(f"kqat.{_HOMES[name]}"), name)


def register_layers() -> None:
    """Keras can open a saved model only once the classes in it have been defined."""
    import_module("kqat.layers")
    import_module("kqat.annotate")
    import_module("kqat.own_steps.model")


def register_layers_unless_command() -> None:
    program = sys.argv[0] if sys.argv else ""
    # While Python looks for the module of `-m MODULE`, argv has "-m" in that module's place.
    module = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if program == "-m" else None
    is_script = Path(program).name in ("kqat", "kqat.exe") and Path(program).is_file()
    if module != "kqat" and not is_script:
        register_layers()
