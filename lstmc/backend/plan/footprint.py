"""What a step reads and writes."""

from __future__ import annotations

from lstmc.backend.plan.kernels import Bind, Check, Scatter, Step, Stop, kernels_in


class Footprint:
    """Two steps may write one buffer without meeting, as a concatenation's parts do.

    Only a scatter's result, a carry and the zeroed ys of a loop that stops have an element written by two steps.
    There the order of the writes matters, so each counts as a read too, even of a carry that no step uses.
    """

    def __init__(self, *steps: Step) -> None:
        kernels = list(kernels_in(steps))
        self.writes = {view.buffer for kernel in kernels for view in kernel.writes}
        self.reads = {view.buffer for k in kernels for view in (k.views if isinstance(k, Scatter) else k.reads)}
        self.reads |= {buffer for buffer in self.writes if buffer.is_carry}
        self.reads |= self.writes if any(isinstance(kernel, Stop) for kernel in kernels) else set()
        self.can_fail = any(isinstance(kernel, Check) for kernel in kernels)
        self.binds = any(isinstance(step, Bind) for step in steps)  # any later step may need that size

    def meets(self, other: Footprint) -> bool:
        return self.binds or other.binds or bool(self.writes & other.reads or self.reads & other.writes)

    def absorb(self, other: Footprint) -> None:
        self.reads |= other.reads
        self.writes |= other.writes
        self.can_fail |= other.can_fail
        self.binds |= other.binds
