"""Runs files in a child process, as a kernel may abort or hang where it should raise an error.

The smoke tests of an export and every run of TFLite Micro go through here. `worker.py` is the
child's script. Only a process that kqat itself started writes the pickles that are read here.
"""

import importlib.util
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from kqat.formats.deployed.content import File
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.arena import arena_bytes
from kqat.formats.litert.compression import with_decoders
from kqat.formats.litert.footprint import multiply_accumulates, runs_of
from kqat.formats.litert.running import worker

_LEAST_SECONDS = 120
_SLOWEST_MACS = 1e7  # a second: far below any kernel's, so that only a hang meets the limit

Arrays = Sequence[np.ndarray]


class Job(NamedTuple):
    """One file for the child process to run.

    Attributes:
        content: The file's bytes.
        options: The other arguments of `worker.on_litert` or of `worker.on_micro`.
        runs: For each run, an array for each input. With no runs, the file is only loaded.
        macs: The multiply-accumulates of one run, which lengthen the time limit.
    """

    content: bytes
    options: dict[str, Any]
    runs: Sequence[Arrays]
    macs: int = 0


class JobFailed(Exception):
    """A runtime refused a job, crashed or hung. `index` is the job's position in the list."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def litert_job(file: File, content: bytes, resolver: str, runs: Sequence[Arrays]) -> Job:
    """A job for LiteRT. `resolver` is "AUTO" for XNNPACK, or "BUILTIN_REF"."""
    return Job(content, {"resolver": resolver}, runs, _macs(file))


def has_micro() -> bool:
    """Whether the optional Python package of TFLite Micro is installed."""
    return importlib.util.find_spec("tflite_micro") is not None


def micro_job(file: File, runs: Sequence[Arrays]) -> Job:
    """A job for TFLite Micro. Its arena is generous, so that a low estimate cannot fail it."""
    stored = with_decoders(file)
    options = {"outputs": len(file.main.outputs), "arena": 2 * arena_bytes(stored) + 2**20}
    return Job(flatbuffer.encode(stored), options, runs, _macs(file))


def _macs(file: File) -> int:
    return sum(count * multiply_accumulates(op) for op, count in runs_of(file).items())


def run_isolated(jobs: Sequence[Job]) -> list[list[list[np.ndarray]]]:
    """Run jobs in order, in one child process.

    Returns:
        For each job and each of its runs, an array for each output.

    Raises:
        JobFailed: For the first job that is refused, crashes or runs out of time.
    """
    seconds = _LEAST_SECONDS + sum(job.macs * len(job.runs) for job in jobs) / _SLOWEST_MACS
    try:
        done = subprocess.run(
            [sys.executable, "-P", worker.__file__],
            input=pickle.dumps([(job.content, job.options, job.runs) for job in jobs]),
            capture_output=True,
            timeout=seconds,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )
        written, reason = done.stdout, _reason(done)
    except subprocess.TimeoutExpired as error:
        written, reason = error.stdout or b"", f"it did not finish in {seconds:.0f} seconds."
    results: list[list[list[np.ndarray]]] = []
    with io.BytesIO(written) as stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            results.append(pickle.load(stream))
    if len(results) < len(jobs):
        raise JobFailed(len(results), reason)
    return results


def _reason(done: subprocess.CompletedProcess[bytes]) -> str:
    """Say why the child process ended: by a signal, or with the last words on its error stream."""
    if done.returncode < 0:
        return f"it crashed with signal {-done.returncode}."
    lines = done.stderr.decode(errors="replace").splitlines()
    said = " ".join(" ".join(line for line in lines if not line.startswith("INFO")).split())
    return said[-400:].rstrip(".") + "."
