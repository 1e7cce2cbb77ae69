"""Tracing a model's own steps on a copy of it, to see which of its layers they call."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core import compat

_BATCH = 8
_FAILED = object()


class _Call(NamedTuple):
    """A call of one of the float model's layers, or of its copy."""

    layer: compat.Layer
    form: Any  # see `_form`
    is_direct: bool  # no other layer made it
    is_copy: bool


class Rehearsal:
    """One symbolic run of a model's `call` and of its own steps. No variable changes.

    The data and what `compile` will add are not known yet, so they are made up, and a step may
    stop early. That costs only precision: `attributes.py` lets a step call any other layer too.

    Args:
        model: The float model.
        members: Its own methods, by name.
        steps: The names of its own steps.
        inputs: Its symbolic inputs.

    Attributes:
        separable: The layers that a step calls for itself, and for which a model of their own can
            stand: each is always called on tensors of one shape, and on nothing else.
        readers: By its name, each layer that `call` gives just inputs of the model, and the
            positions of those in the flat order.
        outsiders: The names of the float model's layers that a step reaches other than through
            the model that runs it.
    """

    def __init__(
        self, model: compat.Model, members: Mapping[str, Any], steps: Sequence[str], inputs: Any
    ) -> None:
        self.readers: dict[str, list[int]] = {}
        self._inputs: list[tf.Tensor] = []  # while `call` is traced
        self._calls: list[_Call] = []  # of the run that is under way
        self._depth = 0  # how many calls of layers are under way
        copier = compat.Copier(model)
        twin = copier(model)
        layers = [x for x in compat.parts(model) if compat.is_layer(x)]
        spies = [(copier(x), "call", self._spy(x, copier(x).call, True)) for x in layers]
        spies += [(x, "call", self._spy(x, x.call, False)) for x in layers]
        _prepare(twin, {name: copier.method(member) for name, member in members.items()})
        with (
            warnings.catch_warnings(action="ignore"),
            compat.new_graph("rehearsal").as_default() as graph,
            compat.functions_inlined(),
            compat.shadowed(spies),
        ):
            x = tf.nest.map_structure(lambda t: _made_up(t.shape, t.dtype), inputs)
            self._inputs = tf.nest.flatten(x)
            outputs, forward = self._run(functools.partial(twin, training=False), x)
            self._inputs = []
            # A SavedModel's graph reads its own variables, whichever copy of its layer runs it.
            known = {id(outer) for outer, _ in graph.captures}
            # Keras's own test step calls `compute_loss` and `compute_metrics`.
            names = dict.fromkeys(x if x.endswith("_step") else "test_step" for x in steps)
            calls = [
                call
                for name in (() if outputs is _FAILED else names)
                for call in self._best_run(getattr(twin, name), _batches(x, outputs), forward)
            ]
        read = {id(outer) for outer, _ in graph.captures} - known
        facts = compat.weight_facts(model)
        reached = [x.owner for x in facts if read & set(map(id, compat.handles(x.variable)))]
        reached += [x.layer for x in calls if x.is_direct and not x.is_copy and x.layer.weights]
        self.outsiders = [layer.name for layer in dict.fromkeys(reached)]
        direct = dict.fromkeys(x.layer for x in calls if x.is_direct and x.layer is not model)
        forms = _forms([*forward, *calls])
        self.separable = [
            layer
            for layer in direct
            if layer.weights
            and len(forms[layer]) == 1
            and None not in forms[layer]
            and not any(inner in direct for inner in compat.parts(layer)[1:])
        ]

    def _run(self, function: Callable, data: Any) -> tuple[Any, list[_Call]]:
        """The function's result or `_FAILED`, and the calls of layers that it has completed."""
        self._depth, self._calls = 0, []
        try:
            return function(data), self._calls
        except Exception:  # the code is the user's, and may expect other data
            return _FAILED, self._calls

    def _best_run(
        self, step: Callable, batches: Iterable[Any], forward: list[_Call]
    ) -> list[_Call]:
        """The step's calls on the batch that it gets furthest with, in the shapes of `forward`."""
        forms, runs = _forms(forward), []
        for data in batches:
            result, calls = self._run(step, data)
            fits = [call.form in forms[call.layer] for call in calls if call.layer in forms]
            if result is not _FAILED and all(fits):
                return calls
            runs.append(((sum(fits), result is not _FAILED), calls))
        return max(runs, key=lambda run: run[0])[1]

    def _spy(self, layer: compat.Layer, call: Callable, is_copy: bool) -> Callable:
        def spy(*args: Any, **kwargs: Any) -> Any:
            form = _form(args, kwargs)
            positions = {id(x): index for index, x in enumerate(self._inputs)}
            given = [positions.get(id(x), -1) for x in tf.nest.flatten(args[:1])]
            if self._depth and given and -1 not in given:
                self.readers.setdefault(layer.name, given)
            self._depth += 1
            result = call(*args, **kwargs)
            self._depth -= 1
            self._calls.append(_Call(layer, form, not self._depth, is_copy))
            return result

        return compat.unconverted(spy, call)


def _forms(calls: Iterable[_Call]) -> dict[compat.Layer, set[Any]]:
    forms: dict[compat.Layer, set[Any]] = {}
    for call in calls:
        forms.setdefault(call.layer, set()).add(call.form)
    return forms


def _form(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The shapes and types of a call's first argument. None if there is more to the call."""
    others = [*args[1:], *(value for key, value in kwargs.items() if key != "training")]
    tensors = tf.nest.flatten(args[:1])
    is_plain = all(tf.is_tensor(x) and compat.mask_of(x) is None and x.shape.rank for x in tensors)
    if not tensors or not is_plain or any(value is not None for value in tf.nest.flatten(others)):
        return None
    return tuple((tuple(x.shape[1:]), x.dtype.is_floating or x.dtype) for x in tensors)


def _made_up(shape: Any, dtype: Any) -> tf.Tensor:
    return tf.raw_ops.Placeholder(dtype=dtype, shape=[shape[0] or _BATCH, *shape[1:]])


def _batches(x: Any, outputs: Any) -> Iterator[Any]:
    """The usual forms of a batch: with targets or class numbers, alone, weighted, or in views."""
    targets = tf.nest.map_structure(lambda y: _made_up(y.shape, y.dtype), outputs)
    classes = tf.nest.map_structure(lambda y: _made_up(y.shape[:-1] or y.shape, "int32"), outputs)
    weights = _made_up(tf.nest.flatten(x)[0].shape[:1], "float32")
    yield from ((x, targets), x, (x, classes), (x, targets, weights), (x, classes, weights))
    yield from ((x,), (x, x), (x, x, x), ((x, x), classes))


class _Absent:
    """Stands for what is not there before `compile`, such as an optimizer or a loss function."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        return tf.zeros(())


def _prepare(twin: compat.Model, members: Mapping[str, Any]) -> None:
    """Give the copy its own methods, a loss for any data, and a stand-in for all that it lacks."""
    module = compat.keras_of(twin)
    module.Model.compile(twin, "sgd", lambda _, y: tf.reduce_sum(tf.cast(y, tf.float32)))
    # With no weights to train, no optimizer of the user's is built for those of the copy.
    twin.trainable = False
    for name, value in list(vars(twin).items()):
        if isinstance(value, module.optimizers.Optimizer):
            object.__setattr__(twin, name, _Absent())
    object.__setattr__(twin, "optimizer", _Absent())
    kept = {name: member for name, member in members.items() if not name.startswith("__")}
    body = {**kept, "__getattr__": lambda _, name: getattr(_Absent(), name)}
    compat.change_class(twin, type(type(twin).__name__, (type(twin),), body))
