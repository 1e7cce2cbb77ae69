"""Trying out an export before any training, so that no refusal comes late and no advice fails."""

import glob
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tensorflow as tf

from kqat.annotate import Rule
from kqat.convert.conversion import Conversion
from kqat.core import compat
from kqat.core.data import feeding
from kqat.core.data.sampling import Batch
from kqat.core.errors import KqatError, NoIntegerForm
from kqat.core.targets import DEVICES, LITERT
from kqat.formats.deployed.lowering import Form, default_io_dtype
from kqat.formats.graphdef import pb_bytes
from kqat.formats.litert.builder import Trial
from kqat.formats.litert.islands import Unconvertible, trial_of
from kqat.formats.litert.smoke_tests import check_islands
from kqat.formats.litert.writing import written
from kqat.formats.onnx_file import onnx_bytes
from kqat.ir.ops import op_named
from kqat.layers.base import Mode, Signal
from kqat.layers.replay import LayerCall, Replay
from kqat.tuning.calibration import set_ranges

# With those that kqat deploys, the operators of float layers that need no trial, which takes long.
_ALWAYS_CONVERTED = (
    *("Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "Shape", "Pack"),
    *("BiasAdd", "Conv2D", "DepthwiseConv2dNative", "FusedBatchNormV3", "MatMul"),
    *("AddN", "RealDiv", "Relu", "Relu6", "Sqrt", "SquaredDifference"),
)

Converter = Callable[[Sequence[Rule]], Conversion]  # from rules that go before the user's


def trial_file(
    q: compat.Model, batch: Batch, target: str | None, *, streaming: bool = False
) -> tuple[bytes, Sequence[Trial]]:
    """The default export of a model that may have no ranges yet, and its float layers' trials.

    With `streaming`, it is the file of `export(streaming=True)`. A stateful model has no other.
    """
    replay, device = Replay(q), DEVICES[target or LITERT]
    io_dtype = default_io_dtype(replay, device)
    streaming = streaming or bool(replay.stateful_layers)
    form = Form([array.shape[1:] for array in batch], 1, io_dtype, streaming)
    with _rough_ranges(replay, batch):
        if target is not None and device.reads_onnx:
            return onnx_bytes(replay, form, target), []
        return written(replay, form, target or LITERT)[1:]


@contextmanager
def _rough_ranges(replay: Replay, batch: Batch) -> Iterator[None]:
    """Which constants a file holds depends on the ranges, so a new model borrows some."""
    weights = replay.model.get_weights()
    try:
        with warnings.catch_warnings(action="ignore"):
            set_ranges(replay, iter([(batch,)]), "minmax", verbose=False, only_unseen=True)
        yield
    finally:
        replay.model.set_weights(weights)


def converted(convert: Converter, target: str | None) -> Conversion:
    """The conversion, or an error that advises keeping layers in float only if that works."""
    try:
        return convert(())
    except NoIntegerForm as error:
        with warnings.catch_warnings(action="ignore"):
            advice = _advice(convert, error.layers, target)
        raise KqatError(f"{error.cause}{error.remedy} {advice}") from error.__cause__


def _advice(convert: Converter, layers: Sequence[str], target: str | None) -> str:
    patterns = list(map(glob.escape, layers))
    try:
        conversion = convert([Rule(pattern, skip=True) for pattern in patterns])
        fault = _export_fault(conversion, target, tries_all=True)
    except NoIntegerForm as error:
        if more := [name for name in error.layers if name not in layers]:
            return _advice(convert, [*layers, *more], target)
        return "Keeping that in float would not help."
    except KqatError as error:
        return f"Keeping that in float would not help.\n{error}"
    if fault is not None:
        return f"A Rule could keep that in float, but only for a .pb file: {fault.reason}."
    rules = ", ".join(f'kqat.Rule("{pattern}", skip=True)' for pattern in patterns)
    return f"Or keep that in float with rules=[{rules}]."


def check_exportable(conversion: Conversion, target: str | None) -> None:
    """Refuse a model that no format holds, or that the target will not run."""
    if (fault := _export_fault(conversion, target, tries_all=False)) is not None:
        warnings.warn(
            f"The model can be exported to .pb, but not to .tflite. Layer '{fault.layer}' is kept "
            f"in float, and {fault.reason}.",
            stacklevel=3,
        )


def _export_fault(
    conversion: Conversion, target: str | None, tries_all: bool
) -> Unconvertible | None:
    """Why only a .pb file can hold it, if so. It raises if none can, or if there is a target."""
    q, sample = conversion.q, conversion.original.sample
    if target is not None:
        try:
            check_islands(trial_file(q, sample, target)[1])
        except Unconvertible as fault:
            raise _no_file(fault, ".tflite file") from fault
        return None
    replay = Replay(q)
    if not replay.float_layers:
        return None
    size = feeding.model_ports(q)[0][0].shape[0] or 1
    trials = (
        trial_of(call, [signals], [tuple(signal.values.shape) for signal in signals])
        for call, signals, _ in replay.walk([array[:size] for array in sample], Mode.FLOAT)
        if call.name in replay.float_layers and (tries_all or _is_unusual(call, signals))
    )
    try:
        check_islands(list(trials))
    except Unconvertible as fault:
        try:
            pb_bytes(replay, [array.shape[1:] for array in sample], size)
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
    try:
        traced = tf.function(lambda: call.run(signals, Mode.FLOAT)).get_concrete_function()
    except Exception:  # the user's code may raise anything, and the trial explains it
        return True
    kinds = {operation.type for operation in traced.graph.get_operations()}
    return not all(op_named(kind).is_deployable or kind in _ALWAYS_CONVERTED for kind in kinds)
