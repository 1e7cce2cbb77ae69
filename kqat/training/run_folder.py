"""The folder of a run: what it holds, and what may be replaced in it.

No run destroys an earlier one's results before it has its own. With `--overwrite`, the new run
works in the subfolder `replacement`, and moves up once it has finished. Files that kqat did not
write are left alone.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from kqat.core.errors import KqatError
from kqat.core.files import atomic_path
from kqat.training.checkpoints import Checkpoints
from kqat.training.record import FILE_NAME, read_record
from kqat.training.settings import Settings

FLOAT_MODEL = "float.keras"
FINAL_MODELS = ("model.keras", "model.pb", "model.tflite")
# A run that replaces another works in this folder, until its own results are whole.
_REPLACEMENT = "replacement"
# The temporary files of `atomic_path`, which stay behind if the process is killed outright.
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{8}\..+\.(keras|pb|tflite|json)")


def checkpoints_of(out: Path) -> Checkpoints:
    """The checkpoints of the run in the folder `out`, which need not exist."""
    return Checkpoints(out / "checkpoints")


def model_files_in(out: Path) -> list[Path]:
    """The models, exported files and checkpoints that a run has left in `out`."""
    checkpoints = checkpoints_of(out)
    models = [out / name for name in (FLOAT_MODEL, *FINAL_MODELS) if (out / name).exists()]
    return models + [checkpoints.path(position) for position in checkpoints.positions()]


def latest_run(out: Path) -> Path:
    """The folder of the run that `--resume` continues.

    Args:
        out: The folder that the user gave as `--out`.

    Returns:
        Its subfolder `replacement` if an unfinished run has a checkpoint there, else `out`.
    """
    return out / _REPLACEMENT if checkpoints_of(out / _REPLACEMENT).positions() else out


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
    checkpoints_of(out).folder.mkdir(exist_ok=True)
    for new, old in moves.items():
        old.replace(new)
    (folder / FILE_NAME).unlink()
    for empty in (checkpoints_of(folder).folder, folder):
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
