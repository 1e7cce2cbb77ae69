"""The folder of a run: what it holds, and what may be replaced in it."""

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
# What `atomic_path` cannot remove when its process is killed outright.
_HALF_WRITTEN = re.compile(r"\.[0-9a-f]{8}\..+\.(keras|pb|tflite|json)")


def checkpoints_of(out: Path, settings: Settings) -> Checkpoints:
    return Checkpoints(out / "checkpoints", settings.keep_checkpoints)


def earlier_files(out: Path, settings: Settings) -> list[Path]:
    """The models and checkpoints that an earlier run left."""
    checkpoints = checkpoints_of(out, settings)
    models = [out / name for name in (FLOAT_MODEL, *FINAL_MODELS) if (out / name).exists()]
    return models + [checkpoints.path(position) for position in checkpoints.positions()]


def to_resume(out: Path, settings: Settings) -> Path:
    """The folder of the latest run in `out`."""
    return out / _REPLACEMENT if checkpoints_of(out / _REPLACEMENT, settings).positions() else out


def to_work_in(out: Path, settings: Settings, resume: bool, overwrite: bool) -> Path:
    if overwrite and earlier_files(out, settings):
        return out / _REPLACEMENT
    return to_resume(out, settings) if resume else out


def replace_earlier_run(folder: Path, out: Path, settings: Settings) -> None:
    """Move a finished run up from `folder`. Until its last checkpoint goes, it can be resumed."""
    moves = {out / path.relative_to(folder): path for path in earlier_files(folder, settings)}
    for path in set(earlier_files(out, settings)) - set(moves):
        path.unlink()
    with atomic_path(out / FILE_NAME) as temporary:
        shutil.copyfile(folder / FILE_NAME, temporary)
    checkpoints_of(out, settings).folder.mkdir(exist_ok=True)
    for new, old in moves.items():
        old.replace(new)
    (folder / FILE_NAME).unlink()
    for empty in (checkpoints_of(folder, settings).folder, folder):
        with suppress(OSError):  # the user may have put something there
            empty.rmdir()


def check_replaceable(out: Path, settings: Settings, overwrite: bool) -> None:
    """Raise unless a new run may take the place of what is in `out`."""
    earlier = {
        path.resolve()
        for folder in (out, out / _REPLACEMENT)
        for path in earlier_files(folder, settings)
    }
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
    for path in (*out.glob(".*"), *out.glob("checkpoints/.*")):
        if _HALF_WRITTEN.fullmatch(path.name):
            path.unlink()
