"""Quantization-aware training for TensorFlow and Keras."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from kqat.registration import register_stand_ins

if TYPE_CHECKING:
    from kqat import applications, callbacks, layers
    from kqat.annotate import Rule, annotate_layer
    from kqat.automatic import auto_quantize
    from kqat.backends.litert.runtime import TFLiteModel
    from kqat.backends.onnx.runtime import ONNXModel
    from kqat.checking import inspect, verify
    from kqat.comparing import compare
    from kqat.configs import QuantizeConfig
    from kqat.errors import AccuracyWarning, KqatError
    from kqat.exporting import export
    from kqat.model.introspection import integer_weights, summary
    from kqat.model.replay import is_quantized
    from kqat.model.unquantize import to_float
    from kqat.quantize import quantize_model
    from kqat.tuning.calibration import calibrate
    from kqat.tuning.distillation import distill
    from kqat.tuning.reestimation import reestimate_bn
    from kqat.tuning.rounding import optimize_rounding

__version__ = "0.1.0"
__all__ = [
    "AccuracyWarning",
    "KqatError",
    "ONNXModel",
    "QuantizeConfig",
    "Rule",
    "TFLiteModel",
    "annotate_layer",
    "applications",
    "auto_quantize",
    "calibrate",
    "callbacks",
    "compare",
    "distill",
    "export",
    "inspect",
    "integer_weights",
    "is_quantized",
    "layers",
    "optimize_rounding",
    "quantize_model",
    "reestimate_bn",
    "summary",
    "to_float",
    "verify",
]

# Each name is imported on first use, so that `kqat --help` does not wait for TensorFlow.
_HOMES = {
    "AccuracyWarning": "errors",
    "KqatError": "errors",
    "ONNXModel": "backends.onnx.runtime",
    "QuantizeConfig": "configs",
    "Rule": "annotate",
    "TFLiteModel": "backends.litert.runtime",
    "annotate_layer": "annotate",
    "auto_quantize": "automatic",
    "calibrate": "tuning.calibration",
    "compare": "comparing",
    "distill": "tuning.distillation",
    "export": "exporting",
    "inspect": "checking",
    "integer_weights": "model.introspection",
    "is_quantized": "model.replay",
    "optimize_rounding": "tuning.rounding",
    "quantize_model": "quantize",
    "reestimate_bn": "tuning.reestimation",
    "summary": "model.introspection",
    "to_float": "model.unquantize",
    "verify": "checking",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"kqat.{_HOMES[name]}"), name)
    is_module = name.isidentifier() and importlib.util.find_spec(f"kqat.{name}") is not None
    if not is_module:
        raise AttributeError(f"module 'kqat' has no attribute '{name}'")
    return importlib.import_module(f"kqat.{name}")


def __dir__() -> list[str]:
    return __all__


register_stand_ins()
if "keras" in sys.modules:
    # TensorFlow is loaded, so settle what `tf.keras` is, before an import of tfmot can change it.
    importlib.import_module("kqat.layers")
