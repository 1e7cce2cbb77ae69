"""Saving the state of `fine_tuning.py`'s training, so that an interrupted call can go on.

The same call of `auto_quantize` builds the same model again, and then finds its file here. A file's
name is a digest of what was being trained, so another model or other options start afresh.
"""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kqat.core import KqatError, PathLike, atomic_path, expanded

_SECONDS_BETWEEN = 600
State = dict[str, Sequence[np.ndarray]]  # lists of arrays, by name


def checked_folder(folder: PathLike | None, steps: int) -> Path | None:
    """Check the argument `checkpoints`, and create that folder.

    Raises:
        KqatError: If there is no training to save, or the folder cannot be made.
    """
    if folder is None:
        return None
    if not steps:
        raise KqatError("Only training is saved in checkpoints. Give steps, or leave that out.")
    try:
        expanded(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KqatError(
            f"Cannot make the folder '{folder}': {error.strerror}. Choose another."
        ) from None
    return expanded(folder)


class Checkpoint:
    """One training run's file.

    Args:
        folder: Where it lies. With None, nothing is saved or found.
        description: Says all that sets this run apart, but for the `arrays`.
        arrays: Further things that do, such as the teacher's weights.
    """

    def __init__(self, folder: Path | None, description: str, arrays: Sequence[np.ndarray]) -> None:
        digest = hashlib.sha256(description.encode())
        for array in arrays if folder else ():
            digest.update(np.asarray(array).tobytes())
        self._path = folder and folder / f"{digest.hexdigest()[:16]}.npz"
        self._saved_at = time.monotonic()

    @property
    def is_on(self) -> bool:
        return self._path is not None

    @property
    def is_due(self) -> bool:
        """Whether it is time to save again."""
        return self.is_on and time.monotonic() - self._saved_at > _SECONDS_BETWEEN

    def save(self, state: State) -> None:
        assert self._path is not None
        flat = {f"{name}/{i}": x for name, arrays in state.items() for i, x in enumerate(arrays)}
        with atomic_path(self._path) as temporary:
            np.savez(temporary, **flat)  # type: ignore[arg-type]
        self._saved_at = time.monotonic()

    def load(self) -> State:
        """Read what was saved last. It is empty if nothing was."""
        state: dict[str, list[np.ndarray]] = {}
        if self._path is not None and self._path.exists():
            with np.load(self._path) as arrays:
                for key in arrays.files:
                    state.setdefault(key.partition("/")[0], []).append(arrays[key])
        return dict(state)
