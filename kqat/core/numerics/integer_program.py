"""Linear programs over named variables that are 0 or 1, solved by SciPy's HiGHS.

The search uses them to choose a width or a format for each tensor under a budget.
"""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
from scipy import optimize, sparse


class IntegerProgram:
    """Binary variables and linear constraints, which can be solved for any costs.

    Attributes:
        variables: The position of each variable, by its name. A name is any hashable value.
    """

    def __init__(self) -> None:
        self.variables: dict[Hashable, int] = {}
        self._bounds: list[tuple[int, int]] = []
        self._rows: list[tuple[Mapping[Hashable, float], float, float]] = []

    def add(self, name: Hashable, fixed: bool | None = None) -> None:
        """Add a variable, unless there is one of that name. `fixed` pins it to 0 or 1."""
        if name not in self.variables:
            self.variables[name] = len(self._bounds)
            self._bounds.append((0, 1) if fixed is None else (int(fixed), int(fixed)))

    def at_most(self, terms: Mapping[Hashable, float], limit: float) -> None:
        """Require that a weighted sum is at most `limit`. `terms` gives each variable's weight."""
        self._rows.append((terms, -np.inf, limit))

    def exactly_one(self, names: Iterable[Hashable]) -> None:
        """Require that exactly one of these variables is 1."""
        self._rows.append((dict.fromkeys(names, 1), 1, 1))

    def solve(self, costs: Mapping[Hashable, float], presolve: bool = True) -> set[Hashable]:
        """Find the assignment with the least total cost.

        Args:
            costs: What it costs to set each variable to 1. One that is left out costs nothing.
            presolve: Whether the solver simplifies the program first. For a knapsack it then has to
                repair its solutions, and SciPy 1.17 prints a line each time.

        Returns:
            The names of the variables that are 1.

        Raises:
            ArithmeticError: No assignment meets the constraints.
        """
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
            options={"mip_rel_gap": 0.0, "presolve": presolve},
        )
        if result.x is None:
            raise ArithmeticError(f"The integer program has no solution: {result.message}")
        return {name for name, position in self.variables.items() if result.x[position] > 0.5}
