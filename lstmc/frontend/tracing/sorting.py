"""Sorting. It is stable, and NaN counts as larger than any number."""

from __future__ import annotations

from typing import Any

from lstmc.frontend.library import indexing, ranking
from lstmc.frontend.tracing.frames import builder
from lstmc.frontend.tracing.shapes import along
from lstmc.frontend.tracing.staging import dimension, op


@op
def top_k(x: Any, k: Any) -> tuple[Any, Any]:
    """The `k` largest elements along the last axis, largest first, and their indices. The lower index wins a tie."""
    b, (values, axis) = builder(), along(x, -1)
    indices = ranking.top_k(b, values, dimension(k, "k"), axis)
    return indexing.take_along_axis(b, values, indices, axis), indices


@op
def argsort(a: Any, axis: Any = -1) -> Any:
    """As `numpy.argsort` with `kind="stable"`."""
    x, axis = along(a, axis)
    return ranking.top_k(builder(), x, x.shape[axis], axis, largest=False)


@op
def sort(a: Any, axis: Any = -1) -> Any:
    """As `numpy.sort`."""
    x, axis = along(a, axis)
    return indexing.take_along_axis(builder(), x, argsort(x, axis).value, axis)
