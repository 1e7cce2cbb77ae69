"""Float building blocks, and the layers that a quantized model is made of."""

from kqat.blocks import ConvBnAct, DenseBnAct
from kqat.layers.grid import ActivationGrid
from kqat.layers.linear import QuantizedLinear
from kqat.layers.operator import QuantizedOperator
from kqat.layers.passive import FloatLayer, TrainingOnly
from kqat.layers.plain import FloatOperator

__all__ = [
    "ActivationGrid",
    "ConvBnAct",
    "DenseBnAct",
    "FloatLayer",
    "FloatOperator",
    "QuantizedLinear",
    "QuantizedOperator",
    "TrainingOnly",
]
