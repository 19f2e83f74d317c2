"""Finding where a NaN or an infinity in an output comes from."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lstmc.ir import Node
from lstmc.ir.calling.signature import to_numpy
from lstmc.ir.types import FLOAT16, Array, computation_dtype, is_float
from lstmc.workbench.verify.divergence import Tracker, described
from lstmc.workbench.verify.reference import Reference


def _is_not_finite(x: Array) -> bool:
    return is_float(x.dtype) and not np.isfinite(x).all()


def _is_nan(x: Array) -> bool:
    return is_float(x.dtype) and bool(np.isnan(x).any())


def _flushed(x: Array) -> Array:
    if not is_float(x.dtype) or x.dtype == FLOAT16:
        return x
    with np.errstate(invalid="ignore"):
        return np.where(abs(x) < np.finfo(computation_dtype(x.dtype)).tiny, x * x.dtype.type(0), x)


@dataclass(frozen=True)
class _Flushing(Tracker):
    def node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        return super().node(node, list(map(_flushed, operands)))


def first_not_finite(reference: Reference, *, flushing: bool = False) -> str:
    """Describes the earliest NaN or infinity that reaches an output, unless there is none or the inputs had a NaN.

    Infinities in the inputs, as in a mask or the start of a running maximum, are meant. Then only a NaN counts.
    """
    given = [to_numpy(x, "an input") for x in reference.inputs.values()]
    is_suspect = _is_nan if any(map(_is_not_finite, given)) else _is_not_finite
    if any(map(_is_nan, given)) or not (flushing or any(map(is_suspect, reference.outputs.values()))):
        return ""
    calls: list[Tracker] = []

    def track(sizes: Mapping[str, int], carried: Collection[str]) -> Tracker:
        kind = _Flushing if flushing else Tracker
        calls.append(kind(sizes, carried, constraints=reference.module.constraints, is_suspect=is_suspect))
        return calls[-1]

    reference.evaluate(track)
    for number, tracker in enumerate(calls, 1):
        if cause := min(filter(None, map(tracker.causes.get, reference.module.main.results)), default=None):
            return described(reference.module, tracker, cause) + f", in call {number}" * (len(calls) > 1)
    return ""
