"""The places where a library's code finds the functions that it calls, as `nn.ReLU` finds `F.relu`."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from lstmc.support.guards.bytecode import reads
from lstmc.support.guards.recording import Recording
from lstmc.support.guards.values import is_library, is_mock, package_of, wrapped_by

# What the objects and the code of these packages hold is not followed. It leads to much, and no result depends on it.
UNFOLLOWED = {"logging", "lstmc", "matplotlib", "pandas"}


def callees(function: FunctionType, recording: Recording, seen: set[FunctionType]) -> Iterator[tuple[Any, str]]:
    """A namespace and a name for each function that this one names, and so on through those that have run."""
    if function in seen or package_of(function.__globals__.get("__name__")) in UNFOLLOWED:
        return
    seen.add(function)
    for path in (path for path in reads(function.__code__).paths if path.scope == "global"):
        namespace, name, steps = function.__globals__, path.name, iter(path.steps)
        while isinstance(value := namespace.get(name), ModuleType) and (step := next(steps, None)):
            namespace, name = vars(value), step[1]
        if callable(value) and not isinstance(value, type):
            yield namespace, name
        for inner in (value, *wrapped_by(value)) if type(value) is FunctionType else ():
            if type(inner) is FunctionType and recording.has_run(inner.__code__):
                yield from callees(inner, recording, seen)


def methods_that_ran(kind: type, recording: Recording) -> list[FunctionType]:
    """Those that the class defines itself, with the getters of its properties."""
    methods = (x.fget if isinstance(x, property) else x for x in vars(kind).values())
    return [x for x in methods if type(x) is FunctionType and recording.may_have_run(x.__code__)]


def is_patch(value: Any) -> bool:
    """Whether this, which was found in a library, is a mock or a function of the user's."""
    home = value.__globals__.get("__name__") if type(value) is FunctionType else type(value).__module__
    return is_mock(value) or not is_library(home)
