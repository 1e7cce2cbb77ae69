"""Quantization-aware training for TensorFlow and Keras."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from kqat.core.registration import register_stand_ins

if TYPE_CHECKING:
    from kqat import applications, callbacks, layers
    from kqat.analysis.introspection import integer_weights, summary
    from kqat.analysis.unquantize import to_float
    from kqat.annotate import QuantizeConfig, Rule, annotate_layer
    from kqat.api.auto_quantize import auto_quantize
    from kqat.api.compare import compare
    from kqat.api.export import export
    from kqat.api.quantize import quantize_model
    from kqat.api.verify import inspect, verify
    from kqat.core.errors import AccuracyWarning, KqatError
    from kqat.formats.litert.runtime import TFLiteModel
    from kqat.formats.onnx.runtime import ONNXModel
    from kqat.layers.replay import is_quantized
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
    "AccuracyWarning": "core.errors",
    "KqatError": "core.errors",
    "ONNXModel": "formats.onnx.runtime",
    "QuantizeConfig": "annotate",
    "Rule": "annotate",
    "TFLiteModel": "formats.litert.runtime",
    "annotate_layer": "annotate",
    "auto_quantize": "api.auto_quantize",
    "calibrate": "tuning.calibration",
    "compare": "api.compare",
    "distill": "tuning.distillation",
    "export": "api.export",
    "inspect": "api.verify",
    "integer_weights": "analysis.introspection",
    "is_quantized": "layers.replay",
    "optimize_rounding": "tuning.rounding",
    "quantize_model": "api.quantize",
    "reestimate_bn": "tuning.reestimation",
    "summary": "analysis.introspection",
    "to_float": "analysis.unquantize",
    "verify": "api.verify",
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
