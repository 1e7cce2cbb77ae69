# The public names. `__init__.py` reads this list, and imports each name on first use.

from . import applications as applications
from . import callbacks as callbacks
from . import ir as ir
from . import layers as layers
from . import scheme as scheme
from . import training as training
from .analysis.introspection import integer_weights as integer_weights
from .analysis.introspection import summary as summary
from .analysis.unquantize import to_float as to_float
from .annotate import QuantizeConfig as QuantizeConfig
from .annotate import Rule as Rule
from .annotate import annotate_layer as annotate_layer
from .api.auto_quantize import auto_quantize as auto_quantize
from .api.compare import compare as compare
from .api.export import export as export
from .api.quantize import quantize_model as quantize_model
from .api.verify import inspect as inspect
from .api.verify import verify as verify
from .core.errors import AccuracyWarning as AccuracyWarning
from .core.errors import KqatError as KqatError
from .formats.litert.running.interpreter import TFLiteModel as TFLiteModel
from .formats.onnx.runtime import ONNXModel as ONNXModel
from .layers.layer_calls import is_quantized as is_quantized
from .tuning.calibration import calibrate as calibrate
from .tuning.distillation import distill as distill
from .tuning.reestimation import reestimate_bn as reestimate_bn
from .tuning.rounding import optimize_rounding as optimize_rounding

__version__: str
