"""What `verify` finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lstmc.workbench.verify.comparison import Difference, largest_error

SOURCE, NATIVE = "source", "native"


@dataclass(frozen=True)
class Report:
    """What `verify` found. `errors` and `stages` are measured against the interpreter on the module as it was given.

    stage: the first pass that diverged, or "native"; "source" if nothing finite could be compared; else None.
    problem: how it diverged.
    value: the value at which the divergence starts, as `lstmc dump` names it after that pass. For "source", and
        where flushing denormals is the cause, it is the first value of the source that is not finite.
    errors: by output, the `max` and `mean` absolute error at the last stage that ran.
    stages: each stage that gave outputs, in order, with its largest error.
    drift: with a precision, the largest error at each step of each loop; with `carry`, at each call, by output.
    notes: what went unchecked: a pass that changed nothing, or an output that was never finite.
    """

    stage: str | None
    problem: str
    value: str
    errors: dict[str, Difference]
    stages: list[tuple[str, float]] = field(repr=False)
    drift: dict[str, list[float]] = field(repr=False)
    notes: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return self.stage is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([self._verdict(), *(f"note: {note}" for note in self.notes)])

    def _verdict(self) -> str:
        if self.stage == SOURCE:
            return self.problem + (f"\nfirst value that is not finite: {self.value}" if self.value else "")
        if self.ok:
            largest = largest_error(self.errors)
            return f"every stage agrees with the interpreter; the native code's largest error is {largest:.3g}"
        where = "the native code" if self.stage == NATIVE else f"the pass {self.stage!r}"
        return f"{where} diverges: {self.problem}" + (f"\nfirst divergent value: {self.value}" if self.value else "")


class Failure(NamedTuple):
    """How one stage fails. Two failures with the same `stage`, `kind` and `op` are taken to show the same fault."""

    stage: str
    problem: str
    kind: str
    value: str = ""
    op: str = ""  # that of the first divergent value, where it is known
