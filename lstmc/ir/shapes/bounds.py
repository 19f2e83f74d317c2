"""What can be proved about a dimension from the ranges of its symbols. Every answer is conservative."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Application, Atom, Dim
from lstmc.support.limits import MAX_SIZE

Interval: TypeAlias = tuple[float, float]

# The ranges of symbols. Those of other atoms are added as they are worked out, since sizes repeat their parts.
Ranges: TypeAlias = dict[Atom, Interval]

ANY_SIZE: Interval = (0, MAX_SIZE)

# Each min or max doubles the cases to consider.
_MOST_PROOF_STEPS = 64


def interval(dim: Dim, ranges: Ranges) -> Interval:
    """Plain interval arithmetic, which treats the terms as independent."""
    low: float = 0
    high: float = 0
    for monomial, factor in dims.terms(dim):
        term: Interval = (factor, factor)
        for atom in monomial:
            corners = [_times(a, b) for a in term for b in _atom_interval(atom, ranges)]
            term = (min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def is_non_negative(dim: Dim, ranges: Ranges) -> bool:
    """Stronger than `interval`: it sees that `T - min(T, 1)` and `T - T//2` are never negative."""
    if interval(dim, ranges)[0] >= 0:
        return True
    return bool(applications(dim)) and _proof(dim, tuple((x, ranges.get(x, ANY_SIZE)) for x in dims.symbols(dim)))


# Every pass asks again what the one before it asked.
@lru_cache(maxsize=4096)
def _proof(dim: Dim, symbols: tuple[tuple[Atom, Interval], ...]) -> bool:
    ranges: Ranges = dict(symbols)
    # Trying both ends of the ranges refutes most false cases at once, where a search would try all their cases.
    ends: list[Ranges] = [{name: (span[end], span[end]) for name, span in symbols} for end in (0, 1)]
    steps_left = _MOST_PROOF_STEPS

    def holds(dim: Dim) -> bool:
        nonlocal steps_left
        if interval(dim, ranges)[0] >= 0:
            return True
        terms = applications(dim)
        if not terms or steps_left == 0 or any(interval(dim, end)[1] < 0 for end in ends):
            return False
        steps_left -= 1
        atom, factor = _first_to_open(terms)
        rest = dim - factor * dims.from_atom(atom)
        if atom.function != "//":
            cases = (holds(rest + factor * side) for side in (atom.left, atom.right))
            return all(cases) if _is_least_of_two(atom, factor) else any(cases)
        if not isinstance(divisor := atom.right, int):
            return False
        # left - (divisor - 1) <= divisor * (left // divisor) <= left, and an integer above -1 is at least 0.
        extreme = atom.left - (divisor - 1) if factor > 0 else atom.left
        return holds(rest * divisor + factor * extreme + divisor - 1)

    return holds(dim)


def _first_to_open(terms: list[tuple[Application, int]]) -> tuple[Application, int]:
    """Cases that must all hold come before a choice of one case, which may then differ between them.

    Otherwise the longest comes first, since an atom that it holds may cancel against one outside.
    """

    def urgency(term: tuple[Application, int]) -> tuple[bool, bool, int]:
        atom, factor = term
        inside = applications(atom.left) if atom.function == "//" else []
        hides_cases = any(_is_least_of_two(inner, factor * scale) for inner, scale in inside)
        may_cancel = any(atom.text in other.text for other, _ in terms if other is not atom)
        return _is_least_of_two(atom, factor), hides_cases and not may_cancel, len(atom.text)

    return max(terms, key=urgency)


def unclamped(dim: Dim, floor: Dim, ranges: Ranges) -> Dim:
    """A simpler size with the same `max(dim, floor)`, so that a slice of a slice does not double in length."""
    for atom, factor in applications(dim):
        if atom.function != "//" and not _is_least_of_two(atom, factor):
            rest = dim - factor * dims.from_atom(atom)
            for kept, other in ((atom.left, atom.right), (atom.right, atom.left)):
                if is_non_negative(floor - rest - factor * other, ranges):
                    return unclamped(rest + factor * kept, floor, ranges)
    return dim


def absorbed(dim: Dim) -> Dim:
    """`n - max(n - 5, 0)` as `min(n, 5)`, which names `n` once."""
    for atom, factor in applications(dim):
        if atom.function != "//" and _is_least_of_two(atom, factor):
            rest = dim - factor * dims.from_atom(atom)
            cases = rest + factor * atom.left, rest + factor * atom.right
            if not isinstance(rest, int) and any(isinstance(case, int) for case in cases):
                return dims.minimum(*cases)
    return dim


def clamp_depth(dim: Dim) -> int:
    """How deeply `min` and `max` nest."""
    depths = ((x.function != "//") + max(clamp_depth(x.left), clamp_depth(x.right)) for x, _ in applications(dim))
    return max(depths, default=0)


def applications(dim: Dim) -> list[tuple[Application, int]]:
    """The terms that are one application times a factor."""
    return [
        (monomial[0], factor)
        for monomial, factor in dims.terms(dim)
        if len(monomial) == 1 and isinstance(monomial[0], Application)
    ]


def _is_least_of_two(atom: Application, factor: int) -> bool:
    """Whether the term is the smaller of two cases. A proof loses nothing by taking those cases apart first."""
    return atom.function == ("min" if factor > 0 else "max")


def is_increasing(dim: Dim) -> bool:
    """Whether `dim` never shrinks when a symbol grows."""

    def increasing(atom: Atom) -> bool:
        if isinstance(atom, str):
            return True
        if atom.function == "//" and not isinstance(atom.right, int):
            return False
        return is_increasing(atom.left) and is_increasing(atom.right)

    return all(
        factor > 0
        and all(map(increasing, monomial))
        and (len(monomial) == 1 or all(_atom_interval(atom, {})[0] >= 0 for atom in monomial))
        for monomial, factor in dims.terms(dim)
        if monomial
    )


def increasing_bound(dim: Dim) -> Dim:
    """An expression that is at least `dim`, and never shrinks when a symbol grows."""
    if is_increasing(dim):
        return dim
    for atom in (atom for monomial, _ in dims.terms(dim) for atom in monomial if not isinstance(atom, str)):
        if atom.function == "//" and isinstance(atom.right, int) and atom.right > 0:
            # A multiple of a remainder, as the steps that are left over after whole chunks are.
            factor = dims.exact_quotient(dim, atom.left - atom.right * dims.from_atom(atom))
            if factor is not None and interval(factor, {})[0] >= 0:
                return increasing_bound(factor) * (atom.right - 1)
    # A term that is never positive is dropped, and any other is replaced by a bound on its magnitude.
    parts = (dims.from_terms([term]) for term in dims.terms(dim))
    return dims.total(_magnitude(part) for part in parts if interval(part, {})[1] > 0)


def _magnitude(dim: Dim) -> Dim:
    def of_atom(atom: Atom) -> Dim:
        if isinstance(atom, str) or (is_increasing(dims.from_atom(atom)) and _atom_interval(atom, {})[0] >= 0):
            return dims.from_atom(atom)
        unlimited: Ranges = dict.fromkeys(dims.symbols(dims.from_atom(atom)), (0, math.inf))
        if isinstance(largest := max(map(abs, _atom_interval(atom, unlimited))), int):
            return largest
        left = _magnitude(atom.left)
        if atom.function != "//":
            return dims.maximum(left, _magnitude(atom.right))
        return dims.ceil_divide(left, atom.right) if isinstance(atom.right, int) else left

    return dims.total(abs(factor) * dims.product(map(of_atom, monomial)) for monomial, factor in dims.terms(dim))


def _atom_interval(atom: Atom, ranges: Ranges) -> Interval:
    if isinstance(atom, str):
        return ranges.get(atom, ANY_SIZE)
    if atom not in ranges:
        ranges[atom] = _application_interval(atom, ranges)
    return ranges[atom]


def _application_interval(atom: Application, ranges: Ranges) -> Interval:
    (low, high), (other_low, other_high) = interval(atom.left, ranges), interval(atom.right, ranges)
    if atom.function == "min":
        return min(low, other_low), min(high, other_high)
    if atom.function == "max":
        return max(low, other_low), max(high, other_high)
    if isinstance(atom.right, int):
        return _floor_divide(low, atom.right), _floor_divide(high, atom.right)
    return (0, high) if low >= 0 and other_low >= 0 else (-math.inf, math.inf)


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0


def _floor_divide(bound: float, divisor: int) -> float:
    return bound // divisor if isinstance(bound, int) else bound


def upper_bound(dim: Dim, limits: Mapping[str, Dim]) -> Dim:
    """At least `dim`, and free of the symbols in `limits`, each of which is at most its limit."""
    while not limits.keys().isdisjoint(dims.symbols(dim)):
        dim = dims.substitute(increasing_bound(dim), {name: dims.maximum(most, 0) for name, most in limits.items()})
    return dim
