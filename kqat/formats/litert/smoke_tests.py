"""Running a file, and each of its float layers, before anyone receives it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kqat.core.errors import KqatError
from kqat.core.targets import MICRO
from kqat.formats.deployed.content import File, Operator, Subgraph
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.arithmetic_limits import check_rescaling
from kqat.formats.litert.builder import Trial
from kqat.formats.litert.islands import Unconvertible
from kqat.formats.litert.isolation import (
    Job,
    JobFailed,
    has_micro,
    litert_job,
    micro_job,
    run_isolated,
)
from kqat.formats.litert.targets import check_target

_FLOAT_TOLERANCE = 1e-3
# A comparison or a sort may turn a difference in the last place into another result.
_MOST_SHARE_APART = 0.05


def check_runs(file: File, content: bytes, trials: Sequence[Trial]) -> None:
    """Refuse a file that LiteRT cannot load and run, once any packed kernels are unpacked."""
    check_islands(trials)
    if any(tensor.decoded_bits for tensor in file.tensors()):
        content = flatbuffer.encode(file)
    try:
        run_isolated(_jobs(file, content))
    except JobFailed as failure:
        kernels = ("xnnpack", "reference")[failure.index]
        layer = _culprit(file)
        check_rescaling([op for op in file.operators() if op.layer == layer])
        where = "the file" if layer is None else f"layer '{layer}'"
        raise KqatError(
            f"LiteRT's {kernels} kernels refuse {where}: {failure} Replace that layer, or export "
            "to .pb."
        ) from None


def check_runs_on_micro(file: File, remedy: str) -> None:
    """Refuse a file that TFLite Micro cannot run, by its known limits and a trial run."""
    check_target(file, MICRO, remedy)
    if has_micro():  # it is optional
        try:
            run_isolated([micro_job(file, [_zeros(file)])])
        except JobFailed as failure:
            raise KqatError(f"TFLite Micro cannot run the model: {failure}\n{remedy}") from None


def _zeros(file: File) -> list[np.ndarray]:
    return [tensor.codes(np.zeros(tensor.shape, np.float32)) for tensor in file.main.inputs]


def _jobs(file: File, content: bytes) -> list[Job]:
    # The reference kernels only load it, as a run would take seconds.
    return [
        litert_job(file, content, "AUTO", [_zeros(file)]),
        litert_job(file, content, "BUILTIN_REF", []),
    ]


def _culprit(file: File) -> str | None:
    """The first layer that also fails as a file of its own."""
    layers: dict[str, list[Operator]] = defaultdict(list)
    for operator in file.main.operators:
        layers[operator.layer].append(operator)
    names, jobs = [], []
    for name, operators in layers.items():
        made = [y for operator in operators for y in operator.outputs]
        graph = Subgraph([], made[-1:], operators)
        graph.inputs = [x for x in graph.tensors() if x.data is None and x not in made]
        alone = File([graph, *file.subgraphs[1:]])
        for job in _jobs(alone, flatbuffer.encode(alone)):
            names.append(name)
            jobs.append(job)
    try:
        run_isolated(jobs)
    except JobFailed as failure:
        return names[failure.index]
    return None


def check_islands(trials: Sequence[Trial]) -> None:
    """Refuse a float layer whose converted form does not run, or computes something else."""
    if not trials:
        return
    try:
        results = run_isolated([litert_job(t.file, t.content, "AUTO", t.runs) for t in trials])
    except JobFailed as failure:
        trial, reason = trials[failure.index], f"LiteRT cannot run it ({str(failure).rstrip('.')})"
        raise Unconvertible(trial.layer, reason, len(trial.runs) > 1) from None
    for trial, found in zip(trials, results, strict=True):
        for ours, theirs in zip(trial.expected or (), found, strict=False):
            if not all(map(_agree, ours, theirs)):
                reason = "what TensorFlow's converter makes of it gives other results"
                raise Unconvertible(trial.layer, reason, len(trial.runs) > 1)


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    if expected.size != found.size:
        return False
    found = found.reshape(expected.shape)
    if expected.dtype.kind == "f":
        room = _FLOAT_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        is_apart = ~np.isclose(expected, found, 0, room, equal_nan=True)
    else:
        is_apart = expected != found
    return bool(is_apart.sum() <= _MOST_SHARE_APART * expected.size)
