"""The facts that hold between a module's sizes, and their use in simplifying dimensions."""

from __future__ import annotations

import bisect
import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from lstmc.errors import IRError
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.shapes.dims import Atom, Dim
from lstmc.ir.types import TensorType
from lstmc.pickles import restore

_LARGEST_SIZE = 2**62
_FOUND = "found_"


def is_found(name: str) -> bool:
    """Whether a symbol is one that the data decides. They are numbered in the order in which they become known."""
    return name.startswith(_FOUND) and name.removeprefix(_FOUND).isdecimal()


def found_number(name: str) -> int:
    return int(name.removeprefix(_FOUND)) if is_found(name) else -1


@dataclass(frozen=True)
class Constraint:
    """A relation between sizes that is checked on entry to a module, or where the data gives the last of them."""

    left: Dim
    relation: Literal[">=", "<=", "=="]
    right: Dim
    origin: str = field(default="", compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("constraint", self.left, self.relation, self.right, self.origin)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    @property
    def margins(self) -> tuple[Dim, ...]:
        """The expressions that are non-negative exactly when the constraint holds."""
        excess = self.left - self.right
        return {">=": (excess,), "<=": (-excess,), "==": (excess, -excess)}[self.relation]

    @property
    def symbols(self) -> list[str]:
        return dims.symbols(self.left - self.right)

    def substituted(self, values: Mapping[str, Dim]) -> Constraint:
        return replace(self, left=dims.substitute(self.left, values), right=dims.substitute(self.right, values))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(dims.evaluate(margin, sizes) >= 0 for margin in self.margins)


@dataclass(eq=False)
class Version:
    """One state of a `Sizes`, with the answers that it has given. Those that share it give the same answers."""

    simplified: dict[Dim, Dim] = field(default_factory=dict)
    proved: dict[Dim, bool] = field(default_factory=dict)


_initial_versions = weakref.WeakValueDictionary[tuple[Constraint, ...], Version]()


class Sizes:
    """A growing set of constraints, shared by all the builders of one module.

    An equality that can be solved for a symbol removes that symbol from the module. An inequality in one
    symbol narrows its range. Anything else is kept as it is written, and if it can be solved for a quotient, as
    `N//4 == 16*(N//64)` can, that quotient is replaced in all sizes, so that equal sizes look the same.

    With `unify`, sizes that a type rule needs equal become equal, as a frontend wants. Without it they
    must be provably equal already, so that a faulty pass cannot narrow the inputs that a model takes.
    """

    def __init__(self, constraints: Iterable[Constraint] = (), *, unify: bool = False) -> None:
        self.unify = unify
        self.origin = ""  # recorded in new constraints, to explain a refusal
        self.history: list[Constraint] = []  # what was assumed and was not known before, in order
        self._age: dict[str, int] = {}
        self._found_count = 0
        self._solved: dict[str, Dim] = {}
        self._quotients: dict[Dim, Dim] = {}
        self._ranges: bounds.Ranges = {}
        self._kept: dict[tuple[Dim, str], Constraint] = {}
        self.version = Version()  # a new one whenever `simplify` may give a new answer
        for constraint in (constraints := tuple(constraints)):
            self.require(constraint)
        # Each pass starts from the same constraints, and so can use what those before it have worked out.
        self.version = _initial_versions.setdefault(constraints, self.version)

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        return tuple(sorted(self._kept.values(), key=str))

    def declare(self, name: str, *, anonymous: bool = False) -> None:
        """Of two symbols found equal, the one declared first survives, and a named one before any other."""
        self._age.setdefault(name, len(self._age) + anonymous * _LARGEST_SIZE)
        self._found_count = max(self._found_count, found_number(name) + 1)

    def new_found(self) -> Dim:
        self.declare(name := f"{_FOUND}{self._found_count}")
        return dims.symbol(name)

    def simplify(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        if (simpler := self.version.simplified.get(dim)) is None:
            simpler = self.version.simplified[dim] = dims.map_atoms(dim, self._simplify_atom)
        return simpler

    def simplify_type(self, tensor: TensorType) -> TensorType:
        if tensor.is_static:
            return tensor
        shape = tuple(map(self.simplify, tensor.shape))
        return tensor if shape == tensor.shape else tensor.with_shape(shape)

    def at_least(self, a: Dim, b: Dim) -> bool:
        """Whether `a >= b` is proved. False means unknown, not less."""
        if isinstance(margin := a - b, int):
            return margin >= 0
        if (is_proved := self.version.proved.get(margin)) is None:
            is_proved = self.version.proved[margin] = self._is_non_negative(self.simplify(margin))
        return is_proved

    def equal(self, a: Dim, b: Dim) -> bool:
        """Whether `a == b` is proved."""
        return a == b or (self.at_least(a, b) and self.at_least(b, a))

    def match(self, a: Dim, b: Dim) -> bool:
        """Whether a type rule may treat `a` and `b` as one size; with `unify`, this can make it so."""
        return self.equal(a, b) or (self.unify and self.assume(Constraint(a, "==", b, self.origin)))

    def match_one(self, size: Dim) -> bool:
        """Whether `size` may count as 1. With `unify`, that of `x[-1:]` does: its being empty is ruled out."""
        size = self.simplify(size)
        is_clamped = self.unify and not dims.symbol_name(size) and self.at_least(1, size)
        return size == 1 or (is_clamped and self.match(size, 1) and self.simplify(size) == 1)

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        """The size that `a` and `b` broadcast to, or None if they do not."""
        if b == 1 or (a != 1 and self.equal(a, b)):
            return a
        if a == 1:
            return b
        # Two sizes that may both be empty need only be equal.
        for short, long in ((a, b), (b, a)):
            if (isinstance(long, int) or not self.at_least(1, long)) and self.match_one(short):
                return self.simplify(long)
        return self.simplify(a) if self.match(a, b) else None

    def match_shapes(self, a: dims.Shape, b: dims.Shape) -> bool:
        return a == b or (len(a) == len(b) and all(map(self.match, a, b)))

    def match_types(self, a: TensorType, b: TensorType) -> bool:
        return a is b or (a.dtype == b.dtype and self.match_shapes(a.shape, b.shape))

    def assume_at_least(self, a: Dim, b: Dim) -> bool:
        """Make `a >= b` a condition of entry. False, with nothing recorded, if it can never hold."""
        return self.at_least(a, b) or self.assume(Constraint(a, ">=", b, self.origin))

    def require(self, constraint: Constraint) -> None:
        if not self.assume(constraint):
            needed_by = f", which {constraint.origin} needs," if constraint.origin else ""
            raise IRError(f"the size constraint {constraint}{needed_by} can never hold")

    def assume(self, constraint: Constraint) -> bool:
        """Add a constraint. False, with nothing recorded, if it can never hold."""
        left, right = self.simplify(constraint.left), self.simplify(constraint.right)
        constraint = Constraint(left, constraint.relation, right, constraint.origin)
        if any(self.at_least(-1, margin) for margin in constraint.margins):
            return False
        open_margins = [margin for margin in constraint.margins if not self.at_least(margin, 0)]
        self.history += [constraint] * bool(open_margins)
        if not open_margins or (constraint.relation == "==" and self._solve(left - right, constraint.origin)):
            return True
        limits = [limit for margin in open_margins if (limit := _as_limit(margin, self._ranges))]
        if len(limits) < len(open_margins):
            if constraint.relation == "==":
                self._quotients |= _solved_quotient(left - right)
            self._keep((left - right, constraint.relation), constraint)
            return True
        name = limits[0][0]
        low, high = self._ranges.get(name, bounds.ANY_SIZE)
        for _, (at_least, at_most) in limits:
            low, high = max(low, at_least), min(high, at_most)
        if low <= high:
            self._narrow(name, (low, high), constraint.origin)
        return low <= high

    def _is_non_negative(self, margin: Dim) -> bool:
        if isinstance(margin, int):
            return margin >= 0
        if bounds.is_non_negative(margin, self._ranges):
            return True
        known = (fact for constraint in self._kept.values() for fact in constraint.margins)
        return any(bounds.is_non_negative(margin - fact, self._ranges) for fact in known)

    def _keep(self, key: tuple[Dim, str], constraint: Constraint) -> None:
        self._kept[key] = constraint
        self.version = Version()

    def _narrow(self, name: str, narrowed: bounds.Interval, origin: str) -> None:
        (low, high), before, size = narrowed, self._ranges.get(name, bounds.ANY_SIZE), dims.symbol(name)
        if low == high:
            self._eliminate(name, int(low), origin)
            return
        self._ranges = {atom: span for atom, span in self._ranges.items() if isinstance(atom, str)}
        self._ranges[name] = narrowed
        if low > before[0]:
            self._keep((size, ">="), Constraint(size, ">=", int(low), origin))
        if high < before[1]:
            self._keep((size, "<="), Constraint(size, "<=", int(high), origin))

    def _solve(self, zero: Dim, origin: str) -> bool:
        solutions: dict[str, Dim] = {}
        # No size can stand for one that is known before it.
        latest = max(dims.symbols(zero), key=found_number, default="")
        for name in [latest] if is_found(latest) else dims.symbols(zero):
            factor = dict(dims.terms(zero)).get((name,), 0)
            rest = zero - factor * dims.symbol(name)
            value = None if name in dims.symbols(rest) else dims.exact_quotient(-rest, factor)
            if value is not None:
                solutions[name] = value
        if solutions:
            youngest = max(solutions, key=lambda name: self._age.get(name, 0))
            self._eliminate(youngest, solutions[youngest], origin)
        return bool(solutions)

    def _eliminate(self, name: str, value: Dim, origin: str) -> None:
        self._solved[name] = value
        earlier = [*self._kept.values(), Constraint(value, ">=", 0, origin)]
        self._kept.clear()
        self._quotients.clear()
        self._ranges.clear()
        self.version = Version()
        known = len(self.history)
        for constraint in earlier:
            self.require(constraint)
        del self.history[known:]

    def _simplify_atom(self, atom: Atom) -> Dim:
        if isinstance(atom, str):
            return self.simplify(self._solved[atom]) if atom in self._solved else dims.from_atom(atom)
        left, right = self.simplify(atom.left), self.simplify(atom.right)
        if atom.function == "//":
            quotient = dims.exact_quotient(left, right)
            if quotient is not None and bounds.is_non_negative(right - 1, self._ranges):
                return quotient
        else:
            # Dropping the `max` from `max(n - min(n, 1), 0)` would name `n` twice, and so double at each slice.
            if atom.function == "max" and max(bounds.clamp_depth(left), bounds.clamp_depth(right)) > 1:
                left, right = self._unclamped(bounds.absorbed(left), bounds.absorbed(right))
            for larger, smaller in ((left, right), (right, left)):
                if self._is_non_negative(larger - smaller):
                    return larger if atom.function == "max" else smaller
        if atom.function == "max":
            left, right = self._unclamped(left, right)
        result = dims.apply(atom.function, left, right)
        if result in self._quotients:
            return self.simplify(self._quotients[result])
        low, high = bounds.interval(result, self._ranges)
        return int(low) if low == high else result

    def _unclamped(self, left: Dim, right: Dim) -> tuple[Dim, Dim]:
        left = bounds.unclamped(left, right, self._ranges)
        return left, bounds.unclamped(right, left, self._ranges)


def _solved_quotient(zero: Dim) -> dict[Dim, Dim]:
    """One quotient in `zero` with its value, which does not hold it. Sizes that the data decides are left alone."""
    if not any(map(is_found, dims.symbols(zero))):
        for atom, factor in bounds.applications(zero):
            rest = zero - factor * dims.from_atom(atom)
            value = dims.exact_quotient(-rest, factor)
            if atom.function == "//" and value is not None and atom.text not in str(rest):
                return {dims.from_atom(atom): value}
    return {}


def _as_limit(margin: Dim, ranges: bounds.Ranges) -> tuple[str, bounds.Interval] | None:
    """`margin >= 0` as a range of its one symbol, where it holds on one side of some size and on that side only."""
    names = dims.symbols(margin)
    if len(names) != 1:
        return None

    def first(holding: bool) -> int:
        return bisect.bisect_left(
            range(_LARGEST_SIZE), True, key=lambda n: (dims.evaluate(margin, {names[0]: n}) >= 0) == holding
        )

    if bounds.is_increasing(margin):
        return names[0], (first(holding=True), math.inf)
    if bounds.is_increasing(-margin):
        return names[0], (0, first(holding=False) - 1)
    # The size of a slice is a difference of clamps, such as `T - max(T-1, 0)`, which hides that it only grows.
    name, (low, high) = names[0], ranges.get(names[0], bounds.ANY_SIZE)
    if low < (least := first(holding=True)) <= high:
        fails_below = bounds.is_non_negative(-1 - margin, {name: (low, least - 1)})
        if fails_below and bounds.is_non_negative(margin, {name: (least, high)}):
            return name, (least, math.inf)
    return None
