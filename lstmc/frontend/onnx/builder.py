"""The builder that operators are given. It also answers their questions about operands and about the node."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from lstmc.errors import Error, NotStatic
from lstmc.frontend.library.static_values import StaticsBuilder
from lstmc.frontend.onnx.items import Item, Partial
from lstmc.ir.building.builder import normal_axes
from lstmc.ir.calling.signature import name_list
from lstmc.ir.graph import Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Sizes, is_found
from lstmc.ir.types import INT64, Array, is_float
from lstmc.passes.loops.induction import StepValues
from lstmc.support.limits import MAX_RANK

# Many operands began as attributes, and became inputs in a later opset.
Integers: TypeAlias = Value | Sequence[int]

_MOST_INTEGERS = 2**16
_LONGEST_SETTING = 2 * MAX_RANK  # the pads of a tensor
_MOST_SIZES_FROM_DATA = 3  # in one list; a tensor's size is their product, multiplied out

GIVE_MAX_STEPS = "give one with max_steps=N, or --max-steps N. A call that would pass it then fails"


@dataclass(frozen=True)
class GraphAttribute:
    """A graph attribute. Calling it emits its nodes, and gives results that may be `Partial`."""

    proto: onnx.GraphProto
    run_graph: Callable[[OnnxBuilder, onnx.GraphProto, Mapping[str, Item]], list[Item]]  # sees the names around it

    def __call__(self, b: OnnxBuilder, arguments: Sequence[Item]) -> list[Item]:
        names = [value.name for value in self.proto.input]
        if len(names) != len(arguments):
            raise Error(f"its graph takes {len(names)} inputs, but is given {len(arguments)}")
        return self.run_graph(b, self.proto, dict(zip(names, arguments, strict=True)))


class AlreadyReported(Error):
    """An error whose cause is listed in `OnnxBuilder.problems` already."""


@dataclass
class LoopState:
    """A Loop whose body is being built. `counters` gives the parameters that count, as expressions in `STEP`."""

    counters: Mapping[Value, Dim]
    length: Dim
    is_consulted: bool = False  # whether the body's types depend on either


class OnnxBuilder(StaticsBuilder):
    """The builder that ONNX operators emit into.

    `opset` and `wanted` describe the node in hand. `wanted` says which of its outputs are read.
    """

    def __init__(
        self, sizes: Sizes | None = None, parent: OnnxBuilder | None = None, max_steps: Dim | None = None
    ) -> None:
        super().__init__(sizes, parent)
        self.root: OnnxBuilder = parent.root if parent else self
        self.open_sizes: dict[Dim, Error] = parent.open_sizes if parent else {}  # each with its refusal
        self.max_steps: Dim | None = parent.max_steps if parent else max_steps
        # If it is a list, a node that fails is noted there, and those that do not need its results are still tried.
        self.problems: list[str] | None = parent.problems if parent else None
        self.in_branch: bool = parent.in_branch if parent else False
        # The messages of the guesses that have been made, and of those to make the other way; see `WRONG_GUESS`.
        self.guesses: set[str] = parent.guesses if parent else set()
        self.wrong_guesses: Collection[str] = parent.wrong_guesses if parent else ()
        self.loop: LoopState | None = None
        self.opset = 0
        self.wanted: Sequence[bool] = ()

    @contextlib.contextmanager
    def handling(self, opset: int, wanted: Sequence[bool]) -> Iterator[None]:
        """A node may run others, from a graph attribute, and is in hand again after them."""
        outer = self.opset, self.wanted
        self.opset, self.wanted = opset, wanted
        try:
            yield
        finally:
            self.opset, self.wanted = outer

    def read(self, item: Item) -> Item:
        if not isinstance(item, Partial):
            return item
        message = f"{item.origin}: its branches give results of different ranks; make them agree"
        return self.check(item.is_set, item.value, "condition", message)

    def known_numbers(self, value: Value) -> Array | None:
        known = self.statics.contents(value)
        return None if known is None or known.dtype == object else known

    def numbers(self, value: Value, what: str) -> Array:
        if (known := self.known_numbers(value)) is None:
            raise self.unsettled(value, what)
        return known

    def number(self, value: Value, what: str) -> Any:
        return _only(self.numbers(value, what).ravel().tolist(), what)

    def dims(self, value: Integers, what: str) -> list[Dim]:
        """The elements of an integer operand, each a number or an expression in the sizes."""
        if not isinstance(value, Value):
            return list(value)
        if is_float(value.dtype) or value.rank > 1:
            raise Error(f"{what} must be a list of integers, but is {value.type}")
        if (known := self.statics.contents(value)) is None:
            raise self.unsettled(value, what)
        if known.size > _MOST_INTEGERS:
            raise Error(f"{what} has {known.size:,} elements, but the limit is {_MOST_INTEGERS:,}")
        return [x if isinstance(x, dims.SymbolicDim) else int(x) for x in known.flat]

    def sizes_or_scalars(self, value: Integers, what: str) -> Sequence[Dim | Value]:
        """As `elements` for a list that is computed from data, such as a horizon, and has a bound. Else as `dims`.

        A list that is itself an input, or has many unknown items, is a setting, which is better bound.
        """
        if isinstance(value, Value) and value.rank == 1 and value not in self.root._params:
            has_bound = self.max_steps is not None or self.is_given_on_entry(value)
            if has_bound and self.statics.contents(value) is None and self.statics.causes(value)[0]:
                items = self.elements(value, what)
                if sum(isinstance(item, Value) for item in items) <= _MOST_SIZES_FROM_DATA:
                    return items
        return self.dims(value, what)

    def elements(self, value: Value, what: str) -> list[Dim | Value]:
        """Of a list of integers: each as a size if it is known, and else as a scalar."""
        count = self.static(value.shape[0], f"the length of {what}")
        if is_float(value.dtype) or count > _LONGEST_SETTING:
            raise Error(f"{what} must be a list of at most {_LONGEST_SETTING} integers, but is {value.type}")
        items = (self.cast(self.index(value, 0, index), INT64) for index in range(count))
        return [x if self.statics.contents(x) is None else self.size(x, what) for x in items]

    def open_dims(self, sizes: Sequence[Dim | Value], what: str) -> list[Dim]:
        return [self.open_size(x, what) if isinstance(x, Value) else x for x in sizes]

    def holds_at_least(self, size: Dim, least: Dim) -> bool:
        """Whether that is proved, or can be asked of every call. Code that may not run can ask nothing."""
        is_outer = any(is_found(name) and name not in self.found for name in dims.symbols(self.sizes.simplify(size)))
        return (self.sizes.at_least if self.in_branch or is_outer else self.sizes.assume_at_least)(size, least)

    def by_step(self, value: Value) -> Dim | None:
        """Within a Loop, return an integer as an expression in `STEP`, if it follows from the counters."""
        if not self.loop:
            return None
        known = StepValues(self.sizes, self.captures, self.loop.counters, self.loop.length).integer(value)
        self.loop.is_consulted |= known is not None
        return known

    def size(self, value: Value, what: str) -> Dim:
        return _only(self.dims(value, what), what)  # type: ignore[no-any-return]

    def ints(self, value: Integers, what: str) -> list[int]:
        items = self.dims(value, what)
        numbers = [item for item in items if isinstance(item, int)]
        if len(numbers) < len(items):
            raise self.unsettled_sizes(items, what)
        return numbers

    def axes(self, value: Integers, rank: int) -> list[int]:
        return normal_axes(self.ints(value, "the list of axes"), rank)

    def static(self, size: Dim, what: str) -> int:
        if not isinstance(size := self.sizes.simplify(size), int):
            raise self.unsettled_sizes([size], what)
        return size

    def scalar(self, value: Value, what: str) -> Value:
        """Exporters write scalars with one axis as often as with none."""
        if not self.sizes.match(value.type.size, 1):
            raise Error(f"{what} must be a single value, but is {value.type}")
        return self.reshape(value, ())

    def is_given_on_entry(self, value: Value) -> bool:
        return not self._parent and not any(is_float(param.dtype) for param in self.statics.causes(value)[0])

    def open_size(self, count: Value, what: str) -> Dim:
        """A size from data that shows no bound. It needs none if integer inputs give it before anything runs."""
        if self.is_given_on_entry(count):
            return self.size_from(count, message=f"{self.origin}: {what} does not fit the other sizes of the model")
        if self.max_steps is not None:
            return self.size_from(count, self.max_steps, f"{self.origin}: {what} exceeds max_steps={self.max_steps}")
        # Its use may yet make it equal to some other size.
        size = self.size_from(count, message=f"{self.origin}: {what} differs from the axis that it meets")
        settings = cause.constants if isinstance(cause := self.unsettled(count, what), NotStatic) else ()
        message = f"{self.origin}: {what} comes from data, and has no bound; {GIVE_MAX_STEPS}"
        self.open_sizes[size] = NotStatic(message, settings, max_steps=True)
        return size

    def refuse_open_sizes(self) -> None:
        for size, refusal in self.open_sizes.items():
            if self.sizes.simplify(size) == size:
                raise refusal from None

    def unsettled(self, value: Value, what: str) -> Error:
        """The error for a value that has to be known now, with what would make it so."""
        params, symbols = self.statics.causes(value)
        inputs = [param for param in self.root._params if param in params]
        if len(inputs) < len(params) or (self._parent and not self.root.found.keys() >= set(filter(is_found, symbols))):
            return Error(f"{what} must be known at compile time, but changes from one step of a loop to the next")
        if not inputs:
            return self.unsettled_sizes([dims.symbol(name) for name in symbols], what)
        names = [param.name for param in inputs]
        if not all(map(self._is_setting, inputs)):
            return Error(f"{what} must be known at compile time, but depends on the data in {name_list(names)}")
        flags = " ".join(f"--constant {shlex.quote(f'{name}=VALUE')}" for name in names)
        return NotStatic(
            f"{what} must be known at compile time, but depends on the value of the input {name_list(names)}; "
            f"fix it with {flags}, or with constants={{{', '.join(f'{name!r}: ...' for name in names)}}}",
            constants=names,
        )

    def _is_setting(self, param: Value) -> bool:
        """Whether an input is one that a user might bind, such as a sample rate or a shape, and not the signal."""
        size = self.sizes.simplify(param.type.size)
        is_all_the_data = param.rank > 0 and [x for x in self.root._params if is_float(x.dtype)] == [param]
        return isinstance(size, int) and param.rank <= 1 and size <= _LONGEST_SETTING and not is_all_the_data

    def unsettled_sizes(self, sizes: Sequence[Dim], what: str) -> Error:
        symbols = {name for size in sizes for name in dims.symbols(size)}
        if any(map(is_found, symbols)):
            return Error(f"{what} must be known at compile time, but depends on a size that the data decides")
        examples: dict[str, list[str]] = {}
        for param in self.root._params:
            shape = self.shape(param)
            if given := symbols.intersection(map(str, shape)):
                examples[param.name] = [f"<{size}>" if str(size) in given else str(size) for size in shape]
                symbols -= given
        if not examples:
            return Error(f"{what} must be known at compile time, but its computation is too large, or runs a loop")
        flags = " ".join(f"--shape {shlex.quote(name + '=' + ','.join(shape))}" for name, shape in examples.items())
        return NotStatic(
            f"{what} must be known at compile time, but depends on the shape of the input {name_list(list(examples))}; "
            f"fix it with {flags}, with a number in place of each <size>, or with the option `shapes`",
            shapes={name: [size.startswith("<") for size in shape] for name, shape in examples.items()},
        )


def _only(items: Sequence[Any], what: str) -> Any:
    if len(items) != 1:
        raise Error(f"{what} must be a single value, but has {len(items)} elements")
    return items[0]
