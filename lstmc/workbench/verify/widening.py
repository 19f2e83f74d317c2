"""Takes the rounding to narrow types out of two modules, so that they can be compared at the tolerance of float32."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection
from dataclasses import replace

import ml_dtypes
import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Module, Node, Value, ops, rewrite
from lstmc.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, is_float, is_integer
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.precision.mixed import mixed_precision
from lstmc.workbench.verify.comparison import ErrorBound, dtypes_in
from lstmc.workbench.verify.reference import Reference
from lstmc.workbench.verify.sensitivity import TRIALS, error_bounds, observed_bound

_NARROW = (FLOAT16, BFLOAT16)

# Every element of a constant is moved by the most that rounding can move it, so little more margin is needed.
_MARGIN = 1.5


def widened_pair(before: Module, after: Module) -> tuple[Module, Module] | None:
    """Returns both modules computing in float32, or None if neither rounds to anything narrower."""
    pair = [rewrite(module, _unquantized_product) for module in (before, after)]
    if pair[0] is before or pair[1] is after or any(map(_has_quantized_product, pair)):
        pair = [before, after]  # both must lose the same rounding, or they would no longer agree
        if all(dtypes_in(module).isdisjoint(_NARROW) for module in pair):
            return None
    return _in_float32(pair[0]), _in_float32(pair[1])


def bounds_with_new_constants(
    before: Module, after: Module, expected: Reference, found: Reference
) -> dict[str, ErrorBound]:
    """Bounds the error between the widened modules. A narrow constant that only one has may have been rounded."""
    bounds = error_bounds(expected)
    changed = _narrow_constants(before) ^ _narrow_constants(after)
    for side, reference in enumerate((expected, found) if changed else ()):
        trials = []
        for seed, sign in TRIALS:
            pair = widened_pair(*(_with_noise(module, changed, seed, sign) for module in (before, after)))
            with contextlib.suppress(Error):  # the noise has tripped one of the module's own checks
                trials += [reference.rerun(pair[side]).outputs] if pair else []
        for name, old in bounds.items():
            if name in found.outputs and found.outputs[name].shape == expected.outputs[name].shape:
                new = observed_bound(reference.outputs[name], [x[name] for x in trials], _MARGIN)
                bounds[name] = replace(old, largest=old.largest + new.largest, unstable=old.unstable | new.unstable)
    return bounds


def _in_float32(module: Module) -> Module:
    return mixed_precision(module, FLOAT32, keep_io_types=False)


def _unrounded(steps: Value) -> Value | None:
    """Returns `x` for the quantised value `cast(round(x))`."""
    rounding = steps.producer.operands[0].producer if steps.producer and steps.producer.op is ops.CAST else None
    return rounding.operands[0] if rounding and rounding.op is ops.ROUND else None


def _unquantized_product(b: Builder, node: Node, operands: list[Value]) -> Value | None:
    """Rewrites `cast(cast(round(x)) @ W)` as `x @ cast(W)`."""
    product = operands[0].producer if node.op is ops.CAST and is_float(node.result.dtype) else None
    if not product or product.op is not ops.MATMUL or not any(map(_unrounded, product.operands)):
        return None
    left, right = (b.cast(_unrounded(x) or x, FLOAT32) for x in product.operands)
    return b.cast(b.matmul(left, right), node.result.dtype)


def _has_quantized_product(module: Module) -> bool:
    return any(node.op is ops.MATMUL and is_integer(node.result.dtype) for node in dce(module).walk())


def _narrow_constants(module: Module) -> set[bytes]:
    constants = (node.attrs["value"] for node in module.walk() if node.op is ops.CONSTANT)
    return {array.tobytes() for array in constants if array.dtype in _NARROW}


def _with_noise(module: Module, constants: Collection[bytes], seed: int, sign: int) -> Module:
    """Moves the given constants by half a unit in the last place. They are cast back, which widening undoes."""

    def rule(b: Builder, node: Node, _: list[Value]) -> Value | None:
        array: Array | None = node.attrs["value"] if node.op is ops.CONSTANT else None
        if array is None or array.dtype not in _NARROW or array.tobytes() not in constants:
            return None
        limits, wide = ml_dtypes.finfo(array.dtype), array.astype(FLOAT32)  # type: ignore[no-untyped-call]
        signs = sign * np.random.default_rng([seed, zlib.crc32(array.tobytes())]).choice([-1, 1], array.shape)
        size = np.maximum(np.abs(np.nan_to_num(wide, posinf=0, neginf=0)), float(limits.smallest_normal))
        return b.cast(b.constant(np.asarray(wide + signs * size * float(limits.eps) / 2, FLOAT32)), array.dtype)

    return rewrite(module, rule)
