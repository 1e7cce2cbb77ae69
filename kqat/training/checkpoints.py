"""A run's checkpoints, which `phase.py` writes and `--resume` reads.

Each is one `.keras` file, which is a zip archive, with the optimizer's state as extra members. One
file can be put in place atomically, and any tool that reads `.keras` can read it.
"""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kqat.core.errors import KqatError
from kqat.core.files import atomic_path
from kqat.training.data.numpy_files import read_arrays

# In the order in which they run. "tune" is what a float-only run does in place of "qat".
PHASES = ("float", "tune", "qat")
_NAME = re.compile(rf"({'|'.join(PHASES)})-(\d+)\.keras")


@dataclass(frozen=True, order=True)
class Position:
    """How far a run has come: an index into PHASES, and the steps done in that phase."""

    phase: int
    step: int


@dataclass(frozen=True)
class Checkpoints:
    """A folder of checkpoints, each named for its position, as in `qat-00000120.keras`."""

    folder: Path

    def path(self, position: Position) -> Path:
        return self.folder / f"{PHASES[position.phase]}-{position.step:08d}.keras"

    def positions(self) -> list[Position]:
        """The positions of the checkpoints in the folder, oldest first."""
        matches = (_NAME.fullmatch(path.name) for path in self.folder.glob("*.keras"))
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
