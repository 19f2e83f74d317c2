"""How a module's sizes grow with the length of the sequence."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator

from lstmc.errors import Error
from lstmc.ir import Module, Node
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Atom, Dim
from lstmc.ir.sizes import Constraint, Sizes

# Sizes are piecewise linear, so every short length and a geometric series of long ones meet all their pieces.
_TRIED = (*range(1, 36), *(int(1.25**power) for power in range(17, 94)))

# A limit from here up only says that a counter is exact in a float32 or an int32, and must not end a stream.
_COUNTER_LIMIT = 2**24


class Lengths:
    """Time is counted in ticks of `stride` steps, the fewest that give every strided op a whole number of results.

    The first tick has `phase` steps more, for a model that reads that far before it can begin.
    Slices clamp their bounds, as in `max(T-2, 0)`. A stream follows the case that long sequences take, `T-2`.
    """

    def __init__(self, module: Module, symbol: str, least_phase: int = 0) -> None:
        self.symbol, self.stride, self.phase = symbol, 1, least_phase
        self.sizes = Sizes(module.constraints)
        self.strided_by: Node | None = None
        self._conditions = [x for x in module.constraints if dims.symbols(x.left - x.right) == [symbol]]
        bounds = [x for x in self._conditions if not any(self._divisors(x.left - x.right))]
        self._long = max((n for n in _TRIED if all(x.holds({symbol: n}) for x in bounds)), default=1)
        self._steady: dict[Dim, Dim] = {}
        self._assumed: dict[tuple[Constraint, Dim], None] = {}
        for node in module.walk():
            for size in (size for result in node.results for size in result.shape):
                while divisor := next(self._divisors(self.steady(size)), None):
                    self.stride, self.strided_by, self._steady = self.stride * divisor, node, {}
        periodic, long = [x for x in self._conditions if x not in bounds], max(self._long // self.stride - 2, 1)
        phases = range(least_phase, least_phase + self.stride)
        self.phase = next((n for n in phases if all(x.holds({symbol: long * self.stride + n}) for x in periodic)), 0)
        self._taken = [ticks for ticks in _TRIED if self._takes(ticks)]
        if len(self._taken) < 2 or self.phase < least_phase:
            raise Error(
                f"cannot stream along {symbol}: the model needs {' and '.join(map(str, self._conditions))}, "
                "so its sequence cannot grow by whole strides; pad the start so that it takes any multiple of them"
            )
        self._long, self._steady = self._taken[-1] * self.stride + self.phase, {}

    @property
    def shortest(self) -> int:
        """In ticks, the shortest sequence that the model takes, or a little more if that is long."""
        return self._taken[0]

    @property
    def longest(self) -> int | None:
        """In steps, where the model has a limit, as it has with a table of positions."""
        limits = [x for x in self._conditions if self._is_upper_limit(x)]
        longer = range(self._long + 1, _COUNTER_LIMIT)
        more = bisect.bisect(longer, False, key=lambda n: not all(x.holds({self.symbol: n}) for x in limits))
        return self._long + more if more < len(longer) else None

    @property
    def final_conditions(self) -> list[tuple[Constraint, Dim]]:
        """What must hold of the length at which a sequence ends, each unless the size beside it is zero."""
        return [*((x, 1) for x in self._conditions if not self._is_upper_limit(x)), *self._assumed]

    @property
    def slack(self) -> int:
        """The most ticks by which a clamp keeps a size of a short sequence above its steady size."""
        most = 0
        for size in [size for size in self._steady if dims.map_atoms(size, self._unclamped) != size]:
            rate, offset = self.line(size) or (0, 0)
            excess = self._at(size, 0) - offset
            if isinstance(rate, int) and isinstance(excess, int) and rate > 0:
                most = max(most, -(-excess // rate))
        return most

    def assume_steady(self, size: Dim, unless_empty: Dim = 1) -> bool:
        """As `is_steady`, for a size that does not grow. It may yet vary within a tick, which the end then checks."""
        if self.symbol in dims.symbols(size):
            self._assumed[Constraint(size, "==", self.steady(size)), unless_empty] = None
        return self.is_steady(size, unless_empty)

    def steady(self, size: Dim) -> Dim:
        """A size in long sequences, with the symbol counting ticks."""
        if size not in self._steady:
            self._steady[size] = self._at(dims.map_atoms(size, self._unclamped), dims.symbol(self.symbol))
        return self._steady[size]

    def grows(self, size: Dim) -> bool:
        return self.symbol in dims.symbols(self.steady(size))

    def line(self, size: Dim) -> tuple[Dim, Dim] | None:
        """`(rate, offset)`, where the steady size is `rate * ticks + offset`."""
        steady = self.steady(size)
        offset = dims.substitute(steady, {self.symbol: 0})
        rate = dims.exact_quotient(steady - offset, dims.symbol(self.symbol))
        return None if rate is None or self.symbol in dims.symbols(rate) else (rate, offset)

    def symbolic_factor(self, size: Dim) -> Dim:
        """The symbolic part of the rate at which a size grows, such as `B` for `8*B*(T-2)`, or else 1."""
        rate, _ = self.line(size) or (1, 0)
        return 1 if isinstance(rate, int) else dims.exact_quotient(rate, math.gcd(*dict(rate.terms).values())) or rate

    def is_steady(self, size: Dim, unless_empty: Dim = 1) -> bool:
        """Whether short sequences give the steady size too, or else make another size zero."""
        return dims.map_atoms(size, self._unclamped) == size or all(
            self._at(size, ticks) == dims.substitute(self.steady(size), {self.symbol: ticks})
            or self._at(unless_empty, ticks) == 0
            for ticks in self._taken
        )

    def _at(self, size: Dim, ticks: Dim) -> Dim:
        return dims.substitute(size, {self.symbol: self.stride * ticks + self.phase})

    def _takes(self, ticks: int) -> bool:
        return all(x.holds({self.symbol: ticks * self.stride + self.phase}) for x in self._conditions)

    def _is_upper_limit(self, fact: Constraint) -> bool:
        return not fact.holds({self.symbol: self._long + self.stride * 2**62})

    def _unclamped(self, atom: Atom) -> Dim:
        if isinstance(atom, str):
            return dims.from_atom(atom)
        left, right = (dims.map_atoms(side, self._unclamped) for side in (atom.left, atom.right))
        if atom.function == "//" or dims.symbols(left - right) != [self.symbol]:
            return dims.apply(atom.function, left, right)
        is_larger = dims.evaluate(left - right, {self.symbol: self._long}) > 0
        return left if is_larger == (atom.function == "max") else right

    def _divisors(self, size: Dim) -> Iterator[int]:
        """What the symbol is divided by, innermost first. A stride cannot remove one that a clamp hides."""
        for atom in (atom for monomial, _ in dims.terms(size) for atom in monomial if not isinstance(atom, str)):
            if atom.function == "//" and isinstance(atom.right, int):
                yield from self._divisors(atom.left)
                if any(self.symbol in monomial for monomial, _ in dims.terms(atom.left)):
                    yield atom.right
