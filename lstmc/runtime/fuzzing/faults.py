"""Finding a fault with `verify`, in one module or in many random ones, and reducing it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.calling.signature import Signature
from lstmc.passes.placement import split
from lstmc.passes.registry import is_place, resolve
from lstmc.passes.runner import PassError
from lstmc.runtime.checking.isolation import IsolatedModel
from lstmc.runtime.checking.verification import NATIVE, SOURCE, Examination, Report, examine
from lstmc.runtime.fuzzing.example import Example
from lstmc.runtime.fuzzing.reduction import reduced
from lstmc.runtime.fuzzing.sampling import samples
from lstmc.runtime.options import Options


class Fault(NamedTuple):
    example: Example
    report: Report


class Campaign(NamedTuple):
    """`changed` counts the modules that the user's passes changed, and `refused` those that one would not take."""

    tried: int
    changed: int
    refused: int
    fault: Fault | None


@dataclass(frozen=True)
class Check:
    """The arguments of `verify`, less the module and its inputs."""

    passes: str
    options: Options
    rtol: float | None
    atol: float | None
    seed: int

    def smallest_fault(self, module: Module, inputs: Mapping[str, Any] | None) -> Fault:
        found = self._examine(module, inputs, NATIVE)
        if found.report.stage in (None, SOURCE):
            raise Error(f"there is nothing to reduce: {found.report}")
        return self._reduced(found)

    def campaign(self, count: int) -> Campaign:
        """Stops at the first fault. With passes of the user's, it checks no further than the last of those."""
        leading, placed = split(self.passes)
        own = [step.name for step in resolve([x for x in (*leading, *placed) if not is_place(x)])]
        changed = refused = 0
        for number, sample in enumerate(samples(count, self.seed)):
            # Module and inputs follow from one seed, so that it alone gives the fault again.
            check = replace(self, seed=self.seed + number)
            try:
                found = check._examine(sample.module, None, None if own else NATIVE)
            except PassError as error:
                refused += 1
                if refused == count:
                    raise Error(f"every module was refused, so nothing was checked; for the last, {error}") from None
                continue
            changed += not set(own) <= set(found.idle)
            if found.report.stage not in (None, SOURCE):
                return Campaign(number + 1, changed, refused, check._reduced(found))
        return Campaign(count, changed, refused, None)

    def _reduced(self, found: Examination) -> Fault:
        """A smaller example must fail at the same stage and in the same way, or it may show another fault."""

        def fails(example: Example) -> bool:
            other = self._examine(example.module, example.inputs, found.report.stage, explains=False)
            return (other.report.stage, other.kind) == (found.report.stage, found.kind)

        example = reduced(Example(found.module, Signature.of(found.module).bind(found.inputs)[0]), fails)
        return Fault(example, self._examine(example.module, example.inputs, found.report.stage).report)

    def _examine(
        self, module: Module, inputs: Mapping[str, Any] | None, until: str | None, *, explains: bool = True
    ) -> Examination:
        return examine(
            module,
            inputs,
            self.passes,
            self.options,
            rtol=self.rtol,
            atol=self.atol,
            seed=self.seed,
            until=until,
            explains=explains,
            native=IsolatedModel,
        )
