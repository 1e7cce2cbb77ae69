"""The folder of a run: its models and checkpoints, and what may be replaced in it.

No run destroys an earlier one's results before it has its own. With `--overwrite`, the new run
works in the subfolder `replacement`, and moves up once it has finished. Files that kqat did not
write are left alone.
"""

import re
import shutil
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kqat.core import KqatError, atomic_path
from kqat.training.data.numpy_files import read_arrays
from kqat.training.record import FILE_NAME, read_record
from kqat.training.settings import Settings

# In the order in which they run. "tune" is what a float-only run does in place of "qat".
PHASES = ("float", "tune", "qat")
_CHECKPOINT = re.compile(rf"({'|'.join(PHASES)})-(\d+)\.keras")
FLOAT_MODEL = "float.keras"
FINAL_MODELS = ("model.keras", "model.pb", "model.tflite", "model.onnx")
# A run that replaces another works in this folder, until its own results are whole.
_REPLACEMENT = "replacement"
# The temporary files of `atomic_path`, which stay behind if the process is killed outright.
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{8}\..+\.(keras|pb|tflite|onnx|json)")


class Position(NamedTuple):
    """How far a run has come: an index into PHASES, and the steps done in that phase."""

    phase: int
    step: int


class Checkpoints:
    """The checkpoints of the run in the folder `out`, which need not exist.

    Each is named for its position, as in `qat-00000120.keras`. It is a zip archive, with the
    optimizer's state as extra members. One file can be put in place atomically, and any tool that
    reads `.keras` can read it.
    """

    def __init__(self, out: Path) -> None:
        self.folder = out / "checkpoints"

    def path(self, position: Position) -> Path:
        return self.folder / f"{PHASES[position.phase]}-{position.step:08d}.keras"

    def positions(self) -> list[Position]:
        """The positions of the checkpoints in the folder, oldest first."""
        matches = (_CHECKPOINT.fullmatch(path.name) for path in self.folder.glob("*.keras"))
        return sorted(Position(PHASES.index(m[1]), int(m[2])) for m in matches if m)

    def save(self, position: Position, model: Any, optimizer_state: Sequence[np.ndarray]) -> None:
        """Write the model and the values of its optimizer's variables, in one atomic step."""
        with atomic_path(self.path(position)) as temporary:
            model.save(str(temporary))
            with zipfile.ZipFile(temporary, "a") as archive:
                for index, array in enumerate(optimizer_state):
                    with archive.open(f"optimizer/{index}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)

    def keep_last(self, count: int) -> None:
        """Delete all but the newest `count` checkpoints."""
        for old in self.positions()[:-count]:
            self.path(old).unlink()

    def optimizer_state(self, position: Position, like: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Read the values of the optimizer's variables, which must have the shapes of `like`."""
        arrays = read_arrays(self.path(position))
        state = [arrays[name] for name in arrays if name.startswith("optimizer/")]
        if [array.shape for array in state] != [np.shape(array) for array in like]:
            raise KqatError(
                f"'{self.path(position)}' does not hold this run's optimizer. Resume with the "
                "Keras that began the run, or give the checkpoint as --model, with a new --out."
            )
        return state


def model_files_in(out: Path) -> list[Path]:
    """The models, exported files and checkpoints that a run has left in `out`."""
    checkpoints = Checkpoints(out)
    models = [out / name for name in (FLOAT_MODEL, *FINAL_MODELS) if (out / name).exists()]
    return models + [checkpoints.path(position) for position in checkpoints.positions()]


def latest_run(out: Path) -> Path:
    """The folder of the run that `--resume` continues.

    Args:
        out: The folder that the user gave as `--out`.

    Returns:
        Its subfolder `replacement` if an unfinished run has a checkpoint there, else `out`.
    """
    return out / _REPLACEMENT if Checkpoints(out / _REPLACEMENT).positions() else out


def working_folder(out: Path, resume: bool, overwrite: bool) -> Path:
    """The folder that a run writes to: `out`, or its subfolder if it replaces an earlier run."""
    if overwrite and model_files_in(out):
        return out / _REPLACEMENT
    return latest_run(out) if resume else out


def replace_earlier_run(folder: Path, out: Path) -> None:
    """Move a finished run from `folder` up into `out`, in place of the run that is there.

    The newest checkpoint moves last. Until then, `--resume` still finds the run in `folder`.
    """
    moves = {out / path.relative_to(folder): path for path in model_files_in(folder)}
    for path in set(model_files_in(out)) - set(moves):
        path.unlink()
    with atomic_path(out / FILE_NAME) as temporary:
        shutil.copyfile(folder / FILE_NAME, temporary)
    Checkpoints(out).folder.mkdir(exist_ok=True)
    for new, old in moves.items():
        old.replace(new)
    (folder / FILE_NAME).unlink()
    for empty in (Checkpoints(folder).folder, folder):
        with suppress(OSError):  # the user may have put something there
            empty.rmdir()


def check_replaceable(out: Path, settings: Settings, overwrite: bool) -> None:
    """Raise unless a new run may take the place of what is in `out`."""
    earlier = {path.resolve() for path in model_files_in(out) + model_files_in(out / _REPLACEMENT)}
    for source in filter(None, (settings.model, settings.weights)):
        if Path(source).resolve() in earlier:
            raise KqatError(f"This run would replace '{source}', its own start. Give a new --out.")
    if not overwrite and (out / FILE_NAME).exists():
        read_record(out / FILE_NAME)  # refuses another program's file of that name
    if earlier and not overwrite:
        raise KqatError(
            f"'{out}' already holds a run's models. Give a new --out, --resume to go on from a "
            "checkpoint, or --overwrite to replace them."
        )


def remove_half_written(out: Path) -> None:
    """Delete the temporary files that a killed run left in `out`."""
    for path in (*out.glob(".*"), *out.glob("checkpoints/.*")):
        if _HALF_WRITTEN.fullmatch(path.name):
            path.unlink()
