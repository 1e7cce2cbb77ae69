"""`verify` and `inspect`, and the choice of the back end that reads a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kqat.analysis.output_parts import Layout
from kqat.core import compat
from kqat.core.files import PathLike
from kqat.core.targets import ONNX_SUFFIX
from kqat.formats.deployed.inspection import Inspection
from kqat.formats.deployed.report import Report
from kqat.formats.deployed.running import FileModel
from kqat.formats.deployed.verification import verified
from kqat.formats.litert import inspection as lite_inspection
from kqat.formats.litert import verification as lite_verification
from kqat.formats.litert.file_parts import file_layouts
from kqat.formats.litert.runtime import TFLiteModel
from kqat.layers.replay import Replay

# The ONNX back end is imported where it is needed, as its packages are optional.


def verify(
    q: compat.Model,
    path: PathLike,
    data: Any,
    *,
    kernels: Sequence[str] | None = None,
    reference: compat.Model | None = None,
) -> Report:
    """Check that a `.tflite` or `.onnx` file is `q`, by running it beside `q` a layer at a time.

    Each layer's integers, scales and zero points must equal the trained ones. Given the
    runtime's own input to a layer, its output must be within one quantization step of `q`'s.

    Args:
        q: The quantized model.
        path: A file that `kqat.export` wrote.
        data: Whatever `model.predict` takes. A few dozen examples are enough.
        kernels: Which of "xnnpack", "reference" and "micro" to run. The last two are slow on large
            models. The default is the first two, and TFLite Micro if the file was written for it
            and the package `tflite-micro` is installed. An ONNX file runs on "onnxruntime", with
            its integer kernels, and on "reference", which is that with no operator fused.
        reference: The float model. With it, `.ok` also needs the file to keep that model's answers,
            as `compare` judges them. Without it, the file is set against `q` with nothing rounded:
            the verdict warns of a loss, and fails a plainly calibrated file at chance level.

    Returns:
        A `Report`, which prints as a table, and has `.ok`, `.to_dict()` and `.to_html(path)`.
    """
    replay = Replay(q)
    replay.check_deployable()
    if is_onnx(path):
        from kqat.formats.onnx.verification import subject

        return verified(replay, subject(path, kernels), data, reference)
    return verified(replay, lite_verification.subject(path, kernels), data, reference)


def inspect(path: PathLike) -> Inspection:
    """Describe any `.tflite` or `.onnx` file, and time it for half a second.

    Args:
        path: The file.

    Returns:
        An `Inspection`, which prints as tables: the file's size, operators, tensor types, inputs,
        outputs and latency, each layer's bytes and work, and TFLite Micro's arena.
    """
    if is_onnx(path):
        from kqat.formats.onnx.inspection import inspection

        return inspection(path)
    return lite_inspection.inspection(path)


def is_onnx(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ONNX_SUFFIX


def opened(path: PathLike, kernels: str | None = None) -> FileModel:
    """The file in its runtime, on the usual kernels unless others are named."""
    if is_onnx(path):
        from kqat.formats.onnx.runtime import ONNXModel

        return ONNXModel(path, kernels or "onnxruntime")
    return TFLiteModel(path, kernels or "xnnpack")


def output_layouts(path: PathLike, model: FileModel) -> list[Layout]:
    """Those of the outputs of `opened(path)`."""
    if is_onnx(path):
        from kqat.formats.onnx import file_parts

        return file_parts.file_layouts(path)[: len(model.outputs)]
    return file_layouts(model.file)[: len(model.outputs)]
