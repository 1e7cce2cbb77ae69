"""Tracing a model's own steps on a copy of it, to see which of its layers they call.

`overrides.py` starts the dry run before the conversion, which quantizes those layers apart.
`model.py` uses its other findings afterwards.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from kqat.core import compat
from kqat.core.compat import subclassing

_BATCH = 8  # for an open batch axis, since a step may need a definite size
_FAILED = object()


class _Call(NamedTuple):
    """A completed call of a layer during the dry run.

    Attributes:
        layer: The float model's layer, even if it was the copy that ran.
        signature: What it was called on, as `_signature` gives it.
        is_direct: Whether the step made the call itself, and not through another layer.
        is_copy: Whether the copy ran. If not, the step reached the original by a global name.
    """

    layer: compat.Layer
    signature: Any
    is_direct: bool
    is_copy: bool


class DryRun:
    """One symbolic run of a model's `call` and of its own steps. No variable changes.

    The training data and what `compile` will add are not known yet, so stand-ins take their place,
    and a step may fail halfway. A layer call that is missed in this way still works later. That
    layer then rounds only its kernels (see `attributes.py`).

    Args:
        model: The float model.
        members: Its own methods, by name.
        steps: The names of the steps that it overrides.
        inputs: Its symbolic inputs.

    Attributes:
        separable: The layers with weights that a step calls directly, and that a model of their own
            can replace. Each is always called on tensors of the same shapes, and on nothing else.
        readers: For the name of each layer that `call` passes model inputs to unchanged, the
            positions of those inputs in flat order.
        global_layers: The names of the float model's layers that a step reaches by a global name,
            and not through `self`. The quantized model cannot redirect those.
    """

    def __init__(
        self, model: compat.Model, members: Mapping[str, Any], steps: Sequence[str], inputs: Any
    ) -> None:
        self.readers: dict[str, list[int]] = {}
        self._inputs: list[tf.Tensor] = []  # while `call` is traced
        self._calls: list[_Call] = []  # of the run that is under way
        self._depth = 0  # how many calls of layers are under way
        copier = compat.Copier(model)
        clone = copier(model)
        layers = compat.layers_in(model)
        spies = [(copier(x), "call", self._spy(x, copier(x).call, True)) for x in layers]
        spies += [(x, "call", self._spy(x, x.call, False)) for x in layers]
        _prepare(clone, {name: copier.method(member) for name, member in members.items()})
        with (
            warnings.catch_warnings(action="ignore"),
            compat.ScratchGraph("dry_run").as_default() as graph,
            compat.functions_inlined(),
            compat.patch_attributes(spies),
        ):
            x = tf.nest.map_structure(lambda t: _batch(t.shape, t.dtype), inputs)
            self._inputs = tf.nest.flatten(x)
            outputs, forward = self._run(functools.partial(clone, training=False), x)
            self._inputs = []
            # A SavedModel's graph reads its own variables, whichever copy of its layer runs it.
            known = {id(outer) for outer, _ in graph.captures}
            # Keras's own test step calls `compute_loss` and `compute_metrics`.
            names = dict.fromkeys(x if x.endswith("_step") else "test_step" for x in steps)
            calls: list[_Call] = []
            for name in () if outputs is _FAILED else names:
                calls += self._best_run(getattr(clone, name), _batches(x, outputs), forward)
        read = {id(outer) for outer, _ in graph.captures} - known
        weights = compat.describe_weights(model)
        reached = [x.owner for x in weights if read & set(map(id, compat.handles(x.variable)))]
        reached += [x.layer for x in calls if x.is_direct and not x.is_copy and x.layer.weights]
        self.global_layers = [layer.name for layer in dict.fromkeys(reached)]
        direct = dict.fromkeys(x.layer for x in calls if x.is_direct and x.layer is not model)
        signatures = _signatures([*forward, *calls])
        self.separable = []
        for layer in direct:
            has_one_signature = len(signatures[layer]) == 1 and None not in signatures[layer]
            holds_another = any(inner in direct for inner in compat.layer_tree(layer)[1:])
            if layer.weights and has_one_signature and not holds_another:
                self.separable.append(layer)

    def _run(self, function: Callable, data: Any) -> tuple[Any, list[_Call]]:
        """Return the function's result or `_FAILED`, and the layer calls that it completed."""
        self._depth, self._calls = 0, []
        try:
            return function(data), self._calls
        except Exception:  # the code is the user's, and may expect other data
            return _FAILED, self._calls

    def _best_run(
        self, step: Callable, batches: Iterable[Any], forward: list[_Call]
    ) -> list[_Call]:
        """Try the step on each form of batch, and return its calls on the form that suits it best.

        That is the first on which it finishes, and calls each layer as the `forward` pass did. If
        there is none, it is the one with the most such calls.
        """
        signatures, runs = _signatures(forward), []
        for data in batches:
            result, calls = self._run(step, data)
            fits = [x.signature in signatures[x.layer] for x in calls if x.layer in signatures]
            if result is not _FAILED and all(fits):
                return calls
            runs.append(((sum(fits), result is not _FAILED), calls))
        return max(runs, key=lambda run: run[0])[1]

    def _spy(self, layer: compat.Layer, call: Callable, is_copy: bool) -> Callable:
        """Make a replacement for `call` that notes each call of `layer`."""

        def spy(*args: Any, **kwargs: Any) -> Any:
            signature = _signature(args, kwargs)
            positions = {id(x): index for index, x in enumerate(self._inputs)}
            given = [positions.get(id(x), -1) for x in tf.nest.flatten(args[:1])]
            if self._depth and given and -1 not in given:
                self.readers.setdefault(layer.name, given)
            self._depth += 1
            result = call(*args, **kwargs)
            self._depth -= 1
            self._calls.append(_Call(layer, signature, not self._depth, is_copy))
            return result

        return compat.without_autograph(spy, call)


def _signatures(calls: Iterable[_Call]) -> dict[compat.Layer, set[Any]]:
    """Map each layer to the different signatures that it was called with."""
    signatures: dict[compat.Layer, set[Any]] = {}
    for call in calls:
        signatures.setdefault(call.layer, set()).add(call.signature)
    return signatures


def _signature(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the shapes (without the batch axis) and types of a call's first argument.

    Returns None if the call involves more than that: other arguments, a mask, or a non-tensor.
    """
    others = [*args[1:], *(value for key, value in kwargs.items() if key != "training")]
    tensors = tf.nest.flatten(args[:1])
    is_plain = all(tf.is_tensor(x) and compat.mask_of(x) is None and x.shape.rank for x in tensors)
    if not tensors or not is_plain or any(value is not None for value in tf.nest.flatten(others)):
        return None
    return tuple((tuple(x.shape[1:]), x.dtype.is_floating or x.dtype) for x in tensors)


def _batch(shape: Any, dtype: Any) -> tf.Tensor:
    """Make a placeholder with a definite batch size."""
    return tf.raw_ops.Placeholder(dtype=dtype, shape=[shape[0] or _BATCH, *shape[1:]])


def _batches(x: Any, outputs: Any) -> Iterator[Any]:
    """Yield the usual forms of a training batch, as placeholders.

    The inputs come with targets or class numbers, alone, with sample weights, or as several views
    for contrastive learning.
    """
    targets = tf.nest.map_structure(lambda y: _batch(y.shape, y.dtype), outputs)
    classes = tf.nest.map_structure(lambda y: _batch(y.shape[:-1] or y.shape, "int32"), outputs)
    weights = _batch(tf.nest.flatten(x)[0].shape[:1], "float32")
    yield from ((x, targets), x, (x, classes), (x, targets, weights), (x, classes, weights))
    yield from ((x,), (x, x), (x, x, x), ((x, x), classes))


class _Stub:
    """Stands for anything that is missing before `compile`, such as an optimizer or a loss."""

    def __getattr__(self, name: str) -> "_Stub":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        return tf.zeros(())


def _prepare(clone: compat.Model, members: Mapping[str, Any]) -> None:
    """Give the copy its own methods, a loss that takes any data, and stubs for the rest."""
    module = compat.keras_of(clone)
    module.Model.compile(clone, "sgd", lambda _, y: tf.reduce_sum(tf.cast(y, tf.float32)))
    # With no weights to train, no optimizer of the user's is built for those of the copy.
    clone.trainable = False
    for name, value in list(vars(clone).items()):
        if isinstance(value, module.optimizers.Optimizer):
            object.__setattr__(clone, name, _Stub())
    object.__setattr__(clone, "optimizer", _Stub())
    kept = {name: member for name, member in members.items() if not name.startswith("__")}
    body = {**kept, "__getattr__": lambda _, name: getattr(_Stub(), name)}
    subclassing.change_class(clone, type(type(clone).__name__, (type(clone),), body))
