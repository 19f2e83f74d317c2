"""What the page learns by running the model: the rounding error of each stage, and the time of each kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lstmc.backend.interpreter import interpret
from lstmc.compiler.compilation import compile, compile_module
from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.types import Array
from lstmc.workbench.bench.benchmarking import KernelSpeed, Speed, fixed_seconds, kernel_speeds, model_speed, with_state
from lstmc.workbench.verify.comparison import Tolerance, compare

_SECONDS = 0.2  # for each of the timings


class Rounding(NamedTuple):
    """The largest absolute difference of a stage's outputs from those of the stage before it, and from the source's."""

    added: float
    total: float


@dataclass
class Measurements:
    """`errors` follows the modules, and then the native code. `problem` says why some are missing."""

    errors: list[Rounding] = field(default_factory=list)
    speed: Speed | None = None
    fixed_seconds: float = 0.0
    kernels: Sequence[KernelSpeed] = ()
    problem: str = ""


def measure(
    modules: Sequence[Module], options: Options | None, inputs: Mapping[str, Array], carry: Mapping[str, str]
) -> Measurements:
    """Runs each of `modules` in the interpreter, and with `options` the last as native code, as far as they run."""
    found = Measurements()
    try:
        if carry:
            inputs = with_state(compile(modules[0], backend="interpreter"), inputs, carry)
        source = latest = interpret(modules[0], inputs)
        for earlier, module in zip([modules[0], *modules], modules, strict=False):
            outputs = latest if module is earlier else interpret(module, inputs)
            found.errors.append(Rounding(_largest_error(outputs, latest), _largest_error(outputs, source)))
            latest = outputs
        if options:
            model = compile_module(modules[-1], options)
            outputs = model.run(inputs)
            found.errors.append(Rounding(_largest_error(outputs, latest), _largest_error(outputs, source)))
            found.speed = model_speed(model, inputs, carry, _SECONDS)
            found.kernels = kernel_speeds(model, inputs, _SECONDS)
            found.fixed_seconds = fixed_seconds(model, inputs, carry, _SECONDS)
    except Error as error:  # the page is most wanted when something is wrong
        found.problem = f"Not all was measured: {error}"
    return found


def _largest_error(found: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    return max((x.max for x in compare(found, expected, Tolerance(0, 0)).values()), default=0.0)
