"""Quantization-aware training for TensorFlow and Keras."""

from typing import TYPE_CHECKING, Any

from kqat import _loading

if TYPE_CHECKING:
    from kqat import applications, callbacks, layers
    from kqat.annotate import Rule, annotate_layer
    from kqat.calibration import calibrate
    from kqat.configs import QuantizeConfig
    from kqat.distillation import distill
    from kqat.errors import KqatError
    from kqat.exporting import export
    from kqat.graph.replay import is_quantized
    from kqat.introspection import integer_weights, summary
    from kqat.litert.inspection import inspect
    from kqat.litert.runtime import TFLiteModel
    from kqat.litert.verification import verify
    from kqat.quantize import quantize_model
    from kqat.reestimation import reestimate_bn
    from kqat.rounding import optimize_rounding
    from kqat.unquantize import to_float

__version__ = "0.1.0"
__all__ = [
    "KqatError",
    "QuantizeConfig",
    "Rule",
    "TFLiteModel",
    "annotate_layer",
    "applications",
    "calibrate",
    "callbacks",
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


def __getattr__(name: str) -> Any:
    return _loading.public(name)


def __dir__() -> list[str]:
    return __all__


_loading.register_layers_unless_command()
