"""The sets of kernels that `kqat.verify` can run a file on.

LiteRT has two, "xnnpack" and "reference". The third is "micro", TFLite Micro's reference kernels,
which need an optional package and run in a child process.
"""

from collections.abc import Sequence

import numpy as np

from kqat.core import KqatError, PathLike
from kqat.core.targets import MICRO, MICRO_COMPRESSED
from kqat.formats.deployed.content import File
from kqat.formats.deployed.streaming.clips import Runs
from kqat.formats.litert.running.interpreter import KERNELS, litert_runs
from kqat.formats.litert.running.isolation import JobFailed, has_micro, micro_job, run_isolated


def chosen_kernels(kernels: Sequence[str] | None, file: File) -> list[str]:
    """Check the names of the sets of kernels that the user asked for, and return them as a list.

    None stands for LiteRT's two, or XNNPACK alone for blocks, which the reference kernels lack,
    and for a language model, on which they take minutes.
    It also includes TFLite Micro, if that is installed and the file was written for it.
    """
    if kernels is None and (file.has_blocks or file.decoding):
        return ["xnnpack"]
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
    """Load a file with one set of kernels.

    Args:
        kernels: "xnnpack", "reference" or "micro".
        path: The file's name in the KqatError that is raised if the kernels refuse it.
        file: The file's content.
        content: Its bytes, with any packed kernels unpacked.

    Returns:
        A function that takes the inputs of a series of runs, and gives the outputs of each.
    """
    if kernels != MICRO:
        return litert_runs(path, content, kernels)

    def on_micro(runs: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        try:
            return run_isolated([micro_job(file, runs)])[0]
        except JobFailed as failure:
            raise KqatError(
                f"TFLite Micro cannot run '{path}': {failure} Export with target='micro', which "
                "names any layer that will not run."
            ) from None

    return on_micro
