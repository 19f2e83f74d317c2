"""The core of the builder: it type-checks nodes, and closes them into functions and modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from types import MappingProxyType
from typing import Any, Self, TypeVar

from lstmc.errors import IRError
from lstmc.ir.graph import Function, Graph, Node, Value, carry_through
from lstmc.ir.op import Kind, Op, lookup
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, Shape, SymbolicDim
from lstmc.ir.sizes import Sizes, is_found
from lstmc.ir.types import TensorType
from lstmc.support.arguments import check_arguments, explained
from lstmc.support.limits import MAX_NESTING, MAX_NODES

_OPERANDS_SHOWN = 8
_GIVE_ONE_RESULT = (Kind.SOURCE, Kind.VIEW, Kind.CONCATENATION, Kind.CHECK)

S = TypeVar("S", bound="Scope")


class Scope:
    """One function under construction.

    A nested scope may use the values of the scopes around it. They become its first parameters, and
    `captured` lists what to pass for them, so every finished function is closed. `captures`, which nested scopes
    share, maps each such parameter to its value one scope further out.
    """

    @explained
    def __init__(self, sizes: Sizes | None = None, parent: Scope | None = None) -> None:
        self.sizes = Sizes(unify=True) if sizes is None else sizes
        self.origin: str = parent.origin if parent else ""
        self.captures: dict[Value, Value] = parent.captures if parent else {}
        self._parent = parent
        self._depth: int = parent._depth + 1 if parent else 0
        self._sizes_version = self.sizes.version
        self._params: list[Value] = []
        self._stand_ins: dict[Value, Value] = {}
        self._nodes: list[Node] = []
        self._local: dict[Value, Value] = {}
        if self._depth > MAX_NESTING:
            raise IRError(f"loops and calls nest deeper than the limit of {MAX_NESTING}")

    def nested(self) -> Self:
        """A builder for a body that may capture this one's values."""
        return type(self)(self.sizes, self)

    def detached(self) -> Self:
        """A builder for a function of the same module that captures nothing."""
        return type(self)(self.sizes)

    @contextlib.contextmanager
    def at(self, origin: str) -> Iterator[None]:
        """Give the nodes made within this block an origin, for errors and profiles."""
        if type(origin) is not str and origin is not None:
            check_arguments(Scope.at, (self, origin), {})
        outer, self.origin = self.origin, origin or self.origin
        self.sizes.origin = self.origin
        try:
            yield
        finally:
            self.origin = self.sizes.origin = outer

    @property
    def captured(self) -> list[Value]:
        return list(self._stand_ins)

    @property
    def found(self) -> dict[str, Dim]:
        """As `Function.found`, for the nodes so far."""
        binders = (node for node in self._nodes if node.binds)
        simplify = self.sizes.simplify
        return {str(size): simplify(x.attrs["most"]) for x in binders if simplify(size := x.attrs["size"]) == size}

    @explained
    def shape(self, value: Value) -> Shape:
        """The shape of `value` in the light of the constraints found since it was made."""
        return self.sizes.simplify_type(value.type).shape

    @explained
    def input(self, name: str, type: TensorType) -> Value:
        """Add a parameter."""
        if not isinstance(name, str) or not isinstance(type, TensorType):
            raise IRError(f"an input takes a name and a TensorType, not {name!r} and {type!r}")
        if not type.is_static:
            for symbol in (symbol for dim in type.shape for symbol in dims.symbols(dim)):
                self.sizes.declare(symbol)
        param = Value(self.sizes.simplify_type(type), None, name)
        self._params.append(param)
        self._local[param] = param
        return param

    @explained
    def emit(
        self,
        op: Op | str,
        operands: Sequence[Value],
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | Sequence[str] = "",
    ) -> tuple[Value, ...]:
        """Add exactly one node, or raise `IRError` if it breaks the op's type rule. `name` may list one per result."""
        op, local = lookup(op), tuple(map(self._localize, operands))
        if type(name) is not str and not (type(name) is list and all(type(part) is str for part in name)):
            check_arguments(Scope.emit, (self, op, local), {"name": name})
        try:
            checked, version = self._checked_attrs(op, attrs or {}), self.sizes.version
            types = self._infer(op, local, checked)
            if version != self.sizes.version:  # the type rule may have solved for a symbol in the attributes
                checked = {key: dims.map_within(x, self.sizes.simplify) for key, x in checked.items()}
        except IRError as error:
            shown = [str(x.type) for x in local[:_OPERANDS_SHOWN]] + ["..."] * (len(local) > _OPERANDS_SHOWN)
            where = f"{self.origin}: " if self.origin else ""
            raise IRError(f"{where}{op}({', '.join(shown)}): {error}") from None
        return self._append(op, local, MappingProxyType(checked), types, name, self.origin)

    def apply(self, op: Op | str, *operands: Value, **attrs: Any) -> Value:
        """`emit` for an op with one result."""
        results = self.emit(op, operands, attrs)
        if len(results) != 1:
            raise IRError(f"this {op} has {len(results)} results, but apply gives exactly one; use emit")
        return results[0]

    @explained
    def copy(self, node: Node, operands: Sequence[Value], **changed_attrs: Any) -> tuple[Value, ...]:
        """Add a node like `node`, with its origin and name, over other operands."""
        name = [result.name for result in node.results]
        if not changed_attrs and self._is_twin(node, operands):
            # Passes mostly copy nodes unchanged, and the type rule could only repeat itself.
            local, types = tuple(map(self._localize, operands)), [result.type for result in node.results]
            return self._append(node.op, local, node.attrs, types, name, node.origin or self.origin)
        with self.at(node.origin):
            return self.emit(node.op, operands, {**node.attrs, **changed_attrs}, name=name)

    @explained
    def inline(self, function: Function, operands: Sequence[Value]) -> list[Value]:
        """Add a copy of the nodes of `function`, and give its results."""
        if len(operands) != len(function.params):
            raise IRError(f"the function {function.name} takes {len(function.params)} operands, not {len(operands)}")
        return carry_through(function, operands, self.copy)

    @explained
    def function(self, results: Sequence[Value], name: str = "body") -> Function:
        """Close this scope. The parameters are the captured values, then the inputs."""
        if not isinstance(name, str):
            raise IRError(f"a function's name is a string, not {name!r}")
        local = tuple(map(self._localize, results))
        function = Function(name, (*self._stand_ins.values(), *self._params), tuple(self._nodes), local)
        if function.depth > MAX_NESTING:
            raise IRError(f"loops and calls nest deeper than the limit of {MAX_NESTING}")
        return function

    def _is_twin(self, node: Node, operands: Sequence[Value]) -> bool:
        """Whether the type rule would be given all that it was given for `node`. A `size` must declare its symbol."""
        if node.checked_with is not self.sizes.version or node.op.can_fail:
            return False
        return [x.type for x in operands] == [x.type for x in node.operands]

    def _localize(self, value: Value) -> Value:
        if not isinstance(value, Value):
            raise IRError(f"an operand must be a Value, not {type(value).__name__}; use builder.constant")
        if value not in self._local:
            if self._parent is None:
                raise IRError(
                    f"the value {value!r} belongs to another function; in a rewrite rule, "
                    "use the operands that the rule is given, not node.operands"
                )
            if value.producer and value.producer.op.kind is Kind.SOURCE and value.rank == 0:
                # A scalar is worth more as a literal in the body than as a parameter.
                (self._local[value],) = self.copy(value.producer, [])
            else:
                outer = self._parent._localize(value)
                param = self._stand_ins.setdefault(outer, Value(outer.type, None, outer.name))
                self._local[value] = self._local[param] = param
                self.captures[param] = outer
        return self._local[value]

    def _checked_attrs(self, op: Op, attrs: Mapping[str, Any]) -> dict[str, Any]:
        if attrs.keys() != op.attributes.keys():
            wanted = f"the attributes {', '.join(op.attributes)}" if op.attributes else "no attributes"
            raise IRError(f"it takes {wanted}, but is given {', '.join(attrs) or 'none'}")
        checked = {}
        for name, canonical in op.attributes.items():
            try:
                checked[name] = dims.map_within(canonical(attrs[name]), self.sizes.simplify)
            except IRError as error:
                raise IRError(f"attribute {name}: {error}") from None
        return checked

    def _infer(self, op: Op, operands: Sequence[Value], attrs: Mapping[str, Any]) -> list[TensorType]:
        if op.arity not in (None, len(operands)):
            raise IRError(f"it takes {op.arity} operands")
        inferred = op.infer(self.sizes, *(self.sizes.simplify_type(x.type) for x in operands), **attrs)
        types = [inferred] if isinstance(inferred, TensorType) else inferred
        if len(types) != 1 and op.kind in _GIVE_ONE_RESULT:
            raise IRError(f"an op of kind {op.kind.value} gives one result, but its type rule gives {len(types)}")
        for dim in (dim for tensor in types if not tensor.is_static for dim in tensor.shape):
            if not self.sizes.assume_at_least(dim, 0):
                raise IRError(f"the size {dim} is negative")
        return [self.sizes.simplify_type(tensor) for tensor in types]

    def _append(
        self,
        op: Op,
        operands: tuple[Value, ...],
        attrs: Mapping[str, Any],
        types: Sequence[TensorType],
        name: str | Sequence[str],
        origin: str,
    ) -> tuple[Value, ...]:
        if len(self._nodes) >= MAX_NODES:
            raise IRError(f"a function has more nodes than the limit of {MAX_NODES:,}; use a loop")
        node = Node(op, operands, attrs, (), origin)
        names = [name] * len(types) if isinstance(name, str) else name if len(name) == len(types) else [""] * len(types)
        if node.body and not any(names):
            names = _names_from_body(node.body, len(types))
        # A node and its results point at each other, so one link is made after construction.
        object.__setattr__(node, "results", tuple(map(Value, types, [node] * len(types), names)))
        object.__setattr__(node, "checked_with", self.sizes.version)
        self._nodes.append(node)
        for result in node.results:
            self._local[result] = result
        return node.results


def suggest_name(value: Value, name: str) -> Value:
    """Gives a name to a value of a function under construction, unless it has one. No meaning depends on it."""
    if not value.name and not name.isdigit():
        object.__setattr__(value, "name", name)
    return value


def _names_from_body(body: Function, count: int) -> list[str]:
    """The results of a call, a loop or a group are named after the values that its body computes for them."""
    return [x.name if x.producer else "" for x in body.results] if len(body.results) == count else [""] * count


def parameters_like(b: Scope, function: Function) -> list[Value]:
    return [b.input(param.name, param.type) for param in function.params]


def rebuilt(b: S, function: Function, fill: Callable[[S, Function, list[Value]], Sequence[Value]]) -> Function:
    """A function with the name and parameters of `function`, whose nodes `fill(builder, function, params)` adds."""
    inner = b.detached()
    return inner.function(fill(inner, function, parameters_like(inner, function)), function.name)


def closed(b: Scope, outputs: Mapping[str, Value]) -> Graph:
    """The graph whose main function `b` has built, with each size simplified by the constraints found since."""
    main, version = b.function(list(outputs.values()), "main"), b._sizes_version

    def copy(inner: Scope, node: Node, operands: list[Value]) -> Sequence[Value]:
        return inner.copy(node, operands, **({"body": refreshed(node.body)} if node.body else {}))

    @cache
    def refreshed(function: Function) -> Function:
        return rebuilt(b, function, lambda inner, _, params: carry_through(function, params, partial(copy, inner)))

    while version != b.sizes.version:
        version = b.sizes.version
        main = refreshed(main)
    graph = Graph(main, tuple(outputs), b.sizes.constraints)
    if stale := {name for fact in graph.constraints for name in fact.symbols if is_found(name)}:
        stale -= {*graph.found, *graph.symbols}  # each was found in a loop that has since been removed
        graph = replace(graph, constraints=tuple(fact for fact in graph.constraints if stale.isdisjoint(fact.symbols)))
    check_interface(graph)
    return graph


def check_interface(module: Graph) -> None:
    """Inputs have distinct names, and their shapes give a value to every symbol."""
    if len(module.inputs) < len(module.main.params):
        names = [param.name for param in module.main.params]
        raise IRError(f"two inputs are named {max(names, key=names.count)!r}; rename one")
    given = {dims.symbol_name(dim) for param in module.main.params for dim in param.shape}
    used = {dim for param in module.main.params for dim in param.shape}
    used.update(margin for constraint in module.entry_constraints for margin in constraint.margins)
    for attribute in (attribute for node in module.walk() for attribute in node.attrs.values()):
        parts = attribute if isinstance(attribute, tuple) else (attribute,)
        used.update(part for part in parts if isinstance(part, SymbolicDim))
    if unknown := sorted({name for dim in used for name in dims.symbols(dim)} - given - module.found.keys()):
        raise IRError(f"no input has an axis of size {unknown[0]}, so that size cannot be known at run time")
    if module.found:
        _check_order(module.main, set(module.symbols))


def _check_order(function: Function, known: set[str]) -> None:
    for node in function.nodes:
        if early := node.symbols - known:
            raise IRError(f"{node!r} uses the size {min(early)} where the data has not given it yet")
        if node.binds in known:
            raise IRError(f"the size {node.binds} is given a value twice")
        if node.body and node.body.can_fail:
            _check_order(node.body, set(known))
        known.update(filter(None, [node.binds]))
