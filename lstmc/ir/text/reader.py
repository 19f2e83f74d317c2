"""Text to module. Every node goes through the builder, so a text that parses is well typed."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
from collections.abc import Callable, Sequence

from lark import Token

from lstmc.errors import Error, suggestion
from lstmc.ir import ops
from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.emitting.scope import closed
from lstmc.ir.graph import Function, Graph, Value
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint, Sizes
from lstmc.ir.text.attributes import blaming, read_attributes, read_data, read_operand, read_type
from lstmc.ir.text.syntax import Data, Definition, Item, Region, Requirement, SourceText, Statement
from lstmc.ir.types import Array
from lstmc.support.limits import MAX_NESTING

# Looking for a close name takes time in proportion to the number of names.
_MOST_NAMES_TO_SUGGEST_FROM = 2000


class ModuleReader:
    """Builds the module that the items of a text describe. `weights` gives the array for a key."""

    def __init__(self, source: SourceText, items: Sequence[Item], weights: Callable[[str], Array]) -> None:
        held = {source.unquoted(item.key): read_data(source, item) for item in items if isinstance(item, Data)}
        self._source, self._weights = source, lambda key: held[key] if key in held else weights(key)
        self._sizes = Sizes()
        self._constraints = [self._constraint(item) for item in items if isinstance(item, Requirement)]
        self._definitions: dict[str, Definition] = {}
        self._functions: dict[str, Function] = {}
        for item in items:
            if isinstance(item, Definition):
                first = self._definitions.setdefault(source.unquoted(item.name), item)
                if first is not item:
                    raise source.error(item.name, f"{item.name} is already defined, on line {first.name.line}")

    def module(self) -> Graph:
        if "main" not in self._definitions:
            raise self._source.error(len(self._source.text.rstrip()), "the text has no `func @main`")
        main, version = self._definitions["main"], self._sizes.version
        for callee in self._callees_first():
            self._functions[callee] = self._function(self._definitions[callee].block, callee, 1)
        b = Emitter(self._sizes)
        outputs: dict[str, Value] = {}
        for (name, returned), value in zip(main.block.returns, self._block(b, main.block, 0), strict=True):
            if (key := self._source.unquoted(name or returned)) in outputs:
                raise self._source.error(name or returned, f"two outputs are named {key!r}; write `name = %value`")
            outputs[key] = value
        with blaming(self._source, main.name):
            module = closed(b, outputs)
        # Which constraints `Sizes` finds redundant depends on their order, so those written are kept if they suffice.
        used = {name for c in self._constraints for side in (c.left, c.right) for name in dims.symbols(side)}
        if version == self._sizes.version and used <= {*module.symbols, *module.found}:
            module = dataclasses.replace(module, constraints=tuple(self._constraints))
        return module

    def _constraint(self, requirement: Requirement) -> Constraint:
        with blaming(self._source, requirement.left):
            left = dims.as_dim(requirement.left.strip())
        with blaming(self._source, requirement.right):
            right = dims.as_dim(requirement.right.strip())
        sign, origin = requirement.relation[:], self._source.origin(requirement.relation)
        right += {">": 1, "<": -1}.get(sign, 0)
        constraint = Constraint(left, "==" if sign == "==" else ">=" if ">" in sign else "<=", right, origin)
        with blaming(self._source, requirement.relation):
            if not self._sizes.assume(constraint):
                raise Error(f"the size constraint {constraint} can never hold")
        return constraint

    def _callees_first(self) -> list[str]:
        """The functions other than `main`, each after those that it calls."""
        calls: dict[tuple[str, str], Token] = {}
        for caller, definition in self._definitions.items():
            for token in _callees(definition.block):
                if (name := self._source.unquoted(token)) not in self._definitions:
                    raise self._source.error(
                        token, f"there is no function {token}{suggestion(name, self._definitions)}"
                    )
                if name == "main":
                    raise self._source.error(token, "@main cannot be called")
                if caller != "main":
                    calls.setdefault((caller, name), token)
        order = graphlib.TopologicalSorter[str]({name: () for name in self._definitions if name != "main"})
        for caller, callee in calls:
            order.add(caller, callee)
        try:
            return list(order.static_order())
        except graphlib.CycleError as error:
            cycle = itertools.pairwise(reversed(error.args[1]))
            token = min((calls[edge] for edge in cycle), key=lambda token: token.start_pos or 0)
            raise self._source.error(token, f"{token} calls itself; repeat with a scan") from None

    def _function(self, block: Region, name: str, depth: int) -> Function:
        if depth > MAX_NESTING:
            raise self._source.error(block.keyword, f"loops and calls nest deeper than the limit of {MAX_NESTING}")
        for label, _ in block.returns:
            if label:
                raise self._source.error(label, "only the results of @main have names")
        b = Emitter(self._sizes)
        with blaming(self._source, block.keyword):
            return b.function(self._block(b, block, depth), name)

    def _block(self, b: Emitter, block: Region, depth: int) -> list[Value]:
        values: dict[str, Value] = {}
        for name, annotation in block.params:
            tensor = read_type(self._source, annotation)
            with blaming(self._source, annotation):
                self._define(values, name, b.input(self._source.unquoted(name), tensor))
        for statement in block.nodes:
            with blaming(self._source, statement.op):
                self._statement(b, statement, values, depth)
        return [self._use(values, name) for _, name in block.returns]

    def _statement(self, b: Emitter, statement: Statement, values: dict[str, Value], depth: int) -> None:
        source, op, names = self._source, ops.lookup(statement.op[:]), statement.results or []
        b.origin = b.sizes.origin = source.origin(statement.op)
        tokens = statement.operands or ()
        named = [self._use(values, token) if token.type == "VALUE" else None for token in tokens]
        operands = [x or b.constant(read_operand(source, tokens[n], op, named, n)) for n, x in enumerate(named)]
        attrs = read_attributes(source, statement, op, operands, self._weights)
        if (op is ops.CALL) != bool(statement.callee):
            raise Error("a call, and no other op, names a function: `call @cell %x, %h`")
        if ("body" in op.attributes and op is not ops.CALL) != bool(statement.body):
            raise Error(f"{op} takes no body" if statement.body else f"{op} needs `body(...) {{` on the same line")
        if statement.callee:
            attrs["body"] = self._functions[source.unquoted(statement.callee)]
        elif statement.body:
            attrs["body"] = self._function(statement.body, "body", depth + 1)
        b.sizes.origin = b.origin  # reading a body has moved it
        results = b.emit(op, operands, attrs, name=[_hint(source.unquoted(name)) for name in names])
        for what, written in (("names", names), ("types", statement.types)):
            if written is not None and len(written) != len(results):
                raise Error(f"the number of {what} is {len(written)}, but {op} gives {len(results)} here")
        for annotation, result in zip(statement.types or (), results, strict=False):
            if not b.sizes.match_types(read_type(source, annotation), result.type):
                raise source.error(annotation, f"{op} gives {result.type}, not {annotation}")
        for name, result in zip(names, results, strict=True):
            self._define(values, name, result)

    def _define(self, values: dict[str, Value], token: Token, value: Value) -> None:
        if values.setdefault(self._source.unquoted(token), value) is not value:
            raise self._source.error(token, f"{token} is already defined; give each value its own name")

    def _use(self, values: dict[str, Value], token: Token) -> Value:
        name = self._source.unquoted(token)
        if name not in values:
            close = suggestion(name, values) if len(values) <= _MOST_NAMES_TO_SUGGEST_FROM else ""
            scope = "a function or a body sees only its own parameters and earlier lines"
            raise self._source.error(token, f"{token} is not defined{close}; {scope}")
        return values[name]


def _callees(block: Region) -> list[Token]:
    statements = list(block.nodes)
    for statement in statements:
        statements += statement.body.nodes if statement.body else []
    return [statement.callee for statement in statements if statement.callee]


def _hint(name: str) -> str:
    return "" if name.isdigit() else name
