"""Writes a plain LSTM as UNIDIRECTIONAL_SEQUENCE_LSTM, LiteRT's one operator for a whole sequence.

`loops.py` tries this first for each loop. Accelerators have this operator, but no WHILE.
"""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.formats.deployed.content import Operator, Tensor
from kqat.formats.deployed.loops import Loop, loop_operands
from kqat.formats.litert.lowerings.builder import Builder, centred_grid
from kqat.layers import IntegerWeights

FUSED_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_GATES = ("input", "forget", "cell", "output")
_FINEST_CELL, _COARSEST_CELL = -15, -9  # its scale is a power of two between these
# How many optional operands the operator has for features that Keras's cell lacks.
_PEEPHOLES, _PROJECTIONS, _NORMALIZATIONS = 3, 2, 4


def as_fused_lstm(b: Builder, op: Operator) -> bool:
    """Add the fused operator in place of the LOOP `op` and return True, if it computes the same.

    That takes an LSTM that starts from zeros, with a fixed batch, int8 activations and an int16
    cell state. Otherwise it adds nothing, and returns False.
    """
    loop: Loop = op.options
    starts, (x, *others) = loop_operands(op)
    if loop.lstm is None or any(starts) or others or x.signature or len(op.outputs) != 1:
        return False
    (h, c), y = loop.body.inputs[:2], op.outputs[0]
    power = max(math.ceil(math.log2(c.scale[0])), _FINEST_CELL)
    if not x.dtype == h.dtype == y.dtype == "int8" or c.dtype != "int16" or power > _COARSEST_CELL:
        return False

    hidden, cell = b.like(h, "hidden"), b.like(c, "cell", **centred_grid(2.0**power))
    for state in (hidden, cell):
        state.is_variable = True
        _reset(b, state)
    weights = loop.lstm.input
    biases = [
        b.constant(f"{gate}_bias", part, **centred_grid(weights.bias_scale[0]))
        for gate, part in zip(_GATES, np.split(weights.bias, len(_GATES)), strict=True)
    ]
    operands = [
        x,
        *_kernels(b, "kernel", weights),
        *_kernels(b, "recurrent_kernel", loop.lstm.recurrent),
        *[None] * _PEEPHOLES,
        *biases,
        *[None] * _PROJECTIONS,
        hidden,
        cell,
        *[None] * _NORMALIZATIONS,
    ]
    tanh, clip = schema.ActivationFunctionType.TANH, float(c.scale[0]) * np.iinfo(np.int16).max
    b.add(FUSED_LSTM, operands, y, fusedActivationFunction=tanh, cellClip=clip)
    # Empty tensors state the grids of the values inside the kernel.
    gates = [b.like(cell, gate, **centred_grid(GATE_SCALE)) for gate in _GATES]
    b.graph.operators[-1].intermediates = inner = [*gates, b.like(hidden, "unprojected")]
    for tensor in inner:
        tensor.shape, tensor.is_variable = (0,), False
    return True


def _kernels(b: Builder, role: str, weights: IntegerWeights) -> list[Tensor]:
    """Split a Keras kernel of shape (inputs, 4 * units) into one (units, inputs) for each gate."""
    parts = zip(_GATES, np.split(weights.kernel.T, len(_GATES)), strict=True)
    grid = centred_grid(weights.scale[0])
    return [b.constant(f"{gate}_{role}", part, "int8", **grid) for gate, part in parts]


def _reset(b: Builder, state: Tensor) -> None:
    """Add an operator that fills a variable with zeros.

    The runtimes keep a variable from one run to the next, but each clip starts at zero.
    """
    zeros = b.codes_like(state, "zeros", state.codes(np.zeros(state.shape)))
    b.add("MINIMUM", [zeros, zeros], state)
