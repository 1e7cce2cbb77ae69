"""A progress bar around a loop."""

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from kqat.core import compat

T = TypeVar("T")


def with_progress(
    items: Iterable[T],
    model: compat.Model,
    total: int | None,
    verbose: bool | None,
    unit: str = "batch",
) -> Iterator[T]:
    """The items, with Keras's bar if `verbose` is True, or is None on a terminal."""
    if not (sys.stdout.isatty() if verbose is None else verbose):
        yield from items
        return
    bar, done = compat.keras_of(model).utils.Progbar(total, unit_name=unit), 0
    for done, item in enumerate(items, 1):
        yield item
        bar.update(done, finalize=False)
    bar.update(done, finalize=True)


class Stages:
    """Shows the stages of a long job, each with its own bar.

    Args:
        model: Any model of the Keras whose bar is to be used.
        verbose: As for `with_progress`.
    """

    def __init__(self, model: compat.Model, verbose: bool | None) -> None:
        self._model = model
        self._verbose = sys.stdout.isatty() if verbose is None else verbose

    def __call__(self, items: Iterable[T], title: str) -> Iterator[T]:
        self.say(title)
        total = len(items) if isinstance(items, Sized) else None
        # In a log, a bar would take a line for each step.
        can_redraw = sys.stdout.isatty() or "ipykernel" in sys.modules
        return with_progress(items, self._model, total, self._verbose and can_redraw, "step")

    def say(self, text: str) -> None:
        if self._verbose:
            print(text, flush=True)
