"""One run of a model, timed, with the interpreter's run beside it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lstmc.ir.types import Array
from lstmc.runtime.checking.comparison import Difference, Tolerance, compare, dtypes_in
from lstmc.runtime.measuring.timing import best_seconds, timed
from lstmc.runtime.model import Model
from lstmc.runtime.recordings import play

_SHORT_SECONDS = 0.02


@dataclass(frozen=True)
class Trial:
    outputs: dict[str, Array]
    compile_seconds: float
    seconds: float
    interpreter_seconds: float | None
    differences: dict[str, Difference]


def run_trial(
    compile_for: Callable[[str], Model],
    backend: str,
    inputs: Mapping[str, Array],
    carry: Mapping[str, str],
    *,
    compare_with_interpreter: bool,
) -> Trial:
    model, compile_seconds = timed(lambda: compile_for(backend))
    outputs, seconds = _run(model, inputs, carry)
    if backend == "interpreter" or not compare_with_interpreter:
        return Trial(outputs, compile_seconds, seconds, None, {})
    expected, interpreter_seconds = _run(compile_for("interpreter"), inputs, carry)
    differences = compare(outputs, expected, Tolerance.of(dtypes_in(model.optimized)))
    return Trial(outputs, compile_seconds, seconds, interpreter_seconds, differences)


def _run(model: Model, inputs: Mapping[str, Array], carry: Mapping[str, str]) -> tuple[dict[str, Array], float]:
    """A short run is repeated for its time, since the first is mostly cache misses."""

    def call() -> dict[str, Array]:
        return play(model, inputs, carry)[0] if carry else model.run(inputs)

    outputs, seconds = timed(call)
    return outputs, best_seconds(call, _SHORT_SECONDS) if seconds < _SHORT_SECONDS else seconds
