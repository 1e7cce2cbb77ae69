"""A quantized model as the content of a `.tflite` file, with the trained numbers as they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from kqat import compat
from kqat.backends.litert.arithmetic_limits import check_scales
from kqat.backends.litert.builder import PROBE_SIZES, Builder, Trial, with_shapes
from kqat.backends.litert.content import File, Tensor
from kqat.backends.litert.free_batch import check_any_batch
from kqat.backends.litert.islands import lower_island
from kqat.backends.litert.kernel_spellings import PB_ONLY
from kqat.backends.litert.layer_view import LayerView
from kqat.backends.litert.loop_lowering import Cell, cells_of, lower_loop
from kqat.backends.litert.loop_spellings import spell_loops
from kqat.backends.litert.loops import LOOP, Loop
from kqat.backends.litert.operators import UNWRITTEN, row_for, version_of
from kqat.backends.litert.releases import least_release
from kqat.backends.litert.respellings import respell
from kqat.backends.litert.streaming import Streamed, make_streaming
from kqat.backends.litert.targets import TARGETS
from kqat.backends.litert.timing import Unstreamable
from kqat.devices import DEVICES, LITERT, MICRO_COMPRESSED
from kqat.errors import KqatError
from kqat.ir.names import Names
from kqat.layers.base import Mode
from kqat.model import feeding
from kqat.model.replay import Key, LayerCall, Replay
from kqat.numerics.grid import Grid

_UINT8_OFFSET = 128
# A stream of any length is worked out from a clip of this one, which the usual strides divide.
_SAMPLE_CLIP = 2**7 * 3 * 5


@dataclass
class Lowered:
    """A file's content, and how it corresponds to the model.

    Attributes:
        file: The content.
        trials: One for each float layer.
        tensors: What stands for each of the model's tensors, in a file for whole clips.
        origins: For a reshaped tensor, which may be gone: one with its values.
        loops: Each recurrent layer's, with what stands for the model's tensors in one step.
        streamed: In a streaming file, the part of each clip's tensor that a call computes.
    """

    file: File
    trials: Sequence[Trial]
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    origins: dict[Tensor, Tensor] = field(default_factory=dict)
    loops: list[tuple[Cell, Loop, dict[Key, Tensor]]] = field(default_factory=list)
    streamed: dict[Tensor, Streamed] = field(default_factory=dict)

    def tidy(self) -> None:
        bodies = (op.options.body for op in self.file.main.operators if op.kind == LOOP)
        for graph in (*self.file.subgraphs, *bodies):
            self.origins.update(graph.merge_reshapes())
            graph.prune()


def lower(
    replay: Replay,
    shapes: Sequence[compat.Shape],
    batch_size: int | None,
    io_dtype: str,
    target: str,
    streaming: bool = False,
) -> Lowered:
    """Lower each deployed call in turn, while the model runs on made-up inputs for its grids.

    `target` decides how kernels are stored and operators spelled. Nothing is refused for it. Only
    with `streaming` may a shape be open, in its first size.
    """
    builder = Builder(Names(), DEVICES[target])
    file, lowered = builder.file, Lowered(builder.file, builder.trials)
    sized = [tuple(size or _SAMPLE_CLIP for size in shape) for shape in shapes]
    _lower_calls(replay, builder, lowered, sized, batch_size, io_dtype)
    if streaming:
        lowered.tidy()
        try:
            lowered.streamed = make_streaming(builder, any(None in shape for shape in shapes))
        except Unstreamable as fault:
            name = next((c.origin for c in replay.calls if c.name == fault.layer), fault.layer)
            raise KqatError(f"Layer '{name}' cannot run one frame at a time: {fault}") from None
    if lowered.loops:
        lowered.tidy()
        spell_loops(builder, TARGETS[target].has("WHILE"))
    respell(builder, TARGETS[target].respellings)
    lowered.tidy()
    for operator in file.operators():
        if operator.version is None:
            operator.version = version_of(operator)
    file.target, file.least_release = target, least_release(file).version
    return lowered


def _lower_calls(
    replay: Replay,
    builder: Builder,
    lowered: Lowered,
    shapes: Sequence[Sequence[int]],
    batch_size: int | None,
    io_dtype: str,
) -> None:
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

    deployed = replay.deployed_calls()
    _check_activations(deployed, builder)
    needed = set(deployed)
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
            if call in needed and call.site.codes is not None:
                _check_grids(view)
            if batch_size is None and call in needed and call not in cells:
                check_any_batch(view)
            if (cell := cells.get(call)) is not None:
                waiting[call] = view
                if call is cell.inner[-1]:
                    views = {member: waiting.pop(member) for member in cell.calls}
                    lowered.loops.append((cell, *lower_loop(cell, views, tensors, _lower_operator)))
            elif _takes_in(view):
                tensors[call.outputs[0]] = _real_input(view, tensors[call.inputs[0]], io_dtype)
            elif call in needed and call.site.only_observes:
                tensors[call.outputs[0]] = view.tensor(0)
                output_forms[view.tensor(0)] = view.output
            elif call in needed and call.site.op == "FloatLayer":
                tensors.update(zip(call.outputs, lower_island(view), strict=True))
            elif call in needed and (call.site.op != "Passthrough" or view.computed(0)):
                tensors[call.outputs[0]] = _lower_operator(view)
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
            inner = builder.add("QUANTIZE", [inner], builder.like(output_forms[inner], "rounded"))
        file.main.outputs.append(_output(builder, inner, name, io_dtype))


def _lower_operator(view: LayerView) -> Tensor:
    op = view.call.site.op
    if op in UNWRITTEN:
        return view.tensor(0)
    row = row_for(op)
    view.kind = row.kind
    return row.lowers[op](view)


def _check_grids(view: LayerView) -> None:
    call = view.call
    if call.site.op == "Linear":
        kernel = call.layer.deployed(view.signals[0], call.site_index)
        check_scales(call.name, "weights", np.asarray(kernel.grid.scale))
    check_scales(call.name, "output", np.asarray(Grid.unpack(view.results[0][0].grid).scale))


def _takes_in(view: LayerView) -> bool:
    """Whether the call rounds an input of the model, which nothing has rounded before."""
    if view.call.site.op != "Quantize" or view.computed(0) not in view.builder.file.main.inputs:
        return False
    values, grid = view.signals[0][0]
    return values.dtype.is_floating and not Grid.unpack(grid).active


def _check_activations(calls: Sequence[LayerCall], builder: Builder) -> None:
    # A table's index may have any width.
    indices = {call.inputs[0] for call in calls if call.op.inverts_variance}
    for call in calls:
        codes, builder.layer = call.site.codes, call.name
        if codes is None or call.outputs[0] in indices:
            continue
        if codes.bits not in (8, 16) or codes.narrow:
            raise builder.refusal(
                "TFLite's activations have 8 or 16 bits, with the full range. Quantize with such "
                f"a scheme. {PB_ONLY}"
            )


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
    is_read_as_it_is = io_dtype == "int8" or view.call.site.only_observes
    return port if is_read_as_it_is else view.builder.add("QUANTIZE", [port], inner)


def _output(builder: Builder, inner: Tensor, name: str, io_dtype: str) -> Tensor:
    main = builder.file.main
    if inner.scale is not None and io_dtype != "int8":
        outer = builder.like(inner, "output", **_outer_form(inner, builder, io_dtype))
        inner = builder.add("DEQUANTIZE" if io_dtype == "float32" else "QUANTIZE", [inner], outer)
    elif inner in main.inputs or inner in main.outputs:
        inner = builder.reshape(inner, builder.like(inner, "output"))
    inner.name = name
    return inner


def io_dtype_of(file: File) -> str:
    """The `io_dtype` that a file was exported with."""
    ends = {*file.main.inputs, *file.main.outputs}
    if any(tensor.is_float for tensor in ends):
        return "float32"
    is_shifted = (t.dtype == "uint8" and t.scale is not None for t in file.main.outputs)
    return "uint8" if any(is_shifted) else "int8"


def target_of(file: File) -> str:
    """The target that a file names, or else one whose files store their kernels as it does."""
    if file.target in TARGETS:
        return file.target
    return MICRO_COMPRESSED if any(x.decoded_bits for x in file.tensors()) else LITERT
