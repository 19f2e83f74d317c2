"""The numbers that the `backward` of a `torch.autograd.Function` reads from outside it.

PyTorch reads them during the backward pass, but a trace holds the values that they had during `forward`.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Number
from typing import Any

from torch import Tensor

from lstmc.errors import Error
from lstmc.support.guards import Reachable
from lstmc.support.guards.checks import Guard
from lstmc.torch.origins import RECORDING


class BackwardReads(Reachable):
    """The `roots` are each `backward`, and what its context holds."""

    def __init__(self, roots: Sequence[Any]) -> None:
        super().__init__(roots, lambda value: isinstance(value, Tensor), RECORDING)
        guards: Any = self._guards.items()
        # The search follows every attribute of a layer, though `backward` can read only those that it names.
        named = (x for (_, part), x in guards if isinstance(part, tuple) or part in ("contents", *self._names))
        self._reads = [x.read for x in named if isinstance(x.expected, Number | str) and not x.by_value]

    def refuse_later_changes(self, results: Sequence[Tensor]) -> None:
        """Makes the backward pass through `results` fail if one of the numbers has changed by then."""
        node = next((y.grad_fn for y in results if y.grad_fn is not None), None)
        if node is None or not self._reads:
            return
        guards = [Guard(read, read()) for read in self._reads]

        def check(seeds: Any) -> None:
            if not all(guard.holds() for guard in guards):
                raise Error(
                    "a value that the backward of a torch.autograd.Function reads has changed since forward, and the "
                    "compiled gradient holds the earlier one; set it before the call, or after backward()"
                )

        node.register_prehook(check)
