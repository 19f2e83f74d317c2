"""Runs a model once, times it, and compares it with the interpreter on the model as it was loaded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lstmc.compiler.compilation import compile
from lstmc.compiler.options import Options
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.passes.pipeline import conversion
from lstmc.passes.runner import run
from lstmc.runtime.model import Model
from lstmc.workbench.bench.timing import best_seconds, timed
from lstmc.workbench.recordings import play, play_to_end
from lstmc.workbench.source import Source
from lstmc.workbench.verify.comparison import Difference, compare
from lstmc.workbench.verify.equivalence import Rewrite

_SHORT_SECONDS = 0.02


@dataclass(frozen=True)
class Trial:
    outputs: dict[str, Array]
    compile_seconds: float
    seconds: float
    interpreter_seconds: float | None
    differences: dict[str, Difference]


def converts_nothing(module: Module, options: Options) -> bool:
    """Whether a precision is asked for that finds nothing to convert in the module."""
    if not (passes := conversion(options.precision, options.accumulate)):
        return False
    prepared = run(module, passes[:-1])
    return Rewrite(prepared, run(prepared, passes[-1])).is_idle(passes[-1])


def run_trial(source: Source, inputs: Mapping[str, Array], backend: str, *, compare_with_interpreter: bool) -> Trial:
    """The differences include what passes and a precision have changed, if they keep the model's interface."""
    is_one_block, recording, block = source.is_one_block(inputs), source.as_recording(inputs), source.block
    # Where calls may give unequal lengths, the outputs are those of the whole sequence.
    along = source.along if block and block.pacing.end and (is_one_block or not block.whole_strides) else None
    source = source.whole if along else source

    def call(model: Model) -> dict[str, Array]:
        if along:
            return play_to_end(model, recording, source.carry, along)
        outputs = play(model, recording, source.carry)[0] if source.carry else model.run(recording)
        return {name: x[0, ...] for name, x in outputs.items()} if is_one_block else outputs

    def timed_call(model: Model) -> tuple[dict[str, Array], float]:
        """A short run is repeated for its time, since the first is mostly cache misses."""
        outputs, seconds = timed(lambda: call(model))
        return outputs, best_seconds(lambda: call(model), _SHORT_SECONDS) if seconds < _SHORT_SECONDS else seconds

    original = source.loaded
    model, compile_seconds = timed(lambda: source.compile(backend))
    outputs, seconds = timed_call(model)
    converted = run(model.module, conversion(source.options.precision, source.options.accumulate))
    if not compare_with_interpreter or (backend == "interpreter" and converted == original):
        return Trial(outputs, compile_seconds, seconds, None, {})
    if original.inputs.keys() != model.inputs.keys() or original.output_names != tuple(model.outputs):
        original = model.module
    expected, interpreter_seconds = timed_call(compile(original, backend="interpreter"))
    rewrite = Rewrite(original, converted)
    differences = compare(outputs, expected, rewrite.tolerance)
    if rewrite.quantized_to:
        # Integers have no fixed tolerance, so a problem is where the model differs from its own interpreter.
        own = compare(outputs, call(source.compile("interpreter")), rewrite.tolerance)
        differences = {name: replace(x, problem=own[name].problem) for name, x in differences.items()}
    return Trial(outputs, compile_seconds, seconds, interpreter_seconds, differences)
