"""Checking each pass, and then the native code, against the interpreter."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lstmc.errors import Error, IRError
from lstmc.ir import Module
from lstmc.passes import mixed_precision
from lstmc.passes.cleanup.dce import prune
from lstmc.passes.pipeline import INT8_PRECISION, conversion, default_pipeline
from lstmc.passes.placement import arranged, split
from lstmc.passes.precision.quantize import quantized
from lstmc.passes.precision.weights import rewrite_products, with_plain_weights
from lstmc.passes.registry import NamedPass, PassList, resolve
from lstmc.passes.runner import PassError, place_of, run, stages
from lstmc.runtime.checking.comparison import Difference, absolute_errors, compare, first_problem
from lstmc.runtime.checking.divergence import drift_over_steps
from lstmc.runtime.checking.isolation import NativeCrash
from lstmc.runtime.checking.native_divergence import first_native_divergence
from lstmc.runtime.checking.not_finite import first_not_finite
from lstmc.runtime.checking.random_inputs import Draw, with_zeros_filled
from lstmc.runtime.checking.reference import Reference, Standard, blind_spot, drawn_references, references
from lstmc.runtime.loading import load
from lstmc.runtime.model import Model
from lstmc.runtime.options import Options

SOURCE, NATIVE = "source", "native"
_CRASH = "a crash"


@dataclass(frozen=True)
class Report:
    """What `verify` found. Every error is measured against the interpreter on the module as it was given.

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
) -> Report:
    """Interpret the module after each pass, then run its native code, and stop at the first that diverges.

    `passes` are as for `lstmc.compile`. Without `inputs`, seeded random ones are used, of several scales and sizes,
    and a module with constant tensors of zeros is checked again with other values in them. With `carry`, the
    inputs are a recording for `Stream.run_many`. The tolerances default to those of the coarsest float type
    met so far: 1e-9 for float64, 1e-4 for float32, 0.01 for float16 and 0.05 for bfloat16. They widen where the
    module amplifies rounding, and for int8 to the error that rounding the operands of its products gives.
    """
    options = Options.checked(
        precision=precision, accumulate=accumulate, threads=threads, backend="llvm", keep_denormals=keep_denormals
    )
    return examine(load(module), inputs, passes or (), options, rtol=rtol, atol=atol, carry=carry, seed=0).report


class Examination(NamedTuple):
    """`module` and `inputs` are what was tried last. `kind` tells one way of failing from another."""

    report: Report
    module: Module
    inputs: Mapping[str, Any]
    kind: str
    idle: Sequence[str]


def examine(
    module: Module,
    inputs: Mapping[str, Any] | None,
    passes: PassList,
    options: Options,
    *,
    rtol: float | None,
    atol: float | None,
    seed: int,
    carry: Mapping[str, str] | None = None,
    until: str | None = NATIVE,
    explains: bool = True,
    native: type[Model] = Model,
) -> Examination:
    """`verify`, up to the stage `until`, or for None the last of `passes`. It names a value if it `explains`."""
    standard, (steps, placed) = Standard.of(module, rtol, atol), split(passes)
    options = options.with_passes(placed)
    checked = references(module, inputs, carry, seed)
    checker = first = _Checker(checked, standard, until, explains, native)
    finding = checker.check(steps, options)
    if not finding and inputs is None and (filled := with_zeros_filled(module, seed)) is not module:
        draws = [Draw("random, as are the module's constant tensors of zeros or ones")]
        if others := drawn_references(filled, draws, carry, seed):
            with contextlib.suppress(Error):  # a pass may need those zeros, and refuse
                second = _Checker(others, standard, until, explains, native, first.results)
                if finding := second.check(steps, options):
                    checker = second
    blind, is_void = blind_spot(checked)
    notes = [f"the pass {name!r} changed nothing, so nothing of it was checked" for name in first.idle]
    origin = first_not_finite(checked[0]) if explains and (is_void or inputs is not None) else ""
    if origin and (finding or not is_void):
        notes.append(f"the interpreter too gives values that are not finite; the first is {origin}")
    if is_void and not finding:
        finding = _Finding(SOURCE, blind, origin)
    elif blind:
        notes.append(blind)
    drift: dict[str, list[float]] = {}
    if explains:
        drift = first.drift_over_calls() if carry else _drift(module, checked[0].inputs, options)
    stage, problem, value, kind = finding or (None, "", "", "")
    report = Report(stage, problem, value, checker.errors, checker.stages, drift, notes)
    return Examination(report, *checker.last_tried, kind, first.idle)


class _Finding(NamedTuple):
    stage: str
    problem: str
    value: str = ""
    kind: str = "wrong values"


class _Stage(NamedTuple):
    number: int
    name: str
    before: Module
    after: Module | Model
    standard: Standard


class _Checker:
    """Takes one module through every stage. Each is tried on the first inputs, and the further ones where it counts.

    Those are after the user's passes, after a change of precision, and on the native code. A fault that shows there is
    traced back through the stages between.
    """

    def __init__(
        self,
        references: list[Reference],
        standard: Standard,
        until: str | None,
        explains: bool,
        native: type[Model],
        known: Sequence[Module] = (),
    ) -> None:
        self._until, self._explains, self._native = until, explains, native
        self._source, self._references, self._standard, self._known = references[0], references, standard, known
        self._module, self._found = self._source.module, self._source.expected
        self._latest = self._source  # the inputs that were judged last
        self._pending: list[_Stage] = []
        self.errors = compare(self._found, self._found, standard.tolerance)
        self.stages: list[tuple[str, float]] = []
        self.results: list[Module] = []  # of the user's passes
        self.idle: list[str] = []

    def check(self, steps: PassList, options: Options) -> _Finding | None:
        try:
            return next(filter(None, self._findings(steps, options)), None)
        except PassError as error:
            if isinstance(error.__cause__, Error) and not isinstance(error.__cause__, IRError):
                raise  # the pass refused the module on purpose
            return _crash(error.name, error.__cause__ or error)

    @property
    def last_tried(self) -> tuple[Module, Mapping[str, Any]]:
        return self._source.module, self._latest.inputs

    def drift_over_calls(self) -> dict[str, list[float]]:
        return {
            name: [float(call.max(initial=0)) for call in absolute_errors(self._found[name], expected)]
            for name, expected in self._source.expected.items()
            if name not in self._source.carry.values()
            and name in self._found
            and self._found[name].shape == expected.shape
        }

    def _findings(self, steps: PassList, options: Options) -> Iterator[_Finding | None]:
        leading = resolve(steps)
        pipeline = arranged(default_pipeline(options.precision, options.accumulate), options.passes)
        is_users = [True] * len(leading) + [isinstance(step, NamedPass) for step in pipeline]
        passes = [*leading, *resolve(pipeline)]
        if self._until != NATIVE:
            is_end = is_users if self._until is None else [step.name == self._until for step in passes]
            del passes[max((index + 1 for index, ends in enumerate(is_end) if ends), default=0) :]
        source, converting = self._module, conversion(options.precision, options.accumulate)[-1:]
        for index, (name, after, _) in enumerate(stages(source, passes, verify=True)):
            if index < len(leading):
                if any(after is known for known in self._known):
                    return  # it hands over a module that was made beforehand, whatever it is given
                self.results.append(source := after)
            yield self._check_stage(name, after, is_asked_for=is_users[index] or name in converting)
        if self._until == NATIVE:
            yield self._check_native(source, options)

    def _check_native(self, source: Module, options: Options) -> _Finding | None:
        try:
            model = self._native(source, options)
        except (Error, MemoryError):
            raise
        except Exception as error:
            return _crash(NATIVE, error)
        finding = self._check_stage(NATIVE, model, is_asked_for=True)
        if not finding or finding.stage != NATIVE or finding.kind == _CRASH or not self._explains:
            return finding
        if not options.keep_denormals and (flushing := self._with_flushing(finding, source, options)) is not finding:
            return flushing
        standard = replace(self._standard, int8=False)  # it is held to the optimised module, which is quantised too
        return finding._replace(value=first_native_divergence(self._module, self._latest, standard, options))

    def _with_flushing(self, finding: _Finding, source: Module, options: Options) -> _Finding:
        """Flushing is the cause if the native code agrees without it."""
        reference, careful = self._latest, self._native(source, replace(options, keep_denormals=True))
        if not _agrees(_Stage(0, NATIVE, source, careful, self._standard), reference):
            return finding
        cause = (
            "the cause is that native code flushes denormals to zero; pass keep_denormals=True or --keep-denormals, "
            "or keep the values out of that range"
        )
        return _Finding(NATIVE, f"{finding.problem}\n{cause}", first_not_finite(reference, flushing=True))

    def _check_stage(self, name: str, after: Module | Model, *, is_asked_for: bool) -> _Finding | None:
        before, module = self._module, after if isinstance(after, Module) else self._module
        stage = _Stage(len(self.stages), name, before, after, self._standard.after(before, module))
        # Even where it finds nothing to quantise, `quantize` tidies the module.
        if is_asked_for and (after == before or (name == "quantize" and not stage.standard.int8)):
            self.idle.append(name)
        if after == before:  # an equal module gives equal outputs
            self._record(name)
            return None
        self._module, self._standard = module, stage.standard
        self._pending.append(stage)
        if finding := self._judge(stage, self._references[0]):
            return finding
        if is_asked_for or stage.standard.int8:
            for reference in self._references[1:]:
                if not _agrees(stage, reference):
                    return self._judge(next(x for x in self._pending if not _agrees(x, reference)), reference)
            self._pending.clear()
        if stage.standard.int8:
            # What follows must not hide behind the error of quantising, so it is held to the quantised module.
            self._references = [Reference(module, x.inputs, x.carry, x.draw) for x in self._references]
        return None

    def _judge(self, stage: _Stage, reference: Reference) -> _Finding | None:
        """Makes `stage` the last on record."""
        del self.stages[stage.number :]
        self._latest = reference
        try:
            found = reference.outputs_of(stage.after)
        except NativeCrash as error:
            return _Finding(stage.name, reference.explained(str(error)), kind=_CRASH)
        except Error as error:
            problem = reference.explained(f"it refuses inputs that the original takes: {error}")
            return _Finding(stage.name, problem, kind="a refusal")
        self.errors = reference.differences(found, stage.standard)
        if reference.inputs is self._source.inputs:
            self._found, measured = found, compare(found, self._source.expected, stage.standard.tolerance)
            self.errors = {name: replace(x, problem=self.errors[name].problem) for name, x in measured.items()}
        self._record(stage.name)
        if not (failure := first_problem(self.errors)):
            return None
        output, problem = failure
        value = ""
        if self._explains and isinstance(stage.after, Module) and output in stage.after.outputs:
            value = reference.divergent_value(stage.before, stage.after, output, stage.standard)
        return _Finding(stage.name, reference.explained(problem), value)

    def _record(self, name: str) -> None:
        self.stages.append((name, max((error.max for error in self.errors.values()), default=0.0)))


def _crash(stage: str, error: BaseException) -> _Finding:
    name, place = type(error).__name__, place_of(error)
    return _Finding(stage, f"it fails with {name}: {error}{place}", kind=name + place)


def _agrees(stage: _Stage, reference: Reference) -> bool:
    try:
        return not first_problem(reference.differences(reference.outputs_of(stage.after), stage.standard))
    except Error:
        return False


def _drift(module: Module, inputs: Mapping[str, Any], options: Options) -> dict[str, list[float]]:
    if options.precision is None:
        return {}
    # A cell that an exporter wrote out step by step has no steps to speak of until it is a loop again.
    looped = module if module.main.depth else run(module, "reroll")
    if options.precision == INT8_PRECISION:
        exact = with_plain_weights(looped)
        return drift_over_steps(exact, rewrite_products(exact, quantized), inputs)
    # The conversion drops dead loops and results, and the two runs must line up.
    exact = prune(looped, keep_call_results=True)
    return drift_over_steps(exact, mixed_precision(exact, options.precision, accumulate=options.accumulate), inputs)
