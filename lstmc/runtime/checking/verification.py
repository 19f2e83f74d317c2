"""Checking each pass, and then the native code, against the interpreter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lstmc.backend.interpreter import interpret
from lstmc.errors import Error, IRError
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.passes import mixed_precision
from lstmc.passes.cleanup.dce import prune
from lstmc.passes.pipeline import default_pipeline
from lstmc.passes.registry import PassList
from lstmc.passes.runner import PassError, run, stages
from lstmc.runtime.checking.comparison import Difference, Tolerance, absolute_errors, compare, dtypes_in, first_problem
from lstmc.runtime.checking.divergence import drift_over_steps, first_divergent_value
from lstmc.runtime.checking.random_inputs import random_inputs
from lstmc.runtime.compilation import compile
from lstmc.runtime.loading import load
from lstmc.runtime.model import Model
from lstmc.runtime.options import Options
from lstmc.runtime.recordings import play

NATIVE = "native"


@dataclass(frozen=True)
class Report:
    """What `verify` found. Every error is measured against the interpreter on the module as it was given.

    stage: the first pass that diverged, or "native"; None if none did.
    problem: how it diverged.
    value: the value at which the divergence starts, as `lstmc dump` names it after that pass.
    errors: by output, the `max` and `mean` absolute error at the last stage that ran.
    stages: each stage that gave outputs, in order, with its largest error.
    drift: with a precision, the largest error at each step of each loop; with `carry`, at each call, by output.
    """

    stage: str | None
    problem: str
    value: str
    errors: dict[str, Difference]
    stages: list[tuple[str, float]] = field(repr=False)
    drift: dict[str, list[float]] = field(repr=False)

    @property
    def ok(self) -> bool:
        return self.stage is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            largest = max((error.max for error in self.errors.values()), default=0)
            return f"every stage agrees with the interpreter; the native code's largest error is {largest:.3g}"
        where = "the native code" if self.stage == NATIVE else f"the pass {self.stage!r}"
        return f"{where} diverges: {self.problem}" + (f"\nfirst divergent value: {self.value}" if self.value else "")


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
) -> Report:
    """Interpret the module after each pass, then run its native code, and stop at the first that diverges.

    `passes` run before the compiler's own. Without `inputs`, seeded random ones are used. With `carry`, the
    inputs are a recording for `Stream.run_many`. The tolerances default to those of the coarsest float type
    met so far: 1e-9 for float64, 1e-4 for float32, 0.01 for float16 and 0.05 for bfloat16.
    """
    options = Options.checked(precision=precision, accumulate=accumulate, threads=threads, backend="llvm")
    module = load(module)
    inputs = random_inputs(module, carry=carry) if inputs is None else inputs
    checker = _Checker(module, inputs, carry, rtol, atol)
    stage, problem, value = None, "", ""
    try:
        source = checker.check_passes(passes or ())
        checker.check_passes(default_pipeline(options.precision, options.accumulate))
        checker.check_native(Model(source, options))
    except _Divergence as divergence:
        stage, problem, value = divergence.args
    except PassError as error:
        if isinstance(error.__cause__, Error) and not isinstance(error.__cause__, IRError):
            raise  # the pass refused the module on purpose
        stage, problem = error.name, f"it fails with {type(error.__cause__).__name__}: {error.__cause__}"
    drift = checker.drift_over_calls() if carry else _drift(module, inputs, options)
    return Report(stage, problem, value, checker.errors, checker.stages, drift)


class _Divergence(Exception):
    """Its arguments are the stage, the problem and the first divergent value."""


class _Checker:
    """Holds the last module that agreed with the first, and the latest errors."""

    def __init__(
        self,
        module: Module,
        inputs: Mapping[str, Any],
        carry: Mapping[str, str] | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._module, self._inputs, self._carry = module, inputs, carry
        self._dtypes, self._given = dtypes_in(module), (rtol, atol)
        self._expected = self._found = self._outputs(module)
        self.errors = compare(self._found, self._expected, self._tolerance())
        self.stages: list[tuple[str, float]] = []

    def check_passes(self, passes: PassList) -> Module:
        for name, after, _ in stages(self._module, passes, verify=True):
            self._dtypes |= dtypes_in(after)
            if failure := self._check(name, after):
                output, problem = failure
                value, rtol = "", self._tolerance().rtol / 10
                if output in after.outputs and not self._carry:
                    value = first_divergent_value(self._module, after, self._inputs, output, rtol)
                raise _Divergence(name, problem, value)
            self._module = after
        return self._module

    def check_native(self, model: Model) -> None:
        if failure := self._check(NATIVE, model):
            raise _Divergence(NATIVE, failure[1], "")

    def drift_over_calls(self) -> dict[str, list[float]]:
        states = set((self._carry or {}).values())
        return {
            name: [float(call.max(initial=0)) for call in absolute_errors(self._found[name], expected)]
            for name, expected in self._expected.items()
            if name not in states and name in self._found and self._found[name].shape == expected.shape
        }

    def _check(self, name: str, subject: Module | Model) -> tuple[str, str] | None:
        if subject != self._module:  # an equal module gives equal outputs
            try:
                self._found = self._outputs(subject)
            except Error as error:
                raise _Divergence(name, f"it refuses inputs that the original takes: {error}", "") from None
            self.errors = compare(self._found, self._expected, self._tolerance())
        self.stages.append((name, max((error.max for error in self.errors.values()), default=0.0)))
        return first_problem(self.errors)

    def _outputs(self, subject: Module | Model) -> dict[str, Array]:
        if not self._carry:
            return interpret(subject, self._inputs) if isinstance(subject, Module) else subject.run(self._inputs)
        model = compile(subject, backend="interpreter") if isinstance(subject, Module) else subject
        outputs, state = play(model, self._inputs, self._carry)
        return outputs | {self._carry[name]: array for name, array in state.items()}

    def _tolerance(self) -> Tolerance:
        return Tolerance.of(self._dtypes, *self._given)


def _drift(module: Module, inputs: Mapping[str, Any], options: Options) -> dict[str, list[float]]:
    if options.precision is None:
        return {}
    # A cell that an exporter wrote out step by step has no steps to speak of until it is a loop again.
    looped = module if module.main.depth else run(module, "reroll")
    # The conversion drops dead loops and results, and the two runs must line up.
    exact = prune(looped, keep_call_results=True)
    return drift_over_steps(exact, mixed_precision(exact, options.precision, accumulate=options.accumulate), inputs)
