"""ONNX Runtime on the CPU, and `ONNXModel`, which takes and gives real values."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from kqat.backends.onnx import require
from kqat.backends.onnx.reading import ends_of, load
from kqat.deployed.running import FileModel
from kqat.deployed.streams import Runs, carried
from kqat.errors import KqatError
from kqat.files import PathLike

KERNELS = ("onnxruntime", "reference")
_ONLY_FATAL = 4  # its errors come as exceptions too


def session_for(
    path: PathLike,
    model: onnx.ModelProto,
    kernels: str = KERNELS[0],
    threads: int | None = None,
    optimized_path: str = "",
) -> Any:
    """`path` names the file if the runtime refuses it."""
    if kernels not in KERNELS:
        raise KqatError(f"kernels={kernels!r} is not valid. Choose from {', '.join(KERNELS)}.")
    require("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, _ONLY_FATAL
    options.optimized_model_filepath = optimized_path
    if _products_saturate():
        options.add_session_config_entry("session.x64quantprecision", "1")
    if kernels == "reference":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except Exception as error:  # its exceptions have no common base
        raise KqatError(f"ONNX Runtime cannot run '{path}': {error}") from None


@functools.cache
def _products_saturate() -> bool:
    """Whether the integer kernels add pairs of products in 16 bits, as on x86 without VNNI."""
    import onnxruntime

    text = """
        <ir_version: 7, opset_import: ["" : 13]>
        products (uint8[4, 16] x, int8[16, 16] kernel) => (int32[4, 16] y) {
            y = MatMulInteger(x, kernel)
        }
    """
    content = onnx.parser.parse_model(text).SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    inputs = {"x": np.full((4, 16), 255, np.uint8), "kernel": np.full((16, 16), 127, np.int8)}
    return bool(np.any(session.run(None, inputs)[0] != 16 * 255 * 127))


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
