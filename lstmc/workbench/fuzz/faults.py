"""Finds a fault with `verify`, in one module or in many random ones, and reduces it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.calling.signature import Signature
from lstmc.passes.placement import split
from lstmc.passes.registry import PASSES, is_place, resolve
from lstmc.passes.rules.rule import Rule
from lstmc.passes.runner import PassError
from lstmc.workbench.fuzz.sampling import samples
from lstmc.workbench.reduce.example import Example
from lstmc.workbench.reduce.reduction import reduced
from lstmc.workbench.verify.isolation import CRASHED, TIMED_OUT
from lstmc.workbench.verify.report import NATIVE, SOURCE, Report
from lstmc.workbench.verify.verification import Checker, Outcome

# Every step of reducing a hang waits for the timeout, so the steps get this share of it, but at least a second.
_SHARE_OF_TIMEOUT = 0.1


class Fault(NamedTuple):
    example: Example
    report: Report

    @property
    def is_fatal(self) -> bool:
        """Whether it hangs or ends the process."""
        return self.report.problem.startswith((TIMED_OUT, CRASHED))


class Campaign(NamedTuple):
    """`changed` counts the modules that the user's passes changed, and `refused` those that one would not take."""

    tried: int
    changed: int
    refused: int
    fault: Fault | None


def smallest_fault(checker: Checker, module: Module, inputs: Mapping[str, Any] | None) -> Fault:
    outcome = checker.check(module, inputs)
    if outcome.report.stage in (None, SOURCE):
        raise Error(f"there is nothing to reduce: {outcome.report}")
    return _reduced(checker, outcome)


def campaign(checker: Checker, count: int) -> Campaign:
    """Checks random modules until one fails. With passes of the user's, it checks no further than the last of those."""
    leading, placed = split(checker.passes)
    steps = resolve([x for x in (*leading, *placed) if not is_place(x)])
    own = [step.name for step in steps]
    rules = [
        rule
        for step in (*steps, *resolve(checker.options.pipeline or ()))
        if isinstance(rule := PASSES.get(step.name), Rule)
    ]
    # That a random module is too ill-conditioned for a precision is no fault of the pass.
    checker = replace(checker, until=None if own else NATIVE, checks_accuracy=False)
    changed = refused = 0
    for number, module in enumerate(samples(count, checker.seed, rules)):
        # Module and inputs follow from one seed, so that it alone gives the fault again.
        seeded = replace(checker, seed=checker.seed + number)
        try:
            outcome = replace(seeded, explains=False).check(module, None)
        except PassError as error:
            refused += 1
            if refused == count:
                raise Error(f"every module was refused, so nothing was checked; for the last, {error}") from None
            continue
        changed += not set(own) <= set(outcome.idle)
        if outcome.report.stage not in (None, SOURCE):
            return Campaign(number + 1, changed, refused, _reduced(seeded, outcome))
    return Campaign(count, changed, refused, None)


def _reduced(checker: Checker, outcome: Outcome) -> Fault:
    """A smaller example must fail at the same stage, in the same way and at the same op, or it shows another fault."""
    original, module = outcome.failure, outcome.reference.module
    assert original
    checker = replace(checker, until=original.stage)
    quick = replace(checker, explains=False)
    if original.kind == TIMED_OUT and checker.timeout:
        quick = replace(quick, timeout=min(checker.timeout, max(1, checker.timeout * _SHARE_OF_TIMEOUT)))

    def fails(example: Example) -> bool:
        found = quick.check(example.module, example.inputs).failure
        if not found or (found.stage, found.kind) != (original.stage, original.kind):
            return False
        return found.op == original.op or not (found.op and original.op)

    start = Example(module, Signature.of(module).bind(outcome.reference.inputs)[0])
    example = reduced(start, fails)
    report = checker.check(example.module, example.inputs).report
    # What is only slow may have passed for a hang under the shorter timeout.
    return Fault(start, outcome.report) if report.ok else Fault(example, report)
