"""Recorders for Keras's recurrent layers.

A cell is traced once, not once a step. Its input is a matrix of *rows*: a sequence tensor of shape
[batch, time, ...] reshaped to [batch * time, ...]. Four kinds of leaf stand for the loop itself:

    Previous   The state that each step starts from, as rows.
    Feedback   The state that each step hands to the next.
    EveryStep  Rows as a sequence again, of shape [batch, time, ...].
    LastStep   The last row of each sequence, of shape [batch, ...].

No edge leads from a "Feedback" back to its "Previous", so the graph has no cycle, and later stages
treat a cell's operators like any others. `passes/loops.py` then finds those that must run a step at
a time.

The LSTM, GRU and simple cells are written out here as step functions. Any other cell is traced.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.convert.capture.recording import Recording
from kqat.core import compat
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.ir import DROPOUT_MASK
from kqat.layers import FloatRecurrence

# LiteRT's fused integer LSTM has fixed 16-bit formats. It holds the gates' inputs in the first of
# these ranges (see `passes/gate_terms.py`), and the product that gives h in the second.
_GATE_LIMITS = (-8.0, 8 - GATE_SCALE)
_UNIT_LIMITS = (-1.0, 1 - 2.0**-15)
_RATES = ("dropout", "recurrent_dropout")

Tensors = Sequence[tf.Tensor]
Stepped = tuple[tf.Tensor, Tensors]  # a step's output and the next states, as rows


class _Start(NamedTuple):
    """The initial value of a state. With both fields None, it starts at zero.

    Attributes:
        given: Its value before the first step of a call, of shape [batch, ...].
        first_kept: What a stateful layer holds before its first call, as nested lists.
    """

    given: tf.Tensor | None = None
    first_kept: list[Any] | None = None


@dataclass
class _Loop:
    """Records the leaves of one recurrence.

    Attributes:
        trace: Where the leaves go.
        sizes: The integer vector [batch size, number of time steps].
        is_stateful: Whether the states carry over from one call to the next.
        training: The flag that the layer was called with.
        is_plain_lstm: Whether the cell is a standard LSTM with no mask, which a fused kernel can
            run.
    """

    trace: Recording
    sizes: tf.Tensor
    is_stateful: bool = False
    training: bool = False
    is_plain_lstm: bool = False

    def __post_init__(self) -> None:
        self._number = next(self.trace.loop_numbers)
        self.feedbacks: list[tf.Tensor] = []

    def state(self, shape: Any, dtype: Any, start: _Start, **fields: Any) -> tf.Tensor:
        """Record a state, and return as rows the value that each step starts from.

        `shape` has no batch axis. `fields` go to the node that carries the state's grid.
        """
        attrs = {"loop": self._number, "is_stateful": self.is_stateful, "first": start.first_kept}
        attrs["is_plain_lstm"] = self.is_plain_lstm
        inputs = [self.sizes, *(() if start.given is None else [start.given])]
        previous = self.trace.record("Previous", inputs, (None, *shape), dtype, attrs=attrs)
        return self.trace.record("Quantize", [previous], previous.shape, role="state", **fields)

    def feed_back(self, following: tf.Tensor, state: tf.Tensor, **fields: Any) -> tf.Tensor:
        """Record `following` as the next value of `state`, and return it on that state's grid."""
        feedback = self.trace.record("Feedback", [following, state], state.shape, **fields)
        self.feedbacks.append(feedback)
        return feedback

    def result(self, op: str, rows: tf.Tensor, leading: Any) -> tf.Tensor:
        """Record an "EveryStep" or "LastStep" of `rows`, with `leading` in place of the row axis.

        The leaf also reads all the feedbacks, which would otherwise be dropped as unused.
        """
        inputs = [rows, self.sizes, *self.feedbacks]
        return self.trace.record(op, inputs, (*leading, *rows.shape[1:]))

    def factors(self, shape: Any, rate: float, each_step: bool = False) -> tf.Tensor:
        """Record a dropout mask for rows of `shape`: one for each step, or for each sequence."""
        sizes = tf.stack([tf.reduce_prod(self.sizes), 1]) if each_step else self.sizes
        attrs = {"rate": rate, "shape": list(shape[1:])}
        fields = {"attrs": attrs, "follows_training": self.training}
        return self.trace.record("DropoutFactors", [sizes], shape, tf.int32, **fields)

    def dropout(self, rows: tf.Tensor, rate: float, each_step: bool = False) -> tf.Tensor:
        """Record dropout on rows. Unless `each_step`, all steps of a sequence share one mask."""
        if not 0 < rate < 1:
            return rows
        factors = self.factors(rows.shape, rate, each_step)
        return self.trace.record("Dropped", [rows, factors], rows.shape)

    def dense(self, rows: tf.Tensor, kernel: Any, bias: Any, **fields: Any) -> tf.Tensor:
        """Record `rows @ kernel + bias` as a "Linear" leaf. `bias` may be None."""
        operands = [rows, kernel, *(() if bias is None else [bias])]
        shape = (None, kernel.shape[-1])
        return self.trace.linear(Linear("dense"), operands, shape, reads_8_bits=True, **fields)


Step = Callable[[_Loop, Any, tf.Tensor, Tensors], Stepped]


def _is_standard_lstm(cell: Any) -> bool:
    """Tell whether the cell computes what the fused integer LSTM does: tanh, with sigmoid gates."""
    if _step_for(cell) is not _lstm:
        return False
    activations = compat.keras_of(cell).activations
    return cell.activation is activations.tanh and cell.recurrent_activation is activations.sigmoid


def _lstm(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> Stepped:
    """Record an LSTM step."""
    h, c = states
    fixed = {"limits": _GATE_LIMITS} if _is_standard_lstm(cell) else {}
    x, h = loop.dropout(x, cell.dropout), loop.dropout(h, cell.recurrent_dropout)
    terms = [
        loop.dense(x, cell.kernel, cell.bias, role="input", **fixed),
        loop.dense(h, cell.recurrent_kernel, None, role="recurrent", **fixed),
    ]
    gates = loop.trace.record("AddV2", terms, terms[0].shape, role="gates", **fixed)
    input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, -1)
    gate = cell.recurrent_activation
    terms = [gate(forget_gate) * c, gate(input_gate) * cell.activation(candidate)]
    # "OnGridOf" puts both terms on the grid of the cell state, before they are added.
    c = tf.add(*(loop.trace.record("OnGridOf", [term, c], c.shape) for term in terms))
    factors = [gate(output_gate), cell.activation(c)]
    within_one = {"limits": _UNIT_LIMITS} if fixed else {}
    h = loop.trace.record("Mul", factors, h.shape, **within_one)
    return h, [h, c]


def _gru(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> Stepped:
    """Record a GRU step, with the reset gate applied after or before the recurrent product."""
    (h,), split = states, 2 * cell.units
    biases = tf.unstack(cell.bias) if cell.use_bias and cell.reset_after else [cell.bias, None]
    x, read = loop.dropout(x, cell.dropout), loop.dropout(h, cell.recurrent_dropout)
    x = loop.dense(x, cell.kernel, biases[0], role="input")
    kernel = cell.recurrent_kernel if cell.reset_after else cell.recurrent_kernel[:, :split]
    inner = loop.dense(read, kernel, biases[1], role="recurrent")
    gates = x[:, :split] + (inner[:, :split] if cell.reset_after else inner)
    update, reset = tf.split(cell.recurrent_activation(gates), 2, -1)
    if cell.reset_after:
        memory = reset * inner[:, split:]
    else:
        memory = loop.dense(reset * read, cell.recurrent_kernel[:, split:], None, role="candidate")
    candidate = cell.activation(x[:, split:] + memory)
    h = candidate + update * (h - candidate)
    return h, [h]


def _simple(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> Stepped:
    """Record a step of `SimpleRNN`."""
    x, h = loop.dropout(x, cell.dropout), loop.dropout(states[0], cell.recurrent_dropout)
    x = loop.dense(x, cell.kernel, cell.bias, role="input")
    h = cell.activation(x + loop.dense(h, cell.recurrent_kernel, None, role="recurrent"))
    return h, [h]


def _generic_cell(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> Stepped:
    """Record a step of any other cell, by tracing its own `call`.

    Its dropout is recorded in both traces, so that they agree, and acts only in training.
    """
    hooks = list(_dropout_layer_hooks(loop, cell))
    options = {}
    if _is_convolutional(cell):  # one mask for its four gates lets them share their operands
        x = loop.dropout(x, cell.dropout)
        states = [loop.dropout(states[0], cell.recurrent_dropout), *states[1:]]
        hooks += [(cell, rate, 0.0) for rate in _RATES]
    elif masks := list(_mask_hooks(loop, cell)):
        hooks += masks
        takes_flag = "training" in inspect.signature(cell.call).parameters
        options = {"training": True} if takes_flag else {}
    with compat.patch_attributes(hooks):
        output, following = cell(x, list(states), **options)
    return output, tf.nest.flatten(following)


def _dropout_layer_hooks(loop: _Loop, cell: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield hooks for the `Dropout` layers in a cell, which draw a new mask at each step."""

    def hook(layer: Any) -> Callable[..., tf.Tensor]:
        def call(inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
            acting = copy.copy(loop)
            acting.training = loop.training and bool(training)
            return acting.dropout(inputs, layer.rate, each_step=True)

        return tf.autograph.experimental.do_not_convert(call)

    plain = compat.keras_of(cell).layers.Dropout
    for part in compat.layers_in(cell):
        if type(part) is plain and part.noise_shape is None:
            yield part, "call", hook(part)


def _mask_hooks(loop: _Loop, cell: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield hooks for the methods by which a cell asks Keras for a whole sequence's dropout masks.

    Keras would cache such a mask in Python. The hooks record it as a leaf, and `passes/simplify.py`
    turns each product with it into a "Dropped" node.
    """

    def getter(rate: float) -> Callable[..., Any]:
        drawn: list[tf.Tensor] = []

        def get(inputs: tf.Tensor, training: Any = None, count: int | None = None) -> Any:
            count = getattr(cell, "dropout_mask_count", None) if count is None else count
            while len(drawn) < (count or 1):
                factors = loop.factors(inputs.shape, rate)
                drawn.append(loop.trace.record(DROPOUT_MASK, [factors], inputs.shape, inputs.dtype))
            return list(drawn) if count and (count > 1 or is_keras3) else drawn[0]

        return tf.autograph.experimental.do_not_convert(get)

    is_keras3 = compat.is_keras3(compat.keras_of(cell))
    for name in _RATES:
        method = f"get_{name}_mask" if is_keras3 else f"get_{name}_mask_for_cell"
        if hasattr(cell, method) and 0 < getattr(cell, name) < 1:
            yield cell, method, getter(getattr(cell, name))


def _is_convolutional(cell: Any) -> bool:
    return compat.is_stock(cell) and hasattr(cell, "filters")


_STEPS: dict[str, Step] = {"LSTMCell": _lstm, "GRUCell": _gru, "SimpleRNNCell": _simple}


def _step_for(cell: Any) -> Step:
    """Return the step function for a cell. One that overrides `call` is traced."""
    layers = compat.keras_of(cell).layers
    known = (step for name, step in _STEPS.items() if type(cell).call is getattr(layers, name).call)
    return next(known, _generic_cell)


def _state_shapes(layer: Any, cell: Any, x: tf.Tensor) -> list[tuple[int, ...]]:
    """Return the shape of each of the cell's states, without the batch axis."""
    if _is_convolutional(cell):
        frame = layer.compute_output_shape(tuple(x.shape))
        frame = tuple(frame[0] if layer.return_state else frame)
        return [frame[2 if layer.return_sequences else 1 :]] * 2
    sizes = cell.state_size if isinstance(cell.state_size, list | tuple) else [cell.state_size]
    return [tuple(tf.TensorShape(size)) for size in sizes]


def _rows(x: tf.Tensor) -> tf.Tensor:
    """Merge the batch and time axes."""
    return tf.reshape(x, [-1, *x.shape[2:]])


def _split_arguments(inputs: Any, options: dict[str, Any]) -> tuple[tf.Tensor, Tensors, Any]:
    """Return a recurrent call's sequence, its initial states (perhaps none), and its mask or None.

    tf_keras passes the initial states after the input, and Keras 3 passes them by name.
    """
    x, *given = tf.nest.flatten(inputs)
    named = options.get("initial_state")
    mask = next(iter(tf.nest.flatten(options.get("mask"))), None)
    return x, given if named is None else tf.nest.flatten(named), mask


def _starts(layer: Any, x: tf.Tensor, given: Tensors) -> list[_Start]:
    """Return each state's initial value, in flat order. States that are left out start at zero."""
    if given or _is_convolutional(layer.cell):
        return [_Start(state) for state in given]
    is_keras3 = compat.is_keras3(compat.keras_of(layer))
    own = tf.nest.flatten(layer.get_initial_state(tf.shape(x)[0] if is_keras3 else x))
    own = [tf.cast(state, x.dtype) for state in own]
    if not layer.stateful or all(map(_is_zeros, own)):
        return [_Start(None if _is_zeros(state) else state) for state in own]
    # Keras starts a stateful layer from the cell's own state just once. A reset gives zeros.
    with tf.init_scope():
        first = [np.asarray(state, "float32").tolist() for state in compat.first_states(layer)]
    return list(map(_Start, own, first))


def _is_zeros(x: tf.Tensor) -> bool:
    """Tell whether a tensor is known to be all zeros, even if its shape is open."""
    while tf.is_symbolic_tensor(x) and x.op.type in ("Cast", "Identity", "Fill"):
        x = x.op.inputs[-1]
    value = tf.get_static_value(x)
    return value is not None and not np.any(value)


def record_rnn(trace: Recording, layer: Any, inputs: Any, **options: Any) -> Any:
    """Record a recurrent layer. Each of a stack of cells becomes a recurrence of its own."""
    x, given, mask = _split_arguments(inputs, options)
    if options.get("constants") is not None or None in x.shape[2:]:
        refused = trace.refuse("has constants, or frames of open size", [x], x.shape)
        return type(layer).call(layer, refused, **options)
    x = tf.cast(x, layer.compute_dtype)
    starts = iter(_starts(layer, x, given))
    # Keras 3 starts each call from a given state, and tf_keras only until it has kept one.
    is_stateful = layer.stateful and not (given and compat.is_keras3(compat.keras_of(layer)))
    is_time_major = getattr(layer, "time_major", False)
    x, mask = (_orient(y, is_time_major, layer.go_backwards) for y in (x, mask))
    sizes, rows = tf.shape(x)[:2], _rows(x)
    is_stack = isinstance(layer.cell, compat.keras_of(layer).layers.StackedRNNCells)
    final_states = []
    for cell in layer.cell.cells if is_stack else [layer.cell]:
        loop = _Loop(trace, sizes, is_stateful, bool(options.get("training")))
        loop.is_plain_lstm = _is_standard_lstm(cell) and mask is None
        initial = [(shape, next(starts, _Start())) for shape in _state_shapes(layer, cell, x)]
        rows, states = _record_cell(loop, layer, cell, rows, mask, initial)
        final_states.append([loop.result("LastStep", state, x.shape[:1]) for state in states])
        sequences = loop.result("EveryStep", rows, x.shape[:2])
        last = loop.result("LastStep", rows, x.shape[:1])
        rows = _rows(sequences)
    output = _orient(sequences, is_time_major, False) if layer.return_sequences else last
    if not layer.return_state:
        return output
    if len(final_states) == 1:
        return [output, *final_states[0]]
    return [output, *(states if len(states) > 1 else states[0] for states in final_states)]


def _orient(x: Any, is_time_major: bool, is_reversed: bool) -> Any:
    """Swap the batch and time axes, and then reverse time, as the flags say. None stays None."""
    if x is not None and is_time_major:
        x = tf.transpose(x, [1, 0, *range(2, x.shape.rank)])
    return tf.reverse(x, [1]) if x is not None and is_reversed else x


def _record_cell(
    loop: _Loop, layer: Any, cell: Any, rows: tf.Tensor, mask: Any, starts: list[tuple[Any, _Start]]
) -> Stepped:
    """Record one cell with its states and its masking, and return its output and its next states.

    `starts` has the shape and the initial value of each state. `mask` is [batch, time], or None. A
    masked step leaves the states as they were.
    """
    fields: list[dict[str, Any]] = [{} for _ in starts]
    if _is_standard_lstm(cell):
        # The fused LSTM holds h in 8 bits. `passes/loops.py` gives every other state 16.
        fields[0]["bits"] = NARROW
    states = [
        loop.state(shape, rows.dtype, initial, **own)
        for (shape, initial), own in zip(starts, fields, strict=True)
    ]
    output, following = _step_for(cell)(loop, cell, rows, states)

    def unless_masked(new: tf.Tensor, old: Any, **own: Any) -> tf.Tensor:
        if mask is None:
            return new
        is_valid = tf.reshape(tf.cast(mask, tf.bool), [-1, *[1] * (new.shape.rank - 1)])
        old = tf.cast(old, new.dtype)
        return loop.trace.record("SelectV2", [is_valid, new, old], new.shape, new.dtype, **own)

    fed = [
        loop.feed_back(unless_masked(new, old, **own), old, **own)
        for new, old, own in zip(following, states, fields, strict=True)
    ]
    index = next((i for i, state in enumerate(following) if state is output), None)
    starts_at_zero = False
    if index is not None:  # the output is one of the states
        output = fed[index]
        starts_at_zero = starts[index][1].given is None and not loop.is_stateful
    if mask is not None and layer.zero_output_for_mask:
        output = unless_masked(output, 0.0, **fields[0])
    elif mask is not None and not starts_at_zero:  # a masked step repeats the last output
        loop.is_stateful = False
        before = loop.state(output.shape[1:], output.dtype, _Start())
        output = loop.feed_back(unless_masked(output, before), before)
    return output, fed


def record_bidirectional(trace: Recording, layer: Any, inputs: Any, **options: Any) -> Any:
    """Record `Bidirectional` as two recurrent layers, which Keras 3 might otherwise fuse."""
    x, given, mask = _split_arguments(inputs, options)
    shared = {"mask": mask, "training": options.get("training")}
    halves = given[: len(given) // 2], given[len(given) // 2 :]
    (forward, *states), (backward, *more) = (
        tf.nest.flatten(inner(x, initial_state=start or None, **shared))
        for inner, start in zip((layer.forward_layer, layer.backward_layer), halves, strict=True)
    )
    if layer.return_sequences:
        time_axis = 0 if getattr(layer.forward_layer, "time_major", False) else 1
        backward = tf.reverse(backward, [time_axis])
    merged = {
        "concat": lambda: [tf.concat([forward, backward], -1)],
        "sum": lambda: [forward + backward],
        "ave": lambda: [(forward + backward) / 2],
        "mul": lambda: [forward * backward],
        None: lambda: [forward, backward],
    }[layer.merge_mode]()
    results = [*merged, *states, *more]
    return results if len(results) > 1 else results[0]


def record_float_recurrence(
    trace: Recording, layer: FloatRecurrence, inputs: Tensors, **_: Any
) -> Any:
    """Record the loop layer of a model that `kqat.to_float` made. Its results are rows."""
    sizes, initial = layer.sizes_and_initial(inputs)
    loop = _Loop(trace, sizes, layer.wiring.is_stateful)
    starts = zip(layer.wiring.state_shapes, initial, strict=True)
    states = [loop.state(shape, tf.float32, _Start(start)) for shape, start in starts]
    slots = layer.step([*inputs, *states])
    for slot, state in zip(layer.wiring.feedbacks, states, strict=True):
        slots[slot] = loop.feed_back(slots[slot], state)
    results = [slots[slot] for slot in layer.wiring.results]
    return [_rows(loop.result("EveryStep", rows, (None, None))) for rows in results]
