"""Unique names, for the layers of a quantized model and the tensors of its files."""

from collections.abc import Iterable


class Names:
    """A set of taken names, which hands out new ones."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def is_free(self, name: str) -> bool:
        """Whether the name is still available."""
        return name not in self._taken

    def claim(self, wanted: str) -> str:
        """Take and return `wanted`, or else the first free one of `wanted_2`, `wanted_3`..."""
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name
