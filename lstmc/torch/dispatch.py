"""From a call to its code, for `compile` and `accelerate` alike.

Calls are sorted by kind, then by path, which is what Python reads from their tensors, and then by size (`variants.py`).
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from cachetools import FIFOCache
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from lstmc.compiler.options import Options
from lstmc.errors import Error
from lstmc.passes.pipeline import INT8_PRECISION
from lstmc.support.memory import collecting_only_new_objects
from lstmc.torch.assumptions import Answers, Observer
from lstmc.torch.calls import Call
from lstmc.torch.changes import Changes
from lstmc.torch.execution import Checked, GuardFailure
from lstmc.torch.reads import Reads
from lstmc.torch.reference import observe
from lstmc.torch.variants import MOST_KINDS, Variants, warn_at

MISSED: Any = object()

_MOST_PATHS = 16
_SECONDS_BEFORE_PROGRESS = 2.0


@dataclass(eq=False)
class Kind:
    """The code for calls that differ only in their sizes and their tensors' values."""

    paths: dict[Answers, Variants] = field(default_factory=dict)  # the last that was taken comes first
    has_failed: bool = False  # whether known code has raised an error since the last check

    def run(self, call: Call) -> Any:
        """The result from code that has been checked for such a call, or `MISSED`. A wrong path leaves no mark."""
        for answers, variants in (paths := self.paths).items():
            try:
                if not (known := variants.known(call)):
                    continue
                result = known[1](known[0])
            except GuardFailure:
                continue
            except Error:  # on a wrong path, an index may well be out of range
                self.has_failed = True
                continue
            if len(paths) > 1:
                self.paths = {answers: variants} | self.paths
            return result
        return MISSED

    def extended(self, call: Call) -> tuple[Call, Checked] | None:
        """The call and its code, if a check shows that a trace of the last path serves its shapes too."""
        variants = next(iter(self.paths.values()), None)
        return variants.extended(call) if variants and not self.has_failed else None

    def fits(self, call: Call) -> bool:
        """Whether some trace takes the call's shapes, so that a check is likely to be all that it needs."""
        return any(variants.fits(call) for variants in self.paths.values())


class Dispatcher:
    """It learns from the calls which numbers change, and makes those run-time values."""

    def __init__(self, precision: str | None, threads: int | None, *, warns: bool = True) -> None:
        options = Options.checked(precision=precision, threads=threads)
        if options.precision == INT8_PRECISION:
            raise Error(
                "int8 needs weights that never change; use lstmc.compile(lstmc.torch.trace(...), precision='int8')"
            )
        self._options, self._warns = (options.precision, threads), warns
        self.kinds: FIFOCache[Hashable, Kind] = FIFOCache(MOST_KINDS)
        # A narrow precision would round a float that the module updates itself.
        self._changes = Changes((int, float) if options.precision in (None, "int16") else (int,))
        self._last: dict[Any, Any] = {}  # a snapshot of the last call of a new kind

    def sorted(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any], function: Callable[..., Any]
    ) -> tuple[Call, Kind]:
        """A call of a new kind is compared with the last such one, to learn what changes."""
        call = Call(module, args, kwargs, function, self._changes)
        with contextlib.suppress(KeyError):  # `get` would hash the long key twice
            return call, self.kinds[self._key(call)]
        call.require_cpu()
        self._changes.compare(self._last, snapshot := call.snapshot(), _readable(call))
        self._last, call = snapshot, call.renewed()
        if (key := self._key(call)) not in self.kinds:
            self.kinds[key] = Kind()
            if self._warns:
                cause = "its attributes or its other arguments keep changing; hold them in tensors"
                warn_at(len(self.kinds), call, cause)
        return call, self.kinds[key]

    def prepare(self, call: Call, *, is_checked: bool = True, is_steady: bool = False) -> tuple[Call, Checked | None]:
        """Trace, compile and check as need be. The call comes back as the code takes it. The thread must be alone.

        With `is_steady`, the arguments' sizes are not expected to change, which makes for a quicker trace.
        """
        with _progress(type(call.module).__name__), collecting_only_new_objects():
            if call.has_scripts():
                raise Error("a TorchScript module cannot be traced; use the module that it was made from")
            if is_checked and (kind := self.kinds.get(self._key(call))) and (found := kind.extended(call)):
                return found
            self._changes.paths |= observe(call, observer := Observer())
            (reads := Reads(call)).refuse_tensor_attributes()
            self._changes.restore_read(reads.may_read)
            self._changes.has_identities |= reads.tests_identity()
            call, kind = self.sorted(call.module, call.arguments[0], call.arguments[1], call.function)
            variants = self._variants(kind, observer.answers())
            call = variants.assumed(call, observer.sizes, may_search=True)
            if not is_checked:
                variants.prepare(call)
                return call, None
            has_failed, kind.has_failed = kind.has_failed, False
            return call, variants.executable(call, is_doubted=has_failed, is_steady=is_steady)

    def trace_count(self) -> int:
        return sum(variants.trace_count for kind in self.kinds.values() for variants in kind.paths.values())

    def _variants(self, kind: Kind, answers: Answers) -> Variants:
        if answers not in kind.paths and len(kind.paths) == _MOST_PATHS:
            line = next((line for line, found in answers if any((line, found) not in x for x in kind.paths)), "forward")
            raise Error(
                f"{line}: the values that Python reads here have led along more than {_MOST_PATHS} paths; "
                "use torch.where or a mask"
            )
        precision, threads = self._options
        new = Variants(answers, precision, threads or torch.get_num_threads(), warns=self._warns)
        kind.paths = {answers: kind.paths.get(answers, new)} | kind.paths
        return kind.paths[answers]

    def _key(self, call: Call) -> Hashable:
        return call.kind, self._options[1] or torch.get_num_threads()


def _readable(call: Call) -> Callable[[int, str], bool]:
    """Tells which attributes of which modules may be read. The search is slow, so it waits for the first question."""
    reads = functools.cache(lambda: Reads(call))
    return lambda index, name: reads().may_read(index, name)


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    """A line on a terminal, once the wait is long enough to be taken for a hang."""
    console = Console(file=sys.stderr)
    if not console.is_interactive:
        yield
        return
    columns = SpinnerColumn(), f"lstmc is compiling {name}", TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    progress.add_task("")
    (timer := threading.Timer(_SECONDS_BEFORE_PROGRESS, progress.start)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        progress.stop()
