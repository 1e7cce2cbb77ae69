"""The bytes of a `.tflite` file, or of its C source, run once before anyone receives them."""

from pathlib import Path
from typing import Any

from kqat.core.errors import KqatError
from kqat.core.targets import LITERT, MICRO
from kqat.formats.deployed.lowering import Form
from kqat.formats.litert.c_array import c_source
from kqat.formats.litert.self_test import input_codes
from kqat.formats.litert.smoke_tests import check_runs, check_runs_on_micro
from kqat.formats.litert.writing import Written, written
from kqat.layers.replay import Replay

_FOR_FIRMWARE = (
    "Quantize with target='micro', which picks forms that run there, and change any layer that it "
    "refuses. For an array that LiteRT will read, export with target='litert'."
)


def tflite_bytes(replay: Replay, form: Form, target: str | None) -> bytes:
    file, content, trials = written(replay, form, target or LITERT)
    check_runs(file, content, trials)
    return content


def c_bytes(
    replay: Replay, form: Form, target: str | None, path: Path, example: Any, for_litert: bool
) -> bytes:
    file, content, trials = (
        written(replay, form, LITERT) if for_litert else _written_for_firmware(replay, form, target)
    )
    check_runs(file, content, trials)
    return c_source(file, content, path, input_codes(file, example))


def _written_for_firmware(replay: Replay, form: Form, target: str | None) -> Written:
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
