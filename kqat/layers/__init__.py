"""The Keras layers that a quantized model is made of, and two float building blocks.

`convert` builds a model from these layers. `analysis`, `tuning` and `formats` read it through
`replay`. Class names, attribute names and configuration keys here are part of saved files.

Foundations:
    base: The calling convention, the modes, and the base class `QuantizedLayer`.
    site: The description of one call of a layer.
    versioned: The saved format's version, and the layer that holds variables.
    activation_grid: An activation's range, and the bias, clamp and rounding after an operator.

Layers with a kernel:
    linear: `QuantizedLinear`, with its forward pass in training and in inference.
    linear_weights: Its variables, and what other packages read of them.
    kernel_quantizer: How its kernel is rounded, and turned into integers.

Other layers:
    operator, decided_input: Operators without a kernel.
    kept, finite_differences: Layers of the float model that run as they are, and gradients for
        those.
    exact_front: The first steps of a model, where those must see its inputs unrounded.
    passthrough: Outputs, with the losses, metrics and masks that Keras reads.
    recurrence, loop_wiring, compiled_loop, resetting: Recurrent layers.
    float_operator, float_recurrence: The layers of a model from `to_float`.
    blocks: `ConvBnAct` and `DenseBnAct`, for building float models.

Whole models:
    quantized_model, range_tracking: The model's class, and its ranges in custom training loops.
    layer_calls, replay: A model as a list of calls that can be run one at a time.
"""

# What other packages use.
# ruff: noqa: F401

from kqat.layers.activation_grid import ActivationGrid
from kqat.layers.base import Mode, QuantizedLayer, Signal
from kqat.layers.blocks import ConvBnAct, DenseBnAct
from kqat.layers.decided_input import DecidedInput
from kqat.layers.exact_front import ExactFront
from kqat.layers.float_operator import FloatOperator
from kqat.layers.float_recurrence import FloatRecurrence
from kqat.layers.kept import FloatLayer, QuantizedPart, TrainingOnly
from kqat.layers.kernel_quantizer import IntegerWeights
from kqat.layers.layer_calls import is_flat_quantized
from kqat.layers.linear import QuantizedLinear
from kqat.layers.operator import QuantizedOperator, constant_format
from kqat.layers.passthrough import Passthrough
from kqat.layers.recurrence import Recurrence
from kqat.layers.replay import Key, LayerCall, Replay, Visit, check_finite
from kqat.layers.site import Site

__all__ = ["ConvBnAct", "DenseBnAct", "FloatOperator"]  # the names that the manual shows
