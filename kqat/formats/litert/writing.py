"""The bytes of a `.tflite` file, checked before anyone receives them."""

from collections.abc import Sequence
from typing import NamedTuple

from kqat.core import compat
from kqat.core.errors import KqatError
from kqat.formats.deployed.content import File
from kqat.formats.deployed.lowering import Form
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.arithmetic_limits import check_sums
from kqat.formats.litert.builder import Trial
from kqat.formats.litert.compression import with_decoders
from kqat.formats.litert.lowering import lower
from kqat.formats.litert.targets import check_target
from kqat.layers.replay import Replay

_LARGEST_FILE = 2**31 - 2**20
_WITHOUT_ARITHMETIC = ("QUANTIZE", "DEQUANTIZE", "RESHAPE", "SHAPE")
# These take real values as they are, where rounding would change what they decide.
_DECISIONS = ("CAST", "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


class Written(NamedTuple):
    """A file's content, its bytes, and the runs by which to check its float layers."""

    file: File
    content: bytes
    trials: Sequence[Trial]


def written(replay: Replay, form: Form, target: str, checks_target: bool = True) -> Written:
    with compat.in_full_precision():
        lowered, trials = lower(replay, form, target)
    file = lowered.file
    check_integer_only(file)
    check_sums(file)
    if checks_target:
        check_target(file, target)
    if sum(len(tensor.data or b"") for tensor in file.tensors()) > _LARGEST_FILE:
        raise KqatError(
            "The weights exceed the 2 GiB of a .tflite file. Use fewer bits or weights."
        )
    return Written(file, flatbuffer.encode(with_decoders(file)), trials)


def check_integer_only(file: File) -> None:
    """Floats may appear only in skipped layers, conversions and decisions, or for their shape."""
    for operator in file.operators():
        is_expected = operator.in_island or operator.kind in _WITHOUT_ARITHMETIC
        is_expected |= operator.kind in _DECISIONS and not operator.outputs[0].is_float
        if not is_expected and any(tensor.is_float for tensor in operator.tensors):
            raise KqatError(
                f"Layer '{operator.layer}' would leave the float operator {operator.kind} in the "
                "file. Replace the layer, or export to .pb."
            )
