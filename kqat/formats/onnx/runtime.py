"""Running an `.onnx` file in ONNX Runtime on the CPU, and the public `ONNXModel`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from kqat.core import KqatError, PathLike
from kqat.formats.deployed.running import FileModel
from kqat.formats.deployed.streaming.clips import Runs, carried
from kqat.formats.onnx import require
from kqat.formats.onnx.reading import load, read_interface

KERNELS = ("onnxruntime", "reference")
_ONLY_FATAL = 4  # a log level. Other errors come as exceptions, and need not be printed too.


def open_session(
    path: PathLike,
    model: onnx.ModelProto,
    kernels: str = KERNELS[0],
    threads: int | None = None,
    optimized_path: str = "",
) -> Runs:
    """Load a model into a session that computes as a user's default one does.

    Args:
        path: Names the file in an error.
        model: The model to run.
        kernels: One of `KERNELS`. "reference" turns off all fusing and other optimization.
        threads: How many threads to use. None lets the runtime choose.
        optimized_path: Where the runtime saves its optimized graph. Empty for nowhere.

    Returns:
        The function that runs the model on its own types.

    Raises:
        KqatError: If `kernels` is not valid, or the runtime is missing or refuses the model.
    """
    if kernels not in KERNELS:
        raise KqatError(f"kernels={kernels!r} is not valid. Choose from {', '.join(KERNELS)}.")
    require("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, _ONLY_FATAL
    options.optimized_model_filepath = optimized_path
    if kernels == "reference":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    except Exception as error:  # its exceptions have no common base
        raise KqatError(f"ONNX Runtime cannot run '{path}': {error}") from None
    names = [x.name for x in session.get_inputs()]

    def run(runs: Sequence[Sequence[Any]]) -> list[list[np.ndarray]]:
        results: list[list[np.ndarray]] = [[]]
        for inputs in runs:
            feed = dict(zip(names, carried(inputs, results[-1]), strict=True))
            results.append(session.run(None, feed))
        return results[1:]

    return run


class ONNXModel(FileModel):
    """Any `.onnx` file, run by ONNX Runtime on the CPU.

    Like `TFLiteModel`, it takes and gives real values, and has `predict` and `evaluate`.

    Args:
        path: The file.
        kernels: "onnxruntime", which fuses what it can into integer kernels, or "reference", which
            runs each node as it is written.
        threads: How many threads the runtime may use. None lets it choose.

    Raises:
        KqatError: If the file cannot be read, or ONNX Runtime is missing or refuses it.
    """

    def __init__(
        self, path: PathLike, kernels: str = "onnxruntime", threads: int | None = None
    ) -> None:
        model = load(path)
        super().__init__(read_interface(model), open_session(path, model, kernels, threads))
