"""The bytes of a `.tflite` file, checked before anyone receives them."""

from collections.abc import Sequence
from typing import NamedTuple

from kqat import compat
from kqat.backends.litert import flatbuffer
from kqat.backends.litert.arithmetic_limits import check_sums
from kqat.backends.litert.builder import Trial
from kqat.backends.litert.compression import with_decoders
from kqat.backends.litert.lowering import lower
from kqat.backends.litert.targets import check_target
from kqat.backends.litert.trial_runs import check_runs_on_micro
from kqat.deployed.content import File
from kqat.deployed.lowering import Form
from kqat.devices import LITERT, MICRO
from kqat.errors import KqatError
from kqat.model.replay import Replay

_LARGEST_FILE = 2**31 - 2**20
_FOR_FIRMWARE = (
    "Quantize with target='micro', which picks forms that run there, and change any layer that it "
    "refuses. For an array that LiteRT will read, export with target='litert'."
)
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


def written_for_firmware(replay: Replay, form: Form, target: str | None) -> Written:
    """The file for a C array, which TFLite Micro must run."""
    is_chosen = target not in (None, LITERT)
    result = written(replay, form, target if target and is_chosen else MICRO, is_chosen)
    check_runs_on_micro(result.file, _FOR_FIRMWARE)
    if target == LITERT:  # which a size may have been chosen for
        limit = len(written(replay, form, LITERT).content)
        if len(result.content) > limit:
            raise KqatError(
                f"The model was made for LiteRT, where it takes {limit:,} bytes. In the forms that "
                f"TFLite Micro runs, it takes {len(result.content):,}. Quantize it with "
                "target='micro', or export it with that target if the size does not matter."
            )
    return result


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
