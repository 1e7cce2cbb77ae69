"""What a layer can learn about the call that it is in, and what it can tell Keras about a result.

Keras passes a layer only a `training` flag. kqat's layers also need to know whether they are being
evaluated, differentiated, exported, or traced only for shapes. The first functions here answer
that. The later ones read and write the notes that Keras keeps on tensors (logits and masks).
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import record
from tensorflow.python.saved_model import save_context

from kqat.core.compat.kerases import Keras
from kqat.core.compat.tracing import ScratchGraph

_EVALUATING = ContextVar("evaluating", default=False)
_MODEL_KERAS: ContextVar[Keras | None] = ContextVar("model_keras", default=None)
_NO_REPLICA = tf.distribute.get_replica_context()
# The attribute of a graph that lists the pending (result, replacement) pairs of
# `swap_if_loss_follows`.
_FOR_LOSSES = "kqat_tensors_for_losses"


@contextmanager
def holding(variable: ContextVar, value: Any) -> Iterator[None]:
    """Set a context variable to `value` for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_taping() -> bool:
    """Tell whether a `tf.GradientTape` is recording."""
    return bool(record.could_possibly_record())


def wants_only_shapes() -> bool:
    """Tell whether Keras 3 is tracing a call only for its output shapes, as `fit` first does."""
    return in_symbolic_scope() and not tf.executing_eagerly()


def without_tape() -> AbstractContextManager[None]:
    """Return a context in which no `tf.GradientTape` records."""
    return record.stop_recording()


def evaluating() -> AbstractContextManager[None]:
    """Return the context that a quantized model enters for its `test_step`."""
    return holding(_EVALUATING, True)


def is_evaluating() -> bool:
    """Tell whether a quantized model is in its `test_step`, as in `evaluate` and validation."""
    return _EVALUATING.get()


def in_quantized_model(module: Keras) -> AbstractContextManager[None]:
    """Return the context that a quantized model of the Keras `module` enters for its `call`."""
    return holding(_MODEL_KERAS, module)


def is_in_quantized_model() -> bool:
    """Tell whether a whole quantized model is being called, and not just one of its layers."""
    return _MODEL_KERAS.get() is not None


def is_exporting() -> bool:
    """Tell whether the graph that is being traced may become a SavedModel or a converter's file.

    Keras 3 traces such a graph before it starts to save, and gives no sign of it. So for a
    quantized Keras 3 model, every graph counts unless it is known to serve something else: a step
    of Keras's, a backward pass, shape inference, or kqat's own tracing.
    """
    if save_context.in_save_context():
        return True
    is_in_step = tf.distribute.get_replica_context() is not _NO_REPLICA
    is_scratch = in_symbolic_scope() or isinstance(tf.compat.v1.get_default_graph(), ScratchGraph)
    return _MODEL_KERAS.get() is keras and not (is_in_step or is_scratch or is_taping())


def swap_if_loss_follows(deployed: tf.Tensor, for_losses: tf.Tensor) -> tf.Tensor:
    """Return `deployed`, to be swapped for `for_losses` if the same graph later computes a loss.

    Keras calls a layer alike in `evaluate` and in `predict`. When a quantized model is nested in a
    model of the user's, only what happens afterwards tells the two apart: `evaluate` asks the
    layers for their losses. `note_loss_computed` then rewires the graph. This works only while
    tracing.

    Args:
        deployed: The output as the exported model gives it.
        for_losses: The output that a loss should see, of the same shape and type.
    """
    result = with_logits(tf.identity(deployed), logits_of(for_losses))
    pending = getattr(result.graph, _FOR_LOSSES, [])
    setattr(result.graph, _FOR_LOSSES, [*pending, (result, for_losses)])
    return result


def note_loss_computed() -> None:
    """Note that the current graph computes a loss, and make the swaps of `swap_if_loss_follows`."""
    # tf_keras also reads the list of losses to add one, and in the graphs of a SavedModel.
    if not (tf.executing_eagerly() or is_in_quantized_model() or save_context.in_save_context()):
        graph = tf.compat.v1.get_default_graph()
        for result, for_losses in getattr(graph, _FOR_LOSSES, ()):
            result.op._update_input(0, for_losses)
        setattr(graph, _FOR_LOSSES, [])


def without_autograph(hook: Callable, like: Callable | None = None) -> Callable:
    """Prepare a function to serve as a layer's `call`, such that AutoGraph does not convert it.

    Args:
        hook: The function.
        like: The function whose signature Keras should see, since Keras goes by that to pass
            `training` and `mask`. None means the hook's own.
    """
    wrapper = tf.autograph.experimental.do_not_convert(hook)
    wrapper.__signature__ = inspect.signature(like or hook)
    return wrapper


def logits_of(probabilities: tf.Tensor) -> tf.Tensor | None:
    """Return the input of the softmax or sigmoid that gave this tensor, or None if not noted."""
    return getattr(probabilities, "_keras_logits", None)


def with_logits(probabilities: tf.Tensor, logits: tf.Tensor | None) -> tf.Tensor:
    """Note `logits` on `probabilities`, as Keras's activations do, and return `probabilities`.

    Keras's cross-entropies then start from the logits, which is more stable. None notes nothing.
    """
    if logits is not None:
        probabilities._keras_logits = logits
    return probabilities


def mask_of(tensor: Any) -> tf.Tensor | None:
    """Return the mask that Keras has attached to a layer's result, or None."""
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    """Attach a mask to a tensor, for later layers, losses and metrics. None means no mask."""
    tensor._keras_mask = mask


def is_metric_result(value: Any) -> bool:
    """Tell whether this value came from calling one of tf_keras's metrics."""
    return hasattr(value, "_metric_obj")
