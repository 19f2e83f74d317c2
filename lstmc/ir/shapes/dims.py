"""Dimensions: integers, or polynomials over named sizes with `//`, `min` and `max`.

Every expression is kept in one canonical form, so `T*B == B*T`, and one that cancels is a plain int.
"""

from __future__ import annotations

import ast
import keyword
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from lstmc.errors import IRError
from lstmc.pickles import restore
from lstmc.support.concurrency import cached_property, setting
from lstmc.support.limits import MAX_SIZE_TEXT

_longest_text = ContextVar("longest_text", default=MAX_SIZE_TEXT)

# A model has few distinct sizes, and every pass does the same arithmetic on them.
_remembered = lru_cache(maxsize=2**14)


@dataclass(frozen=True)
class Application:
    """The part of a dimension that is not a polynomial."""

    function: Literal["//", "min", "max"]
    left: Dim
    right: Dim

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("dim application", self.function, self.left, self.right)

    @cached_property
    def text(self) -> str:
        if self.function != "//":
            return f"{self.function}({self.left}, {self.right})"
        return f"{_bracketed(self.left)}//{_bracketed(self.right)}"

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*symbols(self.left), *symbols(self.right)]))

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)


Atom: TypeAlias = str | Application
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class SymbolicDim:
    """A sum of products of atoms. It compares equal to its own text, so a shape can equal `("T", 3)`."""

    terms: tuple[tuple[Monomial, int], ...]

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("dim", self.terms)

    @cached_property
    def text(self) -> str:
        text = "".join(_term_text(monomial, factor) for monomial, factor in self.terms)
        return text.removeprefix("+")

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        atoms = (atom for monomial, _ in self.terms for atom in monomial)
        return tuple(dict.fromkeys(name for x in atoms for name in ([x] if isinstance(x, str) else x.symbols)))

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if isinstance(other, SymbolicDim) else other)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | SymbolicDim):
            return NotImplemented
        return _limited(_sum(self, other)) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | SymbolicDim):
            return NotImplemented
        return _limited(_product(self, other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | SymbolicDim) else NotImplemented

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other) if isinstance(other, int | SymbolicDim) else NotImplemented

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | SymbolicDim
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> SymbolicDim:
    """A named size. It is never negative."""
    if not is_symbol_name(name):
        raise IRError(f"{name!r} cannot name a size; use an identifier such as T or batch")
    return SymbolicDim((((name,), 1),))


def is_symbol_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def symbol_name(dim: Dim) -> str | None:
    """The name, if `dim` is one bare symbol."""
    return dim.text if isinstance(dim, SymbolicDim) and dim.text.isidentifier() else None


def symbols(dim: Dim) -> list[str]:
    """The names in `dim`, each once, in order of appearance."""
    return list(dim.symbols) if isinstance(dim, SymbolicDim) else []


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, SymbolicDim):
        return dim.terms
    return (((), dim),) if dim else ()


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    return _limited(_canonical(tuple(parts)))


@_remembered
def _sum(a: SymbolicDim, b: Dim) -> Dim:
    return _canonical((*a.terms, *terms(b)))


@_remembered
def _product(a: SymbolicDim, b: Dim) -> Dim:
    return _canonical(tuple((m + n, x * y) for m, x in a.terms for n, y in terms(b)))


@_remembered
def _canonical(parts: tuple[tuple[Monomial, int], ...]) -> Dim:
    factors: dict[Monomial, int] = {}
    for monomial, factor in parts:
        key = tuple(sorted(monomial, key=str)) if len(monomial) > 1 else monomial
        factors[key] = factors.get(key, 0) + factor
    kept = [(monomial, factor) for monomial, factor in factors.items() if factor]
    if not any(monomial for monomial, _ in kept):
        return factors.get((), 0)
    kept.sort(key=lambda term: (term[1] < 0, -len(term[0]), [str(atom) for atom in term[0]]))
    return SymbolicDim(tuple(kept))


def _limited(dim: Dim) -> Dim:
    if isinstance(dim, SymbolicDim) and len(dim.text) > _longest_text.get():
        raise IRError(f"a symbolic size has grown too complex ({dim.text[:60]}...); fix the input shapes")
    return dim


@contextmanager
def longer_sizes(factor: int) -> Iterator[None]:
    """For arithmetic that multiplies a module's sizes together, as strides and offsets do."""
    with setting(_longest_text, factor * MAX_SIZE_TEXT):
        yield


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    return from_terms(term for dim in dims for term in terms(dim))


def splice(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The `q` with `q * divisor == dividend` for all sizes, or None if there is none."""

    def leading(dim: Dim) -> tuple[Counter[Atom], int]:
        monomial, factor = max(terms(dim), key=lambda term: (len(term[0]), [str(atom) for atom in term[0]]))
        return Counter(monomial), factor

    if divisor == 0:
        return None
    atoms, factor = leading(divisor)
    quotient: Dim = 0
    while dividend != 0:
        top_atoms, top_factor = leading(dividend)
        if top_factor % factor or not atoms <= top_atoms:
            return None
        step = from_terms([(tuple((top_atoms - atoms).elements()), top_factor // factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Division rounding down. A symbolic divisor that turns out to be zero gives zero."""
    if divisor == 0:
        raise IRError(f"the size {dividend} is divided by zero")
    if isinstance(divisor, SymbolicDim):
        # Not cancelled even where exact: (T*B)//B is not T when B is zero.
        return _applied("//", dividend, divisor) if dividend != 0 else 0
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    whole = from_terms((m, f // divisor) for m, f in dividend.terms if not m or f % divisor == 0)
    rest = dividend - whole * divisor
    common = math.gcd(divisor, *(factor for monomial, factor in terms(rest) if monomial))
    rest, divisor = from_terms((m, f // common) for m, f in terms(rest)), divisor // common
    match [term for term in terms(rest) if term[0]]:
        case []:
            return whole
        case [((Application("//", left, int(inner)) as nested,), 1)]:
            return whole + floor_divide(left + (rest - from_atom(nested)) * inner, inner * divisor)
    return whole + _applied("//", rest, divisor)


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(difference := a - b, int):
        return a if difference <= 0 else b
    return _applied("min", *sorted((a, b), key=str, reverse=True))


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(difference := a - b, int):
        return a if difference >= 0 else b
    return _applied("max", *sorted((a, b), key=str, reverse=True))


def apply(function: str, left: Dim, right: Dim) -> Dim:
    if function == "//":
        return floor_divide(left, right) if right != 0 else 0
    return minimum(left, right) if function == "min" else maximum(left, right)


def from_atom(atom: Atom) -> SymbolicDim:
    return SymbolicDim((((atom,), 1),))


def map_atoms(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    return total(factor * product(map(replace, monomial)) for monomial, factor in dim.terms)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    def replace(atom: Atom) -> Dim:
        if isinstance(atom, str):
            return values[atom] if atom in values else from_atom(atom)
        return apply(atom.function, substitute(atom.left, values), substitute(atom.right, values))

    return dim if values.keys().isdisjoint(symbols(dim)) else map_atoms(dim, replace)


def map_within(attribute: Any, change: Callable[[Dim], Dim]) -> Any:
    """For a size, a tuple that holds sizes, or anything else, which stays as it is."""
    if isinstance(attribute, tuple):
        return tuple(map_within(item, change) for item in attribute)
    return change(attribute) if isinstance(attribute, SymbolicDim) else attribute


def substitute_within(attribute: Any, values: Mapping[str, Dim]) -> Any:
    return map_within(attribute, lambda dim: substitute(dim, values))


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    value = substitute(dim, sizes)
    if not isinstance(value, int):
        raise IRError(f"the size {dim} is unknown: no input gives {', '.join(symbols(value))}")
    return value


def as_dim(value: object) -> Dim:
    """A dimension from an integer, or from text such as "T" or "(T+1)//2"."""
    if isinstance(value, SymbolicDim):
        return value
    try:
        if isinstance(value, str) and len(value) <= 2 * MAX_SIZE_TEXT:
            return _from_syntax(ast.parse(value.strip(), mode="eval").body)
        if not isinstance(value, bool):
            return operator.index(value)  # type: ignore[arg-type]
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        pass
    raise IRError(f"{value!r} is not a size; write an integer, a name, or an expression such as (T+1)//2")


def as_shape(sizes: Iterable[Dim | str]) -> Shape:
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise IRError(f"a shape is a sequence of sizes such as ('T', 16), not {sizes!r}")
    return tuple(size if type(size) is int else as_dim(size) for size in sizes)


_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_divide,
}


def _from_syntax(tree: ast.expr) -> Dim:
    match tree:
        case ast.Constant(int(number)) if not isinstance(number, bool):
            return number
        case ast.Name(name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_from_syntax(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_from_syntax(left), _from_syntax(right))
        case ast.Call(ast.Name("min" | "max" as function), [left, right], []):
            return apply(function, _from_syntax(left), _from_syntax(right))
    raise ValueError


def _applied(function: Literal["//", "min", "max"], left: Dim, right: Dim) -> Dim:
    return from_terms([((Application(function, left, right),), 1)])


def _bracketed(dim: Dim) -> str:
    return str(dim) if str(dim).isidentifier() or str(dim).isdigit() else f"({dim})"


def _term_text(monomial: Monomial, factor: int) -> str:
    alone = len(monomial) == 1 and factor == 1
    parts = [
        f"({atom})" if isinstance(atom, Application) and atom.function == "//" and not alone else str(atom)
        for atom in monomial
    ]
    if abs(factor) != 1 or not parts:
        parts.insert(0, str(abs(factor)))
    return ("-" if factor < 0 else "+") + "*".join(parts)
