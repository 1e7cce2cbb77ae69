"""Runs a file with LiteRT's interpreter in this process.

`Runner` takes the file's own integers. The public `TFLiteModel` takes and gives real values.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from kqat.core import KqatError, PathLike
from kqat.formats.deployed.content import File
from kqat.formats.deployed.running import FileModel
from kqat.formats.deployed.streaming.clips import Runs
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.running.text import TextRunner, as_whole_model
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
    return functools.partial(in_turn, _loaded(path, content, kernels, threads))


def text_runner(
    path: PathLike, file: File, content: bytes, kernels: str, threads: int | None = None
) -> TextRunner:
    """Load a language model's `file` as `litert_runs` does, to call its signatures."""
    return TextRunner(file, _loaded(path, content, kernels, threads).interpreter)


def _loaded(path: PathLike, content: bytes, kernels: str, threads: int | None) -> Runner:
    try:
        return Runner(content, kernels, threads)
    except RuntimeError as error:
        raise KqatError(f"LiteRT cannot run '{path}': {' '.join(str(error).split())}") from error


class TFLiteModel(FileModel):
    """Any `.tflite` file, run by LiteRT.

    A streaming file takes whole clips here, and runs each a frame at a time from zero states. If
    its model was stateful, the examples of one `predict` follow each other as they do in Keras. A
    language model's file takes its model's own inputs, and runs each text a token at a time.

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
        self._text: TextRunner | None = None
        if file.decoding is None:
            super().__init__(file, litert_runs(path, content, kernels, threads))
        else:
            self._text = text_runner(path, file, content, kernels, threads)
            super().__init__(as_whole_model(file), self._text.runs)

    def generate(
        self, token_ids: Any, max_length: int, stop_token_ids: Sequence[int] = ()
    ) -> np.ndarray:
        """Continue a text with a language model's file, always by the likeliest token.

        Args:
            token_ids: The prompt, as one list of token ids with no padding.
            max_length: The most tokens that the text may have, the prompt's included. The text
                also ends when it fills the file's context.
            stop_token_ids: The text ends with the first new token that is one of these.

        Returns:
            The ids of the prompt and of the new tokens.

        Raises:
            KqatError: If the file was exported without `context`, or the prompt does not fit it.
        """
        if self._text is None:
            raise KqatError(
                "This file has no cache to generate with. Export a causal language model with "
                "context=N."
            )
        return self._text.generate(token_ids, max_length, set(np.ravel(stop_token_ids).tolist()))
