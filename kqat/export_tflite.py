"""The stages of an export to `.tflite`, or to C source that holds such a file.

`kqat.export` checks its arguments, calls one of the two functions here, and saves the bytes. Each
function builds the file with `formats/litert/`, and runs it once to see that it works.
"""

from pathlib import Path
from typing import Any

from kqat.core.errors import KqatError
from kqat.core.targets import LITERT, MICRO
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.litert.firmware.c_array import c_source
from kqat.formats.litert.firmware.self_test import input_codes
from kqat.formats.litert.smoke_tests import check_runs, check_runs_on_micro
from kqat.formats.litert.writing import BuiltFile, build_file
from kqat.layers.replay import Replay

_FOR_FIRMWARE = (
    "Quantize with target='micro', which picks forms that run there, and change any layer that it "
    "refuses. For an array that LiteRT will read, export with target='litert'."
)


def tflite_bytes(replay: Replay, form: ExportSpec, target: str | None) -> bytes:
    """Build a `.tflite` file, run it once, and return its bytes.

    Args:
        replay: The quantized model, whose ranges have seen data.
        form: The shapes, batch size and type of the file's inputs, and whether it streams.
        target: The device that must run it. None stands for LiteRT.

    Raises:
        KqatError: If a layer has no form in the file, or LiteRT or the target will not run it.
    """
    built = build_file(replay, form, target or LITERT)
    check_runs(*built)
    return built.content


def c_bytes(
    replay: Replay, form: ExportSpec, target: str | None, path: Path, example: Any, for_litert: bool
) -> bytes:
    """Build a `.tflite` file, run it once, and return C source that holds it.

    Args:
        replay: The quantized model, whose ranges have seen data.
        form: The shapes, batch size and type of the file's inputs, and whether it streams.
        target: The device that the export or the model names, if any.
        path: Where the source will go. Its stem names the symbols, and its suffix is `.h` or `.cc`.
        example: Data for the source's self-test. With None, the test's input is noise.
        for_litert: Whether LiteRT will read the array. Otherwise TFLite Micro must run it.

    Raises:
        KqatError: If a layer has no form in the file, or the runtime will not run it.
    """
    built = (
        build_file(replay, form, LITERT) if for_litert else _build_for_micro(replay, form, target)
    )
    check_runs(*built)
    return c_source(built.file, built.content, path, input_codes(built.file, example))


def _build_for_micro(replay: Replay, form: ExportSpec, target: str | None) -> BuiltFile:
    """Build the file for a C array, which TFLite Micro must run whatever the target is."""
    is_chosen = target not in (None, LITERT)
    result = build_file(replay, form, target if target and is_chosen else MICRO, is_chosen)
    check_runs_on_micro(result.file, _FOR_FIRMWARE)
    if target == LITERT:  # the search may have fitted the model to a size in LiteRT's forms
        limit = len(build_file(replay, form, LITERT).content)
        if len(result.content) > limit:
            raise KqatError(
                f"The model was made for LiteRT, where it takes {limit:,} bytes. In the forms that "
                f"TFLite Micro runs, it takes {len(result.content):,}. Quantize it with "
                "target='micro', or export it with that target if the size does not matter."
            )
    return result
