"""What the page learns by running the model: the rounding error of each stage, and the time of each kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lstmc.backend.interpreter import interpret
from lstmc.compiler.compilation import compile, compile_module
from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.workbench.bench.benchmarking import call_seconds, fixed_seconds, kernel_speeds, with_state
from lstmc.workbench.verify.comparison import compare, largest_error

_SECONDS = 0.2  # for each of the timings


def measure(
    modules: Sequence[Module], options: Options | None, inputs: Mapping[str, Array], carry: Mapping[str, str]
) -> dict[str, Any]:
    """Runs each of `modules` in the interpreter, and with `options` the last as native code, as far as they run.

    Each run's `errors` are its largest differences from the run before it and from the first.
    """
    found: dict[str, Any] = {"errors": [], "seconds": None, "fixedSeconds": 0.0, "kernels": [], "problem": ""}
    try:
        if carry:
            inputs = with_state(compile(modules[0], backend="interpreter"), inputs, carry)
        source = latest = interpret(modules[0], inputs)
        for earlier, module in zip([modules[0], *modules], modules, strict=False):
            outputs = latest if module is earlier else interpret(module, inputs)
            found["errors"].append(_errors(outputs, latest, source))
            latest = outputs
        if options:
            model = compile_module(modules[-1], options)
            found["errors"].append(_errors(model.run(inputs), latest, source))
            found["seconds"] = call_seconds(model, inputs, carry, _SECONDS)
            found["kernels"] = kernel_speeds(model, inputs, _SECONDS)
            found["fixedSeconds"] = fixed_seconds(model, inputs, carry, _SECONDS)
    except Error as error:  # the page is most wanted when something is wrong
        found["problem"] = f"Not all was measured: {error}"
    return found


def _errors(found: Mapping[str, Array], *others: Mapping[str, Array]) -> list[str]:
    largest = (largest_error(compare(found, other)) for other in others)
    return [f"{x:.1e}" if x else "0" for x in largest]
