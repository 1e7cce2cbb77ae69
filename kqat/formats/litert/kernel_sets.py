"""The sets of kernels that `verify` runs a file on: LiteRT's two, and TFLite Micro's."""

from collections.abc import Sequence

import numpy as np

from kqat.core.errors import KqatError
from kqat.core.files import PathLike
from kqat.core.targets import MICRO, MICRO_COMPRESSED
from kqat.formats.deployed.content import File
from kqat.formats.deployed.streams import Runs
from kqat.formats.litert.interpreter import KERNELS, runner_for
from kqat.formats.litert.isolation import JobFailed, has_micro, micro_job, run_isolated
from kqat.formats.litert.worker import in_turn


def chosen_kernels(kernels: Sequence[str] | None, file: File) -> list[str]:
    if kernels is None:
        is_for_micro = file.target in (MICRO, MICRO_COMPRESSED)
        return [*KERNELS, MICRO] if is_for_micro and has_micro() else list(KERNELS)
    names, known = [kernels] if isinstance(kernels, str) else list(kernels), [*KERNELS, MICRO]
    if not names or not set(names) <= set(known):
        fault = f"={kernels!r} is not valid" if names else " is empty"
        raise KqatError(f"kernels{fault}. Choose from {', '.join(known)}.")
    if MICRO in names and not has_micro():
        raise KqatError("kernels='micro' needs TFLite Micro. Run: pip install --pre tflite-micro")
    return names


def runs_on(kernels: str, path: PathLike, file: File, content: bytes) -> Runs:
    """`path` names the file if the kernels refuse it."""
    if kernels != MICRO:
        runner = runner_for(path, content, kernels)
        return lambda runs: in_turn(runner, runs)

    def on_micro(runs: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        try:
            return run_isolated([micro_job(file, runs)])[0]
        except JobFailed as failure:
            raise KqatError(
                f"TFLite Micro cannot run '{path}': {failure} Export with target='micro', which "
                "names any layer that will not run."
            ) from None

    return on_micro
