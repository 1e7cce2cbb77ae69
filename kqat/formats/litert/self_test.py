"""An input for a board's self-test, and the outputs that it should give."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kqat.core.data import feeding
from kqat.formats.deployed.content import File, Tensor
from kqat.formats.deployed.running import ports_of
from kqat.formats.deployed.streams import first_states, model_ends
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.interpreter import Runner

_TRIALS, _NUDGED_SHARE = 8, 1 / 256
_LEAST_TOLERANCE = 1 / 128  # of an output's range


def input_codes(file: File, example: Any) -> list[np.ndarray]:
    """The codes for each of the file's inputs, from the example or else from noise."""
    tensors, states = model_ends(file)[0], first_states(file)
    if example is not None:
        arrays = next(feeding.batches(example, ports_of(file)[0], "The example"))
        if file.stream is not None:  # its first frames
            pairs = zip(arrays, tensors, file.stream.inputs, strict=True)
            arrays = [a[:, : x.shape[1]] if is_timed else a for a, x, is_timed in pairs]
        codes = [
            x.codes(np.broadcast_to(a[0], x.shape)) for x, a in zip(tensors, arrays, strict=True)
        ]
        return [*codes, *states]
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
    """What the reference kernels give, and by how much each output may differ on a board.

    Kernels round the last bit differently, and that spreads through a model. Other kernels, on
    inputs that are a code off here and there, show how far.
    """
    content, random = flatbuffer.encode(file), np.random.default_rng(0)
    expected, other = Runner(content, "reference")(codes), Runner(content, "xnnpack")

    def nudged(tensor: Tensor, array: np.ndarray) -> np.ndarray:
        if tensor.scale is None:
            return array
        limits, change = np.iinfo(array.dtype), random.integers(-1, 2, array.shape)
        change *= random.random(array.shape) < _NUDGED_SHARE
        return np.clip(array + change, limits.min, limits.max).astype(array.dtype)

    trials = [other(list(map(nudged, file.main.inputs, codes))) for _ in range(_TRIALS)]
    tolerances = []
    for tensor, array, found in zip(
        file.main.outputs, expected, zip(*trials, strict=True), strict=True
    ):
        spread = float(np.abs(np.array(found, np.float64) - array).max(initial=0))
        if tensor.is_float:
            spread += 2 * _LEAST_TOLERANCE * float(np.abs(array).max(initial=0))
        elif tensor.scale is not None:
            spread += _LEAST_TOLERANCE * 2 ** (8 * array.itemsize)
        tolerances.append(spread)
    return expected, tolerances
