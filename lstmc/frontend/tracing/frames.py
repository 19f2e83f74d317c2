"""The functions that this thread is in the middle of tracing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from lstmc.ir import Builder, Value


@dataclass(eq=False)
class TraceFrame:
    """One function being traced. A loop body or a differentiated function has the frame around it as `parent`."""

    builder: Builder
    parent: TraceFrame | None = None
    repeats: bool = False  # whether it is the step of a loop
    has_gradient: bool = False  # whether anything in it, or in a frame within it, has been differentiated
    in_op: bool = False  # whether an op is running, so that the ops that it calls keep its origin
    constants: dict[int, Value] = field(default_factory=dict)  # by the id of the array that each was copied from
    counts: set[Value] = field(default_factory=set)  # Python integers that only small constants have been added to

    @property
    def root(self) -> TraceFrame:
        return self.parent.root if self.parent else self

    def is_count(self, value: Value) -> bool:
        """Whether an integer is so far from the end of 64 bits that no loop is long enough to count there."""
        return value in self.root.counts or (value.constant is not None and abs(value.constant.item()) < 2**62)

    def repeats_within(self, outer: TraceFrame) -> bool:
        return self is not outer and (self.repeats or (self.parent is not None and self.parent.repeats_within(outer)))

    def sees(self, other: TraceFrame) -> bool:
        """Whether code in this frame may use the values of `other`."""
        return self is other or (self.parent is not None and self.parent.sees(other))


class _Active(threading.local):
    frame: TraceFrame | None = None
    precision: str | None = None  # that of the `jit` that is tracing, if any
    derivatives = 0  # how many differentiations enclose what is being traced
    open_rules: tuple[object, ...] = ()  # the `custom_vjp` functions whose rules are being traced


active = _Active()


def current() -> TraceFrame:
    assert active.frame, "only code inside an operation asks for the frame"
    return active.frame


def builder() -> Builder:
    return current().builder


@contextlib.contextmanager
def entered(frame: TraceFrame) -> Iterator[Builder]:
    outer, active.frame = active.frame, frame
    try:
        yield frame.builder
    finally:
        active.frame = outer


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    active.derivatives += 1
    if active.frame:
        active.frame.root.has_gradient = True
    try:
        yield
    finally:
        active.derivatives -= 1
