"""The script of the child process in which `isolation.py` runs files.

It reads a pickled list of jobs from its input, and writes each job's outputs as soon as it has
them. It imports nothing of kqat, so it starts without TensorFlow. `interpreter.py` uses two of its
functions in kqat's own process.
"""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Runs a file once, from an array for each input to an array for each output.
Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def on_interpreter(interpreter: Any) -> Run:
    """Make a function that runs one of LiteRT's interpreters, on inputs of any allowed shape."""
    interpreter.allocate_tensors()
    ports, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    shapes = [tuple(port["shape"]) for port in ports]

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = list(zip(ports, inputs, strict=True))
        if (wanted := [array.shape for array in inputs]) != shapes:
            for port, array in pairs:
                interpreter.resize_tensor_input(port["index"], array.shape, strict=True)
            interpreter.allocate_tensors()
            shapes[:] = wanted
        for port, array in pairs:
            interpreter.set_tensor(port["index"], array)
        interpreter.reset_all_variables()  # a fused LSTM would carry its state over
        interpreter.invoke()
        return [interpreter.get_tensor(y["index"]) for y in outputs]

    return run


def on_litert(content: bytes, resolver: str) -> Run:
    """Load a file's bytes with LiteRT. `resolver` names a member of its `OpResolverType`."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType[resolver]
    return on_interpreter(Interpreter(model_content=content, experimental_op_resolver_type=kernels))


def on_micro(content: bytes, outputs: int, arena: int) -> Run:
    """Load a file that has so many `outputs` with TFLite Micro, in an arena of `arena` bytes."""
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
    """Make a series of runs, and return the outputs of each.

    An input of None is fed from the previous run's outputs, at the same position counted from the
    end. That is how a stream or a loop carries its states.
    """
    results: list[list[np.ndarray]] = []
    for inputs in runs:
        places = enumerate(inputs, -len(inputs))
        results.append(run([results[-1][place] if x is None else x for place, x in places]))
    return results


def main() -> None:
    """Run the jobs on the standard input, and exit with the message of the first that fails."""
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
