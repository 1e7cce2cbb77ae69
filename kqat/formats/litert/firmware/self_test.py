"""The data of the self-test in a C export: one input, and the outputs that a board should give.

Firmware runs the test to show that its build of the runtime computes the model correctly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kqat.core.data import feeding
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.running import ports_of
from kqat.formats.deployed.streaming.clips import initial_states, io_tensors
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.running.interpreter import Runner

# The tolerance comes from this many runs, each with this share of its input codes nudged.
_NUDGED_RUNS, _NUDGED_SHARE = 8, 1 / 256
_LEAST_TOLERANCE = 1 / 128  # of an output's range


def input_codes(file: File, example: Any) -> list[np.ndarray]:
    """Make the self-test's input.

    Args:
        file: The file to test.
        example: Data as `model.predict` takes it, of which the first example is used. With None,
            the input is noise from a fixed seed.

    Returns:
        An array for each of the file's inputs, in that input's shape and type. The states of a
        streaming file have their first values.
    """
    tensors, states = io_tensors(file)[0], initial_states(file)
    if example is not None:
        arrays = next(feeding.batches(example, ports_of(file)[0], "The example"))
        if file.stream is not None:  # its first frames
            pairs = zip(arrays, tensors, file.stream.inputs, strict=True)
            arrays = [a[:, : x.shape[1]] if is_timed else a for a, x, is_timed in pairs]
        firsts = (np.broadcast_to(a[0], x.shape) for x, a in zip(tensors, arrays, strict=True))
        return [*map(Tensor.codes, tensors, firsts), *states]
    random = np.random.default_rng(0)

    def noise(x: Tensor) -> np.ndarray:
        if x.scale is None:  # 0 and 1 suit ids, masks and reals alike
            return random.integers(0, 2, x.shape).astype(x.dtype)
        limits = np.iinfo(x.dtype)
        return random.integers(limits.min, limits.max, x.shape).astype(x.dtype)

    return [*map(noise, tensors), *states]


def expected_outputs(
    file: File, codes: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], list[float]]:
    """Work out what a board should give for these input codes.

    Kernels round the last bit differently, and the difference spreads through a model. To see how
    far, XNNPACK runs the file on inputs that are one code off here and there.

    Returns:
        Each output as LiteRT's reference kernels give it, and by how much each may differ. Both are
        in the output's own type: codes, or real values for a float output.
    """
    content, random = flatbuffer.encode(file), np.random.default_rng(0)
    expected, other = Runner(content, "reference")(codes), Runner(content, "xnnpack")

    def nudged(tensor: Tensor, array: np.ndarray) -> np.ndarray:
        if tensor.scale is None:
            return array
        limits, change = np.iinfo(array.dtype), random.integers(-1, 2, array.shape)
        change *= random.random(array.shape) < _NUDGED_SHARE
        return np.clip(array + change, limits.min, limits.max).astype(array.dtype)

    runs = [other(list(map(nudged, file.main.inputs, codes))) for _ in range(_NUDGED_RUNS)]
    tolerances = []
    for tensor, array, *found in zip(file.main.outputs, expected, *runs, strict=True):
        spread = float(np.abs(np.array(found, np.float64) - array).max(initial=0))
        if tensor.is_float:
            spread += 2 * _LEAST_TOLERANCE * float(np.abs(array).max(initial=0))
        elif tensor.scale is not None:
            spread += _LEAST_TOLERANCE * 2 ** (8 * array.itemsize)
        tolerances.append(spread)
    return expected, tolerances
