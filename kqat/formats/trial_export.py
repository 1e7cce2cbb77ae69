"""Trial exports: writing a model's file in memory, before the model is calibrated or trained.

`quantize_model` and `auto_quantize` use them so that no refusal comes after hours of training. The
search uses them to learn the real size of each candidate's file.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import tensorflow as tf

from kqat.analysis.language import causal_language
from kqat.core import KqatError, compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.core.targets import Target
from kqat.formats.backends import onnx_bytes
from kqat.formats.deployed.decoding import decoding_for
from kqat.formats.deployed.lowering import ExportSpec, default_io_dtype
from kqat.formats.graphdef import pb_bytes
from kqat.formats.litert.lowerings.builder import FloatLayerTest
from kqat.formats.litert.lowerings.float_layers import Unconvertible, convert_float_layer
from kqat.formats.litert.smoke_tests import check_float_layers
from kqat.formats.litert.writing import build_file
from kqat.ir import op_named
from kqat.layers import LayerCall, Mode, Replay, Signal
from kqat.tuning.calibration import set_ranges

# A smoke test takes long. A float layer needs none if it has only these TensorFlow operators and
# those that kqat deploys itself.
_ALWAYS_CONVERTED = (
    *("Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "Shape", "Pack"),
    *("BiasAdd", "Conv2D", "DepthwiseConv2dNative", "FusedBatchNormV3", "MatMul"),
    *("AddN", "RealDiv", "Relu", "Relu6", "Sqrt", "SquaredDifference"),
)


def trial_file(
    q: compat.Model, batch: Batch, target: Target, streaming: bool = False
) -> tuple[bytes, Sequence[FloatLayerTest]]:
    """Write the file that `export` would by default, for a model that may have no ranges yet.

    Args:
        q: A quantized model. It is left as it was.
        batch: A few examples, with an array for each input. They give the file its shapes, and
            stand-ins for the ranges that are missing.
        target: Where the file is to run.
        streaming: Write the file of `export(streaming=True)`. A stateful model has no other.

    Returns:
        The file's bytes, and the smoke tests of its float layers, which have not been run.

    Raises:
        KqatError: If the target will not run the model.
    """
    replay = Replay(q)
    undo = compat.keep_weights(q)
    streaming = streaming or bool(replay.stateful_layers)
    shapes = [array.shape[1:] for array in batch]
    form = ExportSpec(shapes, 1, default_io_dtype(replay, target), streaming)
    try:
        # Which constants a file holds depends on the ranges, so a new model borrows some.
        with warnings.catch_warnings(action="ignore"):
            if replay.has_ranges:
                set_ranges(replay, iter([(batch,)]), "minmax", verbose=False, only_unseen=True)
        if target.reads_onnx:
            return onnx_bytes(replay, form, target), []
        return build_file(replay, form, target)[1:]
    finally:
        undo()


def trial_size(
    q: compat.Model, batch: Batch, target: Target, streaming: bool, context: int | None
) -> int:
    """Count the bytes of a model's file. The arguments and errors are those of `trial_file`.

    With a `context`, it is the file of `export(context=)`. With none, a dynamic language model
    counts by the larger of its plain file and, if it can have one, that for the batch's length.
    """
    replay = Replay(q)

    def with_cache(tokens: int) -> int:
        decoding = decoding_for(replay, tokens, target)
        form = ExportSpec([x.shape[1:] for x in replay.input_ports], 1, "float32", False, decoding)
        return len(build_file(replay, form, target).content)

    if context is not None:
        return with_cache(context)
    sizes = [len(trial_file(q, batch, target, streaming)[0])]
    if target.has_dynamic and not streaming and causal_language(replay):
        with suppress(KqatError):
            sizes.append(with_cache(batch[0].shape[1]))
    return max(sizes)


def check_exportable(q: compat.Model, batch: Batch, target: Target | None) -> None:
    """Refuse a model that no format holds, or that the target will not run.

    It only warns if there is no target and a `.pb` file holds the model. The arguments and the
    errors are those of `tflite_obstacle`.
    """
    if (fault := tflite_obstacle(q, batch, target, tests_all=False)) is not None:
        warnings.warn(
            f"The model can be exported to .pb, but not to .tflite. Layer '{fault.layer}' is kept "
            f"in float, and {fault.reason}.",
            stacklevel=3,
        )


def tflite_obstacle(
    q: compat.Model, batch: Batch, target: Target | None, tests_all: bool
) -> Unconvertible | None:
    """Find the float layer, if any, for whose sake a model can be exported only to `.pb`.

    Args:
        q: A quantized model, which need not be calibrated.
        batch: A few examples, with an array for each input.
        target: The target that the user named. With None, only the float layers are tested.
        tests_all: Also test the float layers whose operators always convert.

    Raises:
        KqatError: If no format holds the model, or if there is a target and it will not run there.
    """
    if target is not None:
        try:
            check_float_layers(trial_file(q, batch, target)[1])
        except Unconvertible as fault:
            raise _no_file(fault, ".tflite file") from fault
        return None
    replay = Replay(q)
    if not replay.float_layers:
        return None
    size = feeding.model_ports(q)[0][0].shape[0] or 1
    smoke_tests = (
        convert_float_layer(call, [signals], [tuple(signal.values.shape) for signal in signals])
        for call, signals, _ in replay.walk([array[:size] for array in batch], Mode.FLOAT)
        if call.name in replay.float_layers and (tests_all or _is_unusual(call, signals))
    )
    try:
        check_float_layers(list(smoke_tests))
    except Unconvertible as fault:
        try:
            pb_bytes(replay, [array.shape[1:] for array in batch], size)
        except KqatError as error:
            raise _no_file(fault, "file") from error
        return fault
    return None


def _no_file(fault: Unconvertible, kind: str) -> KqatError:
    return KqatError(
        f"No {kind} can hold layer '{fault.layer}', even in float: {fault.reason}. Replace the "
        "layer, or move it out of the model."
    )


def _is_unusual(call: LayerCall, signals: Sequence[Signal]) -> bool:
    """Whether a float layer has an operator that TensorFlow's converter might refuse."""
    try:
        traced = tf.function(lambda: call.run(signals, Mode.FLOAT)).get_concrete_function()
    except Exception:  # the user's code may raise anything, and the smoke test explains it
        return True
    kinds = {operation.type for operation in traced.graph.get_operations()}
    return not all(op_named(kind).is_deployable or kind in _ALWAYS_CONVERTED for kind in kinds)
