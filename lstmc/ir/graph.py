"""Values, nodes, functions and whole graphs: immutable, typed SSA. Only a builder makes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lstmc.ir.op import Op
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape
from lstmc.ir.sizes import Constraint, Version
from lstmc.ir.types import Array, DType, TensorType
from lstmc.support.concurrency import cached_property

T = TypeVar("T")


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Value:
    """A tensor: a result of `producer`, or a parameter if that is None. `name` is only a hint to readers."""

    type: TensorType
    producer: Node | None = None
    name: str = ""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def constant(self) -> Array | None:
        """The array, if this is the result of a `constant` node."""
        return self.producer.attrs["value"] if self.producer and self.producer.op.name == "constant" else None

    def made_by(self, op: Op) -> Node | None:
        """The producer, if it applies `op`."""
        return self.producer if self.producer and self.producer.op is op else None

    def __repr__(self) -> str:
        return f"<{self.name or (self.producer.op if self.producer else 'parameter')}: {self.type}>"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """One application of an op. `origin` says where in the user's model it came from."""

    op: Op
    operands: tuple[Value, ...]
    attrs: Mapping[str, Any]
    results: tuple[Value, ...]
    origin: str = ""
    checked_with: Version | None = field(init=False, default=None)  # the state of the sizes that gave its types
    body: Function | None = field(init=False)  # what a call, a loop or a fused group runs

    def __post_init__(self) -> None:
        # Stored, as every traversal asks every node for it.
        object.__setattr__(self, "body", self.attrs.get("body"))

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    @property
    def can_fail(self) -> bool:
        """Such a node must run even if nothing uses its results."""
        return self.op.can_fail or (self.body is not None and self.body.can_fail)

    @property
    def binds(self) -> str | None:
        """The symbol to which this node gives its value."""
        return self.attrs["name"] if self.op == "size" and str(self.attrs["size"]) == self.attrs["name"] else None

    @property
    def symbols(self) -> set[str]:
        """Those that must have values when it runs."""
        sizes = [size for x in self.results for size in x.shape]
        sizes += [size for x in self.attrs.values() for size in (x if isinstance(x, tuple) else (x,))]
        names = {name for size in sizes if isinstance(size, dims.SymbolicDim) for name in size.symbols}
        return (names | self.body.symbols if self.body else names) - {self.binds}

    def __repr__(self) -> str:
        return f"<{self.op} node{f' from {self.origin}' if self.origin else ''}>"


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A closed list of nodes, in an order in which they can run."""

    name: str
    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @cached_property
    def can_fail(self) -> bool:
        return any(node.can_fail for node in self.nodes)

    @cached_property
    def depth(self) -> int:
        """How deeply bodies nest within this function."""
        return max((node.body.depth + 1 for node in self.nodes if node.body), default=0)

    @cached_property
    def found(self) -> dict[str, Dim]:
        """The symbols that its own nodes bind, each with its upper bound."""
        return {name: node.attrs["most"] for node in self.nodes if node.op.can_fail and (name := node.binds)}

    @cached_property
    def symbols(self) -> set[str]:
        """Those that its nodes take from outside it."""
        return {name for node in self.nodes for name in node.symbols} - self.found.keys()

    @cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        """The nodes that read each value, once per operand. Being a result of the function is no use."""
        users: dict[Value, list[Node]] = {param: [] for param in self.params}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
            users.update((result, []) for result in node.results)
        return users

    @cached_property
    def use_counts(self) -> Counter[Value]:
        """How often each value is read or returned."""
        return Counter([*(operand for node in self.nodes for operand in node.operands), *self.results])

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those of its body. A function with many callers is visited once."""
        seen: set[Function] = set()
        pending = [iter(self.nodes)]
        while pending:
            node = next(pending[-1], None)
            if node is None:
                pending.pop()
                continue
            yield node
            if node.body and node.body not in seen:
                seen.add(node.body)
                pending.append(iter(node.body.nodes))

    def __repr__(self) -> str:
        return f"<function {self.name} of {len(self.nodes)} nodes>"


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A main function, the names of its outputs, and its size constraints: the data of a `Module`."""

    main: Function
    output_names: tuple[str, ...]
    constraints: tuple[Constraint, ...] = ()

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {param.name: param.type for param in self.main.params}

    @property
    def outputs(self) -> dict[str, TensorType]:
        return self.named(value.type for value in self.main.results)

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The named sizes, in order of first appearance in the inputs."""
        names = (name for param in self.main.params for dim in param.shape for name in dims.symbols(dim))
        return tuple(dict.fromkeys(names))

    @cached_property
    def found(self) -> dict[str, Dim]:
        """The sizes that the data decides, in any function, each with its upper bound."""
        return {name: most for body in self.bodies for name, most in body.found.items()}

    @cached_property
    def bodies(self) -> tuple[Function, ...]:
        """`main`, and then each function that a call, a loop or a group runs, once."""
        return self.main, *dict.fromkeys(node.body for node in self.walk() if node.body)

    @property
    def entry_constraints(self) -> list[Constraint]:
        return [fact for fact in self.constraints if self.found.keys().isdisjoint(fact.symbols)]

    @property
    def functions(self) -> tuple[Function, ...]:
        """The functions that `call` nodes run, callees before their callers, and last `main`."""
        callees = dict.fromkeys(node.attrs["body"] for node in self.walk() if node.op == "call")
        return (*sorted(callees, key=lambda function: function.depth), self.main)

    def walk(self) -> Iterator[Node]:
        """Every node, including those inside calls, scans and fused groups."""
        return self.main.walk()

    def named(self, results: Iterable[T]) -> dict[str, T]:
        """Make a dict by output name from one item for each output, in their order."""
        return dict(zip(self.output_names, results, strict=True))


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """`starts` and all that `neighbours` leads to from them, depth first."""
    found: dict[T, None] = {}
    pending = list(starts)
    while pending:
        if (item := pending.pop()) not in found:
            found[item] = None
            pending += neighbours(item)
    return found


def carry_through(function: Function, arguments: Sequence[T], step: Callable[[Node, list[T]], Sequence[T]]) -> list[T]:
    """What stands for the results, given what stands for the parameters and a `step` from operands to results."""
    values = dict(zip(function.params, arguments, strict=True))
    for node in function.nodes:
        values.update(zip(node.results, step(node, [values[x] for x in node.operands]), strict=True))
    return [values[result] for result in function.results]
