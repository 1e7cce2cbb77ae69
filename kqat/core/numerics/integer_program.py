"""Linear programs over named variables that are 0 or 1, solved by SciPy's HiGHS."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from scipy import optimize, sparse


class IntegerProgram:
    """Variables and constraints, to solve for any costs.

    Attributes:
        variables: The position of each.
    """

    def __init__(self) -> None:
        self.variables: dict[Hashable, int] = {}
        self._bounds: list[tuple[int, int]] = []
        self._rows: list[tuple[Mapping[Hashable, float], float, float]] = []

    def add(self, name: Hashable, fixed: bool | None = None) -> None:
        """A variable, unless there is one of that name."""
        if name not in self.variables:
            self.variables[name] = len(self._bounds)
            self._bounds.append((0, 1) if fixed is None else (int(fixed), int(fixed)))

    def at_most(self, terms: Mapping[Hashable, float], limit: float) -> None:
        """Bound a sum of variables, each times its coefficient."""
        self._rows.append((terms, -np.inf, limit))

    def exactly_one(self, names: Iterable[Hashable]) -> None:
        self._rows.append((dict.fromkeys(names, 1), 1, 1))

    def solve(self, costs: Mapping[Hashable, float]) -> set[Hashable]:
        """The variables that are 1 where the sum of their costs is least."""
        if not self.variables:
            return set()
        matrix = sparse.lil_array((len(self._rows), len(self.variables)))
        for row, (terms, *_) in enumerate(self._rows):
            for name, coefficient in terms.items():
                matrix[row, self.variables[name]] = coefficient
        limits = np.transpose([row[1:] for row in self._rows])
        result = optimize.milp(
            [costs.get(name, 0.0) for name in self.variables],
            integrality=np.ones(len(self.variables)),
            bounds=optimize.Bounds(*np.transpose(self._bounds)),
            constraints=[optimize.LinearConstraint(matrix, *limits)] if self._rows else [],
            options={"mip_rel_gap": 0.0},
        )
        if result.x is None:
            raise ArithmeticError(f"The integer program has no solution: {result.message}")
        return {name for name, position in self.variables.items() if result.x[position] > 0.5}
