"""The stages of an export to `.tflite`, or to C source that holds such a file.

`kqat.export` checks its arguments, calls the functions here, and saves the bytes. They build the
file with `formats/litert/`, and run it once to see that it works.
"""

from pathlib import Path
from typing import Any

from kqat.core import KqatError
from kqat.core.targets import LITERT, MICRO, TARGETS, Target
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.litert.firmware.c_array import c_source
from kqat.formats.litert.firmware.self_test import input_codes
from kqat.formats.litert.smoke_tests import check_runs, check_runs_on_micro
from kqat.formats.litert.writing import BuiltFile, build_file
from kqat.layers import Replay

C_SUFFIXES = (".h", ".cc")
_FOR_FIRMWARE = (
    "Quantize with target='micro', which picks forms that run there, and change any layer that it "
    "refuses. For an array that LiteRT will read, export with target='litert'."
)


def checked_bytes(built: BuiltFile, path: Path, example: Any = None) -> bytes:
    """Run a `.tflite` file once, and return what is to be saved: its bytes, or C source.

    Args:
        built: The file, from `build_file` or `build_for_c`.
        path: Where it will go. A suffix of `.h` or `.cc` asks for C, whose symbols the stem names.
        example: Data for the C source's self-test. With None, the test's input is noise.

    Raises:
        KqatError: If LiteRT will not run the file.
    """
    check_runs(*built)
    if path.suffix.lower() not in C_SUFFIXES:
        return built.content
    return c_source(built.file, built.content, path, input_codes(built.file, example))


def build_for_c(
    replay: Replay, form: ExportSpec, target: Target | None, for_litert: bool
) -> BuiltFile:
    """Build the `.tflite` file for a C array.

    Args:
        replay: The quantized model, whose ranges have seen data.
        form: The shapes, batch size and type of the file's inputs, and whether it streams.
        target: The device that the export or the model names, if any.
        for_litert: Whether LiteRT will read the array. Otherwise TFLite Micro must run it, whatever
            the target is.

    Raises:
        KqatError: If a layer has no form in the file, or the runtime will not run it.
    """
    litert, micro = TARGETS[LITERT], TARGETS[MICRO]
    if for_litert:
        return build_file(replay, form, target or litert)
    is_chosen = target not in (None, litert)
    result = build_file(replay, form, target if target and is_chosen else micro, is_chosen)
    check_runs_on_micro(result.file, _FOR_FIRMWARE)
    if target is litert:  # the search may have fitted the model to a size in LiteRT's forms
        limit = len(build_file(replay, form, litert).content)
        if len(result.content) > limit:
            raise KqatError(
                f"The model was made for LiteRT, where it takes {limit:,} bytes. In the forms that "
                f"TFLite Micro runs, it takes {len(result.content):,}. Quantize it with "
                "target='micro', or export it with that target if the size does not matter."
            )
    return result
