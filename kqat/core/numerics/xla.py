"""Running a function of tensors as XLA kernels, with one trace for all the layers.

The training step's arithmetic (`activations`, `weights`, `ranges`) is written as plain functions.
The `run_*` functions here decide how each is executed. A "kernel" in this module is a compiled XLA
computation, and a "pass" is one loop over a large tensor.

Their arguments are tensors, hashable constants, and tuples of those. A function is traced once for
each combination of constants, types and ranks. Gradients do not pass through these calls, so
callers attach their own by `with_gradient`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# From this many values, a pass repays its compilation within a few hundred training steps.
FUSED_SIZE = 2**17
_CACHED_SIZE = 2**20  # about as many as stay in the cache from one pass to the next
_USUAL_SIZE = 32  # stands for a dimension that is left open, such as the batch
# TensorFlow would otherwise copy a plain function into each caller, and optimize every copy.
_ONE_COPY = {"_noinline": True}

Run = Callable[..., Any]  # `run_fused` or `run_plain`
Tensors = Sequence[tf.Tensor]


@functools.cache
def xla_available() -> bool:
    """Whether this build of TensorFlow can compile with XLA."""
    try:
        with tf.init_scope():
            tf.function(tf.negative, jit_compile=True, autograph=False)(tf.constant(1.0))
    except (tf.errors.OpError, ValueError):
        return False
    return True


def on_cpu() -> bool:
    """Whether the operators that are made here will run on a CPU."""
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        return True
    return tf.DeviceSpec.from_string(tf.constant(0.0).device).device_type == "CPU"


@functools.cache
def _compiled(function: Callable[..., Any], slots: tuple[Any, ...], jit: bool, inline: bool) -> Any:
    """Trace `function`. `slots` are its arguments, with a `TensorSpec` in place of each tensor."""
    leaves = tf.nest.flatten(slots)

    def with_constants(*tensors: tf.Tensor) -> Any:
        remaining = iter(tensors)
        filled = [next(remaining) if isinstance(x, tf.TensorSpec) else x for x in leaves]
        return function(*tf.nest.pack_sequence_as(slots, filled))

    with_constants.__name__ = function.__name__.strip("_")
    signature = [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec)]
    attributes = None if jit or inline else _ONE_COPY
    trace = tf.function(jit_compile=jit, autograph=False, experimental_attributes=attributes)
    # Concrete, or TensorFlow would take the many variants for one function that keeps retracing.
    with tf.init_scope():
        return trace(with_constants).get_concrete_function(*signature)


def run_fused(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as one XLA kernel, or as a plain graph if there is no XLA.

    Dimensions are left open, so all layers share one trace, and XLA compiles each shape once.
    """
    return run_traced(function, arguments, xla_available())


def run_traced(
    function: Callable[..., Any], arguments: Sequence[Any], jit: bool, inline: bool = False
) -> Any:
    """Call `function` through its cached trace.

    Args:
        function: A function at module level, as it is part of the cache's key.
        arguments: Its arguments.
        jit: Whether XLA compiles it. Otherwise it runs as a plain graph.
        inline: Whether such a plain graph may become part of the caller's.
    """
    slots = tf.nest.map_structure(_open_spec, tuple(arguments))
    tensors = filter(tf.is_tensor, tf.nest.flatten(arguments))
    # Unlike a call of the function itself, this one is hidden from tapes, which would make the
    # kernel return all its intermediate values.
    return _compiled(function, slots, jit, inline).inference_fn(*tensors)


def _open_spec(leaf: Any) -> Any:
    return tf.TensorSpec([None] * leaf.shape.rank, leaf.dtype) if tf.is_tensor(leaf) else leaf


def run_small(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of small vectors. On a CPU, it is not worth a kernel for each length."""
    return run_traced(function, arguments, xla_available() and not on_cpu())


def run_inline(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a few operators that the next layer waits for.

    On a CPU they become part of the caller's graph, as a call would cost more than they do.
    """
    return run_traced(function, arguments, xla_available() and not on_cpu(), inline=True)


def run_in_passes(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(run, *arguments)`, which makes each of its passes through `run`.

    The first tensor among the arguments is the large one. On a CPU, XLA takes some 60 ms to compile
    each loop, however short, for each shape. So only the passes are kernels there, and only if that
    tensor is large. On other devices, the whole function is one kernel.
    """
    if not on_cpu():
        return run_whole(function, *arguments)
    is_large = xla_available() and _usual_size(tf.nest.flatten(arguments)[0]) >= FUSED_SIZE
    return run_traced(function, (run_fused if is_large else run_plain, *arguments), False)


def run_whole(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(run, *arguments)` as one kernel, or as none if that would not pay.

    It suits a function that is little else than its passes over its first tensor.
    """
    is_fused = _repays_one_kernel(tf.nest.flatten(arguments)[0])
    return run_traced(function, (run_plain, *arguments), is_fused)


def has_costly_calls(x: tf.Tensor) -> bool:
    """Whether `run_whole` takes longer to start a kernel on this tensor than to pass over it."""
    return on_cpu() and _repays_one_kernel(x) and _usual_size(x) <= _CACHED_SIZE


def _repays_one_kernel(x: tf.Tensor) -> bool:
    """Whether compiling a kernel for a tensor of this shape saves time in the end."""
    # Even a tiny tensor does, if its shape comes back at every step.
    recurs = not tf.executing_eagerly() and x.shape[1:].is_fully_defined()
    return xla_available() and (recurs or _usual_size(x) >= FUSED_SIZE or not on_cpu())


def _usual_size(x: tf.Tensor) -> int:
    return math.prod(_USUAL_SIZE if size is None else size for size in x.shape)


def run_plain(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` directly. As a `run`, this leaves a pass to ordinary operators."""
    return function(*arguments)


def run_pointwise(function: Callable[..., tf.Tensor], x: tf.Tensor, **options: Any) -> tf.Tensor:
    """Compute an elementwise `function(x, **options)`, and its gradient, in one pass each."""
    constants = function, tuple(options.items())
    result = shaped_like(run_whole(_pointwise, x, *constants), x)

    def backward(_: object, upstream: Tensors) -> Tensors:
        return [run_whole(_pointwise_gradient, x, upstream[0], *constants)]

    return with_gradient(lambda: [result], backward, [x])[0]


def _pointwise(_: Run, x: tf.Tensor, function: Callable, options: tuple) -> tf.Tensor:
    return function(x, **dict(options))


def _pointwise_gradient(run: Run, x: tf.Tensor, upstream: tf.Tensor, *constants: Any) -> tf.Tensor:
    # No tape records while a kernel is traced.
    return tf.gradients(_pointwise(run, x, *constants), x, upstream)[0]


def with_gradient(
    forward: Callable[[], Tensors], backward: Callable[..., Tensors], sources: Tensors
) -> list[tf.Tensor]:
    """Compute tensors, and attach a hand-written gradient to them.

    Args:
        forward: Returns the results.
        backward: Takes the results and their gradients, and returns a gradient for each source.
        sources: The tensors that the results depend on. Entries that are None are skipped.

    Returns:
        The results of `forward`.
    """
    present = [i for i, source in enumerate(sources) if source is not None]
    results = list(forward())

    @tf.custom_gradient
    def attach(*_: tf.Tensor) -> Any:
        def gradient(*incoming: tf.Tensor) -> list[tf.Tensor | None]:
            outgoing = backward(results, [tf.convert_to_tensor(g) for g in incoming])
            return [shaped_like(outgoing[i], sources[i]) for i in present]

        # This also ends TensorFlow's search for variables, which would walk the whole graph.
        return [tf.stop_gradient(result) for result in results], gradient

    return attach(*(sources[i] for i in present))


def shaped_like(result: tf.Tensor | None, model: tf.Tensor) -> tf.Tensor:
    """Give a kernel's result the static shape of `model`, which the open signature lost."""
    if result is not None:
        result.set_shape(model.shape)
    return result


def reals(tensors: Tensors) -> list[tf.Tensor]:
    """Keep the floating-point tensors, which are the ones that can have a gradient."""
    return [x for x in tensors if x.dtype.is_floating]
