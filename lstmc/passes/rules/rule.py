"""A rewrite rule, which is also a pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from typing import Any

from lstmc.errors import Error, IRError
from lstmc.ir import Builder, Module, Node, Value, ops, rewrite
from lstmc.ir.sizes import Sizes
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.inline import dissolved
from lstmc.passes.registry import register
from lstmc.passes.remarks import remark
from lstmc.passes.rules.pattern import ArrayOf, Pattern
from lstmc.passes.rules.sketch import parameter_names
from lstmc.support.arguments import explained


@explained
def rule(
    name: str,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    *,
    when: Callable[..., object] | None = None,
    single_use: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Rule:
    """Register a pass that replaces what `pattern(b, *operands)` builds by what `replacement(b, *operands)` does.

    It matches in loops and calls too, and commutative ops in either order. A number in the pattern matches a constant
    that holds only that number. An operand that the pattern passes as an attribute, such as an axis, matches any.

    when: a function of the operands, with or without the builder before them, that says whether to replace a match.
    single_use: leave a match alone if other nodes read values inside it. Otherwise those values stay for them.
    rtol, atol: as for `register`.
    """
    made = Rule(name, pattern, replacement, when=when, single_use=single_use, rtol=rtol, atol=atol)
    return register(name, rtol=rtol, atol=atol)(made)


class Rule:
    """A pattern and its replacement. Calling it on a module replaces each match once, from the inputs on."""

    def __init__(
        self,
        name: str,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        *,
        when: Callable[..., object] | None = None,
        single_use: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        self.name, self.replacement, self.single_use, self.rtol, self.atol = name, replacement, single_use, rtol, atol
        try:
            self.pattern = Pattern(pattern)
        except (IRError, AttributeError, TypeError, ValueError) as error:
            raise Error(f"the pattern of the rule {name!r} cannot be built: {error}") from error
        names = ["b", *self.pattern.names]
        self._when, self._when_takes_builder = when, when is not None and len(parameter_names(when)) == len(names)
        self._expect_parameters("replacement", replacement, names)
        if when is not None:
            self._expect_parameters("`when`", when, names if self._when_takes_builder else names[1:])

    def __call__(self, module: Module) -> Module:
        # A fused group would hide part of a match, and cannot hold every replacement.
        opened, shared = dissolved(module, (ops.FUSED,)), set[Value]()
        uses = {x: count for body in opened.bodies if self.single_use for x, count in body.use_counts.items()}

        def visit(b: Builder, node: Node, operands: list[Value]) -> Value | None:
            shared.update(new for old, new in zip(node.operands, operands, strict=True) if uses.get(old, 0) > 1)
            if node.op is not self.pattern.root.op:
                return None
            current = Node(node.op, tuple(operands), node.attrs, node.results, node.origin)
            return self.replace(b, current, shared=shared, report=remark)

        rewritten = rewrite(opened, visit)
        return module if rewritten is opened else dce(rewritten)

    def replace(
        self,
        b: Builder,
        node: Node,
        array_of: ArrayOf = lambda value: value.constant,
        shared: Container[Value] = (),
        report: Callable[[Node, str], None] = lambda node, text: None,
    ) -> Value | None:
        """Builds the replacement of a node whose operands are values of `b`, or returns None if there is none."""
        obstacle = ""
        for arguments, inner in self.pattern.matches(node, array_of):
            if self.single_use and any(value in shared for value in inner):
                obstacle = "other nodes read a value inside the match"
            elif not self.accepts(b, arguments):
                obstacle = "the rule's `when` is false"
            else:
                try:
                    result = self._built(b, node.result, arguments)
                except IRError as error:
                    obstacle = f"the replacement does not suit these types: {error}"
                else:
                    report(node, "replaced")
                    return result
        if obstacle:
            report(node, f"left alone: {obstacle}")
        return None

    def accepts(self, b: Builder, arguments: list[Any]) -> bool:
        """Says whether the rule's `when` holds for the arguments of a match."""
        return not self._when or bool(self._when(*[b] * self._when_takes_builder, *arguments))

    def _built(self, b: Builder, old: Value, arguments: list[Any]) -> Value:
        """Tries the replacement in a scope of its own, so that one that does not fit leaves no trace in `b`."""
        trial = Builder(Sizes(b.sizes.constraints), b)
        constraints, new = trial.sizes.constraints, self.replacement(trial, *arguments)
        if isinstance(new, int | float):
            new = trial.constant(new, old.dtype)
        if not isinstance(new, Value):
            hint = "; to leave a match alone, give the rule a `when`" * (new is None)
            raise TypeError(
                f"the replacement of the rule {self.name!r} must return a value or a number, "
                f"not {type(new).__name__}{hint}"
            )
        if new.dtype != old.dtype:
            raise IRError(f"it gives {new.type} in place of {old.type}")
        function = trial.function([trial.broadcast(new, old.shape)])
        if trial.sizes.constraints != constraints:
            raise IRError("it would add a constraint on the sizes of the inputs")
        return b.inline(function, trial.captured)[0]

    def _expect_parameters(self, role: str, function: Callable[..., object], names: list[str]) -> None:
        try:
            inspect.signature(function).bind(*names)
        except TypeError:
            raise Error(f"the {role} of the rule {self.name!r} must be a function of ({', '.join(names)})") from None

    def __repr__(self) -> str:
        return f"<rule {self.name}>"
