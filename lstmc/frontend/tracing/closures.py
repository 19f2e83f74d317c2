"""A trace stands for many runs of a function, so the Python state that the function reads must not vary among them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing.modules import Traced
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Module
from lstmc.support.arguments import function_name
from lstmc.support.guards import Guards, Reachable, Recording


def guarded(trace: Callable[[], Traced], roots: Sequence[Any]) -> tuple[Traced, Guards]:
    """The result of `trace`, and guards on what it read. `roots` are the function and its static arguments."""
    before, recording = Reachable(roots, _is_immutable), Recording()
    with recording.active():
        traced = trace()
    after = Reachable(roots, _is_immutable, recording)
    steady, written = before.steady_keys(), recording.changed_files()
    # A function that sets its own seed, fills a cache, or only logs the time or a count, does the same again.
    if written or before.has_drawn() or before.may_vary() or after.goes_beyond(before):
        with recording.active():
            again = trace()
        if after.has_drawn() or again.module != traced.module:
            raise _repeats(roots[0], "call")
        # A library that opens a file from C may only have written it, which it would then do in each trace.
        recording.accept_changes(written & recording.changed_files())
    return traced, after.guards_for_trace(steady)


@contextlib.contextmanager
def drawing_nothing(unit: str, *functions: Callable[..., Any]) -> Iterator[None]:
    """Refuse functions that draw random numbers in Python, as they are traced once for every `unit`."""
    before = Reachable(functions, lambda value: _is_immutable(value) or isinstance(value, np.ndarray))
    yield
    if before.has_drawn():
        raise _repeats(functions[0], unit)


def _is_immutable(value: Any) -> bool:
    return isinstance(value, Module | Tracer)


def _repeats(function: Callable[..., Any], unit: str) -> Error:
    return Error(
        f"{function_name(function)} takes a new value from Python each time that it runs, such as a random number, "
        f"the time or a count, but it is traced once, so every {unit} would repeat the first; pass the value in, or "
        "pass an integer seed and draw with ops.random from ops.random.key(seed)"
    )
