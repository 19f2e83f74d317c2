"""Tests a rule on instances of its own pattern, and reduces the first that it gets wrong."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lstmc.errors import CheckError, IRError
from lstmc.ir import Module, TensorType
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.types import Array
from lstmc.passes.remarks import listening
from lstmc.passes.rules.rule import Rule
from lstmc.workbench.fuzz.instances import EXTREME, ORDINARY, Sampler
from lstmc.workbench.reduce.example import Example
from lstmc.workbench.reduce.reduction import reduced
from lstmc.workbench.verify.equivalence import Rewrite, first_mismatch
from lstmc.workbench.verify.reference import Reference

# A `when` may pass few of the instances that are drawn, so this many are drawn for each that is wanted.
_DRAWS_PER_TEST = 20

# The first instances start from a plain type, which gives the counter-example that is easiest to read.
_PLAIN, _PLAIN_DRAWS = TensorType((2,), "float32"), 20


def rule_problem(rule: Rule, count: int, seed: int, *, extremes: bool) -> str:
    """Describes a counter-example, or why the rule could not be tested. It is empty for a rule that passes."""
    rng, tested = random.Random(seed), 0
    # Ordinary values come first, as a counter-example among them is the more telling.
    rounds = [(ORDINARY, count - extremes * count // 3), ((EXTREME,), extremes * count // 3)]
    with listening() as remarks:
        for kinds, wanted in rounds:
            judge = _Judge(rule, is_extreme=EXTREME in kinds)
            for example, after in itertools.islice(_examples(rule, rng, kinds, wanted * _DRAWS_PER_TEST), wanted):
                tested += 1
                if judge.problem(example, after):
                    return judge.report(reduced(example, judge.fails))
    if tested:
        return ""
    cause = f"the last match was {remarks[-1].text}" if remarks else "no operands were found that give its pattern"
    return f"the rule {rule.name!r} was never applied, so nothing of it was checked; {cause}"


def _examples(rule: Rule, rng: random.Random, kinds: tuple[str, ...], draws: int) -> Iterator[tuple[Example, Module]]:
    """Yields instances that the rule changes, each with inputs and with the module that it becomes."""
    sampler, misses = Sampler(rule, rng), 0
    for draw in range(draws):
        kind = rng.choice(kinds)
        if not (instance := sampler.instance(kind, _PLAIN if draw < _PLAIN_DRAWS else None)):
            if (misses := misses + 1) > _DRAWS_PER_TEST:
                return
            continue
        misses, sizes = 0, {"T": rng.choice([0, 1, 2, 5])}
        try:
            module = instance.module()
        except IRError:  # only a constant has the size that an attribute names
            continue
        if all(fact.holds(sizes) for fact in module.constraints) and (after := rule(module)) is not module:
            inputs = {name: sampler.array(shape_at(x, sizes), x.dtype, kind) for name, x in module.inputs.items()}
            yield Example(module, inputs), after


@dataclass(frozen=True)
class _Judge:
    rule: Rule
    is_extreme: bool

    def problem(self, example: Example, after: Module) -> str:
        """Judges as `verify` does, except that at extreme values no overflow is excused as a matter of rounding."""
        try:
            expected = Reference(example.module, example.inputs).rerun(example.module)
        except CheckError:
            return ""
        try:
            found = expected.rerun(after)
        except CheckError as error:
            return f"the replacement fails: {error}"
        rewrite = Rewrite(example.module, after, self.rule.rtol, self.rule.atol)
        mismatch = first_mismatch(expected, found, rewrite.strict_tolerance)
        if mismatch and not (self.is_extreme and mismatch.kind == "not finite"):
            mismatch = rewrite.mismatch(expected, found)
        return f"the result {mismatch.problem}" if mismatch else ""

    def fails(self, example: Example) -> bool:
        return bool(self.problem(example, self.rule(example.module)))

    def report(self, example: Example) -> str:
        after = self.rule(example.module)
        inputs = [f"  {name} = {_one_line(x)}" for name, x in example.inputs.items()]
        lines = [
            f"the rule {self.rule.name!r} is wrong: {self.problem(example, after)}",
            f"It turns\n{_indented(example.module)}\ninto\n{_indented(after)}",
            *(["and the inputs are", *inputs] if inputs else []),
        ]
        if self.is_extreme:
            lines.append("Ordinary values showed no fault. If extreme ones do not matter, pass extremes=False.")
        return "\n".join(lines)


def _one_line(array: Array) -> str:
    return " ".join(np.array2string(array, separator=", ", floatmode="unique").split())


def _indented(module: Module) -> str:
    return "\n".join(f"  {line}" for line in str(module).splitlines()[1:] if line)
