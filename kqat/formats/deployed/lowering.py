"""The one walk over a quantized model from which every back end writes its operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.errors import KqatError
from kqat.core.numerics.grid import NO_CLAMP, Grid
from kqat.core.targets import Device
from kqat.formats.deployed.builder import PROBE_SIZES, Builder, with_shapes
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.free_batch import check_any_batch
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.deployed.loop_lowering import Cell, cells_of, lower_loop
from kqat.formats.deployed.loops import LOOP, Loop
from kqat.formats.deployed.streaming import Streamed, make_streaming
from kqat.formats.deployed.streams import model_ends
from kqat.formats.deployed.timing import TimeRules, Unstreamable
from kqat.layers.base import Mode
from kqat.layers.replay import Key, LayerCall, Replay

# These leave nothing in a file: their result is their first operand.
UNWRITTEN = (
    *("StopGradient", "CustomGradient", "TrainingOnly", "Passthrough"),
    *("Feedback", "OnGridOf", "Dropped"),
)
_UINT8_OFFSET = 128
# Two such scales multiply to the end of float32. No model that still works comes near.
_WILDEST_SCALE = 2.0**40
# A stream of any length is worked out from a clip of this one, which the usual strides divide.
_SAMPLE_CLIP = 2**7 * 3 * 5

LowerCall = Callable[
    [LayerView], Sequence[Tensor]
]  # adds a call's operators, and gives its results


class Form(NamedTuple):
    """How a file takes its inputs. Their `shapes` lack the batch axis.

    Only with `streaming` may a shape be open, in its first size.
    """

    shapes: Sequence[Sequence[Any]]
    batch_size: int | None = 1
    io_dtype: str = "int8"
    streaming: bool = False


@dataclass
class Lowered:
    """A file's content, and how it corresponds to the model.

    Attributes:
        file: The content.
        tensors: What stands for each of the model's tensors, in a file for whole clips.
        origins: For a reshaped tensor, which may be gone: one with its values.
        loops: Each recurrent layer's, with what stands for the model's tensors in one step.
        streamed: In a streaming file, the part of each clip's tensor that a call computes.
    """

    file: File
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    origins: dict[Tensor, Tensor] = field(default_factory=dict)
    loops: list[tuple[Cell, Loop, dict[Key, Tensor]]] = field(default_factory=list)
    streamed: dict[Tensor, Streamed] = field(default_factory=dict)

    def tidy(self) -> None:
        bodies = (op.options.body for op in self.file.main.operators if op.kind == LOOP)
        for graph in (*self.file.subgraphs, *bodies):
            self.origins.update(graph.merge_reshapes())
            graph.prune()


def lower_model(
    replay: Replay, form: Form, builder: Builder, lower_call: LowerCall, time_rules: TimeRules
) -> Lowered:
    """Give the back end each deployed call in turn, while the model runs on made-up inputs.

    Recurrent layers become LOOP operators, which are left for the back end to spell.
    """
    lowered = Lowered(builder.file)
    sized = [tuple(size or _SAMPLE_CLIP for size in shape) for shape in form.shapes]
    _lower_calls(replay, builder, lowered, form._replace(shapes=sized), lower_call)
    if form.streaming:
        lowered.tidy()
        is_open = any(None in shape for shape in form.shapes)
        try:
            lowered.streamed = make_streaming(builder, time_rules, is_open)
        except Unstreamable as fault:
            name = next((c.origin for c in replay.calls if c.name == fault.layer), fault.layer)
            raise KqatError(f"Layer '{name}' cannot run one frame at a time: {fault}") from None
    return lowered


def _lower_calls(
    replay: Replay, builder: Builder, lowered: Lowered, form: Form, lower_call: LowerCall
) -> None:
    shapes, batch_size, io_dtype, _ = form
    inputs, outputs = feeding.model_ports(replay.model)
    file, tensors = builder.file, lowered.tensors
    file.input_names = [builder.names.claim(port.name) for port in inputs]
    file.output_names = [builder.names.claim(port.name) for port in outputs]
    sizes = PROBE_SIZES if batch_size is None else (batch_size,)
    for key, port, name, shape in zip(replay.inputs, inputs, file.input_names, shapes, strict=True):
        # A float input that no grid reads holds ids.
        blank = Tensor(name, (), "int32" if port.is_float else builder.plain_type(port.dtype))
        tensors[key] = with_shapes(blank, [(size, *shape) for size in sizes])
        file.main.inputs.append(tensors[key])

    needed = set(replay.deployed_calls())
    cells = {call: cell for cell in cells_of(replay) for call in cell.calls}
    waiting: dict[LayerCall, LayerView] = {}  # a loop is lowered once all its calls have run
    # The results of float layers, each with the form that it takes as an integer output.
    output_forms: dict[Tensor, Tensor] = {}
    walks = [replay.walk(feeding.made_up_batch(inputs, shapes, n), Mode.DEPLOYED) for n in sizes]
    try:
        for passes in zip(*walks, strict=True):
            calls, signals, results = zip(*passes, strict=True)
            call = calls[0]
            builder.layer = call.name
            view = LayerView(
                builder, call, [tensors.get(key) for key in call.inputs], signals, results
            )
            if call in needed and call.site.format is not None:
                _check_grids(view)
            if batch_size is None and call in needed and call not in cells:
                check_any_batch(view)
            if call in needed and call.site.op in ("Cast", "Equal", "NotEqual"):
                _check_unrounded(view)
            if (cell := cells.get(call)) is not None:
                waiting[call] = view
                if call is cell.inner[-1]:
                    views = {member: waiting.pop(member) for member in cell.calls}
                    lowered.loops.append((cell, *lower_loop(cell, views, tensors, lower_call)))
            elif _takes_in(view):
                tensors[call.outputs[0]] = _real_input(view, tensors[call.inputs[0]], io_dtype)
            elif call in needed and call.site.only_observes:
                tensors[call.outputs[0]] = view.tensor(0)
                output_forms[view.tensor(0)] = view.output
            elif call in needed and (call.site.op != "Passthrough" or view.computed(0)):
                tensors.update(zip(call.outputs, lower_call(view), strict=True))
    except tf.errors.InvalidArgumentError as error:
        raise KqatError(
            f"The model does not run on inputs of shape {[(sizes[-1], *s) for s in shapes]} after "
            f"layer '{builder.layer}': {compat.reason_of(error)} Give another input_shape or "
            "batch_size."
        ) from error

    for key, name in zip(replay.outputs, file.output_names, strict=True):
        builder.layer = name
        inner = tensors[key]
        if inner.is_float and io_dtype != "float32":
            inner = builder.converted(inner, builder.like(output_forms[inner], "rounded"))
        file.main.outputs.append(_output(builder, inner, name, io_dtype))


def _check_grids(view: LayerView) -> None:
    call = view.call
    if call.site.op == "Linear":
        kernel = call.layer.deployed(view.signals[0], call.site_index)
        _check_scales(call.name, "weights", np.asarray(kernel.grid.scale))
    _check_scales(call.name, "output", np.asarray(Grid.unpack(view.results[0][0].grid).scale))


def _check_scales(layer: str, what: str, scales: np.ndarray) -> None:
    """Refuse a grid that only a diverged training leaves behind."""
    greatest = np.max(scales)
    if not (np.min(scales) > 0 and greatest < _WILDEST_SCALE):
        raise KqatError(
            f"Training has diverged at layer '{layer}': the scale of its {what} is {greatest:.2g}. "
            "Load a checkpoint from before that, and train with a lower learning rate."
        )


def _check_unrounded(view: LayerView) -> None:
    """Refuse a cast of real values, or a test for one value, that would get integer codes."""
    x = view.computed(0)
    if x is not None and x.scale is not None and view.signals[0][0].values.dtype.is_floating:
        raise view.builder.refusal(
            "it needs the exact values of an input, which integer codes do not hold. Export with "
            "io_dtype='float32', or give the model that column as an input of integers."
        )


def _takes_in(view: LayerView) -> bool:
    """Whether the call rounds an input of the model, which nothing has rounded before."""
    if view.call.site.op != "Quantize" or view.computed(0) not in view.builder.file.main.inputs:
        return False
    values, grid = view.signals[0][0]
    return values.dtype.is_floating and not Grid.unpack(grid).active


def _outer_form(inner: Tensor, builder: Builder, io_dtype: str) -> dict[str, object]:
    if io_dtype == "float32":
        return {"dtype": "float32", "scale": None, "zero_point": None}
    if inner.dtype != "int8":
        raise builder.refusal(
            "its values have 16 bits. Use io_dtype='int8' for int16, or 'float32'."
        )
    return {"dtype": "uint8", "scale": inner.scale, "zero_point": inner.zero_point + _UINT8_OFFSET}


def _real_input(view: LayerView, port: Tensor, io_dtype: str) -> Tensor:
    inner = view.output
    form: dict[str, Any] = {
        "dtype": inner.dtype,
        "scale": inner.scale,
        "zero_point": inner.zero_point,
    }
    if io_dtype != "int8":
        form = _outer_form(inner, view.builder, io_dtype)
    if port.scale is not None and not all(np.array_equal(vars(port)[k], form[k]) for k in form):
        raise view.builder.refusal(
            f"it rounds the input '{port.name}' to another grid than an earlier part does. Export "
            "with io_dtype='float32', or give both one range with kqat.calibrate(model, data)."
        )
    vars(port).update(form)
    if view.call.site.only_observes or (io_dtype == "int8" and view.limits() == NO_CLAMP):
        return port
    return view.builder.converted(port, inner, view.limits())


def _output(builder: Builder, inner: Tensor, name: str, io_dtype: str) -> Tensor:
    main = builder.file.main
    if inner.scale is not None and io_dtype != "int8":
        outer = builder.like(inner, "output", **_outer_form(inner, builder, io_dtype))
        inner = builder.converted(inner, outer)
    elif inner in main.inputs or inner in main.outputs:
        inner = builder.reshape(inner, builder.like(inner, "output"))
    inner.name = name
    return inner


def default_io_dtype(replay: Replay, device: Device) -> str:
    """Floats if the model leaves an input or an output unrounded, which integer ports would not."""
    unrounded: set[Key] = set()
    for call in replay.deployed_calls():
        if call.site.only_observes or (call.op.passes_on and unrounded.intersection(call.reads)):
            unrounded.update(call.outputs)
    has_floats = replay.float_inputs or unrounded.intersection(replay.outputs)
    return "float32" if has_floats or replay.needs_float_ports or device.is_symmetric else "int8"


def io_dtype_of(file: File) -> str:
    """The `io_dtype` that a file was exported with."""
    if any(tensor.is_float for ends in model_ends(file) for tensor in ends):
        return "float32"
    is_shifted = (t.dtype == "uint8" and t.scale is not None for t in file.main.outputs)
    return "uint8" if any(is_shifted) else "int8"
