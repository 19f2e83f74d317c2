"""`lstmc.verify`: chooses the inputs on which the stages are checked, and reports on them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lstmc.compiler.loading import load
from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.passes.registry import PassList
from lstmc.support.arguments import explained
from lstmc.workbench.verify.comparison import Tolerance
from lstmc.workbench.verify.drift import drift
from lstmc.workbench.verify.isolation import TIMED_OUT, Died, isolated
from lstmc.workbench.verify.not_finite import first_not_finite
from lstmc.workbench.verify.random_inputs import Distribution, with_zeros_filled
from lstmc.workbench.verify.reference import Reference, random_references, references, unchecked_outputs
from lstmc.workbench.verify.report import SOURCE, Failure, Report
from lstmc.workbench.verify.stages import PipelineCheck, Settings


@explained
def verify(
    module: Module,
    inputs: Mapping[str, Any] | None = None,
    *,
    passes: PassList | None = None,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    accumulate: str | None = None,
    carry: Mapping[str, str] | None = None,
    threads: int | None = None,
    keep_denormals: bool = False,
    skip: PassList | None = None,
    pipeline: PassList | None = None,
) -> Report:
    """Interpret the module after each pass, then run its native code, and compare each with the stage before it.

    `passes`, `skip` and `pipeline` are as for `lstmc.compile`. Without `inputs`, seeded random ones are used, of
    several scales and sizes, and a module with constant tensors of zeros is checked again with other values in them.
    With `carry`, the inputs are a recording for `Stream.run_many`.

    A pass is held to the tolerance that it was registered with, or else to 1e-4, and to 1e-9 in float64, beyond what
    rounding explains. A conversion to float16 may lose 0.01, one to bfloat16 0.05, and one to integers what rounding
    the operands of products does. `rtol` and `atol` replace all these, and also bound the total error of each stage.
    """
    options = Options.checked(
        precision=precision,
        accumulate=accumulate,
        threads=threads,
        backend="llvm",
        keep_denormals=keep_denormals,
        skip=skip,
        pipeline=pipeline,
    )
    return Checker(() if passes is None else passes, options, rtol, atol, carry).check(load(module), inputs).report


class Outcome(NamedTuple):
    """`reference` holds the module and the inputs that failed, and `idle` the passes that changed nothing."""

    report: Report
    failure: Failure | None
    reference: Reference
    idle: Sequence[str]


@dataclass(frozen=True)
class Checker(Settings):
    """Checks modules as `verify` does."""

    def check(self, module: Module, inputs: Mapping[str, Any] | None) -> Outcome:
        Tolerance.of((), self.rtol, self.atol)  # refuses a wrong one before any work is done
        if self.timeout is None:
            return self._check(module, inputs)
        outcome = isolated(lambda: self._check(module, inputs), self.timeout)
        if not isinstance(outcome, Died):
            return outcome
        notes, cause = outcome
        if "stage" not in notes:
            raise Error(f"the interpreter cannot run the module: {cause}")
        failure = Failure(notes["stage"], cause, TIMED_OUT if cause.startswith(TIMED_OUT) else cause)
        reference = Reference(notes["module"], notes["inputs"], self.carry or {})
        return Outcome(Report(failure.stage, cause, "", {}, [], {}), failure, reference, ())

    def _check(self, module: Module, inputs: Mapping[str, Any] | None) -> Outcome:
        sources = references(module, inputs, self.carry, self.seed)
        last = first = PipelineCheck(self, sources)
        if not (failure := last.first_failure()) and inputs is None:
            last, failure = self._with_zeros_filled(first) or (first, None)
        failure = failure or first.inaccuracy
        unchecked, is_vacuous = unchecked_outputs(sources)
        notes = [f"the pass {name!r} changed nothing, so nothing of it was checked" for name in first.idle]
        origin = first_not_finite(sources[0]) if self.explains and (is_vacuous or inputs is not None) else ""
        if origin and (failure or not is_vacuous):
            notes.append(f"the interpreter too gives values that are not finite; the first is {origin}")
        if is_vacuous and not failure:
            failure = Failure(SOURCE, unchecked, "vacuous", origin)
        elif unchecked:
            notes.append(unchecked)
        growth = drift(sources[0], first.latest, self.options) if self.explains else {}
        stage, problem, value = (failure.stage, failure.problem, failure.value) if failure else (None, "", "")
        report = Report(stage, problem, value, last.errors, last.stages, growth, notes)
        return Outcome(report, failure, last.sources[last.failing_index], first.idle)

    def _with_zeros_filled(self, first: PipelineCheck) -> tuple[PipelineCheck, Failure] | None:
        """Checks again with random values in the constants that are all zeros or all ones, such as untrained biases."""
        module = first.sources[0].module
        if (filled := with_zeros_filled(module, self.seed)) is module:
            return None
        distribution = Distribution("random, as are the module's constant tensors of zeros or ones")
        if sources := random_references(filled, [distribution], self.carry, self.seed):
            with contextlib.suppress(Error):  # a pass may need those zeros, and refuse
                if failure := (check := PipelineCheck(self, sources)).first_failure(first.results):
                    return check, failure
        return None
