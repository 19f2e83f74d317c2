"""Runs a list of passes, and says which of them failed."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lstmc.errors import Error, IRError
from lstmc.ir.building.verifier import verify_module
from lstmc.ir.module import Module, in_both_forms
from lstmc.passes.registry import PassList, resolve
from lstmc.passes.remarks import AUTHOR, Remark, heard
from lstmc.support.arguments import explained
from lstmc.support.concurrency import setting


class PassError(Error):
    """A pass that raised, or that gave something other than a valid module. `name` is the pass."""

    name = ""


class Stage(NamedTuple):
    """What one pass gave, how long it took, and what it said if anybody listened."""

    name: str
    module: Module
    seconds: float
    remarks: Sequence[Remark] = ()


@explained
def run(module: Module, passes: PassList, *, verify: bool = False) -> Module:
    """Apply passes in order. They are given as `"inline,fold"`, or as a list of names and functions.

    With `verify`, every node's types are checked afresh after each pass. A model keeps its variables.
    """

    def changed(form: Module) -> Module:
        for stage in stages(form, passes, verify=verify):
            form = stage.module
        return form

    if not isinstance(module, Module):
        raise Error(f"a pass takes a Module, not {type(module).__name__}; lstmc.load reads one from a file")
    return in_both_forms(module, changed)


def stages(module: Module, passes: PassList, *, verify: bool = False) -> Iterator[Stage]:
    """Like `run`, but yields the module after each pass."""
    earlier: list[str] = []
    for step in resolve(passes):
        start, said = time.perf_counter(), len(heard())
        try:
            with setting(AUTHOR, step.name):
                module = step.function(module)
            seconds = time.perf_counter() - start
            if not isinstance(module, Module):
                raise IRError(f"it must return a Module, but returned {type(module).__name__}")
            if verify:
                verify_module(module)
        except (Exception, SystemExit) as error:  # a pass that exits would make `verify` seem to succeed
            raise _failure(step.name, earlier, error) from error
        earlier.append(step.name)
        yield Stage(step.name, module, seconds, heard()[said:])


def place_of(error: BaseException) -> str:
    """The innermost line of a user's pass that led to `error`, as a traceback shows it. Empty for lstmc's own."""
    package = Path(__file__).parents[1]
    frames = [(Path(frame.filename), frame) for frame in traceback.extract_tb(error.__traceback__)]
    # These call a user's code. The first frame beyond them tells a user's pass from a built-in one.
    callers = [package / x for x in ("passes/runner.py", "passes/registry.py", "passes/placement.py", "passes/rules")]
    callers += [package / "ir", package / "support"]
    entry = next((path for path, _ in frames if not any(map(path.is_relative_to, callers))), package)
    if entry.is_relative_to(package):
        return ""
    # A plugin may use the files beside it. Those further away are libraries.
    frame = [frame for path, frame in frames if path.parent == entry.parent][-1]
    return "\n" + "\n".join(traceback.format_list([frame])[0].splitlines()[:2])


def _failure(name: str, earlier: list[str], cause: BaseException) -> PassError:
    after = f" (after {', '.join(earlier)})" if earlier else ""
    kind = "" if isinstance(cause, Error) else f"{type(cause).__name__}: "
    failure = PassError(f"the pass {name!r}{after} failed: {kind}{cause}{place_of(cause)}")
    failure.name = name
    return failure
