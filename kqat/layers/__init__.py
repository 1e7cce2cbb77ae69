"""Float building blocks, and the layers that a quantized model is made of."""

from kqat.layers.activation_grid import ActivationGrid
from kqat.layers.blocks import ConvBnAct, DenseBnAct
from kqat.layers.decided_input import DecidedInput
from kqat.layers.float_operator import FloatOperator
from kqat.layers.float_recurrence import FloatRecurrence
from kqat.layers.kept import FloatLayer, QuantizedPart, TrainingOnly
from kqat.layers.linear import QuantizedLinear
from kqat.layers.operator import QuantizedOperator
from kqat.layers.passthrough import Passthrough
from kqat.layers.recurrence import Recurrence

__all__ = [
    "ActivationGrid",
    "ConvBnAct",
    "DecidedInput",
    "DenseBnAct",
    "FloatLayer",
    "FloatOperator",
    "FloatRecurrence",
    "Passthrough",
    "QuantizedLinear",
    "QuantizedOperator",
    "QuantizedPart",
    "Recurrence",
    "TrainingOnly",
]
