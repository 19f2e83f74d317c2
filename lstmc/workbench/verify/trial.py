"""Runs a model once, times it, and compares it with the interpreter on the model as it was loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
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


def run_trial(
    original: Module,
    compile_for: Callable[[str], Model],
    options: Options,
    inputs: Mapping[str, Array],
    carry: Mapping[str, str],
    *,
    compare_with_interpreter: bool,
    along: str | None = None,
) -> Trial:
    """The differences include what passes and a precision have changed in `original`, if they keep its interface.

    With `along`, the model takes whole sequences, and the inputs are a recording for its stream.
    """
    model, compile_seconds = timed(lambda: compile_for(options.backend))
    outputs, seconds = _run(model, inputs, carry, along)
    converted = run(model.module, conversion(options.precision, options.accumulate))
    if not compare_with_interpreter or (options.backend == "interpreter" and converted == original):
        return Trial(outputs, compile_seconds, seconds, None, {})
    if original.inputs.keys() != model.inputs.keys() or original.output_names != tuple(model.outputs):
        original = model.module
    expected, interpreter_seconds = _run(compile(original, backend="interpreter"), inputs, carry, along)
    rewrite = Rewrite(original, converted)
    differences = compare(outputs, expected, rewrite.tolerance)
    if rewrite.quantized_to:
        # Integers have no fixed tolerance, so a problem is where the model differs from its own interpreter.
        own = compare(outputs, _run(compile_for("interpreter"), inputs, carry, along)[0], rewrite.tolerance)
        differences = {name: replace(x, problem=own[name].problem) for name, x in differences.items()}
    return Trial(outputs, compile_seconds, seconds, interpreter_seconds, differences)


def _run(
    model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str], along: str | None
) -> tuple[dict[str, Array], float]:
    """A short run is repeated for its time, since the first is mostly cache misses."""

    def call() -> dict[str, Array]:
        if along:
            return play_to_end(model, inputs, carry, along)
        return play(model, inputs, carry)[0] if carry else model.run(inputs)

    outputs, seconds = timed(call)
    return outputs, best_seconds(call, _SHORT_SECONDS) if seconds < _SHORT_SECONDS else seconds
