"""Recording Keras's recurrent layers.

A cell is traced once, on rows that hold every frame of every example. Its states are leaves that
stand for what each step finds, so the graph has no cycle, and later stages treat a cell's operators
like any others. `loops.py` then finds those that must run a step at a time.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.compat.states import first_states
from kqat.core.numerics.grid import NARROW
from kqat.core.numerics.linear import Linear
from kqat.core.numerics.recurrence import GATE_SCALE
from kqat.ir.ops import DROPOUT_MASK
from kqat.layers.float_recurrence import FloatRecurrence

# The fused integer LSTM holds what goes into its gates in this range. See `gate_terms.py`.
_GATE_LIMITS = (-8.0, 8 - GATE_SCALE)
_UNIT_LIMITS = (-1.0, 1 - 2.0**-15)
_DENSE = dataclasses.asdict(Linear("dense"))
_RATES = ("dropout", "recurrent_dropout")

Tensors = Sequence[tf.Tensor]


class _Start(NamedTuple):
    """Where a state starts, if not at zero.

    Attributes:
        given: Its value before the first step of a call.
        first_kept: What a stateful layer holds before its first call, as nested lists.
    """

    given: tf.Tensor | None = None
    first_kept: list[Any] | None = None


@dataclass
class _Loop:
    """One recurrence that is being recorded. `sizes` counts the examples and the frames."""

    trace: Any
    sizes: tf.Tensor
    is_stateful: bool = False
    training: bool = False
    is_plain_lstm: bool = False

    def __post_init__(self) -> None:
        self._number = next(self.trace.loop_numbers)
        self.feedbacks: list[tf.Tensor] = []

    def state(self, shape: Any, dtype: Any, start: _Start, **fields: Any) -> tf.Tensor:
        """What each step finds."""
        attrs = {"loop": self._number, "is_stateful": self.is_stateful, "first": start.first_kept}
        attrs["is_plain_lstm"] = self.is_plain_lstm
        inputs = [self.sizes, *(() if start.given is None else [start.given])]
        previous = self.trace.record("Previous", inputs, (None, *shape), dtype, attrs=attrs)
        return self.trace.record(
            "Quantize", [previous], previous.shape, fields={"role": "state", **fields}
        )

    def feed_back(self, following: tf.Tensor, state: tf.Tensor, **fields: Any) -> tf.Tensor:
        """The next state, on the grid of the state."""
        self.feedbacks.append(
            self.trace.record("Feedback", [following, state], state.shape, fields=fields)
        )
        return self.feedbacks[-1]

    def result(self, op: str, rows: tf.Tensor, leading: Any) -> tf.Tensor:
        """It reads all the feedbacks, which would otherwise be lost as unused."""
        inputs = [rows, self.sizes, *self.feedbacks]
        return self.trace.record(op, inputs, (*leading, *rows.shape[1:]))

    def factors(self, shape: Any, rate: float, each_step: bool = False) -> tf.Tensor:
        """Dropout's factors for rows of this shape. Unless `each_step`, a clip's are all alike."""
        sizes = tf.stack([tf.reduce_prod(self.sizes), 1]) if each_step else self.sizes
        options = {"attrs": {"rate": rate, "shape": list(shape[1:])}, "training": self.training}
        return self.trace.record("DropoutFactors", [sizes], shape, tf.int32, **options)

    def dropout(self, rows: tf.Tensor, rate: float, each_step: bool = False) -> tf.Tensor:
        if not 0 < rate < 1:
            return rows
        factors = self.factors(rows.shape, rate, each_step)
        return self.trace.record("Dropped", [rows, factors], rows.shape)

    def dense(self, rows: tf.Tensor, kernel: Any, bias: Any, **fields: Any) -> tf.Tensor:
        operands = [rows, kernel, *(() if bias is None else [bias])]
        options = {"attrs": _DENSE, "fields": {"reads_8_bits": True, **fields}}
        return self.trace.record("Linear", operands, (None, kernel.shape[-1]), **options)


Step = Callable[[_Loop, Any, tf.Tensor, Tensors], tuple[tf.Tensor, Tensors]]


def _is_standard_lstm(cell: Any) -> bool:
    """Whether the fused integer LSTM computes what it does."""
    if _step_for(cell) is not _lstm:
        return False
    activations = compat.keras_of(cell).activations
    return cell.activation is activations.tanh and cell.recurrent_activation is activations.sigmoid


def _lstm(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> tuple[tf.Tensor, Tensors]:
    h, c = states
    fixed = {"limits": _GATE_LIMITS} if _is_standard_lstm(cell) else {}
    x, h = loop.dropout(x, cell.dropout), loop.dropout(h, cell.recurrent_dropout)
    terms = [
        loop.dense(x, cell.kernel, cell.bias, role="input", **fixed),
        loop.dense(h, cell.recurrent_kernel, None, role="recurrent", **fixed),
    ]
    gates = loop.trace.record("AddV2", terms, terms[0].shape, fields={"role": "gates", **fixed})
    admit, keep, news, show = tf.split(gates, 4, -1)
    gate = cell.recurrent_activation
    terms = [gate(keep) * c, gate(admit) * cell.activation(news)]
    c = tf.add(*(loop.trace.record("OnGridOf", [term, c], c.shape) for term in terms))
    factors = [gate(show), cell.activation(c)]
    within_one = {"limits": _UNIT_LIMITS} if fixed else {}
    h = loop.trace.record("Mul", factors, h.shape, fields=within_one)
    return h, [h, c]


def _gru(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> tuple[tf.Tensor, Tensors]:
    (h,), split = states, 2 * cell.units
    biases = tf.unstack(cell.bias) if cell.use_bias and cell.reset_after else [cell.bias, None]
    x, read = loop.dropout(x, cell.dropout), loop.dropout(h, cell.recurrent_dropout)
    x = loop.dense(x, cell.kernel, biases[0], role="input")
    kernel = cell.recurrent_kernel if cell.reset_after else cell.recurrent_kernel[:, :split]
    inner = loop.dense(read, kernel, biases[1], role="recurrent")
    gates = x[:, :split] + (inner[:, :split] if cell.reset_after else inner)
    keep, reset = tf.split(cell.recurrent_activation(gates), 2, -1)
    if cell.reset_after:
        memory = reset * inner[:, split:]
    else:
        memory = loop.dense(reset * read, cell.recurrent_kernel[:, split:], None, role="candidate")
    news = cell.activation(x[:, split:] + memory)
    h = news + keep * (h - news)
    return h, [h]


def _simple(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> tuple[tf.Tensor, Tensors]:
    x, h = loop.dropout(x, cell.dropout), loop.dropout(states[0], cell.recurrent_dropout)
    x = loop.dense(x, cell.kernel, cell.bias, role="input")
    h = cell.activation(x + loop.dense(h, cell.recurrent_kernel, None, role="recurrent"))
    return h, [h]


def _traced(loop: _Loop, cell: Any, x: tf.Tensor, states: Tensors) -> tuple[tf.Tensor, Tensors]:
    """Any other cell. Its dropout is recorded in both traces, and acts only in training."""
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
    with compat.shadowed(hooks):
        output, following = cell(x, list(states), **options)
    return output, tf.nest.flatten(following)


def _dropout_layer_hooks(loop: _Loop, cell: Any) -> Iterator[tuple[Any, str, Any]]:
    """Hooks for the `Dropout` layers in a cell, which draw anew at each step."""

    def hook(layer: Any) -> Callable[..., tf.Tensor]:
        def call(inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
            acting = copy.copy(loop)
            acting.training = loop.training and bool(training)
            return acting.dropout(inputs, layer.rate, each_step=True)

        return tf.autograph.experimental.do_not_convert(call)

    plain = compat.keras_of(cell).layers.Dropout
    for part in compat.parts(cell) if compat.is_layer(cell) else ():
        if type(part) is plain and part.noise_shape is None:
            yield part, "call", hook(part)


def _mask_hooks(loop: _Loop, cell: Any) -> Iterator[tuple[Any, str, Any]]:
    """Hooks for the methods by which a cell asks Keras for masks that last for a whole clip.

    Keras would keep such a mask in Python. `simplify` makes "Dropped" of each product with these.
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
    layers = compat.keras_of(cell).layers
    known = (step for name, step in _STEPS.items() if type(cell).call is getattr(layers, name).call)
    return next(known, _traced)


def _state_shapes(layer: Any, cell: Any, x: tf.Tensor) -> list[tuple[int, ...]]:
    if _is_convolutional(cell):
        frame = layer.compute_output_shape(tuple(x.shape))
        frame = tuple(frame[0] if layer.return_state else frame)
        return [frame[2 if layer.return_sequences else 1 :]] * 2
    sizes = cell.state_size if isinstance(cell.state_size, list | tuple) else [cell.state_size]
    return [tuple(tf.TensorShape(size)) for size in sizes]


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, *x.shape[2:]])


def _with_initial_states(inputs: Any, options: dict[str, Any]) -> tuple[tf.Tensor, Tensors]:
    """tf_keras passes them after the input, and Keras 3 by name."""
    x, *given = tf.nest.flatten(inputs)
    named = options.get("initial_state")
    return x, given if named is None else tf.nest.flatten(named)


def _starts(layer: Any, x: tf.Tensor, given: Tensors) -> list[_Start]:
    """Where each state starts, in the flat order. Any that are left out start at zero."""
    if given or _is_convolutional(layer.cell):
        return [_Start(state) for state in given]
    is_keras3 = compat.is_keras3(compat.keras_of(layer))
    own = tf.nest.flatten(layer.get_initial_state(tf.shape(x)[0] if is_keras3 else x))
    own = [tf.cast(state, x.dtype) for state in own]
    if not layer.stateful or all(map(_is_zeros, own)):
        return [_Start(None if _is_zeros(state) else state) for state in own]
    # Keras starts a stateful layer from the cell's own state just once. A reset gives zeros.
    with tf.init_scope():
        first = [np.asarray(state, "float32").tolist() for state in first_states(layer)]
    return list(map(_Start, own, first))


def _is_zeros(x: tf.Tensor) -> bool:
    while tf.is_symbolic_tensor(x) and x.op.type in ("Cast", "Identity", "Fill"):
        x = x.op.inputs[-1]
    value = tf.get_static_value(x)
    return value is not None and not np.any(value)


def record_rnn(trace: Any, layer: Any, inputs: Any, **options: Any) -> Any:
    x, given = _with_initial_states(inputs, options)
    mask = next(iter(tf.nest.flatten(options.get("mask"))), None)
    if options.get("constants") is not None or None in x.shape[2:]:
        reason = "has constants, or frames of open size"
        return type(layer).call(
            layer, trace.record("Refused", [x], x.shape, attrs={"reason": reason}), **options
        )
    x = tf.cast(x, layer.compute_dtype)
    starts = iter(_starts(layer, x, given))
    # Keras 3 starts each call from a given state, and tf_keras only until it has kept one.
    is_stateful = layer.stateful and not (given and compat.is_keras3(compat.keras_of(layer)))
    is_time_major = getattr(layer, "time_major", False)
    x, mask = (_oriented(y, is_time_major, layer.go_backwards) for y in (x, mask))
    sizes, rows = tf.shape(x)[:2], _rows(x)
    is_stack = isinstance(layer.cell, compat.keras_of(layer).layers.StackedRNNCells)
    final_states = []
    for cell in layer.cell.cells if is_stack else [layer.cell]:
        loop = _Loop(trace, sizes, is_stateful, bool(options.get("training")))
        loop.is_plain_lstm = _is_standard_lstm(cell) and mask is None
        shapes = _state_shapes(layer, cell, x)
        initial = [next(starts, _Start()) for _ in shapes]
        rows, states = _record_cell(
            loop, layer, cell, rows, mask, zip(shapes, initial, strict=True)
        )
        final_states.append([loop.result("LastStep", state, x.shape[:1]) for state in states])
        clips, last = (
            loop.result("EveryStep", rows, x.shape[:2]),
            loop.result("LastStep", rows, x.shape[:1]),
        )
        rows = _rows(clips)
    output = _oriented(clips, is_time_major, False) if layer.return_sequences else last
    if not layer.return_state:
        return output
    if len(final_states) == 1:
        return [output, *final_states[0]]
    return [output, *(states if len(states) > 1 else states[0] for states in final_states)]


def _oriented(x: Any, is_time_major: bool, is_reversed: bool) -> Any:
    if x is not None and is_time_major:
        x = tf.transpose(x, [1, 0, *range(2, x.shape.rank)])
    return tf.reverse(x, [1]) if x is not None and is_reversed else x


def _record_cell(
    loop: _Loop, layer: Any, cell: Any, rows: tf.Tensor, mask: Any, starts: Any
) -> tuple[tf.Tensor, Tensors]:
    """The cell's output and its next states, for all rows."""
    starts = list(starts)
    # The fused LSTM's first state has 8 bits. `loops.py` gives all else 16.
    fields = [
        {"bits": NARROW} if _is_standard_lstm(cell) and not i else {} for i in range(len(starts))
    ]
    states = [
        loop.state(shape, rows.dtype, initial, **own)
        for (shape, initial), own in zip(starts, fields, strict=True)
    ]
    output, following = _step_for(cell)(loop, cell, rows, states)

    def unless_masked(new: tf.Tensor, old: Any, **own: Any) -> tf.Tensor:
        if mask is None:
            return new
        counts = tf.reshape(tf.cast(mask, tf.bool), [-1, *[1] * (new.shape.rank - 1)])
        old = tf.cast(old, new.dtype)
        return loop.trace.record("SelectV2", [counts, new, old], new.shape, new.dtype, fields=own)

    fed = [
        loop.feed_back(unless_masked(new, old, **own), old, **own)
        for new, old, own in zip(following, states, fields, strict=True)
    ]
    is_state = [output is state for state in following]
    output = fed[is_state.index(True)] if any(is_state) else output
    starts_at_zero = (
        any(is_state) and starts[is_state.index(True)][1].given is None and not loop.is_stateful
    )
    if mask is not None and layer.zero_output_for_mask:
        output = unless_masked(output, 0.0, **fields[0])
    elif mask is not None and not starts_at_zero:  # a masked step repeats the last output
        loop.is_stateful = False
        before = loop.state(output.shape[1:], output.dtype, _Start())
        output = loop.feed_back(unless_masked(output, before), before)
    return output, fed


def record_bidirectional(trace: Any, layer: Any, inputs: Any, **options: Any) -> Any:
    """Keras 3 may run both directions in one operator of its own."""
    x, given = _with_initial_states(inputs, options)
    shared = {
        "mask": next(iter(tf.nest.flatten(options.get("mask"))), None),
        "training": options.get("training"),
    }
    halves = given[: len(given) // 2], given[len(given) // 2 :]
    (ahead, *states), (back, *more) = (
        tf.nest.flatten(inner(x, initial_state=start or None, **shared))
        for inner, start in zip((layer.forward_layer, layer.backward_layer), halves, strict=True)
    )
    if layer.return_sequences:
        back = tf.reverse(back, [0 if getattr(layer.forward_layer, "time_major", False) else 1])
    merged = {
        "concat": lambda: [tf.concat([ahead, back], -1)],
        "sum": lambda: [ahead + back],
        "ave": lambda: [(ahead + back) / 2],
        "mul": lambda: [ahead * back],
        None: lambda: [ahead, back],
    }[layer.merge_mode]()
    results = [*merged, *states, *more]
    return results if len(results) > 1 else results[0]


def record_float_recurrence(trace: Any, layer: FloatRecurrence, inputs: Tensors, **_: Any) -> Any:
    """The loop of a model from `to_float`, which gives rows."""
    sizes, initial = layer.sizes_and_initial(inputs)
    loop = _Loop(trace, sizes, layer.wiring.is_stateful)
    starts = zip(layer.wiring.state_shapes, initial, strict=True)
    states = [loop.state(shape, tf.float32, _Start(start)) for shape, start in starts]
    slots = layer.step([*inputs, *states])
    for slot, state in zip(layer.wiring.feedbacks, states, strict=True):
        slots[slot] = loop.feed_back(slots[slot], state)
    return [
        _rows(loop.result("EveryStep", slots[slot], (None, None))) for slot in layer.wiring.results
    ]
