"""Chooses a type for each matrix: the quickest choice whose error is within a budget.

Errors neither add up nor always rise, so each choice that is kept has been measured as a whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lstmc.ir.types import DType
from lstmc.workbench.compress.formats import Matrix

Types: TypeAlias = tuple[DType, ...]
_Step: TypeAlias = tuple[int, DType]  # a matrix's number, and a quicker type for it


@dataclass(frozen=True)
class Search:
    """`error` measures a choice, and should remember its answers. It meets at most five new ones for each step."""

    matrices: Sequence[Matrix]
    error: Callable[[Types], float]

    @property
    def unchanged(self) -> Types:
        return tuple(matrix.own_type for matrix in self.matrices)

    def cost(self, types: Types) -> int:
        return sum(matrix.cost(dtype) for matrix, dtype in zip(self.matrices, types, strict=True))

    def error_alone(self, step: _Step) -> float:
        return self.error(self._with(self.unchanged, [step]))

    def quickest(self, budget: float) -> Types:
        """A knapsack problem, for which the better of two greedy orders does well: by value for cost, and by value."""
        steps = [(number, dtype) for number, matrix in enumerate(self.matrices) for dtype in list(matrix.sizes)[1:]]
        if self.error(least := self._with(self.unchanged, steps)) <= budget:
            return least
        steps = [step for step in steps if self.error_alone(step) <= budget]
        # Independent errors add as their squares.
        cheapest_first = sorted(steps, key=lambda step: self.error_alone(step) / self._saving(step) ** 0.5)
        largest_first = sorted(steps, key=self._saving, reverse=True)
        found = (self._extended(self.unchanged, order, budget) for order in (cheapest_first, largest_first))
        return min(found, key=lambda types: (self.cost(types), self.error(types)))

    def _extended(self, types: Types, steps: Sequence[_Step], budget: float) -> Types:
        """`types` with each step in turn that fits. Halving takes a long run of harmless steps in one trial."""
        if self.error(whole := self._with(types, steps)) <= budget:
            return whole
        if (half := len(steps) // 2) == 0:
            return types
        return self._extended(self._extended(types, steps[:half], budget), steps[half:], budget)

    def _with(self, types: Types, steps: Sequence[_Step]) -> Types:
        changed = list(types)
        for number, dtype in steps:
            changed[number] = min(changed[number], dtype, key=self.matrices[number].cost)
        return tuple(changed)

    def _saving(self, step: _Step) -> int:
        """Beyond what the next slower type saves. At least 1, as it divides."""
        matrix = self.matrices[step[0]]
        savings = (matrix.cost(dtype) - matrix.cost(step[1]) for dtype in matrix.sizes)
        return min((saving for saving in savings if saving > 0), default=1)
