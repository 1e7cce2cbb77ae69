"""Runs a new file, and each of its float layers, before the user gets it.

This is the last stage of an export. The runs are in a child process, so that a kernel that aborts
becomes an error which names the layer.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kqat.core import KqatError
from kqat.core.targets import MICRO, TARGETS
from kqat.formats.deployed.content import File, Operator, Subgraph
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.arithmetic_limits import check_rescaling
from kqat.formats.litert.lowerings.builder import FloatLayerTest
from kqat.formats.litert.lowerings.float_layers import Unconvertible
from kqat.formats.litert.running import isolation
from kqat.formats.litert.targets import check_target

_FLOAT_TOLERANCE = 1e-3  # as a share of the output's greatest magnitude
# A comparison or a sort may turn a difference in the last place into another result.
_MOST_SHARE_APART = 0.05


def check_runs(file: File, content: bytes, float_tests: Sequence[FloatLayerTest]) -> None:
    """Check that LiteRT can load and run a file, and that its float layers are right.

    Args:
        file: The file's content. If it has packed kernels, LiteRT gets them unpacked.
        content: Its bytes.
        float_tests: A test for each of its float layers.

    Raises:
        KqatError: If LiteRT refuses the file or crashes. It names the layer if it can.
    """
    check_float_layers(float_tests)
    if any(tensor.decoded_bits for tensor in file.tensors()):
        content = flatbuffer.encode(file)
    try:
        isolation.run_isolated(_jobs(file, content))
    except isolation.JobFailed as failure:
        kernels = ("xnnpack", "reference")[failure.index]
        layer = _culprit(file)
        check_rescaling([op for op in file.operators() if op.layer == layer])
        where = "the file" if layer is None else f"layer '{layer}'"
        raise KqatError(
            f"LiteRT's {kernels} kernels refuse {where}: {failure} Replace that layer, or export "
            "to .pb."
        ) from None


def check_runs_on_micro(file: File, remedy: str) -> None:
    """Raise a KqatError that ends in `remedy`, if TFLite Micro cannot run the file.

    The file is checked against the known limits, and is also run if TFLite Micro is installed.
    """
    check_target(file, TARGETS[MICRO], remedy)
    if isolation.has_micro():
        try:
            isolation.run_isolated([isolation.micro_job(file, [_zeros(file)])])
        except isolation.JobFailed as failure:
            raise KqatError(f"TFLite Micro cannot run the model: {failure}\n{remedy}") from None


def _zeros(file: File) -> list[np.ndarray]:
    return [tensor.codes(np.zeros(tensor.shape, np.float32)) for tensor in file.main.inputs]


def _jobs(file: File, content: bytes) -> list[isolation.Job]:
    """A job for XNNPACK and one for the reference kernels."""
    # The reference kernels only load the file, as a run would take seconds.
    # They have no blocks, so LiteRT's usual kernels then take their place.
    second = "BUILTIN_WITHOUT_DEFAULT_DELEGATES" if file.has_blocks else "BUILTIN_REF"
    runs = {"AUTO": [_zeros(file)], second: []}
    return [isolation.litert_job(file, content, resolver, runs[resolver]) for resolver in runs]


def _culprit(file: File) -> str | None:
    """The name of the first layer that also fails as a file of its own. None if none does."""
    layers: dict[str, list[Operator]] = defaultdict(list)
    for operator in file.main.operators:
        layers[operator.layer].append(operator)
    jobs: list[isolation.Job] = []
    for operators in layers.values():
        made = [y for operator in operators for y in operator.outputs]
        graph = Subgraph([], made[-1:], operators)
        graph.inputs = [x for x in graph.tensors() if x.data is None and x not in made]
        alone = File([graph, *file.subgraphs[1:]])
        jobs += _jobs(alone, flatbuffer.encode(alone))
    try:
        isolation.run_isolated(jobs)
    except isolation.JobFailed as failure:
        return list(layers)[failure.index // 2]  # each layer has two jobs
    return None


def check_float_layers(tests: Sequence[FloatLayerTest]) -> None:
    """Run each float layer's converted form, and compare its results with the Keras layer's.

    Raises:
        Unconvertible: If a converted layer does not run, or computes something else.
    """
    if not tests:
        return
    jobs = [isolation.litert_job(test.file, test.content, "AUTO", test.runs) for test in tests]
    try:
        results = isolation.run_isolated(jobs)
    except isolation.JobFailed as failure:
        test, reason = tests[failure.index], f"LiteRT cannot run it ({str(failure).rstrip('.')})"
        raise Unconvertible(test.layer, reason, len(test.runs) > 1) from None
    for test, found in zip(tests, results, strict=True):
        for ours, theirs in zip(test.expected or (), found, strict=False):
            if not all(map(_agree, ours, theirs)):
                reason = "what TensorFlow's converter makes of it gives other results"
                raise Unconvertible(test.layer, reason, len(test.runs) > 1)


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    """Whether nearly all values are equal, or for floats within the tolerance."""
    if expected.size != found.size:
        return False
    found = found.reshape(expected.shape)
    if expected.dtype.kind == "f":
        room = _FLOAT_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        is_apart = ~np.isclose(expected, found, 0, room, equal_nan=True)
    else:
        is_apart = expected != found
    return bool(is_apart.sum() <= _MOST_SHARE_APART * expected.size)
