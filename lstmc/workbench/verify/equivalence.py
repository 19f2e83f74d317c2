"""Decides whether a rewritten module still computes what the module before it did."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lstmc.errors import Error
from lstmc.ir import Module, ops
from lstmc.ir.types import DType, computation_dtype, is_float, is_integer
from lstmc.passes.cleanup.dce import prune
from lstmc.passes.subgraphs import written_out
from lstmc.support.concurrency import cached_property
from lstmc.workbench.verify.comparison import ErrorBound, Tolerance, coarsest, compare, dtypes_in
from lstmc.workbench.verify.divergence import first_divergent_value
from lstmc.workbench.verify.reference import Reference
from lstmc.workbench.verify.sensitivity import error_bounds
from lstmc.workbench.verify.widening import bounds_with_new_constants, widened_pair


class Mismatch(NamedTuple):
    """An output that is out of tolerance. `kind` tells one way of failing from another."""

    output: str
    problem: str
    kind: str
    tolerance: Tolerance

    def __str__(self) -> str:
        return f"output {self.output!r} {self.problem}"


@dataclass(frozen=True, eq=False)
class Rewrite:
    """A module before and after a pass. For native code, which rewrites nothing, the two are the same object.

    `rtol` and `atol` are the user's or the pass's own. Where they are None, the types of the modules decide.
    """

    before: Module
    after: Module
    rtol: float | None = None
    atol: float | None = None

    @cached_property
    def dtypes(self) -> set[DType]:
        return set(filter(is_float, dtypes_in(self.before) | dtypes_in(self.after)))

    @cached_property
    def tolerance(self) -> Tolerance:
        """The tolerance of the coarsest type in which a value is stored."""
        return Tolerance.of(self.dtypes, self.rtol, self.atol)

    @cached_property
    def strict_tolerance(self) -> Tolerance:
        """The tolerance of the coarsest type in which ops compute, which is float32 for the narrow types."""
        return Tolerance.of(map(computation_dtype, self.dtypes), self.rtol, self.atol)

    @cached_property
    def quantized_to(self) -> DType | None:
        """The integer type to which the pass rounds the operands of products, if it does."""
        added = _integer_work(self.after) - _integer_work(self.before)
        return next((dtype for op, dtype in added if op is ops.MATMUL and any(x is ops.CAST for x, _ in added)), None)

    def is_idle(self, name: str) -> bool:
        """Whether the pass did nothing. The conversions tidy a module even where they find nothing to convert."""
        if name.partition("=")[0] == "quantize":
            return not self.quantized_to
        is_conversion = name.partition("=")[0] == "mixed-precision"
        return self.after == self.before or (is_conversion and self.after == prune(self.before, keep_call_results=True))

    def mismatch(self, expected: Reference, found: Reference) -> Mismatch | None:
        """Finds a difference that rounding cannot explain, and so shows that the pass is wrong."""
        if not (strict := first_mismatch(expected, found, self.strict_tolerance)):
            return None
        if self.before is self.after:
            return first_mismatch(expected, found, strict.tolerance, error_bounds(expected))
        if first_mismatch(expected, found, self.tolerance):
            bounds = error_bounds(expected, self.dtypes, self.quantized_to)
            if mismatch := first_mismatch(expected, found, self.tolerance, bounds):
                return mismatch
        return self._mismatch_when_widened(expected)

    def inaccuracy(self, expected: Reference, found: Reference) -> Mismatch | None:
        """Finds where a pass, even a right one, loses more than its types should on these inputs."""
        if not first_mismatch(expected, found, self.tolerance):
            return None
        return first_mismatch(expected, found, self.tolerance, error_bounds(expected, (), self.quantized_to))

    def first_divergent_value(self, reference: Reference, mismatch: Mismatch) -> tuple[str, str]:
        """Returns a description of the value and its op. Both are empty after quantising, which changes every value."""
        if reference.carry or self.quantized_to or mismatch.output not in self.after.outputs:
            return "", ""
        rtol = mismatch.tolerance.rtol / 10
        return first_divergent_value(self.before, self.after, reference.inputs, mismatch.output, rtol)

    @cached_property
    def _widened(self) -> tuple[Module, Module] | None:
        """None for a pass that lowers the precision, since its rounding is all that it changes."""
        is_lossy = self.quantized_to or coarsest(self.dtypes) != coarsest(dtypes_in(self.before))
        return None if is_lossy else widened_pair(self.before, self.after)

    def _mismatch_when_widened(self, reference: Reference) -> Mismatch | None:
        """The noise of a narrow type would hide an error of a percent, so this compares the modules without it."""
        with contextlib.suppress(Error):  # the modules' own checks may hold only for the rounded values
            if not self._widened:
                return None
            expected, found = map(reference.rerun, self._widened)
            if first_mismatch(expected, found, self.strict_tolerance):
                bounds = bounds_with_new_constants(self.before, self.after, expected, found)
                if mismatch := first_mismatch(expected, found, self.strict_tolerance, bounds):
                    return mismatch._replace(problem=f"{mismatch.problem}, when both modules compute in float32")
        return None


def first_mismatch(
    expected: Reference, found: Reference, tolerance: Tolerance, bounds: Mapping[str, ErrorBound] | None = None
) -> Mismatch | None:
    for name, difference in compare(found.outputs, expected.outputs, tolerance, bounds).items():
        if difference.problem:
            is_reshaped = name not in found.outputs or found.outputs[name].shape != expected.outputs[name].shape
            kind = "wrong shape" if is_reshaped else "not finite" if math.isinf(difference.max) else "wrong values"
            return Mismatch(name, difference.problem, kind, tolerance)
    return None


def _integer_work(module: Module) -> Counter[tuple[ops.Op, DType]]:
    """Counts the integer products and the casts from floats to integers, by type, as if every call were inlined."""
    counts: Counter[tuple[ops.Op, DType]] = Counter()
    for node, copies in written_out(module):
        if node.op is ops.MATMUL and is_integer(node.result.dtype):
            counts[node.op, node.operands[0].dtype] += copies
        elif node.op is ops.CAST and is_integer(node.result.dtype) and is_float(node.operands[0].dtype):
            counts[node.op, node.result.dtype] += copies
    return counts
