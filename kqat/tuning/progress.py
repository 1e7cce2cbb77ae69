"""Progress bars and status lines for calibration, rounding and the search."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from kqat.core import compat

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 60


class Progress:
    """Shows how far a long job has come, on standard output.

    Args:
        model: Any model of the Keras whose progress bar is to be used.
        verbose: Whether to show anything. None means only on a terminal.
    """

    def __init__(self, model: compat.Model, verbose: bool | None) -> None:
        self._keras = compat.keras_of(model)
        self._verbose = sys.stdout.isatty() if verbose is None else verbose

    def bar(self, items: Iterable[T], total: int | None, unit: str = "batch") -> Iterator[T]:
        """Yield the items, and advance a bar after each. `total` is None if it is unknown."""
        if not self._verbose:
            yield from items
            return
        bar, done = self._keras.utils.Progbar(total, unit_name=unit), 0
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done, finalize=False)
        bar.update(done, finalize=True)

    def stage(self, items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
        """Print the title of one stage of the job, and return its items with a bar of their own.

        The bar shows the time left if the items have a length, or if `total` gives it.
        """
        self.say(title)
        total = len(items) if isinstance(items, Sized) else total
        # In a log, a bar would take a line for each step.
        can_redraw = sys.stdout.isatty() or "ipykernel" in sys.modules
        return self.bar(items, total, "step") if can_redraw else self._logged(items, total)

    def _logged(self, items: Iterable[T], total: int | None) -> Iterator[T]:
        """Yield the items, and print the time left about once a minute."""
        for done, item in enumerate(items, 1):
            yield item
            if done == 1:  # The first one's time says little, as it includes tracing.
                start = said = time.monotonic()
            elif total and (now := time.monotonic()) - said > _SECONDS_BETWEEN_LINES:
                said, left = now, (now - start) * (total - done) / (done - 1)
                self.say(f"{done} of {total}, with about {max(left / 60, 1):.0f} min left")

    def say(self, text: str) -> None:
        """Print a line, unless the job is to be silent."""
        if self._verbose:
            print(text, flush=True)
