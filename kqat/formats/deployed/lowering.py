"""The walk over a quantized model from which every back end writes its operators.

To lower a layer is to replace it by the operators of a file format. `lower_model` runs the model on
made-up inputs, so that every shape and grid is known, and hands the back end one layer call at a
time. It adds the file's inputs and outputs itself. The back end then encodes the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from kqat.analysis.language import tests_for_padding
from kqat.convert.tasks import tokenizer_of
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.core.numerics.grid import NO_CLAMP, Grid
from kqat.core.targets import Target
from kqat.formats.deployed.builder import PROBE_SIZES, Builder, with_shapes
from kqat.formats.deployed.checks import check_call
from kqat.formats.deployed.content import Decoding, File, Subgraph, Tensor, Usage
from kqat.formats.deployed.layer_view import LayerView
from kqat.formats.deployed.loop_lowering import Cell, LowerCall, find_cells, lower_loop
from kqat.formats.deployed.loops import LOOP, Loop
from kqat.formats.deployed.open_sizes import Shapes, probe_shapes
from kqat.formats.deployed.streaming.clips import io_tensors
from kqat.formats.deployed.streaming.rewrite import Streamed, Streamer
from kqat.formats.deployed.streaming.timing import TimeRules, Unstreamable
from kqat.layers import Key, LayerCall, Mode, Replay

# The operators that leave nothing in a file: their result is their first operand.
PASS_THROUGH_OPS = (
    *("StopGradient", "CustomGradient", "TrainingOnly", "Passthrough"),
    *("Feedback", "OnGridOf", "Dropped"),
)
_UINT8_OFFSET = 128  # from an int8 code to the uint8 code of the same value
# A stream of any length is worked out from a clip of this many frames, which usual strides divide.
_SAMPLE_CLIP = 2**7 * 3 * 5


class ExportSpec(NamedTuple):
    """How a file takes its inputs: the arguments of `kqat.export` that every format shares.

    Attributes:
        shapes: The shape of each input, without the batch axis. A size that is None stays open, or
            with `streaming` or `decoding` is the time.
        batch_size: None allows any number of examples.
        io_dtype: "int8", "uint8" or "float32", for the real-valued inputs and outputs. With "int8",
            a port has its grid's own type, which is int16 for 16 bits.
        streaming: Whether the file takes a frame at each call, and takes and gives its states.
        decoding: For a causal language model that gets a cache, how its file takes a text.
        decodes_boxes: Whether a detector's file goes on to decode its outputs.
        is_reversed: Whether the two runs for open sizes come in the other order.
    """

    shapes: Sequence[Sequence[Any]]
    batch_size: int | None = 1
    io_dtype: str = "int8"
    streaming: bool = False
    decoding: Decoding | None = None
    decodes_boxes: bool = False
    is_reversed: bool = False

    @property
    def has_open_sizes(self) -> bool:
        """Whether the file takes any size at once, as opposed to a frame or a token at a time."""
        return any(None in shape for shape in self.shapes) and not (self.streaming or self.decoding)


class KeptRow(NamedTuple):
    """The one position of a tensor that a file computes: `index` of `size`, along `axis`."""

    axis: int
    index: int  # type: ignore[assignment]
    size: int


@dataclass
class Lowered:
    """A file's content, and how it corresponds to the model.

    Attributes:
        file: The content.
        tensors: For each of the model's tensors, the one that stands for it in the file. For a
            streaming file, these are the tensors of a whole clip, before the rewrite.
        origins: For the result of a reshape, which may have been dropped, a tensor with its values.
        loops: For each recurrent layer: its calls, its loop, and the tensors of one step.
        streamed: In a streaming file, the part of each clip's tensor that one call computes.
        decoded: In a language model's file, for each signature, the part of each tensor of a whole
            text that one call computes.
        kept_rows: By name, the tensors of which the file computes only one position.
    """

    file: File
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    origins: dict[Tensor, Tensor] = field(default_factory=dict)
    loops: list[tuple[Cell, Loop, dict[Key, Tensor]]] = field(default_factory=list)
    streamed: dict[Tensor, Streamed] = field(default_factory=dict)
    decoded: dict[str, dict[Tensor, Any]] = field(default_factory=dict)
    kept_rows: dict[str, KeptRow] = field(default_factory=dict)

    def graphs(self) -> list[Subgraph]:
        """List the file's subgraphs, and the bodies of the LOOP operators that are left."""
        bodies = (op.options.body for op in self.file.main.operators if op.kind == LOOP)
        return [*self.file.subgraphs, *bodies]

    def tidy(self) -> None:
        """Merge chains of reshapes, and drop the operators that no output needs."""
        for graph in self.graphs():
            self.origins.update(graph.merge_reshapes())
            graph.prune()


def lower_model(
    replay: Replay, form: ExportSpec, builder: Builder, lower_call: LowerCall, time_rules: TimeRules
) -> Lowered:
    """Lower a quantized model into the builder's file, a layer call at a time.

    Args:
        replay: The quantized model.
        form: The shapes, batch size and types of the file's inputs.
        builder: The back end's builder, with an empty file.
        lower_call: Adds the operators of one call, and returns its results.
        time_rules: How the back end's operators treat time. Only a streaming file needs them.

    Returns:
        The file, and its relation to the model. Recurrent layers are LOOP operators, which the back
        end still has to lower. A streaming file has unrolled those that run over time.

    Raises:
        KqatError: If a layer cannot be written or streamed, or the model does not take these
            shapes.
    """
    lowered = Lowered(builder.file)
    length = form.decoding.length if form.decoding else _SAMPLE_CLIP
    sized = [tuple(size or length for size in shape) for shape in form.shapes]
    probes = [(n, sized) for n in ((form.batch_size,) if form.batch_size else PROBE_SIZES)]
    if form.has_open_sizes:
        both = probe_shapes(replay, form.shapes)[:: -1 if form.is_reversed else 1]
        probes, builder.has_open_sizes = [(probes[0][0], both[0]), (probes[-1][0], both[1])], True
    _lower_calls(replay, builder, lowered, form, probes, lower_call)
    if form.streaming:
        lowered.tidy()
        is_open = any(None in shape for shape in form.shapes)
        try:
            lowered.streamed = Streamer(builder, time_rules, is_open).rewrite()
        except Unstreamable as fault:
            name = next((c.origin for c in replay.calls if c.name == fault.layer), fault.layer)
            raise KqatError(f"Layer '{name}' cannot run one frame at a time: {fault}") from None
    return lowered


def _lower_calls(
    replay: Replay,
    builder: Builder,
    lowered: Lowered,
    form: ExportSpec,
    probes: Sequence[tuple[int, Shapes]],
    lower_call: LowerCall,
) -> None:
    """Add the inputs, the operators of every call that an output needs, and the outputs.

    The model runs once for each of the `probes`, which give a batch size and the inputs' shapes.
    """
    io_dtype, decoding = form.io_dtype, form.decoding
    has_free_batch = form.batch_size is None and not form.has_open_sizes
    inputs, outputs = feeding.model_ports(replay.model)
    file, tensors = builder.file, lowered.tensors
    file.input_names = [builder.names.claim(port.name) for port in inputs]
    file.output_names = [builder.names.claim(port.name) for port in outputs]
    pairs = zip(file.input_names, replay.input_ports, strict=True)
    tokenizer = tokenizer_of(replay.model)
    file.usage = Usage(
        [name for name, port in pairs if port.takes_nan], tokenizer and type(tokenizer).__name__
    )
    batches = [feeding.random_batch(inputs, shapes, n) for n, shapes in probes]
    for key, port, name, *arrays in zip(
        replay.inputs, inputs, file.input_names, *batches, strict=True
    ):
        # A float input that no grid reads holds ids.
        blank = Tensor(name, (), "int32" if port.is_float else builder.plain_type(port.dtype))
        tensors[key] = with_shapes(blank, [array.shape for array in arrays])
        file.main.inputs.append(tensors[key])

    needed = set(replay.deployed_calls())
    cells = {call: cell for cell in find_cells(replay) for call in cell.calls}
    waiting: dict[LayerCall, LayerView] = {}  # a loop is lowered once all its calls have run
    # The results of float layers, each with the form that it takes as an integer output.
    output_forms: dict[Tensor, Tensor] = {}
    if decoding:
        language = decoding.language
        batches = [language.inputs_for(language.any_text(decoding.length), inputs)]
        if language.mask is not None:
            del tensors[replay.inputs[language.mask]]
    walks = [replay.walk(batch, Mode.DEPLOYED) for batch in batches]
    try:
        for passes in zip(*walks, strict=True):
            calls, signals, results = zip(*passes, strict=True)
            call = calls[0]
            builder.layer = call.name
            operands = [tensors.get(key) for key in call.inputs]
            builder.sources = list(filter(None, operands))
            view = LayerView(builder, call, operands, signals, results)
            if decoding and _is_same_for_any_text(view, tensors[replay.inputs[language.tokens]]):
                continue  # its readers take its result for a constant
            if call in needed:
                check_call(view, has_free_batch and call not in cells)
            if (cell := cells.get(call)) is not None:
                waiting[call] = view
                if call is cell.inner[-1]:
                    views = {member: waiting.pop(member) for member in cell.calls}
                    lowered.loops.append((cell, *lower_loop(cell, views, tensors, lower_call)))
            elif _rounds_input(view):
                tensors[call.outputs[0]] = _lower_input(view, tensors[call.inputs[0]], io_dtype)
            elif call in needed and call.site.only_observes:
                tensors[call.outputs[0]] = view.tensor(0)
                output_forms[view.tensor(0)] = view.output
            elif call in needed and (call.site.op != "Passthrough" or view.computed(0)):
                tensors.update(zip(call.outputs, lower_call(view), strict=True))
    except tf.errors.InvalidArgumentError as error:
        if decoding:
            failed = replay.calls[replay.calls.index(call) + 1]
            raise KqatError(
                f"Layer '{failed.origin}' does not run on {decoding.length} tokens: "
                f"{compat.reason_of(error)} Give a context within the model's positions."
            ) from error
        raise KqatError(
            f"The model does not run on inputs of shape {[x.shape for x in batches[-1]]} after "
            f"layer '{builder.layer}': {compat.reason_of(error)} Give another input_shape or "
            "batch_size."
        ) from error

    for key, name in zip(replay.outputs, file.output_names, strict=True):
        builder.layer = name
        inner = tensors[key]
        if inner.is_float and io_dtype != "float32":
            _check_has_range(inner in output_forms, builder)
            inner = builder.converted(inner, builder.like(output_forms[inner], "rounded"))
        file.main.outputs.append(_lower_output(builder, inner, name, io_dtype))


def _is_same_for_any_text(view: LayerView, tokens: Tensor) -> bool:
    """Whether a language model's call gives one result for all texts that have no padding."""
    operands = [view.computed(index) for index in range(view.count)]
    is_test = tokens in operands and tests_for_padding(view.call)
    is_plain = view.call.site.format is None and view.call.loop is None
    return is_plain and (is_test or not any(operands))


def _rounds_input(view: LayerView) -> bool:
    """Whether the call rounds an input of the model, which nothing has rounded before."""
    if view.call.site.op != "Quantize" or view.computed(0) not in view.builder.file.main.inputs:
        return False
    values, grid = view.signals[0][0]
    return values.dtype.is_floating and not Grid.unpack(grid).active


def _port_fields(inner: Tensor, builder: Builder, io_dtype: str) -> dict[str, Any]:
    """Return the type and the grid of the input or output that carries the codes of `inner`."""
    if io_dtype == "int8":
        return {"dtype": inner.dtype, "scale": inner.scale, "zero_point": inner.zero_point}
    if io_dtype == "float32":
        return {"dtype": "float32", "scale": None, "zero_point": None}
    if inner.dtype != "int8":
        raise builder.refusal(
            "its values have 16 bits. Use io_dtype='int8' for int16, or 'float32'."
        )
    return {"dtype": "uint8", "scale": inner.scale, "zero_point": inner.zero_point + _UINT8_OFFSET}


def _check_has_range(has_range: bool, builder: Builder) -> None:
    """Refuse an integer port for a tensor that stays in float."""
    if not has_range:
        raise builder.refusal(
            "it is dynamic or takes NaN, and so has no range for an integer input or output. Leave "
            "out io_dtype."
        )


def _lower_input(view: LayerView, port: Tensor, io_dtype: str) -> Tensor:
    """Give an input its type and grid, and return the tensor that the next layers read."""
    inner = view.output
    _check_has_range(io_dtype == "float32" or view.call.site.format is not None, view.builder)
    if view.call.site.is_float:
        port.dtype = "float32"
        return port
    form = _port_fields(inner, view.builder, io_dtype)
    if port.scale is not None and not all(np.array_equal(vars(port)[k], form[k]) for k in form):
        raise view.builder.refusal(
            f"it rounds the input '{port.name}' to another grid than an earlier part does. Export "
            "with io_dtype='float32', or give both one range with kqat.calibrate(model, data)."
        )
    vars(port).update(form)
    if view.call.site.only_observes or (io_dtype == "int8" and view.limits() == NO_CLAMP):
        return port
    return view.builder.converted(port, inner, view.limits())


def _lower_output(builder: Builder, inner: Tensor, name: str, io_dtype: str) -> Tensor:
    """Return the file's output for a result of the model, converted to `io_dtype` if need be."""
    main = builder.file.main
    if inner.scale is not None and io_dtype != "int8":
        outer = builder.like(inner, "output", **_port_fields(inner, builder, io_dtype))
        inner = builder.converted(inner, outer)
    elif inner in main.inputs or inner in main.outputs:  # each port needs a tensor of its own
        inner = builder.reshape(inner, builder.like(inner, "output"))
    inner.name = name
    return inner


def default_io_dtype(replay: Replay, device: Target) -> str:
    """Choose the type of a file's inputs and outputs, when the user names none.

    Args:
        replay: The quantized model.
        device: The target.

    Returns:
        "float32" if the target needs it, or if the model leaves an input or an output unrounded,
        which an integer port would round. Otherwise "int8".
    """
    unrounded: set[Key] = set()
    for call in replay.deployed_calls():
        if call.site.only_observes or (call.op.only_trains and unrounded.intersection(call.reads)):
            unrounded.update(call.outputs)
    has_floats = replay.float_inputs or unrounded.intersection(replay.outputs)
    needs_floats = device.is_symmetric or device.has_dynamic or replay.needs_float_ports
    return "float32" if has_floats or needs_floats else "int8"


def io_dtype_of(file: File) -> str:
    """Work out the `io_dtype` that a file was exported with, from its inputs and outputs."""
    if any(tensor.is_float for ends in io_tensors(file) for tensor in ends):
        return "float32"
    is_shifted = (t.dtype == "uint8" and t.scale is not None for t in file.main.outputs)
    return "uint8" if any(is_shifted) else "int8"
