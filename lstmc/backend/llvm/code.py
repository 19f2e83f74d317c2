"""Integers, loops and branches over llvmlite's builder, so that an emitter reads like the code that it makes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeAlias, TypeVar

from llvmlite import ir

from lstmc.backend.llvm.builder import Builder
from lstmc.backend.llvm.vector import I64, Vector, intrinsic
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Atom, Dim

I1, I8 = ir.IntType(1), ir.IntType(8)
POINTER, VOID = ir.PointerType(), ir.VoidType()
NULL = ir.Constant(POINTER, None)

Number: TypeAlias = "Int | int"
Carried = TypeVar("Carried", "Int", Vector)

_constant = lru_cache(maxsize=4096)(I64)  # a constant remembers its text


def stack_space(builder: ir.IRBuilder, type: ir.Type) -> ir.Value:
    """Reserve it once, however often this point is reached."""
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    pointer = builder.alloca(type)
    pointer.type = POINTER
    builder.position_at_end(block)
    return pointer


def constant_array(module: ir.Module, name: str, element: ir.Type, content: Sequence[int]) -> ir.Value:
    table = ir.GlobalVariable(module, ir.ArrayType(element, len(content)), name)
    table.initializer, table.global_constant, table.linkage = table.value_type(content), True, "private"
    table.type = POINTER
    return table


class Int:
    """A 64-bit integer. Arithmetic on known ones is done here, so that static shapes emit less."""

    __slots__ = ("builder", "known", "source")

    def __init__(self, builder: Builder, source: ir.Value | int) -> None:
        self.builder, self.source = builder, int(source.constant) if isinstance(source, ir.Constant) else source
        self.known = self.source if isinstance(self.source, int) else None

    @property
    def value(self) -> ir.Value:
        return self.source if self.known is None else _constant(self.known)

    def wrap(self, source: ir.Value | int) -> Int:
        return Int(self.builder, source)

    def like(self, other: Number) -> Int:
        return other if isinstance(other, Int) else Int(self.builder, int(other))

    def _apply(self, instruction: str, fold: Callable[[int, int], int], other: Number, neutral: int | None) -> Int:
        b, right = self.builder, self.like(other)
        if self.known is not None and right.known is not None:
            return self.like((fold(self.known, right.known) + 2**63) % 2**64 - 2**63)
        if neutral is not None and right.known == neutral:
            return self

        def emit() -> ir.Value:
            if instruction.startswith("llvm."):
                return intrinsic(b, instruction, I64, [self.value, right.value])
            return getattr(b, instruction)(self.value, right.value)

        return Int(b, b.once((instruction, self.source, right.source), emit))

    def __add__(self, other: Number) -> Int:
        return self.like(other) if self.known == 0 else self._apply("add", operator.add, other, 0)

    def __sub__(self, other: Number) -> Int:
        return self._apply("sub", operator.sub, other, 0)

    def __mul__(self, other: Number) -> Int:
        other = self.like(other)
        if self.known == 1 or other.known == 0:
            return other
        return self if self.known == 0 else self._apply("mul", operator.mul, other, 1)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: int) -> Int:
        return self.like(other) - self

    def __floordiv__(self, other: Number) -> Int:
        """For a dividend that is not negative and a divisor that is positive."""
        return self._apply("udiv", operator.floordiv, other, 1)

    def __mod__(self, other: Number) -> Int:
        return self - self // other * other

    def __and__(self, other: Number) -> Int:
        return self._apply("and_", operator.and_, other, -1)

    def ceil_divide(self, other: Number) -> Int:
        return (self + other - 1) // other

    def at_most(self, other: Number) -> Int:
        return self._apply("llvm.smin", min, other, None)

    def at_least(self, other: Number) -> Int:
        return self._apply("llvm.smax", max, other, None)

    def _compare(self, relation: str, other: Number) -> ir.Value:
        return self.builder.icmp_signed(relation, self.value, self.like(other).value)

    def __lt__(self, other: Number) -> ir.Value:
        return self._compare("<", other)

    def __le__(self, other: Number) -> ir.Value:
        return self._compare("<=", other)

    def __gt__(self, other: Number) -> ir.Value:
        return self._compare(">", other)

    def __ge__(self, other: Number) -> ir.Value:
        return self._compare(">=", other)

    def equals(self, other: Number) -> ir.Value:
        return self._compare("==", other)

    def differs(self, other: Number) -> ir.Value:
        return self._compare("!=", other)


class Code:
    """One function being written. `symbols` gives the value of each name that a dimension may use."""

    def __init__(
        self, module: ir.Module, name: str, result: ir.Type, params: Sequence[ir.Type], *, exported: bool = False
    ) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, params), name)
        self.function.linkage = "" if exported else "internal"
        self.b = Builder(self.function.append_basic_block("entry"))
        self.symbols: dict[str, Int] = {}

    @property
    def args(self) -> Sequence[ir.Value]:
        return tuple(self.function.args)

    def integer(self, value: Number | ir.Value) -> Int:
        if isinstance(value, Int):
            return value
        if isinstance(value, int):
            return Int(self.b, int(value))
        return Int(self.b, value if value.type == I64 else self.b.zext(value, I64))

    def select(self, condition: ir.Value, chosen: Number, other: Number) -> Int:
        return self.integer(self.b.select(condition, self.integer(chosen).value, self.integer(other).value))

    def dim(self, dim: Dim) -> Int:
        total = self.integer(0)
        for monomial, factor in dims.terms(dim):
            term = self.integer(factor)
            for atom in monomial:
                term = self.multiply(term, self._atom(atom))
            total = self.add(total, term)
        return total

    def add(self, a: Int, b: Int) -> Int:
        return a + b

    def multiply(self, a: Int, b: Int) -> Int:
        return a * b

    def _atom(self, atom: Atom) -> Int:
        if isinstance(atom, str):
            return self.symbols[atom]
        # LLVM would repeat each division, which a call of under a microsecond notices.
        key = atom, *(self.symbols[name] for name in sorted(dims.symbols(dims.from_atom(atom))))
        return self.integer(self.b.once(key, lambda: self._evaluate(atom).value, or_at_entry=True))

    def _evaluate(self, atom: dims.Application) -> Int:
        left, right = self.dim(atom.left), self.dim(atom.right)
        if atom.function != "//":
            return left.at_most(right) if atom.function == "min" else left.at_least(right)
        if right.known is None:
            left = self.select(right < 0, 0 - left, self.select(right.equals(0), 0, left))
            right = right.at_least(0 - right).at_least(1)
        # For n < 0, n // d is -1 - (-1 - n) // d, and -1 - n is n with its bits flipped.
        flip = self.b.ashr(left.value, I64(63))
        return self.integer(self.b.xor(self.b.udiv(self.b.xor(left.value, flip), right.value), flip))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Symbols that are bound inside are forgotten afterwards."""
        outer = self.symbols
        self.symbols = dict(outer)
        yield
        self.symbols = outer

    def address(self, number: Number) -> ir.Value:
        return self.b.inttoptr(self.integer(number).value, POINTER)

    def element(self, pointer: ir.Value, index: Number, type: ir.Type) -> ir.Value:
        """The address of `pointer[index]`."""
        if (at := self.integer(index)).known == 0:
            return pointer
        return self.b.once((pointer, at.source, str(type)), lambda: self.b.gep(pointer, [at.value], source_etype=type))

    def load_int(self, array: ir.Value, index: Number = 0) -> Int:
        return self.integer(self.b.load(self.element(array, index, I64), typ=I64))

    def load_pointer(self, array: ir.Value, index: Number = 0) -> ir.Value:
        """From an array of 64-bit words, of which a narrower pointer is the first part."""
        return self.b.load(self.element(array, index, I64), typ=POINTER)

    def store(self, array: ir.Value, index: Number, value: Number | ir.Value) -> None:
        """Into an array of 64-bit words: integers or pointers."""
        word = self.integer(value).value if isinstance(value, Int | int) else value
        self.b.store(word, self.element(array, index, I64))

    def local(self, type: ir.Type = I64, count: int = 1) -> ir.Value:
        return stack_space(self.b, ir.ArrayType(type, count))

    def call_pointer(self, pointer: ir.Value, result: ir.Type, args: Sequence[Number | ir.Value]) -> ir.Value:
        values = [self.integer(arg).value if isinstance(arg, Int | int) else arg for arg in args]
        return self.b.call_pointer(pointer, result, values)

    def return_if(self, condition: ir.Value, result: ir.Value | None = None) -> None:
        with self.b.if_then(condition, likely=False):
            self.b.ret_void() if result is None else self.b.ret(result)

    @contextmanager
    def loop(self, stop: Number, start: Number = 0, step: int = 1) -> Iterator[Int]:
        """`for index in range(start, stop, step)`."""
        with self.folding(list[Int](), stop, start, step) as index:
            yield index

    @contextmanager
    def folding(self, values: list[Carried], stop: Number, start: Number = 0, step: int = 1) -> Iterator[Int]:
        """A loop that carries `values`. The body updates that list in place, and afterwards it holds the results."""
        b, start, stop = self.b, self.integer(start), self.integer(stop)
        count = None if start.known is None or stop.known is None else len(range(start.known, stop.known, step))
        if count == 1:
            yield start
            return
        before, body, after = b.block, b.append_basic_block("loop"), b.append_basic_block("done")
        b.branch(body) if count else b.cbranch(start < stop, body, after)
        b.position_at_end(body)
        initial = [start.value, *(x.value for x in values)]
        phis = [b.phi(value.type) for value in initial]
        values[:] = [x.wrap(phi) for x, phi in zip(values, phis[1:], strict=True)]
        yield self.integer(phis[0])
        following = self.integer(b.add(phis[0], I64(step), flags=["nsw"]))
        b.cbranch(following < stop, body, after)
        last, final = b.block, [following.value, *(x.value for x in values)]
        b.position_at_end(after)
        joins = list(zip(phis, initial, final, strict=True))
        if not count:  # the loop may take no step
            values[:] = [x.wrap(b.phi(x.value.type)) for x in values]
            joins += zip([x.value for x in values], initial[1:], final[1:], strict=True)
        for phi, first, latest in joins:
            phi.add_incoming(first, before)
            phi.add_incoming(latest, last)

    @contextmanager
    def forever(self) -> Iterator[Callable[[ir.Value], None]]:
        """`while True`. It yields a function that emits `if condition: break`."""
        b = self.b
        body, after = b.append_basic_block("again"), b.append_basic_block("left")

        def break_if(condition: ir.Value) -> None:
            with b.if_then(condition):
                b.branch(after)

        b.branch(body)
        b.position_at_end(body)
        yield break_if
        b.branch(body)
        b.position_at_end(after)

    def cases(self, conditions: Sequence[ir.Value]) -> Iterator[int]:
        """`if / elif / else`: the body of a `for` over this is emitted for each condition, and then for none."""
        if not conditions:
            yield 0
            return
        after = self.b.append_basic_block("joined")
        for number, condition in enumerate(conditions):
            with self.b.if_then(condition):
                yield number
                self.b.branch(after)
        yield len(conditions)
        self.b.branch(after)
        self.b.position_at_end(after)

    def constant_words(self, words: Sequence[int], name: str) -> ir.Value:
        module = self.function.module
        return constant_array(module, module.get_unique_name(name), I64, list(words))
