"""Running a function of tensors as XLA kernels, with one trace for all layers."""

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
    """Call `function` as one kernel, with no gradient. Arguments are tensors or hashable.

    Dimensions are left open, so all layers share one trace and XLA compiles each shape once.
    """
    return run_traced(function, arguments, xla_available())


def run_traced(
    function: Callable[..., Any], arguments: Sequence[Any], jit: bool, inline: bool = False
) -> Any:
    """The same, as a plain graph unless `jit`. With `inline`, that becomes part of the caller's."""
    slots = tf.nest.map_structure(_open_spec, tuple(arguments))
    tensors = filter(tf.is_tensor, tf.nest.flatten(arguments))
    # Unlike a call of the function itself, this one is hidden from tapes, which would make the
    # kernel return all its intermediate values.
    return _compiled(function, slots, jit, inline).inference_fn(*tensors)


def _open_spec(leaf: Any) -> Any:
    return tf.TensorSpec([None] * leaf.shape.rank, leaf.dtype) if tf.is_tensor(leaf) else leaf


def run_small(function: Callable[..., Any], *arguments: Any) -> Any:
    """The same for arithmetic on vectors, which on a CPU is not worth a kernel for each length."""
    return run_traced(function, arguments, xla_available() and not on_cpu())


def run_inline(function: Callable[..., Any], *arguments: Any) -> Any:
    """The same for a few operators that the next layer waits for, where a call would cost more."""
    return run_traced(function, arguments, xla_available() and not on_cpu(), inline=True)


def run_in_passes(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(run, *arguments)`, which makes each pass over `large` through `run`.

    On a CPU, XLA takes some 60 ms to compile each loop, however short, for each shape. So only
    those passes are kernels there, and only if the tensor is large. Elsewhere all is one kernel.
    """
    if not on_cpu():
        return run_whole(function, *arguments)
    is_large = xla_available() and _usual_size(tf.nest.flatten(arguments)[0]) >= FUSED_SIZE
    return run_traced(function, (run_fused if is_large else run_plain, *arguments), False)


def run_whole(function: Callable[..., Any], *arguments: Any) -> Any:
    """The same for a function that is little else than its passes: as one kernel, or none."""
    is_fused = _repays_one_kernel(tf.nest.flatten(arguments)[0])
    return run_traced(function, (run_plain, *arguments), is_fused)


def has_costly_calls(x: tf.Tensor) -> bool:
    """Whether `run_whole` takes longer to start a kernel on this tensor than to pass over it."""
    return on_cpu() and _repays_one_kernel(x) and _usual_size(x) <= _CACHED_SIZE


def _repays_one_kernel(x: tf.Tensor) -> bool:
    # Even a tiny tensor does, if its shape comes back at every step.
    recurs = not tf.executing_eagerly() and x.shape[1:].is_fully_defined()
    return xla_available() and (recurs or _usual_size(x) >= FUSED_SIZE or not on_cpu())


def _usual_size(x: tf.Tensor) -> int:
    return math.prod(_USUAL_SIZE if size is None else size for size in x.shape)


def run_plain(function: Callable[..., Any], *arguments: Any) -> Any:
    """The `run` that leaves a pass to ordinary operators, and so keeps its gradient."""
    return function(*arguments)


def run_pointwise(function: Callable[..., tf.Tensor], x: tf.Tensor, **options: Any) -> tf.Tensor:
    """`function(x, **options)` and its gradient, each in one pass over the values."""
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
    """The results of `forward()`. `backward(results, their gradients)` gives those of `sources`."""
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
    """Give a kernel's result back the static shape that the open signature lost."""
    if result is not None:
        result.set_shape(model.shape)
    return result


def reals(tensors: Tensors) -> list[tf.Tensor]:
    return [x for x in tensors if x.dtype.is_floating]
