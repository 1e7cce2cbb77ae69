"""What a layer can learn about the call that it is in, and what it can tell Keras's losses."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import record
from tensorflow.python.framework import ops

# AutoGraph runs a function under the second name.
_TEST_STEP = ("test_step", "tf__test_step")
_EXPORTERS = ("tensorflow.lite.", "tensorflow.python.saved_model.save", "keras.src.export.")


def is_taping() -> bool:
    """Whether a `tf.GradientTape` is recording."""
    return bool(record.could_possibly_record())


def wants_only_shapes() -> bool:
    """Whether Keras 3 traces a call only to learn its outputs' shapes, as `fit` first does."""
    return in_symbolic_scope() and not tf.executing_eagerly()


def is_evaluating() -> bool:
    """Whether some model's `test_step` is running, as it does in `evaluate` and in validation.

    Keras calls a layer alike in `evaluate` and in `predict`. The stack is the only thing that
    tells them apart when the model is the user's own, with a quantized one inside it.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in _TEST_STEP:
        frame = frame.f_back
    return frame is not None


def is_converting() -> bool:
    """Whether TensorFlow's converter is tracing a model, or a SavedModel is being written."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__", "").startswith(_EXPORTERS) for frame in frames)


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
