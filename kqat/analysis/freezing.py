"""Gives a deployed model as a function whose weights and grids are constants already.

`formats/graphdef.py` traces this function to write a `.pb` file. Tracing the Keras model itself
gives the same values. But nine in ten of its operators fold weights and fit grids, and each takes
far longer to trace and freeze than to run.
"""

import re
from collections.abc import Callable, Sequence

import tensorflow as tf

from kqat.core import KqatError
from kqat.core.numerics.grid import Grid, fake_quant, no_grid
from kqat.ir import Placement
from kqat.layers import LayerCall, Mode, QuantizedLinear, QuantizedOperator, Replay, Signal
from kqat.layers.activation_grid import biased_and_clamped

_Sample = tuple[list[Signal], list[Signal]]  # what a call read and gave, on made-up inputs


def deployed_function(replay: Replay) -> Callable[..., list[tf.Tensor]]:
    """Make a traceable function that computes the deployed model, with its present weights.

    Args:
        replay: The quantized model, whose ranges have seen data.

    Returns:
        A function that takes a tensor for each of the model's inputs, and gives a list of its
        outputs. It rounds with fake quantization, so all real values are floats.
    """
    samples = _samples(replay)

    @tf.autograph.experimental.do_not_convert
    def deployed(*inputs: tf.Tensor) -> list[tf.Tensor]:
        found = {key: Signal(x, no_grid()) for key, x in zip(replay.inputs, inputs, strict=True)}
        for call in replay.calls:
            signals = [found[key] for key in call.inputs]
            # A name scope allows only some characters, and fewer at its start.
            with tf.name_scope(re.sub(r"^(?![A-Za-z0-9.])|[^A-Za-z0-9_./]", "x", call.name)):
                if call in samples and _is_plain(call):
                    results = [_with_known_grids(call, signals, *samples[call])]
                else:
                    results = call.run(signals, Mode.DEPLOYED)
            if isinstance(call.layer, QuantizedLinear | QuantizedOperator):
                results[0].values.set_shape(call.site.shape)
            found.update(zip(call.outputs, results, strict=True))
        return [found[key].values for key in replay.outputs]

    return deployed


def _samples(replay: Replay) -> dict[LayerCall, _Sample]:
    """Run the model on made-up inputs, and return what each call read and gave.

    It returns nothing if a grid may depend on the inputs' sizes, or if no usual size runs.
    """
    for call in replay.calls:
        program = call.site.program
        constants = [program.results[index] for index in call.site.constants]
        if program.inputs_of(program.results[1:] if call.site.op == "Linear" else constants):
            return {}
    try:
        walk = replay.sample_walk(Mode.DEPLOYED)
    except KqatError:
        return {}
    return {call: (signals, results) for call, signals, results in walk}


def _is_plain(call: LayerCall) -> bool:
    """Whether a call is just an operator, a clamp and a grid of kqat's own."""
    if call.grid is None or call.grid.custom or call.shared_grid or call.site.only_observes:
        return False
    if isinstance(call.layer, QuantizedLinear):
        return not call.layer.custom and call.layer.is_fixed_at(call.site_index)
    has_range = call.site.placement in (Placement.FREE, Placement.FIXED)
    return isinstance(call.layer, QuantizedOperator) and has_range and not call.op.bounded


def _with_known_grids(
    call: LayerCall, signals: Sequence[Signal], read: list[Signal], given: list[Signal]
) -> Signal:
    """Compute a plain call on `signals`, with the weights and grid of its sample run.

    `read` and `given` are the call's inputs and results in that run.
    """
    layer, index, bias = call.layer, call.site_index, None
    with tf.init_scope():
        grid = Grid(*given[0].grid.numpy())
        weights = (
            layer.deployed_weights(read, index) if isinstance(layer, QuantizedLinear) else None
        )
    if weights is None:
        operands = layer.rounded_operands(signals, index, Mode.DEPLOYED)
        z = layer.compute(operands, index, Mode.DEPLOYED)
    else:
        x = signals[call.site.program.source(0) or 0].values
        kernel, bias = layer.with_fake_quant(weights.kernel, weights.grid), weights.bias
        z = layer.linear(tf.cast(x, tf.float32), kernel)
    values = fake_quant(biased_and_clamped(z, bias, call.site.clamp), grid, call.grid.format)
    return Signal(values, given[0].grid)
