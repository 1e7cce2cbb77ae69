"""The process in which `isolation.py` runs a file. It is a script, and imports nothing of kqat.

It reads a pickled list of jobs from its input, and writes each one's outputs once it has them.
"""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def on_interpreter(interpreter: Any) -> Run:
    """Runs of one of LiteRT's interpreters, which resizes its inputs to each run's."""
    interpreter.allocate_tensors()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
        if any(tuple(detail["shape"]) != array.shape for detail, array in pairs):
            for detail, array in pairs:
                interpreter.resize_tensor_input(detail["index"], array.shape, strict=True)
            interpreter.allocate_tensors()
        for detail, array in pairs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.reset_all_variables()  # a fused LSTM would carry its state over
        interpreter.invoke()
        return [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]

    return run


def on_litert(content: bytes, resolver: str) -> Run:
    """`resolver` names one of LiteRT's sets of kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType[resolver]
    return on_interpreter(Interpreter(model_content=content, experimental_op_resolver_type=kernels))


def on_micro(content: bytes, outputs: int, arena: int) -> Run:
    """Runs of TFLite Micro's reference kernels."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(content, arena_size=arena)

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter.reset()
        for index, array in enumerate(inputs):
            interpreter.set_input(array, index)
        interpreter.invoke()
        return [np.array(interpreter.get_output(index)) for index in range(outputs)]

    return run


def in_turn(run: Run, runs: Sequence[Sequence[Any]]) -> list[list[np.ndarray]]:
    """The outputs of each run. An input of None is the last run's output, counted from the end."""
    results: list[list[np.ndarray]] = []
    for inputs in runs:
        places = enumerate(inputs, -len(inputs))
        results.append(run([results[-1][place] if x is None else x for place, x in places]))
    return results


def main() -> None:
    # Runtimes print to the standard output, so the results get a descriptor of their own.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for content, options, runs in pickle.load(sys.stdin.buffer):
            load: Any = on_litert if "resolver" in options else on_micro
            try:
                run = load(content, **options)
                pickle.dump(in_turn(run, runs), results)
            except (RuntimeError, ValueError) as error:
                sys.exit(str(error))
            results.flush()


if __name__ == "__main__":
    main()
