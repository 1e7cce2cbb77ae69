"""Makes the bytes of a `.tflite` file: it lowers a model, checks the result, and serializes it.

`export_tflite.py` then runs the file once. The search calls this too, to learn a file's true size.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kqat.core import KqatError, compat
from kqat.core.targets import Target
from kqat.formats.deployed.content import File, Operator
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.deployed.open_sizes import size_is_fixed
from kqat.formats.litert import arithmetic_limits, compression, flatbuffer, targets
from kqat.formats.litert.lowering import lower
from kqat.formats.litert.lowerings.builder import FloatLayerTest
from kqat.layers import Replay

# A flatbuffer's offsets reach 2 GiB. A mebibyte of that is left for the graph.
_LARGEST_FILE = 2**31 - 2**20
_WITHOUT_ARITHMETIC = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SHAPE")
_DIVISIONS = ("FLOOR_DIV", "FLOOR_MOD")  # of integers, which TFLite Micro takes only as floats
# These take real values as they are, where rounding would change what they decide.
_DECISIONS = ("CAST", "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


class BuiltFile(NamedTuple):
    """A file's content, its bytes, and a test for each of its float layers."""

    file: File
    content: bytes
    float_tests: Sequence[FloatLayerTest]


def build_file(
    replay: Replay, form: ExportSpec, target: Target, checks_target: bool = True
) -> BuiltFile:
    """Build a `.tflite` file in memory, without running it.

    Args:
        replay: The quantized model, whose ranges have seen data.
        form: The shapes, batch size and type of the file's inputs, and whether it streams.
        target: The device to lower it for.
        checks_target: Whether to refuse a file that this target will not run.

    Returns:
        The file's content, its bytes, and the tests of its float layers.

    Raises:
        KqatError: If a layer has no form in the file, a sum could overflow, the target will not run
            it, or the weights exceed 2 GiB.
    """
    with compat.in_full_precision():
        lowered, float_tests = lower(replay, form, target)
        if form.has_open_sizes:
            twin, _ = lower(replay, form._replace(is_reversed=True), target)
            _check_same(lowered.file, twin.file)
    file = lowered.file
    if not target.has_dynamic:
        _check_integer_only(file)
    arithmetic_limits.check_sums(file)
    if checks_target:
        targets.check_target(file, target)
    if sum(len(tensor.data or b"") for tensor in file.tensors()) > _LARGEST_FILE:
        raise KqatError(
            "The weights exceed the 2 GiB of a .tflite file. Use fewer bits or weights."
        )
    return BuiltFile(file, flatbuffer.encode(compression.with_decoders(file)), float_tests)


def _check_same(file: File, twin: File) -> None:
    """Refuse the first layer that differs between two files which were written for other sizes."""

    def described(op: Operator | None) -> Any:
        tensors = [(x.data, np.ravel(x.scale).tolist()) for x in op.tensors] if op else ()
        return op and (op.kind, op.options and repr(vars(op.options)), tensors)

    for ours, theirs in itertools.zip_longest(file.operators(), twin.operators()):
        if described(ours) != described(theirs):
            raise size_is_fixed((ours or theirs).layer)


def _check_integer_only(file: File) -> None:
    """Refuse arithmetic in float, outside the layers that the user keeps in float.

    Other operators may only convert floats, reshape them, read their shape or compare them.
    """
    dividing = {op.layer for op in file.operators() if op.kind in _DIVISIONS}
    for operator in (op for op in file.operators() if op.layer not in dividing):
        is_expected = operator.in_float_layer or operator.kind in _WITHOUT_ARITHMETIC
        is_expected |= operator.kind in _DECISIONS and not operator.outputs[0].is_float
        if not is_expected and any(tensor.is_float for tensor in operator.tensors):
            raise KqatError(
                f"Layer '{operator.layer}' would leave the float operator {operator.kind} in the "
                "file. Replace the layer, or export to .pb."
            )
