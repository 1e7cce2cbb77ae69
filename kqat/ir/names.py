"""Handing out names so that no two are the same."""

from collections.abc import Iterable


class Names:
    """The names that are taken. `claim` adds a number to one that is."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def is_free(self, name: str) -> bool:
        return name not in self._taken

    def claim(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name
