"""ONNX Runtime on the CPU, and `ONNXModel`, which takes and gives real values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from kqat.core.errors import KqatError
from kqat.core.files import PathLike
from kqat.formats.deployed.running import FileModel
from kqat.formats.deployed.streams import Runs, carried
from kqat.formats.onnx import require
from kqat.formats.onnx.reading import ends_of, load

KERNELS = ("onnxruntime", "reference")
_ONLY_FATAL = 4  # its errors come as exceptions too


def session_for(
    path: PathLike,
    model: onnx.ModelProto,
    kernels: str = KERNELS[0],
    threads: int | None = None,
    optimized_path: str = "",
) -> Any:
    """A session that computes as a default one does. `path` names the file in an error."""
    if kernels not in KERNELS:
        raise KqatError(f"kernels={kernels!r} is not valid. Choose from {', '.join(KERNELS)}.")
    require("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, _ONLY_FATAL
    options.optimized_model_filepath = optimized_path
    if kernels == "reference":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except Exception as error:  # its exceptions have no common base
        raise KqatError(f"ONNX Runtime cannot run '{path}': {error}") from None


def runs_of(session: Any) -> Runs:
    names = [x.name for x in session.get_inputs()]

    def run(runs: Sequence[Sequence[Any]]) -> list[list[np.ndarray]]:
        results: list[list[np.ndarray]] = [[]]
        for inputs in runs:
            results.append(
                session.run(None, dict(zip(names, carried(inputs, results[-1]), strict=True)))
            )
        return results[1:]

    return run


class ONNXModel(FileModel):
    """Any `.onnx` file, run by ONNX Runtime on the CPU. It works as `TFLiteModel` does.

    Args:
        path: The file.
        kernels: "onnxruntime", which fuses what it can into integer kernels, or "reference", which
            runs each node as it is written.
        threads: How many threads the runtime may use.
    """

    def __init__(
        self, path: PathLike, kernels: str = "onnxruntime", threads: int | None = None
    ) -> None:
        model = load(path)
        super().__init__(ends_of(model), runs_of(session_for(path, model, kernels, threads)))
