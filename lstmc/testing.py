"""Assertions for people's own pass tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lstmc.backend.interpreter import interpret
from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.building.verifier import verify_module
from lstmc.runtime.checking.comparison import Tolerance, compare, dtypes_in, first_problem
from lstmc.runtime.checking.divergence import first_divergent_value
from lstmc.runtime.checking.random_inputs import random_inputs
from lstmc.support.arguments import explained

__all__ = ["assert_equivalent"]


@explained
def assert_equivalent(
    before: Module,
    after: Module,
    inputs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` unless `after` is well formed and the interpreter gives it the outputs of `before`.

    Without `inputs`, seeded random ones are used. The tolerances default as they do in `lstmc.verify`.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    for module in (before, after):
        if not isinstance(module, Module):
            raise Error(f"assert_equivalent compares two Modules, but was given {type(module).__name__}")
    tolerance = Tolerance.of(dtypes_in(before) | dtypes_in(after), rtol, atol)
    inputs = random_inputs(before) if inputs is None else inputs
    expected = interpret(before, inputs)
    if after.output_names != before.output_names:
        raise AssertionError(f"the outputs were {list(before.outputs)}, and are now {list(after.outputs)}")
    try:
        verify_module(after)
        found = interpret(after, inputs)
    except Error as error:
        raise AssertionError(f"the second module fails where the first does not: {error}") from None
    if failure := first_problem(compare(found, expected, tolerance)):
        output, problem = failure
        value = first_divergent_value(before, after, inputs, output, tolerance.rtol / 10)
        raise AssertionError(problem + (f"\nfirst divergent value: {value}" if value else ""))
