"""What a caller needs to know about time in a module that takes one block of a stream."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.ir.calling.signature import name_list, shape_at
from lstmc.ir.types import Array, TensorType
from lstmc.pickles import restore


@dataclass(frozen=True)
class Pacing:
    """Most such modules give each block's results at once. Those that wait have an input `end`, and `counts`.

    Such a module's outputs have room for the most that a block can give, and only a counted part of that is ready.
    To finish a sequence, call it with `end` true on a block of `flush_steps` or more, whose values do not matter.
    """

    along: str  # the size that counts a block's steps
    inputs: Mapping[str, int]  # the time axis of each input that has one
    outputs: Mapping[str, int]  # likewise
    delay: int = 0
    end: str | None = None
    counts: Mapping[str, str] = field(default_factory=dict)  # for each of `outputs`, the output that counts its part
    flush_steps: int = 0

    def last_block(
        self, fed: Mapping[str, TensorType], sizes: Mapping[str, int], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Makes the inputs of the call that ends a sequence. Those with no time axis come from `given`."""
        if timed := [name for name in given if name in self.inputs]:
            raise Error(f"flush takes only inputs with no time axis; give {name_list(timed)} to run first")
        if missing := [name for name in fed if name not in self.inputs and name not in given]:
            raise Error(
                f"the last results need {name_list(missing)}, which has no time axis; pass it to flush in a dict"
            )
        # A size that no call has given can only be that of an empty result.
        ones = {symbol: 1 for x in fed.values() for symbol in x.symbols}
        sizes = {**ones, **sizes, self.along: self.flush_steps}
        return {name: np.zeros(shape_at(fed[name], sizes), fed[name].dtype) for name in self.inputs} | dict(given)

    def keep_ready(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Cuts the outputs of one call to the parts that are ready, and drops their counts."""
        for name, source in self.counts.items():
            outputs[name] = _first(outputs[name], self.outputs[name], outputs.pop(source).item())
        return outputs

    def keep_ready_in_each(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """As `keep_ready`, for stacked calls. An output whose entries then differ in length becomes a list of them."""
        for name, source in self.counts.items():
            stacked, axis, counts = outputs[name], self.outputs[name], outputs.pop(source).tolist()
            if len(set(counts)) == 1:
                outputs[name] = _first(stacked, axis + 1, counts[0])
            elif counts:
                outputs[name] = [_first(entry, axis, count) for entry, count in zip(stacked, counts, strict=True)]
        return outputs

    def __reduce__(self) -> tuple[object, ...]:
        return restore, ("pacing", *astuple(self))


def _first(array: Array, axis: int, count: int) -> Array:
    return array if array.shape[axis] == count else np.ascontiguousarray(array[(slice(None),) * axis + (slice(count),)])
