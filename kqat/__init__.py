"""Quantization-aware training for TensorFlow and Keras."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from kqat.core.registration import register_stand_ins

if TYPE_CHECKING:
    from kqat import applications as applications
    from kqat import callbacks as callbacks
    from kqat import layers as layers
    from kqat.analysis.introspection import integer_weights as integer_weights
    from kqat.analysis.introspection import summary as summary
    from kqat.analysis.unquantize import to_float as to_float
    from kqat.annotate import QuantizeConfig as QuantizeConfig
    from kqat.annotate import Rule as Rule
    from kqat.annotate import annotate_layer as annotate_layer
    from kqat.api.auto_quantize import auto_quantize as auto_quantize
    from kqat.api.compare import compare as compare
    from kqat.api.export import export as export
    from kqat.api.quantize import quantize_model as quantize_model
    from kqat.api.verify import inspect as inspect
    from kqat.api.verify import verify as verify
    from kqat.core.errors import AccuracyWarning as AccuracyWarning
    from kqat.core.errors import KqatError as KqatError
    from kqat.formats.litert.running.runtime import TFLiteModel as TFLiteModel
    from kqat.formats.onnx.runtime import ONNXModel as ONNXModel
    from kqat.layers.layer_calls import is_quantized as is_quantized
    from kqat.tuning.calibration import calibrate as calibrate
    from kqat.tuning.distillation import distill as distill
    from kqat.tuning.reestimation import reestimate_bn as reestimate_bn
    from kqat.tuning.rounding import optimize_rounding as optimize_rounding

__version__ = "0.1.0"

# Each name is imported on first use, so that `kqat --help` does not wait for TensorFlow.
_HOMES = {
    "AccuracyWarning": "core.errors",
    "KqatError": "core.errors",
    "ONNXModel": "formats.onnx.runtime",
    "QuantizeConfig": "annotate",
    "Rule": "annotate",
    "TFLiteModel": "formats.litert.running.runtime",
    "annotate_layer": "annotate",
    "auto_quantize": "api.auto_quantize",
    "calibrate": "tuning.calibration",
    "compare": "api.compare",
    "distill": "tuning.distillation",
    "export": "api.export",
    "inspect": "api.verify",
    "integer_weights": "analysis.introspection",
    "is_quantized": "layers.layer_calls",
    "optimize_rounding": "tuning.rounding",
    "quantize_model": "api.quantize",
    "reestimate_bn": "tuning.reestimation",
    "summary": "analysis.introspection",
    "to_float": "analysis.unquantize",
    "verify": "api.verify",
}
__all__ = sorted([*_HOMES, "applications", "callbacks", "layers"])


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
