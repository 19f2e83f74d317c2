"""Assertions, random modules and a reducer, for people's own pass tests."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.passes.registry import NamedPass
from lstmc.passes.rules.rule import Rule
from lstmc.support.arguments import checked_integer, explained
from lstmc.workbench.fuzz.rule_check import rule_problem
from lstmc.workbench.fuzz.sampling import samples
from lstmc.workbench.reduce.example import Example
from lstmc.workbench.reduce.reduction import reduced
from lstmc.workbench.verify.isolation import Died, isolated, time_limit
from lstmc.workbench.verify.random_inputs import random_inputs
from lstmc.workbench.verify.verification import Checker

__all__ = ["assert_equivalent", "check_rule", "modules", "reduce"]


@explained
def assert_equivalent(
    before: Module,
    after: Module,
    inputs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` unless `after` is well formed and the interpreter gives it the outputs of `before`.

    Without `inputs`, seeded random ones are used, of several scales and sizes. The tolerances are those of
    `lstmc.verify`. It fails if nothing finite was compared, and warns of one such output, or if the modules are equal.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    for module in (before, after):
        if not isinstance(module, Module):
            raise Error(f"assert_equivalent compares two Modules, but was given {type(module).__name__}")
    if after.output_names != before.output_names:
        raise AssertionError(f"the outputs were {list(before.outputs)}, and are now {list(after.outputs)}")
    checker = Checker([NamedPass("under test", lambda _: after)], Options(), rtol, atol, until=None, explains=False)
    report, _, _, idle = checker.check(before, inputs)
    if not report:
        raise AssertionError(str(report))
    for note in (*report.notes[len(idle) :], *["the modules are equal, so the pass changed nothing"] * len(idle)):
        warnings.warn(note, stacklevel=3)


@explained
def check_rule(rule: Rule, *, count: int = 300, seed: int = 0, extremes: bool = True) -> None:
    """Raise `AssertionError`, with a small counter-example, unless a rule from `lstmc.passes.rule` keeps results.

    It tries `count` instances of the rule's own pattern: of each element type, with empty, square, named and broadcast
    shapes, and with operands that are constants. With `extremes`, a third have NaN, infinities, denormals and values
    that overflow. The tolerance is that of `lstmc.verify`, or the rule's own. A rule that never applies fails too.
    """
    __tracebackhide__ = True
    if not isinstance(rule, Rule):
        raise Error(f"check_rule takes what lstmc.passes.rule returns, not {type(rule).__name__}")
    count, seed = checked_integer("count", count), checked_integer("seed", seed)
    if problem := rule_problem(rule, count, seed, extremes=bool(extremes)):
        raise AssertionError(problem)


@explained
def modules(count: int = 100, seed: int = 0) -> Iterator[Module]:
    """Random, well-typed modules, which between them have every op, nested loops, calls and named sizes.

    The one at index `i` is also `next(modules(1, seed + i))`.
    """
    return samples(count, seed)


@explained
def reduce(module: Module, fails: Callable[[Module], object], *, timeout: float | None = None) -> Module:
    """As small a module as can be found for which `fails(module)` is still true, as it must be for this one.

    Nodes, steps, sizes and constants shrink, and the inputs and outputs change, so `fails` should make its own inputs,
    as `lstmc.verify` does. Where it raises `lstmc.Error` for a smaller module, that one counts as not failing.

    With a `timeout` in seconds, each call of `fails` runs in a forked process. If for this module it hangs or crashes,
    that is the fault to keep. Otherwise a smaller module on which it does so counts as not failing.
    """
    if not isinstance(module, Module):
        raise Error(f"reduce takes a Module, not {type(module).__name__}; lstmc.load reads one from a file")

    def outcome(candidate: Module) -> bool | str:
        """Whether it fails, or how its process ended."""

        def call() -> bool:
            with time_limit():
                return bool(fails(candidate))

        result = call() if timeout is None else isolated(call, timeout)
        return result.cause if isinstance(result, Died) else result

    if not (original := outcome(module)):
        raise Error("`fails` is false for the module as it is given, so there is nothing to reduce")
    asked = {module}

    def is_progress(example: Example) -> object:
        """An edit of the inputs alone is no progress, as `fails` never sees them."""
        is_new = example.module not in asked
        asked.add(example.module)
        return is_new and outcome(example.module) == original

    return reduced(Example(module, random_inputs(module)), is_progress).module
