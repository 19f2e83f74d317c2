"""Assertions for people's own pass tests."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from lstmc.errors import Error
from lstmc.ir import Module
from lstmc.ir.building.verifier import verify_module
from lstmc.runtime.checking.comparison import first_problem
from lstmc.runtime.checking.reference import Standard, blind_spot, references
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

    Without `inputs`, seeded random ones are used, of several scales and sizes. The tolerances are those of
    `lstmc.verify`. It fails if nothing finite was compared, and warns of one such output, or if the modules are equal.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    for module in (before, after):
        if not isinstance(module, Module):
            raise Error(f"assert_equivalent compares two Modules, but was given {type(module).__name__}")
    standard = Standard.of(before, rtol, atol).after(before, after)
    checked = references(before, inputs)
    if after.output_names != before.output_names:
        raise AssertionError(f"the outputs were {list(before.outputs)}, and are now {list(after.outputs)}")
    for reference in checked:
        try:
            if not reference.draw:
                verify_module(after)
            found = reference.outputs_of(after)
        except Error as error:
            problem = f"the second module fails where the first does not: {error}"
            raise AssertionError(reference.explained(problem)) from None
        if failure := first_problem(reference.differences(found, standard)):
            output, problem = failure
            value = reference.divergent_value(before, after, output, standard)
            raise AssertionError(reference.explained(problem) + (f"\nfirst divergent value: {value}" if value else ""))
    blind, is_void = blind_spot(checked)
    if is_void:
        raise AssertionError(blind)
    for note in filter(None, [blind, "the modules are equal, so the pass changed nothing" * (after == before)]):
        warnings.warn(note, stacklevel=3)
