"""What a layer can learn about the call that it is in, and what it can tell Keras's losses."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.saved_model import save_context

from kqat.core.compat.kerases import Keras
from kqat.core.compat.tracing import is_scratch_graph

_EVALUATING = ContextVar("evaluating", default=False)
_MODEL_KERAS: ContextVar[Keras | None] = ContextVar("model_keras", default=None)
_NO_REPLICA = tf.distribute.get_replica_context()
_FOR_LOSSES = "kqat_tensors_for_losses"


@contextmanager
def holding(variable: ContextVar, value: Any) -> Iterator[None]:
    """Set a context variable for a while."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_taping() -> bool:
    """Whether a `tf.GradientTape` is recording."""
    return bool(record.could_possibly_record())


def wants_only_shapes() -> bool:
    """Whether Keras 3 traces a call only to learn its outputs' shapes, as `fit` first does."""
    return in_symbolic_scope() and not tf.executing_eagerly()


def untaped() -> AbstractContextManager[None]:
    """For a while, no tape records."""
    return record.stop_recording()


def evaluating() -> AbstractContextManager[None]:
    """The scope of a quantized model's `test_step`."""
    return holding(_EVALUATING, True)


def is_evaluating() -> bool:
    """Whether a quantized model runs its `test_step`, as it does in `evaluate` and validation."""
    return _EVALUATING.get()


def in_quantized_model(module: Keras) -> AbstractContextManager[None]:
    """The scope of a call of a whole quantized model, which belongs to this Keras."""
    return holding(_MODEL_KERAS, module)


def is_in_quantized_model() -> bool:
    """Whether a whole quantized model is being called."""
    return _MODEL_KERAS.get() is not None


def is_converting() -> bool:
    """Whether the graph that is being traced may become a SavedModel or a converter's file.

    Keras 3 traces such a graph before it starts to save. So there it is any graph of a quantized
    model that is not for a step of Keras's, a backward pass, shapes, or kqat's own use.
    """
    if save_context.in_save_context():
        return True
    is_in_step = tf.distribute.get_replica_context() is not _NO_REPLICA
    is_scratch = in_symbolic_scope() or is_scratch_graph(tf.compat.v1.get_default_graph())
    return _MODEL_KERAS.get() is keras and not (is_in_step or is_scratch or is_taping())


def unless_scored(deployed: tf.Tensor, for_losses: tf.Tensor) -> tf.Tensor:
    """In a graph: `deployed`, or `for_losses` if the same graph goes on to ask for layers' losses.

    Keras calls a layer alike in `evaluate` and in `predict`. When the model is the user's, with a
    quantized one inside it, only what it does afterwards tells the two apart.
    """
    result = with_logits(tf.identity(deployed), logits_of(for_losses))
    pending = getattr(result.graph, _FOR_LOSSES, [])
    setattr(result.graph, _FOR_LOSSES, [*pending, (result, for_losses)])
    return result


def note_scoring() -> None:
    """The graph that is being traced computes a loss: see `unless_scored`."""
    # tf_keras also reads the list of losses to add one, and in the graphs of a SavedModel.
    if not (tf.executing_eagerly() or is_in_quantized_model() or save_context.in_save_context()):
        graph = tf.compat.v1.get_default_graph()
        for result, for_losses in getattr(graph, _FOR_LOSSES, ()):
            result.op._update_input(0, for_losses)
        setattr(graph, _FOR_LOSSES, [])


def unconverted(hook: Callable, like: Callable | None = None) -> Callable:
    """A `call` that AutoGraph leaves alone. Keras sees the arguments of `like`, or else its own."""
    wrapper = tf.autograph.experimental.do_not_convert(hook)
    wrapper.__signature__ = inspect.signature(like or hook)
    return wrapper


def logits_of(probabilities: tf.Tensor) -> tf.Tensor | None:
    """The input of the softmax or sigmoid that gave this tensor, if it is noted there."""
    return getattr(probabilities, "_keras_logits", None)


def with_logits(probabilities: tf.Tensor, logits: tf.Tensor | None) -> tf.Tensor:
    """Note the logits as Keras's activations do. Its cross-entropies then start from them."""
    if logits is not None:
        probabilities._keras_logits = logits
    return probabilities


def mask_of(tensor: Any) -> tf.Tensor | None:
    """The mask that Keras has attached to a layer's result, if any."""
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    """Attach the mask that later layers, losses and metrics take for this tensor's."""
    tensor._keras_mask = mask


def is_metric_result(value: Any) -> bool:
    """Whether calling one of tf_keras's metrics gave this value."""
    return hasattr(value, "_metric_obj")


def has_custom_gradient(op: tf.Operation) -> bool:
    """Whether `op` ends a `tf.custom_gradient` function whose gradient is its author's choice."""
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return False
    author = inspect.getclosurevars(_tape_gradient(op)).nonlocals["grad_fn"]
    # Those of `tf.nn.silu` and `tf.recompute_grad` are the true gradient, with less memory.
    module = author.__module__ if inspect.isfunction(author) else ""
    is_true = module.endswith(("ops.nn_impl", "ops.math_ops")) or "recompute_grad" in repr(author)
    return not (is_true and module.startswith("tensorflow."))


def custom_result_count(op: tf.Operation) -> int:
    """How many of the operator's inputs are the function's results. Its arguments follow them."""
    return inspect.getclosurevars(_tape_gradient(op)).nonlocals["flat_result_len"]


def custom_gradients(op: tf.Operation, upstream: Sequence[tf.Tensor]) -> list[tf.Tensor | None]:
    """Run the gradient function of `op`: one gradient for each argument and variable."""
    return _tape_gradient(op)(*upstream)[len(upstream) :]


def _tape_gradient(op: tf.Operation) -> Callable[..., list[tf.Tensor | None]]:
    return inspect.getclosurevars(ops.get_gradient_function(op)).nonlocals["tape_grad_fn"]
