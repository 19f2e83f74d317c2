"""Checks each pass against the module before it, and then the native code against the optimised module."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lstmc.compiler.compilation import compile_module
from lstmc.compiler.loading import load
from lstmc.compiler.options import Options
from lstmc.compiler.pipeline import selection, with_passes
from lstmc.errors import Error, IRError
from lstmc.ir import Module
from lstmc.ir.types import as_dtype, is_float
from lstmc.passes.cleanup.dce import prune
from lstmc.passes.pipeline import conversion
from lstmc.passes.placement import split
from lstmc.passes.products.weights import with_plain_weights
from lstmc.passes.registry import NamedPass, PassList, resolve
from lstmc.passes.runner import PassError, place_of, run, stages
from lstmc.runtime.model import Model
from lstmc.support.arguments import explained
from lstmc.workbench.verify.comparison import Difference, Tolerance, absolute_errors, compare
from lstmc.workbench.verify.divergence import drift_over_steps
from lstmc.workbench.verify.equivalence import Mismatch, Rewrite, first_mismatch
from lstmc.workbench.verify.isolation import TIMED_OUT, Died, isolated, note, time_limit
from lstmc.workbench.verify.native_divergence import first_native_divergence
from lstmc.workbench.verify.not_finite import first_not_finite
from lstmc.workbench.verify.random_inputs import Distribution, with_zeros_filled
from lstmc.workbench.verify.reference import Reference, random_references, references, unchecked_outputs

SOURCE, NATIVE = "source", "native"


@dataclass(frozen=True)
class Report:
    """What `verify` found. `errors` and `stages` are measured against the interpreter on the module as it was given.

    stage: the first pass that diverged, or "native"; "source" if nothing finite could be compared; else None.
    problem: how it diverged.
    value: the value at which the divergence starts, as `lstmc dump` names it after that pass. For "source", and
        where flushing denormals is the cause, it is the first value of the source that is not finite.
    errors: by output, the `max` and `mean` absolute error at the last stage that ran.
    stages: each stage that gave outputs, in order, with its largest error.
    drift: with a precision, the largest error at each step of each loop; with `carry`, at each call, by output.
    notes: what went unchecked: a pass that changed nothing, or an output that was never finite.
    """

    stage: str | None
    problem: str
    value: str
    errors: dict[str, Difference]
    stages: list[tuple[str, float]] = field(repr=False)
    drift: dict[str, list[float]] = field(repr=False)
    notes: Sequence[str] = ()  # on the class, where a report from an older pickle finds it

    @property
    def ok(self) -> bool:
        return self.stage is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([self._verdict(), *(f"note: {note}" for note in self.notes)])

    def _verdict(self) -> str:
        if self.stage == SOURCE:
            return self.problem + (f"\nfirst value that is not finite: {self.value}" if self.value else "")
        if self.ok:
            largest = max((error.max for error in self.errors.values()), default=0)
            return f"every stage agrees with the interpreter; the native code's largest error is {largest:.3g}"
        where = "the native code" if self.stage == NATIVE else f"the pass {self.stage!r}"
        return f"{where} diverges: {self.problem}" + (f"\nfirst divergent value: {self.value}" if self.value else "")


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


class Failure(NamedTuple):
    """How one stage fails. Two failures with the same `stage`, `kind` and `op` are taken to show the same fault."""

    stage: str
    problem: str
    kind: str
    value: str = ""
    op: str = ""  # that of the first divergent value, where it is known


class Outcome(NamedTuple):
    """`reference` holds the module and the inputs that failed, and `idle` the passes that changed nothing."""

    report: Report
    failure: Failure | None
    reference: Reference
    idle: Sequence[str]


@dataclass(frozen=True)
class Checker:
    """The settings of `verify`.

    until: the last stage to check, or None for the last of `passes`.
    explains: whether to look into native code, and to measure drift, for a reader of the report.
    checks_accuracy: whether a right pass fails if it loses too much precision on the first inputs.
    timeout: the seconds that one pass, or making or running native code, may take. With it, the check runs in a child
        process, so that a hang or a crash is a finding.
    """

    passes: PassList
    options: Options
    rtol: float | None = None
    atol: float | None = None
    carry: Mapping[str, str] | None = None
    seed: int = 0
    until: str | None = NATIVE
    explains: bool = True
    checks_accuracy: bool = True
    timeout: float | None = None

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
        last = first = _PipelineCheck(self, sources)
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
        drift = _drift(sources[0], first.latest, self.options) if self.explains else {}
        stage, problem, value = (failure.stage, failure.problem, failure.value) if failure else (None, "", "")
        report = Report(stage, problem, value, last.errors, last.stages, drift, notes)
        return Outcome(report, failure, last.sources[last.failing_index], first.idle)

    def _with_zeros_filled(self, first: _PipelineCheck) -> tuple[_PipelineCheck, Failure] | None:
        """Checks again with random values in the constants that are all zeros or all ones, such as untrained biases."""
        module = first.sources[0].module
        if (filled := with_zeros_filled(module, self.seed)) is module:
            return None
        distribution = Distribution("random, as are the module's constant tensors of zeros or ones")
        if sources := random_references(filled, [distribution], self.carry, self.seed):
            with contextlib.suppress(Error):  # a pass may need those zeros, and refuse
                if failure := (check := _PipelineCheck(self, sources)).first_failure(first.results):
                    return check, failure
        return None


class _Stage(NamedTuple):
    number: int
    name: str
    rewrite: Rewrite
    native: Model | None


class _PipelineCheck:
    """Takes one module through the stages, and records their errors.

    Every stage runs on the first inputs. To save time, the other inputs run only at checkpoints: after the user's
    passes, after the conversion, and on the native code. Where they differ, the stages between are run on them too.
    """

    def __init__(self, checker: Checker, sources: Sequence[Reference]) -> None:
        self._checker, self.sources = checker, sources
        self._leading, placed = split(checker.passes)
        self._options = with_passes(checker.options, placed)
        self.latest, self._checkpoints = sources[0], list(sources)
        self._since_checkpoint: list[_Stage] = []
        self.errors = compare(self.latest.outputs, self.latest.outputs, Tolerance(0, 0))
        self.stages: list[tuple[str, float]] = []
        self.results: list[Module] = []  # of the user's leading passes
        self.idle: list[str] = []
        self.failing_index = 0
        self.inaccuracy: Failure | None = None  # it is reported only if no stage is wrong, so that it hides none

    def first_failure(self, earlier_results: Sequence[Module] = ()) -> Failure | None:
        try:
            return next(filter(None, self._failures(earlier_results)), None)
        except PassError as error:
            if isinstance(error.__cause__, Error) and not isinstance(error.__cause__, IRError):
                raise  # the pass refused the module on purpose
            return _crash(error.name, error.__cause__ or error)

    def _failures(self, earlier_results: Sequence[Module]) -> Iterator[Failure | None]:
        options, until, leading = self._options, self._checker.until, resolve(self._leading)
        pipeline = selection(options).steps()
        is_users = [True] * len(leading) + [isinstance(step, NamedPass) for step in pipeline]
        passes = [*leading, *resolve(pipeline)]
        if until != NATIVE:
            is_end = is_users if until is None else [step.name == until for step in passes]
            del passes[max((index + 1 for index, ends in enumerate(is_end) if ends), default=0) :]
        source, converting = self.latest.module, conversion(options.precision, options.accumulate)[-1:]
        note(module=source, inputs=self.latest.inputs)
        results = stages(source, passes, verify=True)
        for index, step in enumerate(passes):
            note(stage=step.name)
            with time_limit():
                name, after, *_ = next(results)
            if index < len(leading):
                if any(after is earlier for earlier in earlier_results):
                    return  # the pass returns a module that was made beforehand, whatever it is given
                self.results.append(source := after)
            rewrite = self._rewrite(after, passes[index].rtol, passes[index].atol)
            is_checkpoint = is_users[index] or name in converting
            if is_checkpoint and rewrite.is_idle(name):
                self.idle.append(name)
            if after == rewrite.before:
                self._record(name)
            else:
                yield self._check(_Stage(len(self.stages), name, rewrite, None), is_checkpoint)
        if until == NATIVE:
            yield self._check_native(source)

    def _rewrite(self, after: Module, rtol: float | None = None, atol: float | None = None) -> Rewrite:
        given = self._checker
        rtol, atol = rtol if given.rtol is None else given.rtol, atol if given.atol is None else given.atol
        return Rewrite(self.latest.module, after, rtol, atol)

    def _check_native(self, source: Module) -> Failure | None:
        note(stage=NATIVE)
        try:
            with time_limit():
                model = compile_module(source, self._options)
        except (Error, MemoryError):
            raise
        except Exception as error:
            return _crash(NATIVE, error)
        return self._check(_Stage(len(self.stages), NATIVE, self._rewrite(self.latest.module), model), True)

    def _check(self, stage: _Stage, is_checkpoint: bool) -> Failure | None:
        before, found = self.latest, self._compare(stage, self.latest, 0)
        if isinstance(found, Failure):
            return found
        self.latest = found
        self._measure(stage, found, 0)
        if self._checker.checks_accuracy and not self.inaccuracy:
            self._check_accuracy(stage, before)
        self._since_checkpoint.append(stage)
        return self._check_other_inputs() if is_checkpoint else None

    def _check_other_inputs(self) -> Failure | None:
        pending, self._since_checkpoint = self._since_checkpoint, []
        last, tolerances = pending[-1], [stage.rewrite.strict_tolerance for stage in pending]
        strictest = Tolerance(min(x.rtol for x in tolerances), min(x.atol for x in tolerances))
        for index, reference in enumerate(self._checkpoints[1:], 1):
            with contextlib.suppress(Error):  # the search below names the stage that raises
                if len(pending) > 1:
                    self._checkpoints[index] = found = reference.rerun(last.rewrite.after, last.native)
                    if not first_mismatch(reference, found, strictest):
                        continue
            for stage in pending:
                if isinstance(result := self._compare(stage, reference, index), Failure):
                    return result
                self._checkpoints[index] = reference = result
        return None

    def _check_accuracy(self, stage: _Stage, before: Reference) -> None:
        source, rtol, atol = self.sources[0], self._checker.rtol, self._checker.atol
        if rtol is None and atol is None:
            mismatch = stage.rewrite.inaccuracy(before, self.latest)
        else:
            tolerance = Rewrite(source.module, self.latest.module, rtol, atol).tolerance
            mismatch = first_mismatch(source, self.latest, tolerance)
        if mismatch:
            failure = self._explained(stage, before, mismatch)
            problem = f"{failure.problem}\nrounding can explain this, but it is more than the tolerance allows"
            self.inaccuracy = failure._replace(problem=problem, kind="inaccurate", op="")

    def _compare(self, stage: _Stage, before: Reference, index: int) -> Reference | Failure:
        """Runs a stage on the inputs of `before`, which are those of `sources[index]`, and returns the run if right."""
        try:
            found = before.rerun(stage.rewrite.after, stage.native)
        except Error as error:
            problem = before.describe(f"it refuses inputs that the original takes: {error}")
            failure = Failure(stage.name, problem, type(error).__name__)
            del self.stages[stage.number :]
        else:
            if not (mismatch := stage.rewrite.mismatch(before, found)):
                return found
            failure = self._explained(stage, before, mismatch)
            self._measure(stage, found, index)
            if mismatch.output in self.errors:
                self.errors[mismatch.output] = replace(self.errors[mismatch.output], problem=mismatch.problem)
        self.failing_index = index
        return failure

    def _explained(self, stage: _Stage, before: Reference, mismatch: Mismatch) -> Failure:
        """Describes a mismatch, with its first divergent value."""
        failure, rewrite = Failure(stage.name, before.describe(str(mismatch)), mismatch.kind), stage.rewrite
        if stage.native:
            return self._explained_native(failure, stage.native, before, rewrite) if self._checker.explains else failure
        value, op = rewrite.first_divergent_value(before, mismatch)
        return failure._replace(value=value, op=op)

    def _explained_native(self, failure: Failure, native: Model, before: Reference, rewrite: Rewrite) -> Failure:
        """Flushing denormals is the cause if the native code agrees without it."""
        options, tolerance = self._options, rewrite.strict_tolerance
        with contextlib.suppress(Error):
            careful = compile_module(native.module, replace(options, keep_denormals=True))
            if not options.keep_denormals and not first_mismatch(
                before, before.rerun(before.module, careful), tolerance
            ):
                cause = (
                    "the cause is that native code flushes denormals to zero; pass keep_denormals=True or "
                    "--keep-denormals, or keep the values out of that range"
                )
                origin = first_not_finite(before.rerun(native.module), flushing=True)
                return failure._replace(problem=f"{failure.problem}\n{cause}", value=origin)
        return failure._replace(value=first_native_divergence(before.module, before, tolerance, options))

    def _measure(self, stage: _Stage, found: Reference, index: int) -> None:
        """Records the stage as the last one, with its errors against the source."""
        differences = compare(found.outputs, self.sources[index].outputs, Tolerance(0, 0))
        self.errors = {name: replace(x, problem="") for name, x in differences.items()}
        del self.stages[stage.number :]
        self._record(stage.name)

    def _record(self, name: str) -> None:
        self.stages.append((name, max((error.max for error in self.errors.values()), default=0.0)))


def _crash(stage: str, error: BaseException) -> Failure:
    name, place = type(error).__name__, place_of(error)
    raised_at = traceback.format_tb(error.__traceback__)[-1:]
    return Failure(stage, f"it fails with {name}: {error}{place}", f"{name}{place}{raised_at}")


def _drift(source: Reference, last: Reference, options: Options) -> dict[str, list[float]]:
    """Measures the largest error of each call of a recording, or else of each step of a converted module's loops."""
    if source.carry:
        return {
            name: [float(call.max(initial=0)) for call in absolute_errors(last.outputs[name], expected)]
            for name, expected in source.outputs.items()
            if name not in source.carry.values() and name in last.outputs and last.outputs[name].shape == expected.shape
        }
    if options.precision is None:
        return {}
    # A cell that an exporter wrote out step by step has no steps to speak of until it is a loop again.
    looped = source.module if source.module.main.depth else run(source.module, "reroll")
    # The two runs must have the same loops, so the exact one is tidied first as the conversion would tidy it.
    is_quantizing = not is_float(as_dtype(options.precision))
    exact = with_plain_weights(looped) if is_quantizing else prune(looped, keep_call_results=True)
    converted = run(looped if is_quantizing else exact, conversion(options.precision, options.accumulate)[-1])
    return drift_over_steps(exact, converted, source.inputs)
