"""LiteRT's interpreter, fed and read in the file's own integers."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from kqat.core.errors import KqatError
from kqat.core.files import PathLike

KERNELS = {"xnnpack": OpResolverType.AUTO, "reference": OpResolverType.BUILTIN_REF}


def load(
    content: bytes, kernels: str, threads: int | None = None, allocate: bool = True
) -> Interpreter:
    if kernels not in KERNELS:
        raise KqatError(f"kernels={kernels!r} is not valid. Choose from {', '.join(KERNELS)}.")
    interpreter = Interpreter(
        model_content=content, experimental_op_resolver_type=KERNELS[kernels], num_threads=threads
    )
    if allocate:
        interpreter.allocate_tensors()
    return interpreter


class Runner:
    """An interpreter to call on a list of arrays. It resizes its inputs to their shapes."""

    def __init__(self, content: bytes, kernels: str, threads: int | None = None) -> None:
        self.interpreter = load(content, kernels, threads)
        self._inputs = [detail["index"] for detail in self.interpreter.get_input_details()]
        self._outputs = [detail["index"] for detail in self.interpreter.get_output_details()]
        self._shapes = [tuple(detail["shape"]) for detail in self.interpreter.get_input_details()]

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes:
            for index, shape in zip(self._inputs, shapes, strict=True):
                self.interpreter.resize_tensor_input(index, shape, strict=True)
            self.interpreter.allocate_tensors()
            self._shapes = shapes
        for index, array in zip(self._inputs, inputs, strict=True):
            self.interpreter.set_tensor(index, array)
        self.interpreter.reset_all_variables()  # a fused LSTM would carry its state over
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index) for index in self._outputs]


def runner_for(path: PathLike, content: bytes, kernels: str, threads: int | None = None) -> Runner:
    """A runner for a user's file, whose path names it if LiteRT refuses."""
    try:
        return Runner(content, kernels, threads)
    except RuntimeError as error:
        raise KqatError(f"LiteRT cannot run '{path}': {' '.join(str(error).split())}") from error
