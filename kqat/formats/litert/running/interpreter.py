"""Runs a file with LiteRT's interpreter in this process.

`Runner` takes the file's own integers. The public `TFLiteModel` takes and gives real values.
"""

import functools
from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from kqat.core import KqatError, PathLike
from kqat.formats.deployed.running import FileModel
from kqat.formats.deployed.streaming.clips import Runs
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.running.worker import in_turn, on_interpreter

KERNELS = {"xnnpack": OpResolverType.AUTO, "reference": OpResolverType.BUILTIN_REF}


class Runner:
    """A loaded `.tflite` file, to call on a list of arrays.

    Args:
        content: The file's bytes.
        kernels: The set of kernels to run it with: "xnnpack" or "reference".
        threads: How many threads the interpreter may use. None leaves that to LiteRT.

    Raises:
        KqatError: If there is no such set of kernels.
        RuntimeError: If LiteRT cannot prepare one of the file's operators.
    """

    def __init__(self, content: bytes, kernels: str, threads: int | None = None) -> None:
        if kernels not in KERNELS:
            raise KqatError(f"kernels={kernels!r} is not valid. Choose from {', '.join(KERNELS)}.")
        resolver = KERNELS[kernels]
        self.interpreter = Interpreter(
            model_content=content, experimental_op_resolver_type=resolver, num_threads=threads
        )
        self._run = on_interpreter(self.interpreter)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the file once on an array for each input, and return one for each output."""
        return self._run(inputs)


def litert_runs(path: PathLike, content: bytes, kernels: str, threads: int | None = None) -> Runs:
    """Load a user's file as `Runner` does, and return a function that makes a series of runs.

    Raises:
        KqatError: If LiteRT refuses the file. `path` serves only to name it there.
    """
    try:
        return functools.partial(in_turn, Runner(content, kernels, threads))
    except RuntimeError as error:
        raise KqatError(f"LiteRT cannot run '{path}': {' '.join(str(error).split())}") from error


class TFLiteModel(FileModel):
    """Any `.tflite` file, run by LiteRT.

    A streaming file takes whole clips here, and runs each a frame at a time from zero states. If
    its model was stateful, the examples of one `predict` follow each other as they do in Keras.

    Args:
        path: The file.
        kernels: "xnnpack", which phones and servers use, or "reference", whose arithmetic is that
            of microcontrollers.
        threads: How many threads the interpreter may use.
    """

    def __init__(
        self, path: PathLike, kernels: str = "xnnpack", threads: int | None = None
    ) -> None:
        file, content = flatbuffer.read(path)
        super().__init__(file, litert_runs(path, content, kernels, threads))
