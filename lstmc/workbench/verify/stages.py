"""Checks each pass against the module before it, and then the native code against the optimised module."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lstmc.compiler.compilation import compile_module
from lstmc.compiler.options import Options
from lstmc.compiler.selection import selected_steps, with_passes
from lstmc.errors import Error, IRError
from lstmc.ir import Module
from lstmc.passes.pipeline import conversion
from lstmc.passes.placement import split
from lstmc.passes.registry import NamedPass, PassList, resolve
from lstmc.passes.runner import PassError, place_of, stages
from lstmc.runtime.model import Model
from lstmc.workbench.verify.comparison import Tolerance, compare, largest_error
from lstmc.workbench.verify.equivalence import Mismatch, Rewrite, first_mismatch
from lstmc.workbench.verify.isolation import note, time_limit
from lstmc.workbench.verify.native_divergence import first_native_divergence
from lstmc.workbench.verify.not_finite import first_not_finite
from lstmc.workbench.verify.reference import Reference
from lstmc.workbench.verify.report import NATIVE, Failure


@dataclass(frozen=True)
class Settings:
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


class _Stage(NamedTuple):
    number: int
    name: str
    rewrite: Rewrite
    native: Model | None


class PipelineCheck:
    """Takes one module through the stages, and records their errors.

    Every stage runs on the first inputs. To save time, the other inputs run only at checkpoints: after the user's
    passes, after the conversion, and on the native code. Where they differ, the stages between are run on them too.
    """

    def __init__(self, settings: Settings, sources: Sequence[Reference]) -> None:
        self._settings, self.sources = settings, sources
        self._leading, placed = split(settings.passes)
        self._options = with_passes(settings.options, placed)
        self.latest, self._checkpoints = sources[0], list(sources)
        self._since_checkpoint: list[_Stage] = []
        self.errors = compare(self.latest.outputs, self.latest.outputs)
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
        options, until, leading = self._options, self._settings.until, resolve(self._leading)
        pipeline = selected_steps(options)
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
        given = self._settings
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
        if self._settings.checks_accuracy and not self.inaccuracy:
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
        source, rtol, atol = self.sources[0], self._settings.rtol, self._settings.atol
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
            return (
                self._explained_native(failure, stage.native, before, rewrite) if self._settings.explains else failure
            )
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
        differences = compare(found.outputs, self.sources[index].outputs)
        self.errors = {name: replace(x, problem="") for name, x in differences.items()}
        del self.stages[stage.number :]
        self._record(stage.name)

    def _record(self, name: str) -> None:
        self.stages.append((name, largest_error(self.errors)))


def _crash(stage: str, error: BaseException) -> Failure:
    name, place = type(error).__name__, place_of(error)
    raised_at = traceback.format_tb(error.__traceback__)[-1:]
    return Failure(stage, f"it fails with {name}: {error}{place}", f"{name}{place}{raised_at}")
