"""Choosing the back end for a file, by its suffix.

The public calls in `kqat.api` and the command come here, so that none of them branches on the
format. This is also where the ONNX back end is imported. That happens only on demand, because its
packages are optional.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from kqat.analysis.judging.output_parts import Layout
from kqat.core import PathLike
from kqat.core.targets import ONNX_SUFFIX, Target
from kqat.formats.deployed.inspection import Inspection
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.deployed.running import FileModel
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.detection import network_of
from kqat.formats.litert.inspection import inspection
from kqat.formats.litert.output_layouts import file_layouts
from kqat.formats.litert.running.interpreter import TFLiteModel
from kqat.formats.litert.verification import subject
from kqat.formats.verification.verifier import FileUnderTest
from kqat.layers import Replay


class Backend(NamedTuple):
    """The functions that read the files of one format. Each takes the path first.

    Attributes:
        open: Loads the file into its runtime. An optional second argument names the kernels.
        prepare_verification: Reads the file for `kqat.verify`. The second argument names the sets
            of kernels to run, or is None for the default ones.
        inspect: Describes the file, for `kqat.inspect`.
        output_layouts: Finds the concatenated parts of each output, for `kqat.compare`.
    """

    open: Callable[..., FileModel]
    prepare_verification: Callable[[PathLike, Sequence[str] | None], FileUnderTest]
    inspect: Callable[[PathLike], Inspection]
    output_layouts: Callable[[PathLike], list[Layout]]


def is_onnx(path: PathLike) -> bool:
    """Whether the path ends in `.onnx`, in any letter case."""
    return Path(path).suffix.lower() == ONNX_SUFFIX


def backend_for(path: PathLike) -> Backend:
    """Choose the back end that reads a file.

    Args:
        path: The file, which is not opened here. Any suffix but `.onnx` counts as TFLite.

    Raises:
        KqatError: If the file is ONNX, and the package `onnx` is not installed.
    """
    if is_onnx(path):
        from kqat.formats.onnx.inspection import inspect_onnx
        from kqat.formats.onnx.output_parts import output_layouts
        from kqat.formats.onnx.runtime import ONNXModel
        from kqat.formats.onnx.verification import prepare_onnx

        return Backend(ONNXModel, prepare_onnx, inspect_onnx, output_layouts)
    return Backend(TFLiteModel, subject, inspection, lambda p: file_layouts(flatbuffer.read(p)[0]))


def without_decoding(path: PathLike) -> AbstractContextManager[PathLike]:
    """Inside a `with` block, give a file that ends where a detector's network does, or `path`."""
    return nullcontext(path) if is_onnx(path) else network_of(path)


def open_file(path: PathLike, kernels: str | None = None) -> FileModel:
    """Load a `.tflite` or `.onnx` file into its runtime.

    Args:
        path: The file.
        kernels: As for `kqat.TFLiteModel` or `kqat.ONNXModel`. None chooses their default.

    Raises:
        KqatError: If the file cannot be read, or the runtime refuses it.
    """
    load = backend_for(path).open
    return load(path, kernels) if kernels else load(path)


def onnx_bytes(replay: Replay, form: ExportSpec, target: Target) -> bytes:
    """Export a quantized model to ONNX, and check the result against ONNX's rules.

    Args:
        replay: The quantized model.
        form: The shapes, batch size and types of the file's inputs.
        target: A target that reads ONNX.

    Returns:
        The content of the `.onnx` file.

    Raises:
        KqatError: If a layer has no form in ONNX or on the target, or `onnx` is not installed.
    """
    from kqat.formats.onnx import graphs

    model = graphs.build_model(replay, form, target).model
    if form.has_open_sizes:
        twin = graphs.build_model(replay, form._replace(is_reversed=True), target).model
        graphs.check_same(model, twin)
    return graphs.serialize(model)
